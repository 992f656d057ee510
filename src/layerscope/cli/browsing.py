"""Commands for the dashboard and the neuron index."""

from dataclasses import dataclass, replace
from typing import Annotated

import layerscope as ls
from layerscope.models.checkpoints.files import model_name
from layerscope.options.declaring import Flag
from layerscope.options.indexing import IndexOptions, NeuronOptions, SearchOptions
from layerscope.options.shared import Device, Port
from layerscope.options.studies import DemoOptions

from .commands import command
from .flags import Dtype, InWorkspace, Loading, ModelName, Results, Revision

_MATCHES_SHOWN = 10


@dataclass
class _Serving(InWorkspace):
    port: Port = None
    model: Annotated[
        str | None, Flag("The model whose results open first.", shown="the newest")
    ] = None
    revision: Revision = None
    device: Device = None
    dtype: Dtype = None

    def serve(self) -> None:
        name = self.model and model_name(self.model, self.revision)
        ls.dashboard(
            self.workspace, port=self.port, model=name, device=self.device, dtype=self.dtype
        )


@command
def demo(options: DemoOptions, serving: _Serving, loading: Loading) -> None:
    """Fill a workspace from the built-in samples and open the dashboard."""
    from layerscope.dashboards.server import free_port

    if options.dashboard:
        free_port(options.port)  # a port that is taken should be refused before the work
    # The server is another process, and starts once this one has let go of the model.
    ls.demo(loading.load(), **vars(replace(options, dashboard=False)))
    if options.dashboard:
        serving.serve()


@command
def dashboard(serving: _Serving) -> None:
    """Serve a workspace, to this machine only."""
    serving.serve()


@command
def index(options: IndexOptions, loading: Loading, results: Results) -> None:
    """Find every neuron's top examples in a corpus. If interrupted, run it again to resume."""
    output = results.output()
    table = output.run(ls.index, loading.load(), options, distributed=True)
    output.show(table, rank_by=table["maximum"])


@command
def neuron(options: NeuronOptions, model: ModelName, results: Results) -> None:
    """Show what one neuron fires on and promotes, and the neurons most like it, from the index."""
    from .output import print_histogram

    output = results.output(only_reads=True)
    table = output.run(ls.neuron, model.name, options)
    if results.json:
        return
    output.show(table)
    name = table.attrs["data"]
    chosen = {"index": table.attrs["options"]["index"], "workspace": results.workspace}
    stored = ls.open_index(model.name, **chosen)
    output.heading("Its activations:")
    output.show(stored.statistics[stored.statistics["component"] == name])
    print_histogram(stored.histogram(name))
    output.heading("Its value, under the raw projection:")
    output.show(stored.value_tokens(name).head(10))
    output.heading("The neurons most like it:")
    output.show(ls.similar(model.name, name, top=5, **chosen))


@command
def search(options: SearchOptions, model: ModelName, results: Results) -> None:
    """List the neurons that fire on a token, and those that promote or suppress it."""
    output = results.output(only_reads=True)
    table = output.run(ls.search, model.name, options)
    for _, rows in table.groupby("relation", sort=False):
        output.show(rows.head(_MATCHES_SHOWN).assign(found=len(rows)))
        output.gap()
