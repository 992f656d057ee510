"""What needs no iteration: ridge, the difference of means, the choice of neurons, and LEACE."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from layerscope.models.devices import in_float64

from .basis import Affine, Basis

_ALPHAS = [10 ** (power / 2) for power in range(-6, 15)]


def ridge(basis: Basis, targets: Float[Tensor, "item"], n_fit: int) -> tuple[Affine, float]:
    """scikit-learn's objective, with the alpha whose fit to the first items suits the others."""
    inputs, mean = basis.standard, targets.mean()
    first = Basis(inputs[:n_fit], standardise=False)
    trials = [first.on_raw(_ridge_weights(first, targets[:n_fit] - mean, a)) for a in _ALPHAS]
    errors = [F.mse_loss(each(inputs[n_fit:])[:, 0], targets[n_fit:] - mean) for each in trials]
    alpha = _ALPHAS[int(torch.stack(errors).argmin())]
    return basis.on_raw(_ridge_weights(basis, targets, alpha)), alpha


def _ridge_weights(
    basis: Basis, targets: Float[Tensor, "item"], alpha: float
) -> Float[Tensor, "1 column"]:
    mean = targets.mean()
    slopes = basis.axes @ ((targets - mean) @ basis.standard)
    slopes /= len(targets) * basis.variances + alpha
    return torch.cat([slopes, mean[None]])[None]


def deviations(
    features: Float[Tensor, "item feature"], targets: Shaped[Tensor, "item"], n_labels: int
) -> Float[Tensor, "label feature"]:
    """Each label's mean less the mean of all. For numbers, the change for each unit of them."""
    mean = features.mean(dim=0)
    if targets.is_floating_point():
        centred = targets - targets.mean()
        return ((centred @ features - centred.sum() * mean) / centred.square().sum())[None]
    sums = features.new_zeros(n_labels, features.shape[1]).index_add_(0, targets, features)
    counts = targets.bincount(minlength=n_labels)[:, None]
    return (sums / counts - mean).where(counts > 0, 0)


def nearest_mean(
    features: Float[Tensor, "item feature"], labels: Int[Tensor, "item"], n_labels: int
) -> Affine:
    """With two labels, this is the difference of their means with a threshold midway."""
    means = deviations(features, labels, n_labels)
    bias = -means.square().sum(dim=1) / 2 - means @ features.mean(dim=0)
    return Affine(means, bias.where(labels.bincount(minlength=n_labels) > 0, -1e30))


def strongest_features(
    features: Float[Tensor, "item feature"], labels: Int[Tensor, "item"], n_labels: int, k: int
) -> list[int]:
    """By the difference of one label's mean from the rest's. The labels pick in turn."""
    shares = labels.bincount(minlength=n_labels)[:, None] / len(labels)
    gaps = (deviations(features, labels, n_labels) / (1 - shares)).abs()
    best = gaps[shares[:, 0].argsort(descending=True, stable=True)].topk(min(k, gaps.shape[1]))
    return list(dict.fromkeys(best.indices.T.flatten().tolist()))[:k]


class Eraser(NamedTuple):
    """Removes from activations what `read` finds there, along `directions`."""

    mean: Float[Tensor, "feature"]
    read: Float[Tensor, "label feature"]
    directions: Float[Tensor, "label feature"]

    def remove(self, values: Float[Tensor, "*item feature"]) -> Float[Tensor, "*item feature"]:
        return (values - (values - self.mean) @ self.read.T @ self.directions).to(values.dtype)

    @property
    def rank(self) -> int:
        return round(float((self.read * self.directions).sum()))  # a projection's trace


def leace(basis: Basis, directions: Float[Tensor, "label feature"]) -> Eraser:
    """The least change after which all labels have the same mean (Belrose et al. 2023)."""
    whiten = in_float64(basis.axes / basis.scaling.spread / basis.variances.sqrt()[:, None])
    whitened = in_float64(directions) @ whiten.T
    left, sizes, right = torch.linalg.svd(whitened, full_matrices=False)
    # The labels' deviations balance, so the last of their dimensions is only rounding.
    kept = sizes > 1e-4 * sizes[:1]
    kept[max(1, len(directions) - 1) :] = False
    read = left[:, kept] / sizes[kept] @ right[kept] @ whiten
    return Eraser(basis.scaling.mean, read.to(directions), directions)
