"""Everything that belongs to one forward pass. The model itself keeps no such state."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from .config import Rotary
from .positions import rotation_table
from .sites import Site

Activations = Float[Tensor, "..."]
Hook = Callable[[Site, Activations], Activations]
Heads = Float[Tensor, "_batch _position _head _head_width"]
KeysAndValues = tuple[Heads, Heads]


@runtime_checkable
class Cache(Protocol):
    """Keys and values of positions that this call does not compute."""

    def extend(self, layer: int, keys: Heads, values: Heads) -> list[KeysAndValues]:
        """All that the layer attends to, as consecutive blocks that end with the new positions.

        A block with a batch of 1 serves every row, without being copied for each.
        """


@dataclass
class Call:
    """The layout of the tokens in one pass, and the hook that watches them.

    Tokens need not form plain sequences: `positions` and `visible` can describe a tree of
    prompts that share prefixes, or a few new tokens after a cache.
    """

    positions: Int[Tensor, "#batch position"]
    # For rotary scalings that depend on a sequence's length: each token's `Rotary.regime`.
    regimes: Int[Tensor, "#batch #position"]
    hook: Hook | None = None
    sites: Collection[Site] | None = None  # what the hook sees; None is every site
    visible: Bool[Tensor, "#batch position key"] | None = None  # None: plain causal order
    key_positions: Int[Tensor, "#batch key"] | None = None  # None: the same as `positions`
    cache: Cache | None = None
    # The last layer computes only this many trailing positions, from its queries onwards.
    n_outputs: int | None = None
    # Where much of a batch is padding: the flat indices of the real tokens.
    real: Int[Tensor, "token"] | None = None
    # A 16-bit model multiplies in float32 too, which is slower and leaves no rounding to speak of.
    in_float32: bool = False
    _masks: dict[int | None, Tensor] = field(default_factory=dict, init=False)
    _rotations: dict[Rotary, Tensor] = field(default_factory=dict, init=False)

    def watches(self, name: str, layer: int) -> bool:
        return self.hook is not None and (self.sites is None or (name, layer) in self.sites)

    def visit(self, name: str, layer: int, tensor: Activations) -> Activations:
        if self.hook is None or not self.watches(name, layer):
            return tensor
        return self.hook(Site(name, layer), tensor)

    def each_token(self, function: Callable[[Tensor], Tensor], inputs: Activations) -> Activations:
        """Apply a map of single tokens to the real ones, and leave zeros at padding."""
        if self.real is None:
            return function(inputs)
        outputs = function(inputs.flatten(0, 1).index_select(0, self.real))
        padded = outputs.new_zeros(inputs.shape[0] * inputs.shape[1], outputs.shape[1])
        return padded.index_copy_(0, self.real, outputs).view(*inputs.shape[:2], -1)

    def is_plainly_causal(self, window: int | None) -> bool:
        return self.visible is None and (window is None or window >= self.positions.shape[1])

    def mask(self, window: int | None) -> Bool[Tensor, "#batch 1 position key"]:
        if window not in self._masks:
            keys = self.positions if self.key_positions is None else self.key_positions
            distance = self.positions[:, :, None] - keys[:, None, :]
            visible = distance >= 0 if self.visible is None else self.visible
            self._masks[window] = (visible & (distance < window) if window else visible)[:, None]
        return self._masks[window]

    def rotation(self, rotary: Rotary, head_width: int) -> Float[Tensor, "2 batch position 1 pair"]:
        if rotary not in self._rotations:
            self._rotations[rotary] = rotation_table(
                rotary, head_width, *torch.broadcast_tensors(self.positions, self.regimes)
            )
        return self._rotations[rotary]
