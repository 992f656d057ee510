"""Keeping each neuron's best examples while a corpus streams past."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from .layout import AFTER, BEFORE

SAMPLE_BINS = 8  # half-octaves, so the sample reaches down to a sixteenth of the extreme
_PRIORITY_BITS = 40
_BLOCK = 16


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

    @classmethod
    def of(
        cls,
        ids: Int[Tensor, "window position"],
        mask: Bool[Tensor, "window position"],
        starts: Int[Tensor, "window"],
        seed: int,
    ) -> "Windows":
        positions = torch.arange(ids.shape[1], device=ids.device)
        offsets = starts[:, None] + positions
        draws = scramble(offsets + ((seed % 2**31) << 32)) >> 23 & (2**_PRIORITY_BITS - 1)
        return cls(mask, offsets, scramble(ids + (positions << 32)).cumsum(dim=1), draws)


class Peaks:
    """Each window's extreme for each list, past the first position and signed so that more is
    higher. Maxima are vectorised and their places are not, so a place is sought only on request,
    and only in the block of positions that holds it."""

    def __init__(self, activations: Float[Tensor, "window position neuron"]) -> None:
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
        self, lists: Int[Tensor, "example"], windows: Int[Tensor, "example"]
    ) -> Int[Tensor, "example"]:
        _, length, n_neurons = self._activations.shape
        sides, neurons = lists // n_neurons, lists % n_neurons
        starts = 1 + _BLOCK * self._blocks.permute(1, 2, 3, 0)[sides, windows, neurons].argmax(1)
        positions = (starts[:, None] + torch.arange(_BLOCK, device=lists.device)).clamp_(
            max=length - 1
        )
        found = self._activations[windows[:, None], positions, neurons[:, None]]
        return starts + (found * (1 - 2 * sides[:, None])).argmax(dim=1)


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
        activations: Float[Tensor, "window position neuron"],
        batch: Windows,
        slots: tuple[Int[Tensor, "example"], Int[Tensor, "example"]],
        windows: Int[Tensor, "example"],
        positions: Int[Tensor, "example"],
    ) -> None:
        _, length, width = activations.shape
        around = positions[:, None] + torch.arange(-BEFORE, AFTER + 1, device=positions.device)
        tokens = windows[:, None] * length + around.clamp(0, length - 1)
        strips = activations.take(tokens * width + slots[0][:, None] % width)
        self.offsets[slots] = batch.offsets[windows, positions].int()
        self.values[slots] = strips[:, BEFORE].float()
        self.strips[slots] = strips.bfloat16()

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

    def offer(
        self,
        activations: Float[Tensor, "window position neuron"],
        extremes: Peaks,
        batch: Windows,
    ) -> None:
        peaks = extremes.values
        # Exactly zero is no example: a ReLU was off, or the token went to another expert.
        windows, lists = ((peaks > self.floor) & (peaks != 0)).nonzero(as_tuple=True)
        touched, rows = lists.unique(return_inverse=True)
        n_slots = self.keys.shape[1]

        def beside_kept(kept: Tensor, offered: Tensor, blank: float) -> Tensor:
            joined = torch.cat([kept[touched], kept.new_full((len(touched), len(peaks)), blank)], 1)
            joined[rows, n_slots + windows] = offered
            return joined

        found = extremes.locate(lists, windows)
        keys = beside_kept(self.keys, peaks[windows, lists], -torch.inf)
        prefixes = beside_kept(self.prefixes, batch.prefixes[windows, found], 0)
        best = _best_distinct(keys, prefixes, n_slots)
        self.floor[touched] = best.values.amin(dim=1)

        # Newcomers take the slots of those that leave, so that no strip has to move.
        stays = torch.zeros_like(keys, dtype=torch.bool).scatter_(1, best.indices, True)
        (row, slot), (_, window) = (
            m.nonzero().T for m in (~stays[:, :n_slots], stays[:, n_slots:])
        )
        is_real = keys[row, n_slots + window] > -torch.inf
        row, slot, window = row[is_real], slot[is_real], window[is_real]
        positions = found.new_zeros(len(touched), len(peaks)).index_put_((rows, windows), found)
        slots = (touched[row], slot)
        self.keys[slots] = keys[row, n_slots + window]
        self.prefixes[slots] = prefixes[row, n_slots + window]
        self._store(activations, batch, slots, window, positions[row, window])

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

    def offer(
        self,
        activations: Float[Tensor, "window position neuron"],
        extremes: Peaks,
        batch: Windows,
    ) -> None:
        peaks = extremes.values
        everyone = torch.arange(len(peaks), device=peaks.device)
        drawn = 1 + batch.draws[:, 0] % (batch.mask.sum(dim=1) - 1)
        random = activations[everyone, drawn].float()
        offered = torch.cat([peaks, torch.cat([random, -random], dim=1)]).clamp_(min=0)
        bins = half_octave(offered).long()
        priorities = torch.cat([batch.draws[:, 0], batch.draws[everyone, drawn]])
        keys, slots = bins << _PRIORITY_BITS | priorities[:, None], bins % SAMPLE_BINS
        keys.masked_fill_(bins == 0, -1)
        self.keys.T.scatter_reduce_(0, slots, keys, "amax")
        offers, lists = (self.keys.T.gather(0, slots) == keys).nonzero(as_tuple=True)
        windows = offers % len(peaks)
        positions, is_peak = drawn[windows], offers < len(peaks)
        positions[is_peak] = extremes.locate(lists[is_peak], windows[is_peak])
        self._store(activations, batch, (lists, slots[offers, lists]), windows, positions)

    def merge(self, later: "RangeSample") -> None:
        own = torch.arange(SAMPLE_BINS, device=self.keys.device)
        self._keep_from(later, own + SAMPLE_BINS * (later.keys > self.keys))
