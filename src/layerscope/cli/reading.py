"""Commands that read a model without changing it."""

from typing import Annotated

import typer
from typer import Argument, Option

import layerscope as ls

from . import options as o

app = typer.Typer()


@app.command()
def lens(
    prompt: str,
    position: Annotated[int, Option(help="The token to predict from.")] = -1,
    top_k: Annotated[int, Option(help="Tokens shown for each layer.")] = 1,
    all_positions: Annotated[bool, Option("--all-positions", help="Read every token.")] = False,
    layers: o.Layers = None,
    zero: o.Zero = None,
    model: o.Model = o.MODEL,
    revision: o.Revision = None,
    device: o.Device = None,
    dtype: o.Dtype = "float32",
    bos: o.Bos = None,
    workspace: o.Workspace = o.WORKSPACE,
    out: o.Out = None,
    json: o.Json = False,
) -> None:
    """Show the prediction after each layer."""
    from .output import Output

    output = Output(workspace, out, json)
    loaded = ls.load(model, revision=revision, device=device, dtype=dtype)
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
def attention(
    prompt: str,
    head: Annotated[str | None, Option(help="Such as L9H9.", show_default="all")] = None,
    position: Annotated[
        int | None, Option(help="The token that looks.", show_default="last; all for one head")
    ] = None,
    zero: o.Zero = None,
    model: o.Model = o.MODEL,
    revision: o.Revision = None,
    device: o.Device = None,
    dtype: o.Dtype = "float32",
    bos: o.Bos = None,
    workspace: o.Workspace = o.WORKSPACE,
    out: o.Out = None,
    json: o.Json = False,
) -> None:
    """Show where heads look."""
    from .output import Output

    output = Output(workspace, out, json)
    loaded = ls.load(model, revision=revision, device=device, dtype=dtype)
    edits = [ls.zero(name) for name in zero or ()]
    table = ls.attention(loaded, prompt, head=head, position=position, edits=edits, bos=bos)
    output.deliver(table, loaded, rank_by=table["weight"] * (table["key"] > 0))


def _without_weights(
    model: str, revision: str | None, device: str | None, dtype: str
) -> "ls.Decoder":
    from layerscope.models.checkpoints.loading import pick_device

    pick_device(device)
    return ls.load(model, revision=revision, device="meta", dtype=dtype)


@app.command()
def info(
    model: o.Model = o.MODEL,
    revision: o.Revision = None,
    device: o.Device = None,
    dtype: o.Dtype = "float32",
    workspace: o.Workspace = o.WORKSPACE,
    out: o.Out = None,
    json: o.Json = False,
) -> None:
    """Show the architecture, the sites and the parameter ledger. Downloads no weights."""
    from .output import Output, print_table

    output = Output(workspace, out, json)
    table = ls.info(_without_weights(model, revision, device, dtype))
    for section, rows in [] if json else table.groupby("section", sort=False):
        headings = {"name": section, "parameters": "count"}
        print_table(rows.drop(columns="section").rename(columns=headings))
        print()
    output.store(table)


@app.command()
def tokens(
    text: str,
    model: o.Model = o.MODEL,
    revision: o.Revision = None,
    device: o.Device = None,
    dtype: o.Dtype = "float32",
    bos: o.Bos = None,
    workspace: o.Workspace = o.WORKSPACE,
    out: o.Out = None,
    json: o.Json = False,
) -> None:
    """Show a text's tokens and their ids. Downloads no weights."""
    from .output import Output

    output = Output(workspace, out, json)
    output.deliver(ls.tokens(_without_weights(model, revision, device, dtype), text, bos=bos))


@app.command()
def attribute(
    by: Annotated[str, Argument(help="layers, heads or neurons.")],
    task: o.Task,
    prompt: o.PromptColumn = "prompt",
    answer: o.AnswerColumn = "answer",
    foil: o.FoilColumn = None,
    exact_answers: o.ExactAnswers = False,
    rows: o.Rows = None,
    seed: o.Seed = 0,
    model: o.Model = o.MODEL,
    revision: o.Revision = None,
    device: o.Device = None,
    dtype: o.Dtype = "float32",
    bos: o.Bos = None,
    workspace: o.Workspace = o.WORKSPACE,
    out: o.Out = None,
    json: o.Json = False,
) -> None:
    """Split the answer's logit into each component's direct share."""
    from .output import Output

    output = Output(workspace, out, json)
    loaded = ls.load(model, revision=revision, device=device, dtype=dtype)
    table = ls.attribute(
        loaded,
        by,
        task,
        prompt=prompt,
        answer=answer,
        foil=foil,
        exact_answers=exact_answers,
        rows=rows,
        bos=bos,
        seed=seed,
    )
    output.deliver(table, loaded, rank_by=table["effect"].abs())


@app.command()
def heads(
    length: Annotated[
        int | None, Option(help="Random tokens before the repeat.", show_default="100")
    ] = None,
    samples: Annotated[int, Option(help="Random sequences.")] = 2,
    seed: o.Seed = 0,
    model: o.Model = o.MODEL,
    revision: o.Revision = None,
    device: o.Device = None,
    dtype: o.Dtype = "float32",
    bos: o.Bos = None,
    workspace: o.Workspace = o.WORKSPACE,
    out: o.Out = None,
    json: o.Json = False,
) -> None:
    """Score every head as a previous-token, duplicate-token, induction or sink head."""
    from .output import Output

    output = Output(workspace, out, json)
    loaded = ls.load(model, revision=revision, device=device, dtype=dtype)
    table = ls.heads(loaded, length=length, samples=samples, bos=bos, seed=seed)
    # The leaders of each kind, and not only the many sinks.
    places = table.drop(columns="component").rank(ascending=False).min(axis="columns")
    output.deliver(table, loaded, rank_by=-places)
