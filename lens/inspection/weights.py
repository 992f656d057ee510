"""The parts of the weights that researchers read: keys, values, QK and OV, and the vocabulary."""

from collections.abc import Iterator
from operator import attrgetter

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from layerscope.lens.components import KINDS, find_head
from layerscope.lens.entry import experiment
from layerscope.lens.units import Units, find_unit
from layerscope.models import devices
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError, check_choice, check_range
from layerscope.models.ffn import FFN, MixtureOfExperts
from layerscope.models.layers import widened

_GROUP = 32
_LOGITS_AT_ONCE = 8_000_000  # under 32 MB, the allocator reuses memory and asks for no new pages


@experiment
def key_vector(model: Decoder, neuron: str) -> Float[Tensor, "width"]:
    """What the neuron reads from its FFN's input. In a gated FFN this is the gate's row."""
    ffn, unit = _find_neuron(model, neuron)
    return ffn.keys[unit].detach().clone()


@experiment
def value_vector(model: Decoder, neuron: str) -> Float[Tensor, "width"]:
    """What the neuron writes, for each unit of its activation."""
    ffn, unit = _find_neuron(model, neuron)
    return ffn.values[unit].detach().clone()


@experiment
def qk_matrix(model: Decoder, head: str) -> Float[Tensor, "width width"]:
    """`query_input @ qk @ key_input` is a score, without biases, QK-norm, rotation and scale."""
    query, key, _, _ = _head_weights(model, head)
    return widened(query).T @ widened(key)


@experiment
def ov_matrix(model: Decoder, head: str) -> Float[Tensor, "width width"]:
    """`attended_input @ ov` is what the head writes, without biases."""
    _, _, value, output = _head_weights(model, head)
    return widened(value).T @ widened(output)


@experiment
@torch.no_grad()
def project(
    model: Decoder,
    vector: Float[Tensor | np.ndarray, "..."],
    *,
    top_k: int = 10,
    projection: str = "raw",
) -> pd.DataFrame:
    """The tokens that a vector promotes most. Negate it for those that it suppresses.

    `raw` multiplies by the unembedding and suits values and directions. `normed` applies the
    final norm first and suits residual states.
    """
    check_choice("projection", projection, ("raw", "normed"))
    check_range("top_k", top_k, 1)
    if vector.shape != (model.config.width,):
        raise InputError(f"The vector has shape {list(vector.shape)}, not [{model.config.width}].")
    vector = torch.as_tensor(vector).to(
        model.device, torch.promote_types(model.dtype, torch.float32)
    )
    logits = model.unembed(vector) if projection == "normed" else model.project(vector)
    scores, ids = logits.float().topk(min(top_k, len(logits)))
    tokens = [model.tokenizer.vocabulary.text([token]) for token in ids.tolist()]
    columns = {"token": tokens, "id": ids.tolist(), "logit": scores.tolist()}
    return pd.DataFrame(columns).assign(projection=projection)


def output_vectors(model: Decoder, layer: int, kind: str) -> Float[Tensor, "*activation width"]:
    """What a layer's components of one kind write, for each of their activations."""
    vectors: Tensor = attrgetter(KINDS[kind].vectors)(model.blocks[layer])
    return vectors.detach()


def layer_values(model: Decoder, layer: int, group: str = "neurons") -> Float[Tensor, "unit width"]:
    vectors = output_vectors(model, layer, Units(model.config, layer, group).kind)
    return vectors.flatten(0, -2).to(model.device)


def value_norms(model: Decoder, layer: int) -> Float[Tensor, "unit"]:
    """`norm` is many times slower along the axis that does not lie side by side in memory."""
    return layer_values(model, layer).float().square().sum(dim=1).sqrt()


def value_logits(
    model: Decoder, layer: int, group: str = "neurons"
) -> Iterator[tuple[slice, Float[Tensor, "_ vocab"]]]:
    """The raw projections of a layer's values, a slice of its units at a time."""
    values = layer_values(model, layer, group)
    step = max(128, devices.at_once(model.device, _LOGITS_AT_ONCE) // model.config.vocab_size)
    for rows in (slice(start, start + step) for start in range(0, len(values), step)):
        yield rows, model.project(values[rows].contiguous())


def largest(
    scores: Float[Tensor, "row column"], k: int
) -> tuple[Float[Tensor, "row k"], Int[Tensor, "row k"]]:
    """`scores.topk(k)`, several times sooner on rows as long as a vocabulary.

    The k largest lie in the k groups with the largest maxima, and maxima are vectorised.
    """
    n_groups = scores.shape[1] // _GROUP
    if n_groups <= k:
        return scores.topk(k)
    grouped = scores[:, : n_groups * _GROUP].unflatten(1, (_GROUP, n_groups))
    best = grouped.amax(dim=1).topk(k, sorted=False).indices
    members = best[:, None] + n_groups * torch.arange(_GROUP, device=best.device)[:, None]
    rest = torch.arange(n_groups * _GROUP, scores.shape[1], device=best.device)
    columns = torch.cat([members.flatten(1), rest.expand(len(scores), -1)], dim=1)
    values, which = scores.gather(1, columns).topk(k)
    return values, columns.gather(1, which)


def _find_neuron(model: Decoder, name: str) -> tuple[FFN, int]:
    layer, _, unit = find_unit(model.config, name)
    ffn = model.blocks[layer].ffn
    return ffn.members[unit[0]] if isinstance(ffn, MixtureOfExperts) else ffn, unit[-1]


def _head_weights(model: Decoder, name: str) -> list[Float[Tensor, "head_width width"]]:
    layer, _, (head,) = find_head(model.config, name)
    config, attention = model.config, model.blocks[layer].attention
    q, k, v = torch.split(
        attention.qkv.weight.view(-1, config.head_width, config.width), attention.head_counts
    )
    kv_head = head // (config.n_heads // config.n_kv_heads)
    return [w.detach() for w in (q[head], k[kv_head], v[kv_head], attention.output_weights[head])]
