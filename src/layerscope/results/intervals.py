"""95% intervals."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

Values = Float[np.ndarray, "*item"]


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def minus(self, other: "Estimate") -> "Estimate":
        """The difference of two independent estimates (Newcombe's method)."""
        value = self.value - other.value
        below = math.hypot(self.value - self.low, other.high - other.value)
        above = math.hypot(self.high - self.value, other.value - other.low)
        return Estimate(value, value - below, value + above)

    def negated(self) -> "Estimate":
        return Estimate(-self.value, -self.high, -self.low)

    def text(self, spec: str = ".3f") -> str:
        if math.isnan(self.value):
            return "not measured"
        if math.isnan(self.low) or self.low == self.high:
            return f"{self.value:{spec}}"
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def exactly(value: float) -> Estimate:
    return Estimate(value, value, value)


UNKNOWN = Estimate(math.nan, math.nan, math.nan)


def mean_of(values: ArrayLike, units: ArrayLike | None = None) -> Estimate:
    """The mean of cases, of which those with the same unit need not be independent."""
    values = np.asarray(values)
    if not len(values):
        return UNKNOWN
    clusters = np.arange(len(values))
    if units is not None:
        clusters = np.unique(np.asarray(units), return_inverse=True)[1]
    sums, counts = np.bincount(clusters, values.astype(float)), np.bincount(clusters) * 1.0
    if values.dtype == bool:
        return Estimate(*_share_interval(sums, counts))
    return Estimate(*map(float, ratio_interval(sums, counts)))


def median_of(values: ArrayLike) -> Estimate:
    """The bounds are order statistics, so they assume no distribution."""
    values = np.asarray(values, float)
    if not len(values):
        return UNKNOWN
    reach = min(0.5, 0.98 / math.sqrt(len(values)))
    return Estimate(*map(float, np.quantile(values, [0.5, 0.5 - reach, 0.5 + reach])))


def ratio_interval(
    numerators: Float[np.ndarray, "*item unit"], denominators: Float[np.ndarray, "unit"]
) -> tuple[Values, Values, Values]:
    """A ratio of sums over independent units, with its lower and upper bounds.

    With denominators of 1 this is a mean and Student's interval. One unit gives NaN bounds.
    """
    n_units, total = len(denominators), denominators.sum(dtype=np.float64)
    ratio = np.asarray(numerators.sum(axis=-1, dtype=np.float64) / total)
    margin = np.full_like(ratio, np.nan)
    if n_units > 1:
        deviations = numerators - (ratio[..., None] * denominators).astype(numerators.dtype)
        error = deviations.std(axis=-1, ddof=1) * math.sqrt(n_units) / abs(total)
        margin = student_quantile(n_units - 1) * error
    return ratio, np.asarray(ratio - margin), np.asarray(ratio + margin)


def _share_interval(
    hits: Float[np.ndarray, "unit"], counts: Float[np.ndarray, "unit"]
) -> tuple[float, float, float]:
    """A share of cases that come in clusters, such as words in documents, with its bounds.

    Wilson's interval sets a floor to the width, which would otherwise vanish near 0 and 1.
    """
    share, low, high = map(float, ratio_interval(hits, counts))
    spread = 1.96**2 / float(counts.sum())
    centre = (share + spread / 2) / (1 + spread)
    margin = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    low, high = np.clip([np.minimum(low, centre - margin), np.maximum(high, centre + margin)], 0, 1)
    return share, float(low), float(high)


def student_quantile(freedom: int) -> float:
    from scipy.special import stdtrit  # commands that only read results start sooner without it

    return float(stdtrit(freedom, 0.975))
