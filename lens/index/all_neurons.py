"""All of an index's neurons at once, as arrays whose rows follow its table of statistics."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, Shaped

from . import layout
from .reading import NeuronIndex

Offsets = Int[np.ndarray, "*example"]
# NumPy's own types for it lose the array where an argument is untyped.
_where: Callable[..., np.ndarray] = np.where


class AllNeurons:
    """An offset or a token of -1 stands for none."""

    def __init__(self, index: NeuronIndex) -> None:
        self.index, self.neurons = index, index.statistics
        self.ids, self._after = index.read(layout.CORPUS_FILE, ["ids", "after"])
        self.offsets, self.activations = self._stacked(
            layout.layer_file, "extreme_offsets", "extreme_values"
        )
        self.value_ids, self.value_logits = self._stacked(layout.values_file, "ids", "logits")

    def _stacked(self, file_of: Callable[[int], str], *names: str) -> list[np.ndarray]:
        """Each is [neuron, side, rank]."""
        layers = [self.index.read(file_of(layer), names) for layer in self.index.layers]
        return [np.concatenate(parts) for parts in zip(*layers, strict=True)]

    @cached_property
    def tokens(self) -> Int[np.ndarray, "neuron side rank"]:
        return _where(self.offsets >= 0, self.ids[self.offsets], -1)

    @cached_property
    def is_negative(self) -> Bool[np.ndarray, "neuron"]:
        """A signed unit is a memory on the side where it reaches further."""
        reaches_lower = (-self.neurons["minimum"] > self.neurons["maximum"]).to_numpy()
        return reaches_lower & self.index.is_signed

    def own_side(
        self, array: Shaped[np.ndarray, "neuron side rank"]
    ) -> Shaped[np.ndarray, "neuron rank"]:
        return _where(self.is_negative[:, None], array[:, 1], array[:, 0])

    @cached_property
    def triggers(self) -> Int[np.ndarray, "neuron rank"]:
        return self.own_side(self.offsets)

    @cached_property
    def levels(self) -> Float[np.ndarray, "neuron rank"]:
        """The triggers' activations, signed so that stronger is higher, and NaN where none is."""
        levels = self.own_side(self.activations) * np.where(self.is_negative, -1, 1)[:, None]
        return _where(self.triggers >= 0, levels, np.nan).astype(np.float32)

    @cached_property
    def predicted(self) -> Int[np.ndarray, "neuron"]:
        """The token that each memory promotes most when it fires."""
        return self.own_side(self.value_ids)[:, 0]

    @cached_property
    def next_tokens(self) -> Int[np.ndarray, "neuron rank"]:
        offsets, windows = self.triggers, self.windows_of(self.triggers)
        inside = self.ids[np.minimum(offsets + 1, len(self.ids) - 1)]
        following = np.where(
            offsets + 1 < self.index.ends[windows], inside, self._after[windows, 0]
        )
        return _where(offsets >= 0, following, -1)

    def with_agreement(self) -> pd.DataFrame:
        """The statistics, with the share of each neuron's triggers that its value continues."""
        hits = (self.next_tokens == self.predicted[:, None]).sum(axis=1)
        known = (self.next_tokens >= 0).sum(axis=1)
        return self.neurons.assign(agreement=hits / np.maximum(known, 1))

    def windows_of(self, offsets: Offsets) -> Offsets:
        return np.asarray(self.index.ends.searchsorted(offsets, side="right"))

    def starts_of(self, offsets: Offsets) -> Offsets:
        """Where each offset's window starts."""
        windows = self.windows_of(offsets)
        return _where(windows > 0, self.index.ends[windows - 1], 0)
