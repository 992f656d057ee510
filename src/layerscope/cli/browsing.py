"""Commands for the dashboard and the neuron index."""

from typing import Annotated

import typer
from typer import Argument, Option

import layerscope as ls
from layerscope.defaults import DEFAULT_TOP_K
from layerscope.models.checkpoints.files import model_name

from . import options as o
from .grouping import with_groups

app = typer.Typer()

_MATCHES_SHOWN = 10


@app.command()
@with_groups
def demo(
    *,
    dashboard: Annotated[bool, Option(help="Serve the results when they are ready.")] = True,
    port: o.Port = None,
    seed: o.Seed = 0,
    loading: o.Loading,
    workspace: o.Workspace = o.WORKSPACE,
) -> None:
    """Fill a workspace from the built-in samples and open the dashboard."""
    from layerscope.dashboards.server import free_port

    if dashboard:
        free_port(port)  # a port that is taken should be refused before the work
    loaded = loading.load()
    ls.demo(loaded, workspace=workspace, dashboard=False, seed=seed)
    del loaded  # the server is another process, and needs the memory more
    if dashboard:
        ls.dashboard(
            workspace, port=port, model=loading.name, device=loading.device, dtype=loading.dtype
        )


@app.command()
def dashboard(
    port: o.Port = None,
    model: Annotated[
        str | None, Option(help="The model whose results open first.", show_default="the newest")
    ] = None,
    revision: o.Revision = None,
    device: o.Device = None,
    dtype: o.Dtype = "float32",
    workspace: o.Workspace = o.WORKSPACE,
) -> None:
    """Serve a workspace, to this machine only."""
    ls.dashboard(
        workspace,
        port=port,
        model=model and model_name(model, revision),
        device=device,
        dtype=dtype,
    )


@app.command()
@with_groups
def index(
    *,
    corpus: Annotated[list[str], Argument(help="Text files, folders of them, or tables.")],
    top_k: Annotated[int, Option(help="Examples kept for each neuron.")] = DEFAULT_TOP_K,
    context: o.Context = None,
    layers: o.Layers = None,
    corpus_reading: o.CorpusReading,
    max_tokens: o.MaxTokens = None,
    batch_size: o.BatchSize = None,
    seed: o.Seed = 0,
    loading: o.Loading,
    bos: o.Bos = None,
    results: o.Results,
) -> None:
    """Find every neuron's top examples in a corpus. If interrupted, run it again to resume."""
    output = results.output()
    table = ls.index(
        loading.load(),
        o.file_names(corpus) or [],
        top_k=top_k,
        context=context,
        layers=layers,
        **vars(corpus_reading),
        max_tokens=max_tokens,
        bos=bos,
        batch_size=batch_size,
        seed=seed,
        distributed=True,
        workspace=results.workspace,
    )
    if len(table):  # under torchrun, only the first process has the result
        output.export(table)
        output.show(table, rank_by=table["maximum"])


@app.command()
@with_groups
def neuron(
    *,
    component: Annotated[str, Argument(help="Such as L10N2601.")],
    examples: Annotated[str, Option(help="top, negative, or a sample of its range.")] = "top",
    index: o.Index = None,
    model: o.ModelName,
    results: o.Results,
) -> None:
    """Show what one neuron fires on and promotes, and the neurons most like it, from the index."""
    from .output import print_histogram, print_table

    output, name = results.output(only_reads=True), model.name
    table = ls.neuron(name, component, examples=examples, index=index, workspace=results.workspace)
    output.deliver(table)
    if not results.json:
        chosen = {"index": table.attrs["options"]["index"], "workspace": results.workspace}
        stored = ls.open_index(name, **chosen)
        print("\nIts activations:")
        print_table(stored.statistics[stored.statistics["component"] == table.attrs["data"]])
        print_histogram(stored.histogram(component))
        print("\nIts value, under the raw projection:")
        print_table(stored.value_tokens(component).head(10))
        print("\nThe neurons most like it:")
        print_table(ls.similar(name, component, top=5, **chosen))


@app.command()
@with_groups
def search(
    *,
    query: Annotated[str, Argument(help="A token or a word, such as coffee.")],
    exact: Annotated[bool, Option("--exact", help="Heed letter case and spaces.")] = False,
    index: o.Index = None,
    model: o.ModelName,
    results: o.Results,
) -> None:
    """List the neurons that fire on a token, and those that promote or suppress it."""
    output, name = results.output(only_reads=True), model.name
    table = ls.search(name, query, exact=exact, index=index, workspace=results.workspace)
    output.store(table)
    for _, rows in [] if results.json else table.groupby("relation", sort=False):
        output.show(rows.head(_MATCHES_SHOWN).assign(found=len(rows)))
        print()
