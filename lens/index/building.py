"""`index`: one pass over a corpus that keeps examples and statistics for every neuron."""

import hashlib
import json
import logging
import shutil
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import safetensors.numpy
import safetensors.torch
import torch

from layerscope.data.corpus import CorpusReader, window_length
from layerscope.lens.components import find_layers
from layerscope.lens.entry import experiment
from layerscope.lens.inspection.weights import largest, value_logits
from layerscope.lens.processes import joined_processes
from layerscope.lens.units import Units
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError, check_range
from layerscope.options.declaring import with_options
from layerscope.options.indexing import IndexOptions
from layerscope.results.progress import progress
from layerscope.results.workspace import Result, Workspace, describe

from . import layout
from .examples import SAMPLE_BINS
from .reading import units_of
from .scanning import Scan
from .statistics import LayerStatistics
from .tokens import CorpusTokens

log = logging.getLogger(__name__)

MAX_EXAMPLES = 200_000_000  # over all neurons; each takes 60 bytes of memory


@experiment
@with_options(IndexOptions)
def index(model: Decoder, options: IndexOptions) -> pd.DataFrame:
    """Build the neuron index in the workspace, and return one row of statistics per neuron.

    `corpus` is files, folders or DataFrames. `context` counts the BOS, and is by default 128 or
    the model's own if that is less. `text` names the column of a table. `reuse` accepts a stored
    index of the same weights, tokens and options. `attrs["index"]` is the index's name.

    An interrupted call resumes when it is made again. With `distributed`, all the processes of
    `torchrun` must make it. They share the corpus, and all but the first return an empty table.
    """
    config, store = model.config, Workspace(options.workspace)
    store.check_writable()
    chosen = find_layers(config, options.layers)
    check_range("top_k", options.top_k, 1, 1000)
    units = [Units(config, layer, options.units) for layer in chosen]
    n_neurons = sum(map(len, units))
    if 2 * n_neurons * (options.top_k + SAMPLE_BINS) > MAX_EXAMPLES:
        raise InputError(
            f"{n_neurons:,} neurons with top_k={options.top_k} exceed the limit of "
            f"{MAX_EXAMPLES:,} examples. Index fewer layers at a time."
        )
    context = window_length(model, options.context)
    reader = CorpusReader(options.corpus, options.documents, options.text, options.max_tokens)
    processes = joined_processes(options.distributed)
    with (
        store.draft() as draft,
        TemporaryDirectory(dir=store.folder, prefix=".draft-") as scratch,
    ):
        # Tokenising comes first, so that a bad file is found before the long part begins.
        windows = (w for w in reader.windows(model, context, options.bos) if len(w.ids) > 1)
        tokens = CorpusTokens(windows, Path(scratch))
        recorded = options.recorded(corpus=reader.names, context=context, layers=chosen)
        manifest = describe("index", model, ", ".join(reader.names), tokens.digest, recorded)
        identity = model.identity()
        manifest |= {
            **identity.manifest_fields(),
            "config": asdict(config),
            "units": options.units,
            "tokens": tokens.n_tokens,
            "bos_id": next(iter(model.tokenizer.prefix(options.bos)), None),
        }
        job = {name: manifest[name] for name in ("dtype", "config", "data_hash", "seed")}
        job = json.loads(json.dumps(job))
        for stored in store.results("index", identity, **job) if options.reuse else []:
            kept = stored.manifest["options"]
            extent = (units_of(stored.manifest), kept["top_k"], kept["layers"])
            if extent == (options.units, options.top_k, chosen):
                log.info("Using the index %s", stored.name)
                return _named(stored.table(), stored)
        key = hashlib.sha256(
            json.dumps([identity.fingerprint, job, options.top_k, chosen, options.units]).encode()
        ).digest()
        processes.check_same(key)
        log.info("Indexing %d tokens in %d windows", tokens.n_tokens, len(tokens.windows))
        name = f".checkpoint-{key.hex()[:16]}-{processes.rank}-of-{processes.size}"
        scan = Scan(model, tokens, units, options.top_k, options.seed, store.folder / name)
        scan.read(tokens.share(processes.rank, processes.size), options.batch_size)
        scan.merge(processes)
        table = pd.DataFrame()
        if processes.rank == 0:
            table = _save_layers(units, scan.statistics, draft)
            table.attrs = manifest
            tokens.save(draft / layout.CORPUS_FILE)
            _save_vocabulary(model, draft)
            earlier = store.results("index", identity, dtype=manifest["dtype"])
            alike = [each for each in earlier if units_of(each.manifest) == options.units]
            _save_values(model, units, draft, alike)
            _named(table, store.publish(draft, table))
        processes.wait()
        scan.checkpoint.remove()
    return table


def _named(table: pd.DataFrame, result: Result) -> pd.DataFrame:
    table.attrs.update(index=result.name, folder=str(result.folder))
    return table


def _save_layers(
    units: list[Units], statistics: dict[int, LayerStatistics], folder: Path
) -> pd.DataFrame:
    summaries = []
    for each in units:
        layer, finished = each.layer, statistics.pop(each.layer)
        safetensors.torch.save_file(finished.arrays(), folder / layout.layer_file(layer))
        columns = {name: values.numpy() for name, values in finished.summary().items()}
        summaries.append(pd.DataFrame({"component": each.names(), "layer": layer, **columns}))
    return pd.concat(summaries, ignore_index=True)


def _save_vocabulary(model: Decoder, folder: Path) -> None:
    """The bytes of every token, so that the index can be read without the model."""
    tokens = list(map(model.tokenizer.vocabulary.bytes_of, range(model.config.vocab_size)))
    arrays = {
        "bytes": np.frombuffer(b"".join(tokens), np.uint8),
        "edges": np.cumsum([0, *map(len, tokens)]),
    }
    safetensors.numpy.save_file(arrays, folder / layout.VOCABULARY_FILE)


@torch.no_grad()
def _save_values(model: Decoder, units: list[Units], folder: Path, earlier: list[Result]) -> None:
    """The tokens that each value promotes and suppresses, which depend on the weights alone."""
    n_tokens = min(layout.N_VALUE_TOKENS, model.config.vocab_size)
    with progress("Projecting values to the vocabulary", len(units)) as advance:
        for each in units:
            name = layout.values_file(each.layer)
            if stored := [r.folder / name for r in earlier if (r.folder / name).exists()]:
                shutil.copyfile(stored[0], folder / name)
                continue
            ids, scores = [], []
            for _, logits in value_logits(model, each.layer, each.group):
                high, promoted = largest(logits, n_tokens)
                low, suppressed = largest(logits.neg_(), n_tokens)
                ids.append(torch.stack([promoted, suppressed], dim=1).int().cpu())
                scores.append(torch.stack([high, -low], dim=1).float().cpu())
            arrays = {"ids": torch.cat(ids), "logits": torch.cat(scores)}
            safetensors.torch.save_file(arrays, folder / name)
            advance(1)
