"""95% intervals."""

import math

import numpy as np
from jaxtyping import Float

Values = Float[np.ndarray, "*item"]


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
        margin = _student_quantile(n_units - 1) * error
    return ratio, np.asarray(ratio - margin), np.asarray(ratio + margin)


def share_interval(
    hits: Float[np.ndarray, "unit"], counts: Float[np.ndarray, "unit"]
) -> tuple[float, float, float]:
    """A share of cases that come in clusters, such as words in documents, with its bounds.

    Wilson's interval sets a floor to the width, which would otherwise vanish near 0 and 1.
    """
    share, low, high = map(float, ratio_interval(hits, counts))
    spread = 1.96**2 / float(counts.sum())
    centre = (share + spread / 2) / (1 + spread)
    margin = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    low, high = np.fmin(low, centre - margin), np.fmax(high, centre + margin)
    return share, max(0.0, float(low)), min(1.0, float(high))


def _student_quantile(freedom: int) -> float:
    """With t = sqrt(freedom) tan(angle), the angle's density is a power of its cosine."""
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 4001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
