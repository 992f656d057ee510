"""Commands that read a model without changing it."""

from typing import Annotated

import typer
from typer import Argument, Option

import layerscope as ls

from . import options as o

app = typer.Typer()


@app.command()
def probe(
    data: Annotated[str, Argument(help="A .conllu file, a table, or the sample pos or sentiment.")],
    test: Annotated[str | None, Option(help="Test data.", show_default="a held-out fifth")] = None,
    text: o.TextColumn = "text",
    label: Annotated[
        str | None,
        Option(help="A column, or a CoNLL-U feature.", show_default="label; upos in CoNLL-U"),
    ] = None,
    layers: o.Layers = None,
    batch_size: o.BatchSize = None,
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
    """Fit a linear probe on each layer."""
    from .output import Output

    output = Output(workspace, out, json)
    loaded = ls.load(model, revision=revision, device=device, dtype=dtype)
    table = ls.probe(
        loaded,
        data,
        test=test,
        text=text,
        label=label,
        layers=layers,
        bos=bos,
        batch_size=batch_size,
        seed=seed,
    )
    output.deliver(table, loaded)


@app.command()
def lens(
    prompt: str,
    position: Annotated[int, Option(help="The token to predict from.")] = -1,
    top_k: Annotated[int, Option(help="Tokens shown for each layer.")] = 1,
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
    output.deliver(ls.logit_lens(loaded, prompt, position=position, top_k=top_k, bos=bos), loaded)
