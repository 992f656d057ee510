"""Multinomial logistic regression with an L2 penalty, on standardised features."""

from collections import deque

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from layerscope.models.devices import in_float64
from layerscope.models.products import linear

from .basis import Basis

Weights = Float[Tensor, "label column"]
Logits = Float[Tensor, "label item"]

# Values of scikit-learn's C. The search walks from the start for as long as it gains.
_STRENGTHS = [10 ** (power / 2) for power in range(-10, 7)]
_FIRST_TRIED = _STRENGTHS.index(0.01)

# A fit ends when its last steps together gain less than this share of the objective. Small
# problems cost little, so they go on for longer.
_TOLERANCE_PER_SQUARED_ITEMS, _TOLERANCES = 8e-14, (1e-8, 5e-5)
_SEARCH_TOLERANCE = 1e-2
# The uncertainty lies with a few items, so most directions curve much less than its mean suggests.
_USUAL_CURVATURE = 0.1
_BLOCK, _FEW_LABELS = 256, 32
_STEPS_JUDGED, _STEPS_REMEMBERED, _MAX_STEPS = 4, 20, 2000


class LogisticFitter:
    """Minimises C * (summed cross-entropy) + |weights|^2 / 2, as scikit-learn does.

    Activations are strongly correlated, which makes plain L-BFGS crawl. This one works on the axes
    of their covariance, and scales each by its present curvature. Logits are linear in the
    weights, so the length of a step costs no further pass over the features.
    """

    def __init__(self, basis: Basis, labels: Int[Tensor, "item"], n_labels: int) -> None:
        self._basis, self._labels = basis, labels
        self._variances = F.pad(basis.variances, (0, 1), value=1)
        self._weights = self._variances.new_zeros(n_labels, len(self._variances))
        self._weights[:, -1] = labels.bincount(minlength=n_labels).clamp(min=1).log()

    def choose_c(self, n_fit: int) -> float:
        """The strength whose fit to the first items gives the others the lowest loss."""

        def attempt(number: int) -> tuple[float, Tensor]:
            weights = self._solve(slice(n_fit), _STRENGTHS[number], _SEARCH_TOLERANCE)
            logits = self._logits(weights, slice(n_fit, None))
            return float(F.cross_entropy(logits.T, self._labels[n_fit:])), weights

        best = _FIRST_TRIED
        lowest, self._weights = attempt(best)
        for step in (1, -1):
            while 0 <= best + step < len(_STRENGTHS):
                loss, weights = attempt(best + step)
                if loss >= lowest - 1e-3:
                    break
                best, lowest, self._weights = best + step, loss, weights
            if best != _FIRST_TRIED:
                break
        return _STRENGTHS[best]

    def fit(self, c: float) -> Weights:
        least, most = _TOLERANCES
        tolerance = min(max(_TOLERANCE_PER_SQUARED_ITEMS * len(self._labels) ** 2, least), most)
        self._weights = self._solve(slice(None), c, tolerance)
        return self._weights

    def _logits(self, weights: Weights, items: slice) -> Logits:
        basis = self._basis
        return linear(weights[:, :-1] @ basis.axes, basis.standard[items]).add_(weights[:, -1:])

    def _solve(self, items: slice, c: float, tolerance: float) -> Weights:
        features, labels = self._basis.standard[items], self._labels[None, items]
        n_items, weights = len(features), self._weights
        # With two labels, each row carries half of the one weight vector that is meant.
        penalty = torch.full_like(self._variances, (2 if len(weights) == 2 else 1) / (c * n_items))
        penalty[-1] = 0

        def evaluate(weights: Weights, logits: Logits) -> tuple[float, Logits]:
            logs = logits.log_softmax(dim=0)
            # Summed in float64, or the last steps' gains would be lost in rounding.
            fit, size = in_float64(logs.gather(0, labels)), in_float64(penalty * weights**2)
            loss = size.sum() / 2 - fit.mean()
            return float(loss), logs.clamp_(min=-40).exp_()  # subnormal numbers are slow

        logits, memory = self._logits(weights, items), _Memory()
        objective, probabilities = evaluate(weights, logits)
        recent = deque([objective], _STEPS_JUDGED + 1)
        for _ in range(_MAX_STEPS):
            errors = probabilities.scatter_add(0, labels, -torch.ones_like(logits[:1]))
            along_axes = linear(_summed_over_items(errors, features), self._basis.axes)
            slopes = [along_axes, errors.sum(dim=1, keepdim=True)]
            gradient = torch.cat(slopes, dim=1) / n_items + penalty * weights
            uncertainty = (
                (probabilities * (1 - probabilities)).mean(dim=1, keepdim=True).clamp(min=1e-6)
            )
            guess = _USUAL_CURVATURE * uncertainty * self._variances + penalty
            direction = memory.direction(weights, gradient, guess)

            # Newton's step along the direction, halved until it gains.
            change = self._logits(direction, items)
            weighted = probabilities * change
            spread = (weighted * change).sum(dim=0) - weighted.sum(dim=0) ** 2
            curvature = spread.mean() + (penalty * direction**2).sum()
            length = float((gradient * direction).sum() / curvature.clamp(min=1e-30))
            for _ in range(20):
                trial = weights - length * direction, logits.add(change, alpha=-length)
                objective, probabilities = evaluate(*trial)
                if objective < recent[-1]:
                    break
                length /= 2
            else:  # float32 can tell no more
                break
            weights, logits = trial
            recent.append(objective)
            if len(recent) > _STEPS_JUDGED and recent[0] - objective < tolerance * objective:
                break
        return weights


def _summed_over_items(
    errors: Logits, features: Float[Tensor, "item feature"]
) -> Float[Tensor, "label feature"]:
    """`errors @ features`. With few labels, blocks of items that fit the cache are twice as
    fast."""
    n_blocks = len(features) // _BLOCK if len(errors) <= _FEW_LABELS else 0
    end = n_blocks * _BLOCK
    blocks = errors[:, :end].unflatten(1, (n_blocks, _BLOCK)).transpose(0, 1)
    by_block: Tensor = blocks @ features[:end].unflatten(0, (n_blocks, _BLOCK))
    return by_block.sum(dim=0).addmm_(errors[:, end:], features[end:])


class _Memory:
    """L-BFGS's two loops, around a diagonal guess at the curvature that may change at each step."""

    def __init__(self) -> None:
        self._last: tuple[Tensor, Tensor] | None = None
        self._steps: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=_STEPS_REMEMBERED)

    def direction(self, weights: Weights, gradient: Weights, curvature: Weights) -> Weights:
        def guess(vector: Tensor) -> Tensor:
            """Adding one vector to every label's weights changes nothing, so none is added."""
            scaled = vector.view_as(curvature) / curvature
            return (scaled - scaled.mean(dim=0)).flatten()

        now = weights.flatten(), gradient.flatten()
        if self._last:
            move, turn = now[0] - self._last[0], now[1] - self._last[1]
            if (product := float(move @ turn)) > 0:
                self._steps.append((move, turn, product))
        self._last, rest, shares = now, (gradient - gradient.mean(dim=0)).flatten(), []
        for move, turn, product in reversed(self._steps):
            shares.append(move @ rest / product)
            rest.addcmul_(turn, shares[-1], value=-1)
        direction = guess(rest)
        if self._steps:
            _, turn, product = self._steps[-1]
            direction *= product / (turn @ guess(turn)).clamp(min=1e-30)
        for move, turn, product in self._steps:
            direction.addcmul_(move, shares.pop() - turn @ direction / product)
        return direction.view_as(weights)
