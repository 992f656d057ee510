"""Commands that fit probes and put them to use."""

import layerscope as ls
from layerscope.options.probing import ApplyOptions, EraseOptions, ProbeOptions

from .commands import command
from .flags import Loading, Results

_NOT_PRINTED = ["f1_low", "f1_high", "selectivity_low", "selectivity_high", "majority_f1"]


@command
def probe(options: ProbeOptions, loading: Loading, results: Results) -> None:
    """Fit a linear probe on each layer, beside its baselines and controls."""
    output = results.output()
    table = output.run(ls.probe, loading.load(), options)
    best_first = table.get("accuracy", table.get("r2")) if options.site == "heads" else None
    output.show(table.drop(columns=_NOT_PRINTED, errors="ignore"), best_first)


@command
def apply(options: ApplyOptions, loading: Loading, results: Results) -> None:
    """Read a text token by token with a saved probe."""
    output = results.output(only_reads=True)
    output.show(output.run(ls.apply, loading.load(), options))


@command
def erase(options: EraseOptions, loading: Loading, results: Results) -> None:
    """Erase what a saved probe reads (LEACE), and compare the loss with erasing at random."""
    output = results.output()
    output.show(output.run(ls.erase, loading.load(), options))
