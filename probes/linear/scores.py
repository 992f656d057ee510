"""Scores on a problem's test items, with intervals that treat its groups as the units."""

import numpy as np
from jaxtyping import Float, Int, Shaped

from layerscope.results.intervals import Estimate, student_quantile

_RESAMPLES, _MOST_UNITS = 1000, 1000


class Bootstrap:
    """A score comes as an array: first on the test items, then on each resample of them. Every
    probe of a problem meets the same resamples, so differences between layers are paired."""

    def __init__(
        self, truth: Shaped[np.ndarray, "item"], clusters: Int[np.ndarray, "item"], seed: int
    ) -> None:
        # Joined groups are still independent units, and bound the work.
        self._units = clusters % _MOST_UNITS
        self._truth, n_units = truth, int(self._units.max()) + 1
        random = np.random.default_rng(seed % 2**32)
        drawn = random.multinomial(n_units, np.full(n_units, 1 / n_units), _RESAMPLES)
        self._weights = np.vstack([np.ones(n_units), drawn]) if n_units > 1 else np.ones((1, 1))
        # Resamples of few units vary too little. This gives them Student's width.
        n_free = max(n_units - 1, 1)
        self._widening = student_quantile(n_free) / 1.96 * (n_units / n_free) ** 0.5

    def _widened(self, draws: Float[np.ndarray, "draw"]) -> Float[np.ndarray, "draw"]:
        return np.asarray(draws[0] + self._widening * (draws - draws[0]))

    def macro_f1(self, predicted: Int[np.ndarray, "item"]) -> Float[np.ndarray, "draw"]:
        """The mean over the labels that occur in the truth or among the predictions."""
        labels, (truth, predicted) = np.unique([self._truth, predicted], return_inverse=True)
        hits = self._totals(truth == predicted, truth, len(labels))
        sizes = sum(
            self._totals(np.ones(len(truth)), each, len(labels)) for each in (truth, predicted)
        )
        return self._widened(
            (2 * hits / np.maximum(sizes, 1)).sum(axis=1) / np.count_nonzero(sizes, axis=1)
        )

    def r2(self, predicted: Float[np.ndarray, "item"]) -> Float[np.ndarray, "draw"]:
        centred = self._truth - self._truth.mean(dtype=float)
        parts = (np.ones(len(centred)), centred, centred**2, (self._truth - predicted) ** 2)
        count, total, squares, errors = (self._totals(part, 0, 1)[:, 0] for part in parts)
        variation = squares - total**2 / count
        return self._widened(1 - errors / np.where(variation > 0, variation, np.nan))

    def _totals(
        self,
        values: Shaped[np.ndarray, "item"],
        labels: Int[np.ndarray, "item"] | int,
        n_labels: int,
    ) -> Float[np.ndarray, "draw label"]:
        n_cells = self._weights.shape[1] * n_labels
        by_unit = np.bincount(self._units * n_labels + labels, values, n_cells)
        return np.asarray(self._weights @ by_unit.reshape(-1, n_labels))


def percentiles(draws: Float[np.ndarray, "draw"]) -> Estimate:
    """Bounds are values that were drawn, so that they also suit whole numbers such as layers."""
    resampled = draws[1:][~np.isnan(draws[1:])]
    if not len(resampled):
        return Estimate(float(draws[0]), np.nan, np.nan)
    return Estimate(
        float(draws[0]), *np.quantile(resampled, [0.025, 0.975], method="nearest").tolist()
    )
