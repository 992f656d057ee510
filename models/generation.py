"""Generating token by token, with a key-value cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from .continuing import Continuation, Hooks
from .decoder import Decoder
from .errors import InputError, check_range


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


def generate_ids(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    n_tokens: int,
    sampling: Sampling,
    hooks: Hooks | None = None,
) -> Iterator[list[int]]:
    """Yield the next token of every row, `n_tokens` times."""
    rows, config = [list(prompt) for prompt in prompts], model.config
    longest = max(map(len, rows))
    if longest + n_tokens - 1 > config.context:
        raise InputError(
            f"After a prompt of {longest} tokens, the model's context has room to generate "
            f"{config.context - longest + 1}, not {n_tokens}."
        )
    seeds = torch.Generator().manual_seed(sampling.seed % 2**32)
    generators = [
        torch.Generator().manual_seed(int(torch.randint(2**31, (), generator=seeds))) for _ in rows
    ]
    continuation, cached_regimes = None, None
    for n_left in range(n_tokens, 0, -1):
        regimes = [config.rotary.regime(len(row)) for row in rows]
        # Some rotary scalings turn every key anew as a sequence grows, and void the cache.
        if continuation is None or regimes != cached_regimes:
            continuation, cached_regimes = Continuation(model, rows, n_left - 1, hooks), regimes
            logits = continuation.read_prompts()
        else:
            logits = continuation.step([row[-1] for row in rows])
        chosen: list[int] = sampling.choose(logits, generators).tolist()
        for row, token in zip(rows, chosen, strict=True):
            row.append(token)
        yield chosen
