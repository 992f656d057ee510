"""Generating token by token, with a key-value cache."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .call import Call, Heads, Hook, KeysAndValues
from .decoder import Decoder
from .errors import InputError, check_range
from .sites import Site


@runtime_checkable
class HookMaker(Protocol):
    def __call__(
        self, positions: Int[Tensor, "#batch position"], *, is_past_prompts: bool = False
    ) -> Hook: ...


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 is greedy. `top_k` applies before `top_p`."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        check_range("The temperature", self.temperature, 0, 1000)
        if self.top_k is not None:
            check_range("top_k", self.top_k, 1)
        if self.top_p is not None:
            check_range("top_p", self.top_p, 0, 1)

    def choose(
        self, logits: Float[Tensor, "batch vocab"], generators: Sequence[torch.Generator]
    ) -> Int[Tensor, "batch"]:
        if self.temperature == 0:
            return logits.argmax(dim=-1)
        logits = logits.float()
        logits = (logits - logits.amax(dim=-1, keepdim=True)) / self.temperature
        if self.top_k is not None or self.top_p is not None:
            best = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1])).values
            shares = best.softmax(dim=-1)
            is_kept = shares.cumsum(dim=-1) - shares < (2 if self.top_p is None else self.top_p)
            lowest = best.gather(1, (is_kept.sum(dim=-1, keepdim=True) - 1).clamp(min=0))
            logits = logits.masked_fill(logits < lowest, -torch.inf)
        # Gumbel noise from each row's own stream: a row does not depend on its neighbours, and an
        # edited run parts from the unedited one only where the edit tips a choice.
        uniform = torch.stack([torch.rand(logits.shape[1], generator=each) for each in generators])
        return (logits - (-uniform.to(logits.device).log()).log()).argmax(dim=-1)


class KeyValueCache:
    """Allocated once, with each head's positions side by side."""

    def __init__(self, model: Decoder, n_rows: int, capacity: int) -> None:
        config = model.config
        shape = (config.n_layers, 2, n_rows, config.n_kv_heads, capacity, config.head_width)
        self._layers = [
            layer.transpose(2, 3).unbind()
            for layer in torch.empty(shape, dtype=model.dtype, device=model.device)
        ]
        self.length = 0

    def extend(self, layer: int, keys: Heads, values: Heads) -> list[KeysAndValues]:
        all_keys, all_values = self._layers[layer]
        end = self.length + keys.shape[1]
        all_keys[:, self.length : end], all_values[:, self.length : end] = keys, values
        return [(all_keys[:, :end], all_values[:, :end])]


def generate_ids(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    n_tokens: int,
    sampling: Sampling,
    hook_at: HookMaker | None = None,
    sites: Collection[Site] = (),
) -> Iterator[list[int]]:
    """Yield the next token of every row, `n_tokens` times."""
    rows, device, config = [list(prompt) for prompt in prompts], model.device, model.config
    longest = max(map(len, rows))
    if longest + n_tokens - 1 > config.context:
        raise InputError(
            f"After a prompt of {longest} tokens, the model's context has room to generate "
            f"{config.context - longest + 1}, not {n_tokens}."
        )
    cache = KeyValueCache(model, len(rows), longest + n_tokens - 1)
    seeds = torch.Generator().manual_seed(sampling.seed % 2**32)
    generators = [
        torch.Generator().manual_seed(int(torch.randint(2**31, (), generator=seeds))) for _ in rows
    ]
    cached_regimes = None

    for _ in range(n_tokens):
        lengths = [len(row) for row in rows]
        regimes = [config.rotary.regime(length) for length in lengths]
        ends = torch.tensor(lengths, device=device)[:, None]
        # Some rotary scalings turn every key anew as a sequence grows, and void the cache.
        if regimes != cached_regimes:
            ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
            call, last = model.plain_call(lengths, None, sites), ends - 1
            call.hook = hook_at(call.positions) if hook_at else None
            key_positions = call.positions.where(call.positions < ends, config.context)
            cached_regimes, cache.length = regimes, 0
        else:
            ids, last = torch.tensor([row[-1:] for row in rows]), 0 * ends
            key_positions = torch.cat([key_positions, ends - 1], dim=1)
            # Padding has a position past every real one, so causal order hides it.
            call = Call(ends - 1, call.regimes, None, sites, key_positions=key_positions)
            call.hook = hook_at(call.positions, is_past_prompts=True) if hook_at else None
        call.cache = cache
        with torch.no_grad():
            residual = model.run_layers(model.embed(ids, call), call)
            logits = model.unembed(residual.take_along_dim(last[..., None], dim=1)[:, 0])
        cache.length += ids.shape[1]
        chosen: list[int] = sampling.choose(logits, generators).tolist()
        for row, token in zip(rows, chosen, strict=True):
            row.append(token)
        yield chosen
