"""Keeping each neuron's best examples while a corpus streams past."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from layerscope.lens.batching import Batch
from layerscope.models import devices

from .layout import AFTER, BEFORE
from .peaks import Activations, Peaks, strips_of, worth_visiting

SAMPLE_BINS = 8  # half-octaves, so the sample reaches down to a sixteenth of the extreme
_PRIORITY_BITS = 40
Places = tuple[Int[Tensor, "_place"], ...]  # indices along two axes


def scramble(values: Int[Tensor, "*shape"]) -> Int[Tensor, "*shape"]:
    """A 64-bit hash, which stands in for randomness that must not depend on batching."""
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x14057B7EF767814F):
        values = (values ^ ((values >> 32) & 0xFFFFFFFF)) * multiplier + 1
    return values


def half_octave(values: Float[Tensor, "*shape"]) -> Int[Tensor, "*shape"]:
    """A float32 magnitude's exponent and first fraction bit: 254 for [1, 1.5)."""
    return (values.view(torch.int32) >> 22) & 0x1FF


@dataclass(frozen=True)
class Windows:
    """What the keepers of every layer need to know about one batch."""

    mask: Bool[Tensor, "window position"]
    offsets: Int[Tensor, "window position"]  # in the corpus
    prefixes: Int[Tensor, "window position"]  # a hash of the tokens up to here
    draws: Int[Tensor, "window position"]  # seeded and not negative
    padding: Places
    in_histogram: Places
    n_tokens: int  # past the first position

    @classmethod
    def of(
        cls, batch: Batch, starts: Int[np.ndarray, "window"], seed: int, histogram_step: int
    ) -> "Windows":
        ids, mask = batch.ids, batch.mask
        positions = torch.arange(ids.shape[1], device=ids.device)
        offsets = torch.from_numpy(starts).to(ids.device)[:, None] + positions
        draws = scramble(offsets + ((seed % 2**31) << 32)) >> 23 & (2**_PRIORITY_BITS - 1)
        is_counted = mask & (draws % histogram_step == 0) & (positions > 0)
        return cls(
            mask,
            offsets,
            scramble(ids + (positions << 32)).cumsum(dim=1),
            draws,
            padding=(~mask).nonzero(as_tuple=True),
            in_histogram=is_counted.nonzero(as_tuple=True),
            n_tokens=sum(batch.lengths) - len(batch.lengths),
        )


class _Slots:
    """A fixed number of examples in each list. A neuron has one list for each side."""

    def __init__(self, n_neurons: int, n_slots: int, device: torch.device) -> None:
        shape = (2 * n_neurons, n_slots)
        self.n_neurons = n_neurons
        self.offsets = torch.full(shape, -1, dtype=torch.int32, device=device)
        self.values = torch.zeros(shape, device=device)
        # bfloat16 has float32's range, which sink activations need, and shades well enough.
        self.strips = torch.zeros(*shape, BEFORE + 1 + AFTER, dtype=torch.bfloat16, device=device)

    def _store(
        self,
        activations: Activations,
        batch: Windows,
        slots: Places,
        tokens: Places,
        enters: Bool[Tensor, "example"],
        **others: Tensor,
    ) -> None:
        """Put the tokens that enter in their slots, with their entries of `others`."""
        (windows, positions), neurons = tokens, slots[0] % self.n_neurons
        strips = strips_of(activations, windows, positions - BEFORE, neurons, BEFORE + 1 + AFTER)
        entries = {"offsets": batch.offsets[tokens], "values": strips[:, BEFORE], "strips": strips}
        # All is computed before any is written, in case memory runs out.
        state, flat = self.state(), slots[0] * self.values.shape[1] + slots[1]
        arrays = {name: state[name].flatten(0, 1) for name in entries | others}
        merged = {name: new.to(arrays[name].dtype) for name, new in (entries | others).items()}
        if devices.is_accelerator(activations.device):  # it visits slots that stay as they are
            for name, new in merged.items():
                where = enters[:, None] if new.ndim > 1 else enters
                merged[name] = torch.where(where, new, arrays[name].index_select(0, flat))
        for name, values in merged.items():
            arrays[name].index_copy_(0, flat, values)

    def state(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def _keep_from(self, later: "_Slots", columns: Int[Tensor, "list slot"]) -> None:
        """Of this keeper's slots followed by the later one's, keep the given ones."""
        lists, others = torch.arange(len(columns), device=columns.device)[:, None], later.state()
        for name, own in self.state().items():
            if own.ndim > 1:
                own.copy_(torch.cat([own, others[name]], dim=1)[lists, columns])

    def arrays(self, prefix: str) -> dict[str, Tensor]:
        """Each is [neuron, side, slot], strongest first, with empty slots last."""
        signed = torch.cat([self.values[: self.n_neurons], -self.values[self.n_neurons :]])
        order = signed.masked_fill(self.offsets < 0, -torch.inf).argsort(dim=1, descending=True)
        lists = torch.arange(len(order), device=order.device)[:, None]
        named = {
            "offsets": self.offsets,
            "values": self.values,
            "strips": self.strips.view(torch.int16),
        }
        return {
            f"{prefix}_{name}": array[lists, order].unflatten(0, (2, -1)).transpose(0, 1)
            for name, array in named.items()
        }


class Extremes(_Slots):
    """Each window offers its extreme position, and identical prefixes count once."""

    def __init__(self, n_neurons: int, top_k: int, device: torch.device) -> None:
        super().__init__(n_neurons, top_k, device)
        self.keys = torch.full_like(self.values, -torch.inf)
        self.prefixes = torch.zeros_like(self.offsets, dtype=torch.long)
        self.floor = self.keys[:, 0].clone()

    def offer(self, activations: Activations, peaks: Peaks, batch: Windows) -> None:
        # Exactly zero is no example: a ReLU was off, or the token went to another expert.
        is_offered = (peaks.values > self.floor) & (peaks.values != 0)
        (lists,) = worth_visiting(is_offered.any(dim=0))
        positions, is_offered = peaks.positions(is_offered)[:, lists], is_offered[:, lists]
        offered_keys = peaks.values[:, lists].where(is_offered, -torch.inf)
        offered_prefixes = batch.prefixes.gather(1, positions) * is_offered
        keys = torch.cat([self.keys[lists], offered_keys.T], dim=1)
        prefixes = torch.cat([self.prefixes[lists], offered_prefixes.T], dim=1)
        n_slots = self.keys.shape[1]
        best = _best_distinct(keys, prefixes, n_slots)

        # Newcomers take the slots of those that leave, so that no strip has to move.
        leaves = torch.ones_like(keys, dtype=torch.bool).scatter_(1, best.indices, False)[
            :, :n_slots
        ]
        newcomers_first = best.indices.sort(dim=1, descending=True).values
        sources = newcomers_first.gather(1, (leaves.cumsum(dim=1) - 1).clamp(min=0))
        enters = leaves & (keys.gather(1, sources) > -torch.inf)
        row, slot = worth_visiting(enters)
        source = sources[row, slot]
        windows = (source - n_slots).clamp(min=0)
        self._store(
            activations,
            batch,
            (lists[row], slot),
            (windows, positions[windows, row]),
            enters[row, slot],
            keys=keys[row, source],
            prefixes=prefixes[row, source],
        )
        self.floor[lists] = best.values.amin(dim=1)

    def merge(self, later: "Extremes") -> None:
        keys = torch.cat([self.keys, later.keys], dim=1)
        prefixes = torch.cat([self.prefixes, later.prefixes], dim=1)
        best = _best_distinct(keys, prefixes, self.keys.shape[1])
        self._keep_from(later, best.indices)
        self.offsets[best.values == -torch.inf] = -1
        self.keys, self.floor = best.values, best.values.amin(dim=1)


def _best_distinct(
    keys: Float[Tensor, "list offer"], prefixes: Int[Tensor, "list offer"], k: int
) -> torch.return_types.topk:
    """Of offers with one prefix, the first counts, and the others' keys become minus infinity."""
    ordered, order = prefixes.sort(dim=1, stable=True)
    is_copy = torch.zeros_like(order, dtype=torch.bool)
    is_copy.scatter_(1, order[:, 1:], ordered[:, 1:] == ordered[:, :-1])
    return keys.masked_fill_(is_copy, -torch.inf).topk(k, sorted=False)


class RangeSample(_Slots):
    """One random example from each of the highest half-octaves that a neuron reaches.

    The range is unknown until the end, so bins share slots in rotation and a higher bin evicts a
    lower one. Each window offers its extreme, and one position drawn at random.
    """

    def __init__(self, n_neurons: int, device: torch.device) -> None:
        super().__init__(n_neurons, SAMPLE_BINS, device)
        self.keys = torch.zeros_like(self.offsets, dtype=torch.long)

    def offer(self, activations: Activations, peaks: Peaks, batch: Windows) -> None:
        n_windows, device = len(activations), activations.device
        everyone = torch.arange(n_windows, device=device)
        drawn = 1 + batch.draws[:, 0] % (batch.mask.sum(dim=1) - 1)
        random = activations[everyone, drawn].float()
        offered = torch.cat([peaks.values, torch.cat([random, -random], dim=1)]).clamp_(min=0)
        bins = half_octave(offered).long()
        priorities = torch.cat([batch.draws[:, 0], batch.draws[everyone, drawn]])
        keys, slots = bins << _PRIORITY_BITS | priorities[:, None], bins % SAMPLE_BINS
        keys.masked_fill_(bins == 0, -1)
        best = self.keys.T.scatter_reduce(0, slots, keys, "amax")
        numbers = torch.arange(len(keys), device=device)[:, None].where(
            best.gather(0, slots) == keys, -1
        )
        winners = torch.full_like(best, -1).scatter_reduce_(0, slots, numbers, "amax")
        slot, lists = worth_visiting(winners >= 0)
        offers = winners[slot, lists]
        windows = offers % n_windows
        positions = peaks.locate(windows, lists).where(offers < n_windows, drawn[windows])
        tokens = (windows, positions)
        self._store(activations, batch, (lists, slot), tokens, offers >= 0, keys=best[slot, lists])

    def merge(self, later: "RangeSample") -> None:
        own = torch.arange(SAMPLE_BINS, device=self.keys.device)
        self._keep_from(later, own + SAMPLE_BINS * (later.keys > self.keys))
