"""Commands that read a model without changing it."""

from typing import Annotated

import typer
from typer import Argument, Option

import layerscope as ls

from . import options as o
from .grouping import with_groups

app = typer.Typer()


@app.command()
@with_groups
def lens(
    *,
    prompt: str,
    position: Annotated[int, Option(help="The token to predict from.")] = -1,
    top_k: Annotated[int, Option(help="Tokens shown for each layer.")] = 1,
    all_positions: Annotated[bool, Option("--all-positions", help="Read every token.")] = False,
    layers: o.Layers = None,
    zero: o.Zero = None,
    loading: o.Loading,
    bos: o.Bos = None,
    results: o.Results,
) -> None:
    """Show the prediction after each layer."""
    output = results.output()
    loaded = loading.load()
    table = ls.logit_lens(
        loaded,
        prompt,
        position=None if all_positions else position,
        top_k=top_k,
        layers=layers,
        edits=[ls.zero(name) for name in zero or ()],
        bos=bos,
    )
    output.deliver(table, loaded)


@app.command()
@with_groups
def attention(
    *,
    prompt: str,
    head: Annotated[str | None, Option(help="Such as L9H9.", show_default="all")] = None,
    position: Annotated[
        int | None, Option(help="The token that looks.", show_default="last; all for one head")
    ] = None,
    zero: o.Zero = None,
    loading: o.Loading,
    bos: o.Bos = None,
    results: o.Results,
) -> None:
    """Show where heads look."""
    output = results.output()
    loaded = loading.load()
    edits = [ls.zero(name) for name in zero or ()]
    table = ls.attention(loaded, prompt, head=head, position=position, edits=edits, bos=bos)
    output.deliver(table, loaded, rank_by=table["weight"] * (table["key"] > 0))


@app.command()
@with_groups
def info(
    *,
    loading: o.Loading,
    results: o.Results,
) -> None:
    """Show the architecture, the sites and the parameter ledger. Downloads no weights."""
    from .output import print_table

    output = results.output()
    table = ls.info(loading.load_without_weights())
    for section, rows in [] if results.json else table.groupby("section", sort=False):
        headings = {"name": section, "parameters": "count"}
        print_table(rows.drop(columns="section").rename(columns=headings))
        print()
    output.store(table)


@app.command()
@with_groups
def tokens(
    *,
    text: str,
    loading: o.Loading,
    bos: o.Bos = None,
    results: o.Results,
) -> None:
    """Show a text's tokens and their ids. Downloads no weights."""
    output = results.output()
    output.deliver(ls.tokens(loading.load_without_weights(), text, bos=bos))


@app.command()
@with_groups
def attribute(
    *,
    by: Annotated[str, Argument(help="layers, heads or neurons.")],
    task: o.Task,
    reading: o.TaskReading,
    seed: o.Seed = 0,
    loading: o.Loading,
    bos: o.Bos = None,
    results: o.Results,
) -> None:
    """Split the answer's logit into each component's direct share."""
    output = results.output()
    loaded = loading.load()
    table = ls.attribute(
        loaded,
        by,
        task,
        **vars(reading),
        bos=bos,
        seed=seed,
    )
    output.deliver(table, loaded, rank_by=table["effect"].abs())


@app.command()
@with_groups
def heads(
    *,
    length: Annotated[
        int | None, Option(help="Random tokens before the repeat.", show_default="100")
    ] = None,
    samples: Annotated[int, Option(help="Random sequences.")] = 2,
    seed: o.Seed = 0,
    loading: o.Loading,
    bos: o.Bos = None,
    results: o.Results,
) -> None:
    """Score every head as a previous-token, duplicate-token, induction or sink head."""
    output = results.output()
    loaded = loading.load()
    table = ls.heads(loaded, length=length, samples=samples, bos=bos, seed=seed)
    # The leaders of each kind, and not only the many sinks.
    places = table.drop(columns="component").rank(ascending=False).min(axis="columns")
    output.deliver(table, loaded, rank_by=-places)
