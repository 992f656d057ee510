"""Everything that belongs to one forward pass. The model itself keeps no such state."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from .config import Rotary
from .errors import NotFinite
from .positions import rotation_table
from .sites import Site

Activations = Float[Tensor, "..."]
Hook = Callable[[Site, Activations], Activations]
Heads = Float[Tensor, "_batch _position _head _head_width"]
Mask = Bool[Tensor, "_batch _query _key"]  # of the keys that each query sees
# From queries, keys, values and a mask to the heads' outputs. No mask means plain causal order.
Attend = Callable[[Heads, Heads, Heads, Mask | None], Heads]


@runtime_checkable
class Context(Protocol):
    """What tokens attend to where they are no plain sequences, but follow a cache or form trees."""

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, attend: Attend) -> Heads: ...


def visible_keys(
    queries: Int[Tensor, "#batch query"], keys: Int[Tensor, "#batch key"], window: int | None
) -> Bool[Tensor, "batch query key"]:
    """By their positions: the keys up to each query, within its window."""
    distance = queries[:, :, None] - keys[:, None, :]
    return (distance >= 0) & (distance < window) if window else distance >= 0


@dataclass
class Call:
    """The layout of the tokens in one pass, and the hook that watches them."""

    positions: Int[Tensor, "#batch position"]
    # For rotary scalings that depend on a sequence's length: each token's `Rotary.regime`. These
    # stay on the host.
    regimes: Int[Tensor, "#batch #position"]
    hook: Hook | None = None
    sites: Collection[Site] | None = None  # what the hook sees; None is every site
    context: Context | None = None
    # The last layer computes only this many trailing positions, from its queries onwards.
    n_outputs: int | None = None
    # Where much of a batch is padding: the flat indices of the real tokens.
    real: Int[Tensor, "token"] | None = None
    # A 16-bit model multiplies in float32 too, which is slower and leaves no rounding to speak of.
    in_float32: bool = False
    # The sum of each layer's output, which `check_finite` reads. A caller that runs layers a few
    # at a time defers that, since the host must wait for it.
    totals: list[tuple[int, Float[Tensor, ""]]] = field(default_factory=list, init=False)
    defers_check: bool = False
    _masks: dict[int | None, Mask] = field(default_factory=dict, init=False)
    _rotations: dict[Rotary, Tensor] = field(default_factory=dict, init=False)

    def watches(self, name: str, layer: int) -> bool:
        return self.hook is not None and (self.sites is None or (name, layer) in self.sites)

    def visit(self, name: str, layer: int, tensor: Activations) -> Activations:
        """Where layers lie on several devices, a hook still sees everything on the first."""
        if self.hook is None or not self.watches(name, layer):
            return tensor
        return self.hook(Site(name, layer), tensor.to(self.positions.device)).to(tensor.device)

    def each_token(self, function: Callable[[Tensor], Tensor], inputs: Activations) -> Activations:
        """Apply a map of single tokens to the real ones, and leave zeros at padding."""
        if self.real is None:
            return function(inputs)
        real = self.real.to(inputs.device)
        outputs = function(inputs.flatten(0, 1).index_select(0, real))
        padded = outputs.new_zeros(inputs.shape[0] * inputs.shape[1], outputs.shape[1])
        return padded.index_copy_(0, real, outputs).view(*inputs.shape[:2], -1)

    def mask(self, window: int | None) -> Mask | None:
        """For plain sequences. Only a window that is shorter than they are calls for one."""
        if window is None or window >= self.positions.shape[1]:
            return None
        if window not in self._masks:
            self._masks[window] = visible_keys(self.positions, self.positions, window)
        return self._masks[window]

    def rotation(self, rotary: Rotary, head_width: int) -> Float[Tensor, "2 _ position 1 2 pair"]:
        if rotary not in self._rotations:
            table = rotation_table(rotary, head_width, self.positions, self.regimes)
            self._rotations[rotary] = table
        return self._rotations[rotary]

    def check_finite(self, dtype: torch.dtype) -> None:
        totals, self.totals = self.totals, []
        are_finite = (
            torch.stack([total for _, total in totals]).isfinite().tolist() if totals else []
        )
        if not all(are_finite):
            layer, _ = totals[are_finite.index(False)]
            raise NotFinite(
                f"Layer {layer} produced an infinite or NaN value in {dtype}. The cause is an "
                "edit, a damaged weight, or an overflow that float32 would avoid."
            )
