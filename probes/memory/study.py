"""`memory`: every test of the key-value memory claim, with a report of what held."""

import logging
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from layerscope.data.corpus import CorpusReader
from layerscope.data.labelled.passages import SAMPLES
from layerscope.lens.entry import experiment
from layerscope.lens.index import building
from layerscope.lens.index.all_neurons import AllNeurons
from layerscope.lens.index.reading import NeuronIndex, open_index
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError, check_range
from layerscope.options.declaring import with_options
from layerscope.options.studies import MemoryOptions
from layerscope.results import report
from layerscope.results.workspace import Workspace, describe, finish

from .figures import FIGURES
from .findings import findings
from .held_out import choose_windows, measure_held_out
from .keys import measure_patterns, measure_removal
from .measures import Measures
from .values import measure_values

log = logging.getLogger(__name__)

MAX_TEST_TOKENS = 200_000
_TEST_TOKENS_READ = 1_000_000
_SAMPLE_TEXT = [SAMPLES / "corpus", SAMPLES / "pos.conllu", SAMPLES / "sentiment.csv"]


@experiment
@with_options(MemoryOptions)
def memory(model: Decoder, options: MemoryOptions) -> pd.DataFrame:
    """Test whether the FFNs are key-value memories, and save the tables and figures.

    Triggers come from an index of `corpus`, or else from the model's newest index, or else from
    the built-in sample. About `test_tokens` of `test` are the held-out text, by default taken from
    the built-in samples. Tokens are removed from the triggers of `keys` neurons in each layer.
    `attrs["findings"]` says what held.
    """
    check_range("test_tokens", options.test_tokens, 100, MAX_TEST_TOKENS)
    check_range("keys", options.keys, 2, 10_000)
    random = np.random.default_rng(options.seed % 2**32)
    reader = CorpusReader(_SAMPLE_TEXT)
    if options.test is not None:
        reader = CorpusReader(options.test, options.documents, options.text, _TEST_TOKENS_READ)
        next(reader.texts(), None)  # a bad file should show before the corpus is indexed
    stored = _index_of_triggers(model, options)
    all_neurons, measures = AllNeurons(stored), Measures(model.config.n_layers)
    windows = choose_windows(model, all_neurons, reader, options.test_tokens, random)
    test_name = "the built-in samples"
    if options.test is not None:
        test_name = ", ".join(Path(name).name for name in reader.names)
    setting = (
        f"Triggers: the top {stored.manifest['options']['top_k']} of each neuron in "
        f"{stored.manifest['tokens']:,} tokens ({stored.result.name}). Held-out text: "
        f"{sum(map(len, windows)):,} tokens of {test_name}. Values are projected raw, and residual "
        "states through the final norm. Intervals are 95%."
    )
    log.info("%s", setting)

    measure_patterns(all_neurons, measures, random)
    measure_removal(model, all_neurons, options.keys, measures, random)
    neurons = measure_values(model, all_neurons, measures, random)
    measure_held_out(model, all_neurons, windows, measures, random)

    table = measures.table()
    neurons = neurons.join(pd.DataFrame(measures.by_neuron)).join(
        all_neurons.neurons["firing_rate"]
    )
    test_names = None if options.test is None else reader.names
    settings = options.recorded(index=stored.result.name, test=test_names, max_tokens=None)
    content = [stored.manifest["data_hash"], windows]
    manifest = describe("memory", model, stored.manifest["data"], content, settings)
    manifest |= {"setting": setting, "findings": [each._asdict() for each in findings(table)]}
    finish(table, manifest, model, options.workspace, partial(_write_files, table, neurons))
    log.info("The figures are in %s", Path(table.attrs["folder"], report.REPORT_FILE))
    return table


def _index_of_triggers(model: Decoder, options: MemoryOptions) -> NeuronIndex:
    corpus, index, layers = options.corpus, options.index, options.layers
    if corpus is not None and index is not None:
        raise InputError("Give a corpus or an index, not both.")
    is_named = corpus is not None or index is not None
    if not is_named and not Workspace(options.workspace).results("index", model.identity()):
        log.info("This model has no index yet, so the built-in sample corpus is used")
        corpus = SAMPLES / "corpus"
    if corpus is not None:
        shared = ("layers", "max_tokens", "documents", "text", "seed", "workspace")
        passed_on = {name: getattr(options, name) for name in shared}
        index = building.index(model, corpus, **passed_on, reuse=True).attrs["index"]
    elif options.max_tokens is not None:
        raise InputError("`max_tokens` bounds a corpus. Name one, or leave it out.")
    stored = open_index(model, index=index, layers=layers, workspace=options.workspace)
    return stored.narrowed(layers)


def _write_files(table: pd.DataFrame, neurons: pd.DataFrame, folder: Path) -> None:
    neurons.to_parquet(folder / "neurons.parquet", index=False)
    parts = [
        report.paragraph(table.attrs["setting"]),
        *map(report.finding, table.attrs["findings"]),
    ]
    for name, figure in FIGURES.items():
        drawing = report.svg(figure.chart(table))
        (folder / f"{name}.svg").write_text(drawing, encoding="utf-8")
        parts += [report.heading(figure.title), report.paragraph(figure.reading), drawing]
    title = f"Are the FFNs of {table.attrs['model']} key-value memories?"
    report.write_report(folder / report.REPORT_FILE, title, parts)
