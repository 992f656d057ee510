"""Commands that run a whole study and say what held."""

from typing import Annotated

import typer
from typer import Argument, Option

import layerscope as ls

from . import options as o

app = typer.Typer()

_MEMORY_SHOWN = {
    "same_last_token": "same_token",
    "same_topic_only": "same_topic",
    "agreement": "agreement",
    "active": "active",
    "refinement": "refinement",
    "ablation_drop": "ablation",
}


@app.command()
def memory(
    corpus: Annotated[
        list[str] | None, Argument(help="The text of triggers.", show_default="the newest index")
    ] = None,
    test: Annotated[
        list[str] | None, Option(help="Held-out text.", show_default="the built-in samples")
    ] = None,
    index: o.Index = None,
    prompt: Annotated[
        str | None, Option(help="Only list this prompt's dominant sub-updates.")
    ] = None,
    position: Annotated[int, Option(help="With --prompt: the token to read.")] = -1,
    top: Annotated[int, Option(help="With --prompt: sub-updates in each layer.")] = 10,
    zero: o.Zero = None,
    layers: o.Layers = None,
    max_tokens: o.MaxTokens = None,
    documents: o.Documents = "paragraphs",
    text: o.TextColumn = "text",
    test_tokens: Annotated[int, Option(help="How much held-out text to sample.")] = 8192,
    keys: Annotated[int, Option(help="Neurons in each layer for the token-removal test.")] = 16,
    seed: o.Seed = 0,
    model: o.Model = o.MODEL,
    revision: o.Revision = None,
    untrained: o.Untrained = False,
    device: o.Device = None,
    dtype: o.Dtype = "float32",
    workspace: o.Workspace = o.WORKSPACE,
    out: o.Out = None,
    json: o.Json = False,
) -> None:
    """Test whether the FFNs are key-value memories (Geva et al. 2021 and 2022)."""
    from .output import Output, print_findings

    output = Output(workspace, out, json)
    loaded = ls.load(model, revision=revision, device=device, dtype=dtype)
    loaded = loaded.untrained(seed) if untrained else loaded
    if prompt is not None:
        edits = [ls.zero(name) for name in zero or ()]
        table = ls.sub_updates(
            loaded, prompt, position=position, top=top, layers=layers, edits=edits
        )
        output.deliver(table, loaded)
        return
    table = ls.memory(
        loaded,
        corpus or None,
        test=test or None,
        index=index,
        layers=layers,
        max_tokens=max_tokens,
        documents=documents,
        text=text,
        test_tokens=test_tokens,
        keys=keys,
        seed=seed,
        workspace=workspace,
    )
    output.export(table)
    by_layer = table.pivot_table(index="layer", columns="measure", values="value")
    output.show(
        by_layer.reindex(columns=list(_MEMORY_SHOWN)).rename(columns=_MEMORY_SHOWN).reset_index()
    )
    print_findings([] if json else table.attrs["findings"])
