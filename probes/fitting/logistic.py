"""Multinomial logistic regression with an L2 penalty, on standardised features."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ..models.layers import linear

# Values of scikit-learn's C. The search walks from the start for as long as it gains.
_STRENGTHS = [10 ** (power / 2) for power in range(-10, 7)]
_FIRST_TRIED = _STRENGTHS.index(0.01)
_TOLERANCE, _SEARCH_TOLERANCE = 1e-7, 1e-4  # on the objective's change in one step
_MAX_STEPS = 1000


@dataclass(frozen=True)
class LinearProbe:
    """Acts on raw activations: the standardisation is folded in."""

    weight: Float[Tensor, "label feature"]
    bias: Float[Tensor, "label"]
    c: float

    def logits(self, features: Float[Tensor, "item feature"]) -> Float[Tensor, "item label"]:
        return linear(features, self.weight, self.bias)


class LogisticFitter:
    """Minimises C * (summed cross-entropy) + |weights|^2 / 2, as scikit-learn does.

    Activations are strongly correlated, which makes L-BFGS crawl. So it works in the eigenbasis
    of their covariance, with each direction scaled by its expected curvature.
    """

    def __init__(
        self, features: Float[Tensor, "item feature"], labels: Int[Tensor, "item"], n_labels: int
    ) -> None:
        self._mean = features.mean(dim=0)
        standard = features - self._mean
        spread = torch.linalg.vector_norm(standard, dim=0) / len(features) ** 0.5
        self._spread = torch.where(spread > 1e-6 * self._mean.abs() + 1e-30, spread, torch.inf)
        standard /= self._spread
        variances, basis = torch.linalg.eigh((standard.T @ standard / len(features)).cpu())
        self._basis = basis.to(features.device).T.contiguous()
        self._variances = F.pad(variances.clamp(min=0), (0, 1), value=1).to(features.device)
        self._inputs = F.pad(linear(standard, self._basis), (0, 1), value=1)  # with the bias's 1
        self._labels = labels
        counts = labels.bincount(minlength=n_labels).clamp(min=1)
        self._weights = features.new_zeros(n_labels, self._inputs.shape[1])
        self._weights[:, -1] = (counts / counts.sum()).log()

    def choose_c(self, held_out: Bool[Tensor, "item"]) -> float:
        """The strength whose fit to the other items gives the held-out ones the lowest loss."""
        inputs, labels = self._inputs[~held_out], self._labels[~held_out]
        checked, expected = self._inputs[held_out], self._labels[held_out]

        def attempt(number: int) -> tuple[float, Tensor]:
            weights = self._solve(inputs, labels, _STRENGTHS[number], _SEARCH_TOLERANCE)
            return float(F.cross_entropy(linear(checked, weights), expected)), weights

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

    def fit(self, c: float) -> LinearProbe:
        self._weights = self._solve(self._inputs, self._labels, c, _TOLERANCE)
        weight = self._weights[:, :-1] @ self._basis / self._spread
        return LinearProbe(weight, self._weights[:, -1] - weight @ self._mean, c)

    def _solve(
        self,
        inputs: Float[Tensor, "item column"],
        labels: Int[Tensor, "item"],
        c: float,
        tolerance: float,
    ) -> Float[Tensor, "label column"]:
        n_items, start = len(inputs), self._weights
        # With two labels, each row carries half of the one weight vector that is meant.
        penalty = torch.full_like(self._variances, (2 if len(start) == 2 else 1) / (c * n_items))
        penalty[-1] = 0
        probabilities = linear(inputs, start).softmax(dim=1)
        curvature = (probabilities * (1 - probabilities)).mean(dim=0).clamp(min=1e-6)
        scale = (curvature[:, None] * self._variances + penalty).rsqrt()
        move = torch.zeros_like(start)
        everyone = torch.arange(n_items, device=inputs.device)

        def objective() -> Tensor:
            weights = start + scale * move
            log_probabilities = linear(inputs, weights).log_softmax(dim=1)
            loss = -log_probabilities[everyone, labels].mean()
            errors = log_probabilities.clamp_(min=-60).exp_()  # subnormal numbers are slow
            errors[everyone, labels] -= 1
            move.grad = scale * (errors.T @ inputs / n_items + penalty * weights)
            return loss + (penalty * weights**2).sum() / 2

        optimiser = torch.optim.LBFGS(
            [move],
            max_iter=_MAX_STEPS,
            history_size=10,
            tolerance_change=tolerance,
            line_search_fn="strong_wolfe",
        )
        optimiser.step(lambda: torch.no_grad()(objective)())
        return start + scale * move
