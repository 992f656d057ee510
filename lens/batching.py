"""Passing many sequences through the model, in batches that fit a memory budget."""

import gc
import logging
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from layerscope.data.prompts import Sequences, pad
from layerscope.models import devices
from layerscope.models.call import Activations
from layerscope.models.decoder import Decoder
from layerscope.models.errors import check_range
from layerscope.models.sites import Site

log = logging.getLogger(__name__)

# Matrix products reach their full rate by this many rows, and larger batches fall out of cache.
_USEFUL_TOKENS, _USEFUL_TOKENS_ON_A_GPU = 1024, 32768


class Budget:
    """Working memory on top of the weights: by default 1 GB, or half of what CUDA has free."""

    def __init__(self, model: Decoder, memory_gb: float | None = None) -> None:
        if memory_gb is None:
            free = [devices.free_bytes(each) for each in model.devices if each.type == "cuda"]
            memory_gb = max(0.001, min(free) / 2e9) if free else 1.0
        check_range("The memory budget in GB", memory_gb, 0.001)
        self._config, self._n_floats = model.config, memory_gb * 1e9 / 4
        is_gpu = devices.is_accelerator(model.device)
        self._useful = _USEFUL_TOKENS_ON_A_GPU if is_gpu else _USEFUL_TOKENS
        self._ceiling: int | None = None  # once memory has run out
        self._largest = 0

    def tokens(self, n_keys: int = 0, n_kept: int = 0, at_least: int = 0) -> int:
        """How many fit in a pass, if each attends to `n_keys` others and leaves `n_kept` floats.

        Within the budget, a batch is as large as is useful, and `at_least` so large.
        """
        config, experts = self._config, self._config.experts
        neurons = max(config.ffn_width, experts.count * experts.width if experts else 0)
        floats = 5 * neurons + 16 * config.width + 4 * config.n_heads * n_keys + n_kept
        fitting = int(min(max(at_least, self._useful), self._n_floats / floats))
        count = max(1, min(fitting, self._ceiling or fitting))
        self._largest = max(self._largest, count)
        return count

    @contextmanager
    def halved_if_short(self) -> Iterator[None]:
        """Out of memory, the block ends early and the budget is halved, for another try."""
        with _unless_out_of_memory(can_shrink=lambda: self._largest > 1) as ran_out:
            yield
        if ran_out:
            self._ceiling, self._largest = self._largest // 2, 0


@contextmanager
def _unless_out_of_memory(can_shrink: Callable[[], bool]) -> Iterator[list[bool]]:
    ran_out: list[bool] = []
    try:
        yield ran_out
    except torch.OutOfMemoryError:
        if not can_shrink():
            raise
        ran_out.append(True)
        log.info("Out of memory, so the batch is halved")
        gc.collect()


@dataclass
class Batch:
    rows: list[int]
    lengths: list[int]
    ids: Int[Tensor, "batch position"]
    mask: Bool[Tensor, "batch position"]  # real tokens
    counted: set[Site] = field(default_factory=set)  # the sites at which `tally` has read it
    ran_out: list[bool] = field(default_factory=list)

    @contextmanager
    def halved_if_short(self) -> Iterator[None]:
        """Out of memory, the block ends early and `batches` gives these rows again in halves."""
        with _unless_out_of_memory(can_shrink=lambda: len(self.rows) > 1) as self.ran_out:
            yield


def batches(model: Decoder, sequences: Sequences, batch_size: int | None = None) -> Iterator[Batch]:
    """Longest first, so that little is padding and a shortage of memory shows at once."""
    if batch_size is not None:
        check_range("The batch size", batch_size, 1)
    order = sorted(range(len(sequences)), key=lambda row: -len(sequences[row]))
    n_tokens, start = Budget(model).tokens(), 0
    waiting: deque[tuple[list[int], set[Site]]] = deque()
    while waiting or start < len(order):
        if not waiting:
            size = batch_size or max(1, n_tokens // len(sequences[order[start]]))
            waiting.append((order[start : start + size], set()))
            start += size
        rows, counted = waiting.popleft()
        chosen = [sequences[row] for row in rows]
        batch = Batch(rows, list(map(len, chosen)), *pad(chosen, model.device), set(counted))
        yield batch
        if batch.ran_out:
            half = len(rows) // 2
            waiting.extendleft([(rows[half:], batch.counted), (rows[:half], batch.counted)])
            n_tokens, batch_size = batch.ids.numel() // 2, batch_size and half


class _AllSeen(Exception):
    """Ends a pass in the middle of a layer."""


Reader = Callable[[Site, Activations], None]


@torch.no_grad()
def watch(model: Decoder, batch: Batch, sites: Collection[Site], read: Reader) -> None:
    """Show each site's tensor to `read`, and compute nothing past the last of them."""
    unseen = set(sites)

    def hook(site: Site, tensor: Activations) -> Activations:
        read(site, tensor)
        unseen.remove(site)
        # A tensor that is not finite goes on, for the model to name the layer that caused it.
        if not unseen and tensor.sum(dtype=torch.float32).isfinite():
            raise _AllSeen
        return tensor

    call = model.plain_call(batch.lengths, hook, set(sites))
    with suppress(_AllSeen):
        model.run_layers(model.embed(batch.ids, call), call, stop=1 + max(s.layer for s in sites))


def tally(model: Decoder, batch: Batch, sites: Collection[Site], add: Reader) -> None:
    """`watch`, for a reader that adds to running totals. If the batch has to be run again in
    halves, no site's rows are added twice."""

    def read(site: Site, tensor: Activations) -> None:
        if site not in batch.counted:
            add(site, tensor)
            batch.counted.add(site)

    watch(model, batch, sites, read)
