"""Commands that edit activations and measure the effect."""

import logging
from typing import Annotated

import typer
from typer import Argument, Option

import layerscope as ls
from layerscope.defaults import DEFAULT_CONFIRMED

from . import options as o
from .grouping import with_groups

log = logging.getLogger(__name__)
app = typer.Typer()

Components = Annotated[
    list[str],
    Argument(
        help="heads, neurons, experts, layers, attention, mlps, resid, or names such as L9H9."
    ),
]


@app.command()
@with_groups
def ablate(
    *,
    components: Components,
    task: Annotated[str | None, Option(help=o.TASK_HELP, rich_help_panel="Task")] = None,
    corpus: Annotated[
        list[str] | None,
        Option(help="Score the loss on this corpus instead.", rich_help_panel="Task"),
    ] = None,
    mode: Annotated[str, Option(help="zero, mean or resample.")] = "zero",
    positions: o.Positions = "all",
    layers: o.Layers = None,
    top: o.Top = None,
    together: Annotated[
        bool, Option("--together", help="Ablate them all at once, beside random sets.")
    ] = False,
    confirm: Annotated[
        int, Option(help="Measure so many of the strongest zero ablations again with the mean.")
    ] = DEFAULT_CONFIRMED,
    metric: Annotated[str, Option(help="task, kl, or loss (with --corpus).")] = "task",
    reference: Annotated[
        list[str] | None, Option(help="A corpus for the mean.", show_default="the prompts")
    ] = None,
    donor: Annotated[
        str | None,
        Option(help="Resample from: corrupted or other.", show_default="corrupted, if given"),
    ] = None,
    reading: o.PairedTaskReading,
    context: o.Context = None,
    corpus_reading: o.CorpusReading,
    seed: o.Seed = 0,
    memory_gb: o.Memory = None,
    loading: o.Loading,
    bos: o.Bos = None,
    results: o.Results,
) -> None:
    """Ablate each component in turn. The effect is ablated minus baseline.

    For one prompt, give no --task, and write the texts after --prompt, --answer and --foil.
    """
    import pandas as pd

    from .output import print_table

    output = results.output()
    loaded = loading.load()
    table = ls.ablate(
        loaded,
        components,
        task,
        corpus=o.file_names(corpus),
        mode=mode,
        positions=positions,
        layers=layers,
        top=top,
        together=together,
        confirm=confirm,
        metric=metric,
        reference=o.file_names(reference),
        donor=donor,
        **vars(reading),
        context=context,
        **vars(corpus_reading),
        bos=bos,
        seed=seed,
        memory_gb=memory_gb,
    )
    output.deliver(table, loaded, rank_by=table["effect"].abs())
    if metric == "task" and not corpus and not results.json:
        log.info("A negative effect means that the answer needs the component.")
    if together and not results.json:
        print("\nRemoving them one after another, beside random sets of each size:")
        print_table(pd.DataFrame(table["curve"][0]))


@app.command()
@with_groups
def patch(
    *,
    components: Components,
    task: o.Task,
    direction: Annotated[
        str, Option(help="restore: clean into corrupted. corrupt: corrupted into clean.")
    ] = "restore",
    positions: o.Positions = "all",
    by_position: Annotated[bool, Option("--by-position", help="One position at a time.")] = False,
    to: Annotated[
        str | None, Option(help="Patch only the path to logits, or to an input such as L8H6.v.")
    ] = None,
    layers: o.Layers = None,
    top: o.Top = None,
    reading: o.PairedTaskReading,
    seed: o.Seed = 0,
    memory_gb: o.Memory = None,
    loading: o.Loading,
    bos: o.Bos = None,
    results: o.Results,
) -> None:
    """Patch activations. The effect is 0 at the corrupted run's score and 1 at the clean run's."""
    output = results.output()
    loaded = loading.load()
    table = ls.patch(
        loaded,
        components,
        task,
        direction=direction,
        positions=positions,
        by_position=by_position,
        to=to,
        layers=layers,
        top=top,
        **vars(reading),
        bos=bos,
        seed=seed,
        memory_gb=memory_gb,
    )
    output.deliver(table, loaded, rank_by=(table["effect"] - int(direction == "corrupt")).abs())


@app.command()
@with_groups
def trace(
    *,
    prompt: str,
    subject: Annotated[str, Option(help="The words of the prompt that get noise.")],
    answer: Annotated[str, Option(help="What should follow the prompt.")],
    noise: Annotated[float, Option(help="In standard deviations of the embeddings.")] = 3.0,
    samples: Annotated[int, Option(help="Draws of noise.")] = 10,
    window: Annotated[
        int | None,
        Option(help="Attention or FFN layers restored at once.", show_default="a fifth of all"),
    ] = None,
    exact_answers: o.ExactAnswers = False,
    seed: o.Seed = 0,
    memory_gb: o.Memory = None,
    loading: o.Loading,
    bos: o.Bos = None,
    results: o.Results,
) -> None:
    """Trace a fact: blur its subject, and see which restored state brings the answer back."""
    output = results.output()
    loaded = loading.load()
    table = ls.trace(
        loaded,
        prompt,
        subject=subject,
        answer=answer,
        noise=noise,
        samples=samples,
        window=window,
        exact_answers=exact_answers,
        bos=bos,
        seed=seed,
        memory_gb=memory_gb,
    )
    output.deliver(table, loaded, rank_by=table["effect"].abs())
