"""Sinusoidal and rotary position encodings. Angles are always float32."""

import math

import torch
from jaxtyping import Float, Int
from torch import Tensor

from .config import Rotary


def sinusoids(
    positions: Int[Tensor, "batch position"], width: int
) -> Float[Tensor, "batch position width"]:
    """The 2017 encoding: sines in the even dimensions, cosines in the odd ones."""
    angles = positions[..., None] * _geometric(10_000.0, width).to(positions.device)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)[..., :width]


def rotation_table(
    rotary: Rotary,
    head_width: int,
    positions: Int[Tensor, "batch position"],
    regimes: Int[Tensor, "batch position"],
) -> Float[Tensor, "2 batch position 1 pair"]:
    """The cosine and sine that turn each pair of dimensions at each position."""
    distinct, which = regimes.unique(return_inverse=True)
    rotated = int(head_width * rotary.fraction)
    frequencies = torch.stack([_frequencies(rotary, rotated, each) for each in distinct.tolist()])
    angles = positions[..., None] * frequencies.to(positions.device)[which]
    return rotary.amplitude * torch.stack([angles.cos(), angles.sin()])[..., None, :]


def rotate(
    heads: Float[Tensor, "batch position head head_width"],
    table: Float[Tensor, "2 #batch position 1 pair"],
) -> Float[Tensor, "batch position head head_width"]:
    cos, sin = table
    pairs = cos.shape[-1]
    first, second, rest = heads.split([pairs, pairs, heads.shape[-1] - 2 * pairs], dim=-1)
    turned = [first * cos - second * sin, second * cos + first * sin, rest]
    return torch.cat(turned, dim=-1).to(heads.dtype)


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
