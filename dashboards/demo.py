"""`demo`: the three main jobs on the built-in samples, and then the dashboard."""

import logging
from collections.abc import Callable
from functools import partial

from layerscope.data.labelled.passages import SAMPLES
from layerscope.lens.causal.ablation import ablate
from layerscope.lens.entry import experiment
from layerscope.lens.index.building import index
from layerscope.models.decoder import Decoder
from layerscope.options.declaring import with_options
from layerscope.options.studies import DemoOptions
from layerscope.probes.linear.probing import probe
from layerscope.results.workspace import Workspace, dtype_name

from . import server

log = logging.getLogger(__name__)


@experiment
@with_options(DemoOptions)
def demo(model: Decoder, options: DemoOptions) -> None:
    """Steps whose results the workspace already holds, for these weights, are not run again."""
    store, corpus = Workspace(options.workspace), str(SAMPLES / "corpus")
    store.check_writable()
    dtype = dtype_name(model)
    done = {
        (each.manifest["kind"], each.manifest["data"])
        for each in store.results(of=model.identity(), dtype=dtype, seed=options.seed)
        if _is_whole_default(each.manifest["options"], model.config.n_layers)
        and not each.standing_edits
    }
    steps: list[tuple[str, str, str, Callable[..., object]]] = [
        ("Indexing neurons on the sample corpus", "index", corpus, partial(index, model)),
        ("Probing for part of speech", "probe", "pos", partial(probe, model)),
        ("Probing for sentiment", "probe", "sentiment", partial(probe, model)),
        (
            "Ablating every head on the IOI task",
            "ablate",
            "ioi",
            partial(ablate, model, "heads", rows=8),
        ),
    ]
    for number, (title, kind, data, step) in enumerate(steps, 1):
        is_done = (kind, data) in done
        log.info("[%d/%d] %s%s", number, len(steps), title, ": already done" if is_done else "")
        if not is_done:
            step(data, seed=options.seed, workspace=options.workspace)
    if options.dashboard:
        server.dashboard(
            options.workspace,
            port=options.port,
            model=model.name,
            device=",".join(map(str, model.devices)),
            dtype=dtype,
        )


def _is_whole_default(options: dict[str, object], n_layers: int) -> bool:
    """A user's narrower run on a sample does not stand in for the demo's."""
    all_layers = options.get("layers") in (None, list(range(n_layers)))
    narrowed = options.get("top") or options.get("together")
    return all_layers and not narrowed and options.get("components", ["heads"]) == ["heads"]
