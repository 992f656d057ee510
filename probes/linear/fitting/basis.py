"""Training features, standardised, and the axes of their covariance."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from layerscope.models.devices import in_float64
from layerscope.models.products import linear

_ROWS_AT_ONCE, _BLOCK = 2048, 256
_NEGLIGIBLE = 1e-7  # as a share of the largest variance: float32's rounding


class Affine(NamedTuple):
    """A map on raw activations."""

    weight: Float[Tensor, "output feature"]
    bias: Float[Tensor, "output"]

    def __call__(self, features: Float[Tensor, "item feature"]) -> Float[Tensor, "item output"]:
        return linear(features, self.weight, self.bias)


class Scaling:
    """A feature that is constant in training becomes zero."""

    def __init__(self, features: Float[Tensor, "item feature"]) -> None:
        self.mean = features.mean(dim=0)
        squares = [(part - self.mean).square_().sum(0) for part in features.split(_ROWS_AT_ONCE)]
        spread = (torch.stack(squares).sum(dim=0) / len(features)).sqrt()
        self.spread = torch.where(spread > 1e-6 * self.mean.abs() + 1e-30, spread, torch.inf)

    def __call__(self, features: Float[Tensor, "item feature"]) -> Float[Tensor, "item feature"]:
        return (features - self.mean).div_(self.spread)


class Basis:
    """`axes` are those along which the items vary. Weights have a column for each, and the bias.

    Every fit shares it: uncorrelated columns speed L-BFGS and give ridge and LEACE in closed form.
    """

    def __init__(self, features: Float[Tensor, "item feature"], standardise: bool = True) -> None:
        self.scaling, (n_items, n_features) = Scaling(features), features.shape
        if not standardise:
            self.scaling.spread.fill_(1)
        self.standard = standard = self.scaling(features)
        if n_items < n_features:  # the items' own products are then the smaller matrix
            self.variances, mixes = _eigen(linear(standard, standard) / n_items)
            self.axes = mixes @ standard / (self.variances[:, None] * n_items).sqrt()
        else:
            self.variances, self.axes = _eigen(_lower_gram(standard) / n_items)

    def on_raw(self, weights: Float[Tensor, "output column"]) -> Affine:
        weight = weights[:, :-1] @ self.axes / self.scaling.spread
        return Affine(weight, weights[:, -1] - weight @ self.scaling.mean)


def _lower_gram(features: Float[Tensor, "item feature"]) -> Float[Tensor, "feature feature"]:
    """`features.T @ features` in the blocks that reach the lower triangle, which `eigh` reads."""
    width = features.shape[1]
    gram = features.new_zeros(width, width)
    for part in features.split(_ROWS_AT_ONCE):
        columns = part.T.contiguous()
        for end in range(_BLOCK, width + _BLOCK, _BLOCK):
            gram[end - _BLOCK : end, :end] += linear(columns[end - _BLOCK : end], columns[:end])
    return gram


def _eigen(matrix: Float[Tensor, "n n"]) -> tuple[Float[Tensor, "axis"], Float[Tensor, "axis n"]]:
    """A GPU's float32 solver would blur the small variances."""
    values, vectors = torch.linalg.eigh(matrix if matrix.is_cpu else in_float64(matrix))
    kept = values > _NEGLIGIBLE * values[-1:]
    return values[kept].to(matrix), vectors.T[kept].to(matrix)
