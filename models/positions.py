"""Sinusoidal and rotary position encodings. Angles are always float32."""

import math
from functools import lru_cache

import torch
from jaxtyping import Float, Int
from torch import Tensor

from .config import Rotary
from .devices import sent


def sinusoids(
    positions: Int[Tensor, "batch position"], width: int
) -> Float[Tensor, "batch position width"]:
    """The 2017 encoding: sines in the even dimensions, cosines in the odd ones."""
    angles = positions[..., None] * _frequencies_on(positions.device, Rotary(), width, 0)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)[..., :width]


def rotation_table(
    rotary: Rotary,
    head_width: int,
    positions: Int[Tensor, "#batch position"],
    regimes: Int[Tensor, "#batch #position"],
) -> Float[Tensor, "2 #batch position 1 2 pair"]:
    """What each dimension of a pair is multiplied by, and what its partner is, at each position."""
    distinct, which = regimes.unique(return_inverse=True)
    rotated, device = int(head_width * rotary.fraction), positions.device
    frequencies = _frequencies_on(device, rotary, rotated, *distinct.tolist())
    if len(distinct) > 1:
        frequencies = frequencies[sent(which, device)]
    angles = positions[..., None, None] * frequencies[..., None, :]
    cos, sin = rotary.amplitude * angles.cos(), rotary.amplitude * angles.sin()
    return torch.stack([torch.stack([cos, cos], dim=-2), torch.stack([-sin, sin], dim=-2)])


def rotate(
    heads: Float[Tensor, "batch position head head_width"],
    table: Float[Tensor, "2 #batch position 1 2 pair"],
) -> Float[Tensor, "batch position head head_width"]:
    cos, sin = table.to(heads.device)
    n_rotated = 2 * cos.shape[-1]
    pairs = heads[..., :n_rotated].unflatten(-1, (2, -1))
    turned = torch.addcmul(pairs * cos, pairs.flip(-2), sin).flatten(-2).to(heads.dtype)
    if n_rotated == heads.shape[-1]:
        return turned
    return torch.cat([turned, heads[..., n_rotated:]], dim=-1)


@lru_cache(maxsize=64)
def _frequencies_on(
    device: torch.device, rotary: Rotary, width: int, *regimes: int
) -> Float[Tensor, "regime pair"]:
    """Kept, since copying them to a GPU would make the host wait in every pass."""
    return torch.stack([_frequencies(rotary, width, each) for each in regimes]).to(device)


def _geometric(theta: float, width: int) -> Float[Tensor, "pair"]:
    frequencies: Tensor = 1.0 / theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
    return frequencies


def _frequencies(rotary: Rotary, width: int, regime: int) -> Float[Tensor, "pair"]:
    plain = _geometric(rotary.theta, width)
    few, many = rotary.turns
    match rotary.scaling:
        case "linear":
            return plain / rotary.factor
        case "dynamic" if regime:
            stretch = 1 + rotary.factor * (regime / rotary.original_context - 1)
            return _geometric(rotary.theta * stretch ** (width / (width - 2)), width)
        case "longrope":
            return plain / torch.tensor(rotary.long_factors if regime else rotary.short_factors)
        case "llama3":
            turns = plain * rotary.original_context / math.tau
            slowed = (many - turns) / (many - few)
        case "yarn":
            # The same band as llama3's, but blended by dimension and not by number of turns.
            start, end = (
                width / 2 * math.log(rotary.original_context / (turns * math.tau), rotary.theta)
                for turns in (many, few)
            )
            if rotary.round_band:
                start, end = math.floor(start), math.ceil(end)
            start, end = max(start, 0), min(end, width - 1)
            slowed = (torch.arange(len(plain)) - start) / (end - start or 1e-3)
        case _:
            return plain
    return torch.lerp(plain, plain / rotary.factor, slowed.clamp(0, 1))
