"""Passing many sequences through the model, in batches that fit a memory budget."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from layerscope.data.prompts import Sequences, pad
from layerscope.models.call import Activations
from layerscope.models.decoder import Decoder
from layerscope.models.errors import check_range
from layerscope.models.sites import Site

# Matrix products reach their full rate by this many rows, and larger batches fall out of cache.
_USEFUL_TOKENS = {"cpu": 1024}
_USEFUL_TOKENS_ON_GPU = 32768


class Batch(NamedTuple):
    rows: list[int]
    ids: Int[Tensor, "batch position"]
    mask: Bool[Tensor, "batch position"]  # real tokens


def tokens_per_batch(
    model: Decoder, memory_gb: float | None = None, n_keys: int = 0, at_least: int = 0
) -> int:
    """How many tokens fit in the working memory, each attending to `n_keys` others.

    The budget is on top of the weights: by default 1 GB, or half of what a CUDA device has free.
    Within it, a batch is as large as is useful, and `at_least` so large.
    """
    if memory_gb is None:
        on_cuda = model.device.type == "cuda"
        memory_gb = torch.cuda.mem_get_info(model.device)[0] / 2e9 if on_cuda else 1.0
    check_range("The memory budget in GB", memory_gb, 0.001)
    config = model.config
    neurons = max(
        config.ffn_width, config.experts.count * config.experts.width if config.experts else 0
    )
    floats = 5 * neurons + 16 * config.width + 4 * config.n_heads * n_keys
    useful = max(at_least, _USEFUL_TOKENS.get(model.device.type, _USEFUL_TOKENS_ON_GPU))
    return max(1, int(min(useful, memory_gb * 1e9 / (4 * floats))))


def batches(model: Decoder, sequences: Sequences, batch_size: int | None = None) -> Iterator[Batch]:
    """Longest first, so that little is padding and a shortage of memory shows at once."""
    if batch_size is not None:
        check_range("The batch size", batch_size, 1)
    order = sorted(range(len(sequences)), key=lambda row: -len(sequences[row]))
    budget, start = tokens_per_batch(model), 0
    while start < len(order):
        rows = order[start : start + (batch_size or budget // len(sequences[order[start]]) or 1)]
        start += len(rows)
        yield Batch(rows, *pad([sequences[row] for row in rows], model.device))


class _AllSeen(Exception):
    """Ends a pass in the middle of a layer."""


@torch.no_grad()
def watch(
    model: Decoder, batch: Batch, sites: Collection[Site], read: Callable[[Site, Activations], None]
) -> None:
    """Show each site's tensor to `read`, and compute nothing past the last of them."""
    unseen = set(sites)

    def hook(site: Site, tensor: Activations) -> Activations:
        read(site, tensor)
        unseen.remove(site)
        # A tensor that is not finite goes on, for the model to name the layer that caused it.
        if not unseen and tensor.sum(dtype=torch.float32).isfinite():
            raise _AllSeen
        return tensor

    lengths: Sequence[int] = batch.mask.sum(dim=1).tolist()
    call = model.plain_call(lengths, hook, set(sites))
    with suppress(_AllSeen):
        model.run_layers(model.embed(batch.ids, call), call, stop=1 + max(s.layer for s in sites))
