"""From an estimate and a bar that was fixed in advance to a verdict."""

import math
from typing import NamedTuple

from .intervals import Estimate

SUPPORTED, NOT_SUPPORTED = "supported", "not supported"
INCONCLUSIVE, NOT_APPLICABLE = "inconclusive", "not applicable"


class Finding(NamedTuple):
    claim: str
    verdict: str
    evidence: str


def above(estimate: Estimate, bar: float) -> str:
    """The whole 95% interval must lie on one side of the bar."""
    if estimate.low > bar:
        return SUPPORTED
    return NOT_SUPPORTED if estimate.high <= bar else INCONCLUSIVE


def judged(claim: str, what: str, estimate: Estimate, bar: float, spec: str) -> Finding:
    """The claim holds if the estimate is above the bar."""
    if math.isnan(estimate.value):
        return Finding(claim, NOT_APPLICABLE, "These layers and this text give nothing to measure.")
    evidence = f"{what}: {estimate.text(spec)}, where the bar is {bar:{spec}}."
    return Finding(claim, above(estimate, bar), evidence)


def all_of(*verdicts: str) -> str:
    """One part that fails refutes the whole."""
    order = (NOT_SUPPORTED, INCONCLUSIVE, SUPPORTED)
    return next((verdict for verdict in order if verdict in verdicts), NOT_APPLICABLE)
