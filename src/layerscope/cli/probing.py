"""Commands that fit probes and put them to use."""

from typing import Annotated, Any

import typer
from typer import Argument, Option

import layerscope as ls
from layerscope.defaults import TASK_TOKENS

from . import options as o
from .grouping import with_groups

app = typer.Typer()

_DATA, _PROBE = "Data", "Probe"
_DATA_HELP = (
    "A .conllu, .conll or .iob file, or a table. Samples: pos, syntax, entities, coreference, "
    "sentiment, intent, sarcasm. Public: ud-english, ud-chinese, uner, blimp, gap, clinc150, "
    "isarcasm, relations, uci-sentiment."
)
_NOT_PRINTED = ["f1_low", "f1_high", "selectivity_low", "selectivity_high", "majority_f1"]


def _option(panel: str, help: str, default: str | bool = True) -> Any:
    return Option(help=help, show_default=default, rich_help_panel=panel)


@app.command()
@with_groups
def probe(
    *,
    data: Annotated[str, Argument(help=_DATA_HELP)],
    test: Annotated[str | None, _option(_DATA, "Test data.", "a held-out fifth")] = None,
    text: Annotated[str | None, _option(_DATA, "A column's name or number.", "text")] = None,
    label: Annotated[
        str | None, _option(_DATA, "A column, a CoNLL-U feature, arc or arc-label.", "label; upos")
    ] = None,
    span: Annotated[
        list[str] | None, _option(_DATA, "A column of words, or start,end. Twice for a pair.")
    ] = None,
    group: Annotated[str | None, _option(_DATA, "A column whose values stay on one side.")] = None,
    format: Annotated[str | None, _option(_DATA, "table, conllu or conll.", "by content")] = None,
    max_tokens: Annotated[int | None, _option(_DATA, "Take a random sample.", "all")] = None,
    kind: Annotated[str, _option(_PROBE, "logistic, ridge, means or sparse.")] = "logistic",
    site: Annotated[
        str | None,
        _option(
            _PROBE,
            "resid_post, resid_mid, resid_pre, attn_out, mlp_out, neurons or heads.",
            "resid_post",
        ),
    ] = None,
    k: Annotated[int | None, _option(_PROBE, "Neurons in a sparse probe.", "16")] = None,
    control: Annotated[bool, _option(_PROBE, "Fit a control task for word labels.")] = True,
    untrained: Annotated[bool, _option(_PROBE, "Also probe random weights.")] = False,
    layers: o.Layers = None,
    batch_size: o.BatchSize = None,
    seed: o.Seed = 0,
    loading: o.Loading,
    bos: o.Bos = None,
    results: o.Results,
) -> None:
    """Fit a linear probe on each layer, beside its baselines and controls."""
    output = results.output()
    table = ls.probe(
        loading.load(),
        data,
        test=test,
        text=text,
        label=label,
        span=span or (),
        group=group,
        format=format,
        max_tokens=max_tokens,
        kind=kind,
        site=site,
        k=k,
        layers=layers,
        control=control,
        untrained=untrained,
        bos=bos,
        batch_size=batch_size,
        seed=seed,
        workspace=results.workspace,
    )
    output.export(table)
    best_first = table.get("accuracy", table.get("r2")) if site == "heads" else None
    output.show(table.drop(columns=_NOT_PRINTED, errors="ignore"), best_first)


@app.command()
@with_groups
def apply(
    *,
    text: str,
    probe: o.Probe = None,
    layer: o.ProbeLayer = None,
    loading: o.Loading,
    results: o.Results,
) -> None:
    """Read a text token by token with a saved probe."""
    output = results.output(only_reads=True)
    loaded = loading.load()
    output.deliver(
        ls.apply(loaded, text, probe=probe, layer=layer, workspace=results.workspace), loaded
    )


@app.command()
@with_groups
def erase(
    *,
    probe: o.Probe = None,
    layer: o.ProbeLayer = None,
    corpus: Annotated[
        list[str] | None, Option(help="Text to score.", show_default="the probe's test texts")
    ] = None,
    corpus_reading: o.CorpusReading,
    max_tokens: Annotated[int, Option(help="How much text to score.")] = 2048,
    seed: o.Seed = 0,
    loading: o.Loading,
    results: o.Results,
) -> None:
    """Erase what a saved probe reads (LEACE), and compare the loss with erasing at random."""
    output = results.output()
    table = ls.erase(
        loading.load(),
        probe,
        layer=layer,
        corpus=o.file_names(corpus),
        **vars(corpus_reading),
        max_tokens=max_tokens,
        seed=seed,
        workspace=results.workspace,
    )
    output.export(table)
    output.show(table)


@app.command()
@with_groups
def roles(
    *,
    data: Annotated[str, Argument(help="samples, or public.")] = "samples",
    tasks: Annotated[
        str | None, Option(help="Such as syntax,intent.", show_default="all nine")
    ] = None,
    sentiment: Annotated[str | None, Option(help="A table for the sentiment task.")] = None,
    max_tokens: Annotated[int, Option(help="Sampled for each task.")] = TASK_TOKENS,
    seed: o.Seed = 0,
    loading: o.Loading,
    bos: o.Bos = None,
    results: o.Results,
) -> None:
    """Map what each layer holds, from token identity to sarcasm."""
    import pandas as pd

    from layerscope.probes.roles.figure import task_summary

    output = results.output()
    table = ls.roles(
        loading.load(),
        data,
        tasks=tasks,
        sentiment=sentiment,
        max_tokens=max_tokens,
        bos=bos,
        seed=seed,
        workspace=results.workspace,
    )
    output.export(table)
    output.show(task_summary(table))
    if not results.json:
        print("\nThe rise in loss when a layer is removed:")
        output.show(pd.DataFrame(table.attrs["removal"]))
