"""`roles`: a battery of probes from surface to meaning, and where each task emerges."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float

from layerscope.data.labelled.named import sentiment_files
from layerscope.data.labelled.passages import Label, Labelled
from layerscope.data.labelled.reading import Reading, sampled
from layerscope.data.tables import Table, source_name
from layerscope.lens.causal.ablation import ablate
from layerscope.lens.entry import experiment
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError, check_choice
from layerscope.options.declaring import with_options
from layerscope.options.studies import RolesOptions
from layerscope.probes.linear.collecting import Placement
from layerscope.probes.linear.layerwise import Method, fit_layers
from layerscope.probes.linear.probing import score_table, scratch_in
from layerscope.probes.linear.scores import Bootstrap, percentiles
from layerscope.probes.linear.splits import Problem
from layerscope.results import report
from layerscope.results.workspace import describe, finish

from .figure import READING, role_figure

log = logging.getLogger(__name__)

# Each task's built-in sample and public set, from surface to meaning.
TASKS = {
    "token": ("pos", "ud-english"),
    "position": ("pos", "ud-english"),
    "part-of-speech": ("pos", "ud-english"),
    "syntax": ("syntax", "ud-english"),
    "entities": ("entities", "uner"),
    "coreference": ("coreference", "gap"),
    "sentiment": ("sentiment", "uci-sentiment"),
    "intent": ("intent", "clinc150"),
    "sarcasm": ("sarcasm", "isarcasm"),
}
EMERGED = 0.9  # of the peak gain over the embeddings
_COMMON_WORDS, _SENTENCES_FOR_LOSS = 50, 32


@experiment
@with_options(RolesOptions)
def roles(model: Decoder, options: RolesOptions) -> pd.DataFrame:
    """Probe every layer for every task, on the built-in `samples` or the `public` sets.

    A row has a task's macro-F1 at a layer, with the task's `peak` and where it `emerges`.
    `sentiment` is a table for that task, and `max_tokens` bounds each task's data.
    `attrs["removal"]` has the rise in loss when each attention or FFN layer is removed.
    """
    check_choice("data", options.data, ("samples", "public"))
    names = (
        options.tasks.replace(",", " ").split()
        if isinstance(options.tasks, str)
        else list(options.tasks or TASKS)
    )
    for name in names:
        check_choice("task", name, TASKS)
    sources: dict[str, Table] = {n: TASKS[n][options.data == "public"] for n in TASKS if n in names}
    if "sentiment" in sources and options.sentiment is not None:
        sources["sentiment"] = options.sentiment
    elif options.data == "public" and options.tasks is None and not sentiment_files():
        log.warning("Sentiment is left out: it has no download. Give a file with `--sentiment`.")
        del sources["sentiment"]
    if not sources:
        raise InputError(f"Name a task: {', '.join(TASKS)}.")
    sets = [
        sampled(each, model.tokenizer, options.max_tokens, options.seed) for each in _read(sources)
    ]
    placement = Placement(model, sets, options.bos)
    problems = [Problem(each, placement, False, options.seed) for each in sets]
    method = Method(with_control=False, with_eraser=False)
    fits = fit_layers(model, placement, problems, method, scratch=scratch_in(options.workspace))

    parts = []
    for task, problem, own in zip(sources, problems, fits, strict=True):
        bootstrap = Bootstrap(problem.truth, problem.clusters, options.seed)
        depths = depth_summary(np.stack([bootstrap.macro_f1(fit.predicted) for fit in own]))
        scores = score_table(model, problem, own, options.seed)
        parts.append(scores.assign(task=task, data=problem.data.name, **depths))
    table = pd.concat(parts, ignore_index=True)
    table = table[["task", *table.columns.drop("task")]]

    texts = list(dict.fromkeys(passage.text for passage in sets[0].passages))
    corpus = pd.DataFrame({"text": texts}).sample(frac=1, random_state=options.seed % 2**32)
    removal = ablate(
        model, "layers", corpus=corpus, rows=_SENTENCES_FOR_LOSS, confirm=0, bos=options.bos
    )
    sentiment_name = None if options.sentiment is None else source_name(options.sentiment)
    recorded = options.recorded(tasks=list(sources), sentiment=sentiment_name)
    manifest = describe("roles", model, options.data, [each.items for each in sets], recorded)
    manifest["removal"] = removal[["component", "baseline", "effect", "low", "high"]].to_dict(
        "records"
    )
    finish(table, manifest, model, options.workspace, partial(_write_figure, table))
    if options.workspace is not None:
        log.info("The figure is in %s", Path(table.attrs["folder"], report.REPORT_FILE))
    return table


def depth_summary(scores: Float[np.ndarray, "depth draw"]) -> dict[str, float]:
    """Depths are layers, with -1 for the embeddings. Draw 0 is the test set itself.

    The peak is the best of many layers, so its gain is judged against the largest that resampling
    alone gives to any of them. A task whose gain is not significant emerges nowhere.
    """
    gains = scores - scores[0]
    best, noise = gains.max(axis=0), (gains[:, 1:] - gains[:, :1]).max(axis=0)
    is_significant = len(noise) > 0 and best[0] > np.quantile(noise, 0.95)
    emerges = np.where(
        (best > 0) & is_significant, (gains >= EMERGED * best).argmax(axis=0) - 1, np.nan
    )
    summary = {"gain": float(best[0])}
    for name, draws in (("peak", scores.argmax(axis=0) - 1.0), ("emerges", emerges)):
        summary |= zip((name, f"{name}_low", f"{name}_high"), percentiles(draws), strict=True)
    return summary


def _read(sources: dict[str, Table]) -> Iterator[Labelled]:
    """The first three tasks label the same words, which are read once."""
    words = None
    for task, source in sources.items():
        if task in ("token", "position", "part-of-speech"):
            words = Reading().labelled(source) if words is None else words
            yield _labelled_for(task, words)
        else:
            yield Reading(label="deprel" if task == "syntax" else None).labelled(source)


def _labelled_for(task: str, data: Labelled) -> Labelled:
    if task == "token":
        counts = Counter(data.words(item)[0] for item in data.items)
        common = {word for word, _ in counts.most_common(_COMMON_WORDS)}
        return _relabelled(data, lambda word, _: word if word in common else None)
    if task == "position":
        return _relabelled(data, lambda _, before: f"from word {2 ** before.bit_length() // 2}")
    return data


def _relabelled(data: Labelled, name_of: Callable[[str, int], str | None]) -> Labelled:
    """Labels made from each word and the number of words before it."""
    passages = []
    for passage in data.passages:
        spans = [label.spans for label in passage.labels]
        names = [name_of(passage.text[slice(*span[0])], n) for n, span in enumerate(spans)]
        labels = [Label(span, name) for span, name in zip(spans, names, strict=True) if name]
        passages.append(passage._replace(labels=labels))
    return replace(data, passages=passages)


def _write_figure(table: pd.DataFrame, folder: Path) -> None:
    drawing = report.svg(role_figure(table))
    (folder / "roles.svg").write_text(drawing, encoding="utf-8")
    title = f"The roles of the layers of {table.attrs['model']}"
    report.write_report(folder / report.REPORT_FILE, title, [report.paragraph(READING), drawing])
