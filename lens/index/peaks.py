"""Reducing a batch's activations over its positions, by the route that suits the device."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from layerscope.models import devices

Activations = Float[Tensor, "window position neuron"]
_BLOCK = 16


def worth_visiting(wanted: Bool[Tensor, "..."]) -> tuple[Int[Tensor, "place"], ...]:
    """The indices of the wanted places. A GPU visits all, as picking makes the host wait."""
    if not devices.is_accelerator(wanted.device):
        return wanted.nonzero(as_tuple=True)
    ranges = [torch.arange(size, device=wanted.device) for size in wanted.shape]
    return tuple(grid.flatten() for grid in torch.meshgrid(*ranges, indexing="ij"))


def strips_of(
    activations: Activations,
    windows: Int[Tensor, "example"],
    starts: Int[Tensor, "example"],
    neurons: Int[Tensor, "example"],
    size: int,
) -> Float[Tensor, "example slot"]:
    """Each neuron's activations at `size` positions. Past a window's ends, those ends repeat."""
    _, length, width = activations.shape
    positions = (starts[:, None] + torch.arange(size, device=starts.device)).clamp_(0, length - 1)
    places = torch.add((windows * length * width + neurons)[:, None], positions, alpha=width)
    return activations.flatten().index_select(0, places.flatten()).view(-1, size)


class Peaks:
    """Each window's extreme for each list, past the first position and signed so that more is
    higher. A neuron has one list for each side."""

    def __init__(self, activations: Activations) -> None:
        highest, lowest = activations[:, 1:].max(dim=1), activations[:, 1:].min(dim=1)
        self.values = torch.cat([highest.values, -lowest.values], dim=1).float()
        self._positions = 1 + torch.cat([highest.indices, lowest.indices], dim=1)

    def locate(
        self, windows: Int[Tensor, "example"], lists: Int[Tensor, "example"]
    ) -> Int[Tensor, "example"]:
        return self._positions[windows, lists]

    def positions(self, wanted: Bool[Tensor, "window list"]) -> Int[Tensor, "window list"]:
        """Right at least where they are wanted."""
        return self._positions


class _PeaksByBlock(Peaks):
    """On a processor, maxima are vectorised and their places are not. So a place is sought only on
    request, and only in the block of positions that holds it."""

    def __init__(self, activations: Activations) -> None:
        self._activations = activations
        n_windows, _, n_neurons = activations.shape
        parts = activations[:, 1:].split(_BLOCK, dim=1)
        blocks = activations.new_empty(len(parts), 2, n_windows, n_neurons)
        for (highest, lowest), part in zip(blocks, parts, strict=True):
            torch.amax(part, dim=1, out=highest)
            torch.amin(part, dim=1, out=lowest).neg_()
        self._blocks = blocks
        self.values = blocks.amax(dim=0).transpose(0, 1).flatten(1).float()

    def locate(
        self, windows: Int[Tensor, "example"], lists: Int[Tensor, "example"]
    ) -> Int[Tensor, "example"]:
        n_neurons = self._activations.shape[2]
        sides, neurons = lists // n_neurons, lists % n_neurons
        by_block = self._blocks.permute(1, 2, 3, 0)[sides, windows, neurons]
        starts = 1 + _BLOCK * by_block.max(dim=1).indices
        found = strips_of(self._activations, windows, starts, neurons, _BLOCK)
        return starts + found.mul_(1 - 2 * sides[:, None]).max(dim=1).indices

    def positions(self, wanted: Bool[Tensor, "window list"]) -> Int[Tensor, "window list"]:
        places = wanted.nonzero(as_tuple=True)
        return torch.zeros(wanted.shape, dtype=torch.long).index_put_(places, self.locate(*places))


def peaks_of(activations: Activations) -> Peaks:
    return (Peaks if devices.is_accelerator(activations.device) else _PeaksByBlock)(activations)


def sums_of(activations: Activations) -> Float[Tensor, "3 neuron"]:
    """Of the activations past the first position, their squares, and their being above zero."""
    text = activations[:, 1:]
    if devices.is_accelerator(text.device):  # it widens as it reads
        scratch = torch.empty_like(text)
        squares = torch.linalg.vector_norm(text, dim=1, dtype=torch.float32).square()
    else:
        text = text.float()
        scratch = text * text
        squares = scratch.sum(dim=1)
    is_firing = torch.gt(text, 0, out=scratch)
    sums = [each.sum(dim=1, dtype=torch.float32) for each in (text, is_firing)]
    return torch.stack([sums[0], squares, sums[1]]).sum(dim=1)
