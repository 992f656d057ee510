"""Sending each token through its own experts' matrices."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from . import devices
from .layers import Linear

_ALIGNMENT = 8  # a grouped product reads rows of 16 bytes


def dispatch(
    maps: Sequence[Linear],
    inputs: Float[Tensor, "batch position #chosen n_in"],
    chosen: Int[Tensor, "#batch position chosen"],
) -> Float[Tensor, "batch position chosen n_out"]:
    """Apply to each input the linear map of the expert that was chosen for it."""
    chosen = chosen.expand(len(inputs), -1, -1)
    experts, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(len(maps), device=order.device), right=True)
    uses_of_an_input = chosen.shape[2] // inputs.shape[2]
    rows = inputs.flatten(0, 2).index_select(0, order // uses_of_an_input)
    stacked = stacked_weights(maps) if rows.itemsize == 2 and not torch.is_grad_enabled() else None
    if stacked is not None:
        products = F.grouped_mm(rows, stacked.transpose(1, 2), offs=ends.int())
    else:
        parts = zip(maps, rows.tensor_split(ends[:-1].tolist()), strict=True)
        products = torch.cat([each(part) for each, part in parts if len(part)]).to(inputs.dtype)
    return torch.empty_like(products).index_copy_(0, order, products).view(*chosen.shape, -1)


@torch.no_grad()
def stack_weights(maps: Sequence[Linear]) -> None:
    """Lay the experts' weights side by side, where one grouped product can then serve them all."""
    first = maps[0].weight
    is_served = first.dtype == torch.bfloat16 and devices.is_accelerator(first.device)
    is_aligned = all(size % _ALIGNMENT == 0 for size in first.shape)
    is_apart = not first.is_meta and stacked_weights(maps) is None
    if is_served and is_aligned and is_apart:
        for each, weight in zip(maps, torch.stack([each.weight for each in maps]), strict=True):
            each.weight.data = weight


def stacked_weights(maps: Sequence[Linear]) -> Float[Tensor, "expert n_out n_in"] | None:
    """If they still lie so, and the maps do nothing but multiply."""
    first = maps[0].weight
    if first.untyped_storage().nbytes() != len(maps) * first.nbytes or len(maps) == 1:
        return None
    for number, each in enumerate(maps):
        is_in_place = each.weight.data_ptr() == first.data_ptr() + number * first.nbytes
        if (
            not is_in_place
            or each.bias is not None
            or each._forward_hooks
            or each._forward_pre_hooks
        ):
            return None
    return first.as_strided((len(maps), *first.shape), (first.numel(), *first.stride()))
