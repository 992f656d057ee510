"""Commands that edit activations and measure the effect."""

import logging

import layerscope as ls
from layerscope.options.causal import AblateOptions, PatchOptions, TraceOptions

from .commands import command
from .flags import Loading, Results, SwitchedOff

log = logging.getLogger(__name__)


@command
def ablate(options: AblateOptions, off: SwitchedOff, loading: Loading, results: Results) -> None:
    """Ablate each component in turn. The effect is ablated minus baseline.

    For one prompt, give no --task, and write the texts after --prompt, --answer and --foil.
    """
    import pandas as pd

    output = results.output()
    table = output.run(ls.ablate, loading.load(), options, edits=off.edits(), distributed=True)
    output.show(table, rank_by=table["effect"].abs())
    if options.metric == "task" and not options.corpus and not results.json:
        log.info("A negative effect means that the answer needs the component.")
    if options.together:
        output.heading("Removing them one after another, beside random sets of each size:")
        output.show(pd.DataFrame(table["curve"][0]))


@command
def patch(options: PatchOptions, off: SwitchedOff, loading: Loading, results: Results) -> None:
    """Patch activations. The effect is 0 at the corrupted run's score and 1 at the clean run's."""
    output = results.output()
    table = output.run(ls.patch, loading.load(), options, edits=off.edits(), distributed=True)
    unchanged = 1 if options.direction == "corrupt" else 0
    output.show(table, rank_by=(table["effect"] - unchanged).abs())


@command
def trace(options: TraceOptions, loading: Loading, results: Results) -> None:
    """Trace a fact: blur its subject, and see which restored state brings the answer back."""
    output = results.output()
    table = output.run(ls.trace, loading.load(), options)
    output.show(table, rank_by=table["effect"].abs())
