"""Streaming statistics of one layer's neurons."""

from functools import cache

import torch
from jaxtyping import Float, Int
from torch import Tensor

from layerscope.models.devices import in_float64

from .examples import Extremes, RangeSample, Windows
from .layout import BINS_PER_SIDE, LOWEST_POWER
from .peaks import peaks_of, sums_of

_FIRST_BIN = 2 * (127 + LOWEST_POWER) - 1  # as `half_octave` counts; it holds all that is smaller


# By a float32's sign, exponent and first fraction bit. Zero counts with the negative numbers.
_MAGNITUDES = (torch.arange(512) - _FIRST_BIN).clamp(0, BINS_PER_SIDE - 1)
_BIN_OF_LEADING_BITS = torch.cat([BINS_PER_SIDE + _MAGNITUDES, BINS_PER_SIDE - 1 - _MAGNITUDES])
_BIN_OF_LEADING_BITS[0] = BINS_PER_SIDE - 1


@cache
def _bins_on(device: torch.device) -> Int[Tensor, "1024"]:
    return _BIN_OF_LEADING_BITS.to(device)


class LayerStatistics:
    """The histogram counts a sample of the tokens. All else reads every token."""

    def __init__(self, n_neurons: int, top_k: int, device: torch.device) -> None:
        self.n_tokens = torch.tensor(0)
        self.extremes = Extremes(n_neurons, top_k, device)
        self.sample = RangeSample(n_neurons, device)
        self.peaks = torch.full((2 * n_neurons,), -torch.inf, device=device)
        self.sums = in_float64(torch.zeros(3, n_neurons, device=device))
        self.histogram = torch.zeros(2 * BINS_PER_SIDE, n_neurons, dtype=torch.int32, device=device)

    def update(self, activations: Float[Tensor, "window position neuron"], batch: Windows) -> None:
        """Overwrites the activations at padding, which no real token reads.

        Memory may run out on the way. So what must not be counted twice is added last.
        """
        padded_windows, _ = batch.padding
        activations[batch.padding] = activations[padded_windows, 1]
        peaks = peaks_of(activations)
        torch.maximum(self.peaks, peaks.values.amax(dim=0), out=self.peaks)
        self.extremes.offer(activations, peaks, batch)
        self.sample.offer(activations, peaks, batch)

        activations[batch.padding] = activations.new_zeros(())
        sums = in_float64(sums_of(activations))
        counted = activations[batch.in_histogram].float()
        leading_bits = (counted.view(torch.int32) >> 22).bitwise_and_(0x3FF).flatten()
        bins = _bins_on(counted.device).index_select(0, leading_bits).view_as(counted)
        self.histogram.scatter_add_(0, bins, self.histogram.new_ones(()).expand_as(bins))
        self.sums += sums
        self.n_tokens += batch.n_tokens

    def state(self) -> dict[str, Tensor]:
        """The tensors themselves, so that writing to them restores a saved state."""
        state = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        for part, keeper in (("extremes", self.extremes), ("sample", self.sample)):
            state |= {f"{part}.{name}": value for name, value in keeper.state().items()}
        return state

    def merge(self, later: "LayerStatistics") -> None:
        """Become what one pass over this text and then the later one's would have given."""
        self.extremes.merge(later.extremes)
        self.sample.merge(later.sample)
        self.peaks = torch.maximum(self.peaks, later.peaks)
        self.sums += later.sums
        self.histogram += later.histogram
        self.n_tokens += later.n_tokens

    def arrays(self) -> dict[str, Tensor]:
        arrays = self.extremes.arrays("extreme") | self.sample.arrays("sample")
        arrays["histogram"] = self.histogram.T
        return {name: array.cpu().contiguous() for name, array in arrays.items()}

    def summary(self) -> dict[str, Float[Tensor, "neuron"]]:
        mean, mean_square, firing_rate = self.sums.cpu() / self.n_tokens
        maximum, negated_minimum = self.peaks.cpu().chunk(2)
        return {
            "maximum": maximum,
            "minimum": 0 - negated_minimum,
            "firing_rate": firing_rate.float(),
            "mean": mean.float(),
            "std": (mean_square - mean**2).clamp(min=0).sqrt().float(),
        }
