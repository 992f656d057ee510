"""Running prompts, and then one more token of each at a time, on a static key-value cache."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Protocol, runtime_checkable

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .call import Attend, Call, Heads, Hook, Mask, visible_keys
from .decoder import Decoder
from .ffn import MixtureOfExperts
from .sites import Site

Logits = Float[Tensor, "row vocab"]
Positions = Int[Tensor, "_row _position"]
_FEWEST_STEPS_FOR_A_GRAPH = 8  # recording one takes as long as a few steps


@runtime_checkable
class Hooks(Protocol):
    @property
    def sites(self) -> Collection[Site]: ...

    @property
    def is_tokenwise(self) -> bool:
        """Whether each step may be a replay of the last one's work on the device."""

    def hook(self, positions: Positions, *, is_past_prompts: bool = False) -> Hook: ...


class Continuation:
    """The cache of some rows of tokens, with room for `n_steps` more.

    A step reads and writes only tensors that stay in place, so CUDA can replay it as one graph. Its
    thousand small kernels would otherwise take longer to launch than to run.
    """

    def __init__(
        self, model: Decoder, rows: Sequence[Sequence[int]], n_steps: int, hooks: Hooks | None
    ) -> None:
        config, device = model.config, model.device
        self._model, self._hooks, self._lengths = model, hooks, [len(row) for row in rows]
        self._ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
        self._n_filled = self._ids.shape[1]
        capacity = self._n_filled + n_steps
        shape = (2, len(rows), config.n_kv_heads, capacity, config.head_width)
        # Each head's positions lie side by side.
        self._layers = [
            torch.zeros(shape, dtype=model.dtype, device=block.device).transpose(2, 3)
            for block in model.blocks
        ]
        self._regimes = torch.tensor([[config.rotary.regime(n)] for n in self._lengths])
        self._positions = torch.tensor(self._lengths, device=device)[:, None]  # of the next tokens
        self._tokens = torch.zeros_like(self._positions)
        self._slots = torch.arange(self._n_filled, device=device)  # where a pass writes
        # Padding and empty slots have a position past every real one, so causal order hides them.
        slots = torch.arange(capacity, device=device)
        self._key_positions = slots.where(slots < self._positions, config.context)
        self._masks: dict[int | None, Mask | None] = {}
        self._is_graphed = n_steps >= _FEWEST_STEPS_FOR_A_GRAPH and self._can_be_graphed(n_steps)
        self._replay: Callable[[], tuple[Logits, Call]] | None = None

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, attend: Attend) -> Heads:
        keys, values = self._layers[layer][:, :, : self._n_filled]
        slots = self._slots.to(k.device)
        keys.index_copy_(1, slots, k.to(keys.dtype))
        values.index_copy_(1, slots, v.to(values.dtype))
        return attend(q, keys, values, self._masks[self._model.config.windows[layer]])

    @torch.no_grad()
    def read_prompts(self) -> Logits:
        model = self._model
        call = model.plain_call(self._lengths)
        self._masks = {window: call.mask(window) for window in set(model.config.windows)}
        final = self._run(self._ids, call, is_past_prompts=False)
        self._slots = self._slots[-1:] + 1
        last = final.take_along_dim(self._positions[..., None] - 1, dim=1)
        return model.unembed(last[:, 0])

    @torch.no_grad()
    def step(self, tokens: list[int]) -> Logits:
        self._tokens.copy_(torch.tensor(tokens)[:, None])
        if self._replay:
            logits, call = self._replay()
        elif self._is_graphed:
            self._n_filled = self._key_positions.shape[1]  # a graph's shapes cannot grow
            (logits, call), self._replay = _run_and_record(self._step, self._model.device)
        else:
            self._n_filled += 1
            logits, call = self._step()
        totals = call.totals
        call.check_finite(self._model.dtype)
        call.totals = totals  # the next replay writes to them again
        return logits

    def _step(self) -> tuple[Logits, Call]:
        self._key_positions.index_copy_(1, self._slots, self._positions)
        mask_for = partial(visible_keys, self._positions, self._key_positions[:, : self._n_filled])
        self._masks = {window: mask_for(window) for window in set(self._model.config.windows)}
        call = Call(self._positions, self._regimes, defers_check=True)
        final = self._run(self._tokens, call, is_past_prompts=True)
        self._positions += 1
        self._slots += 1
        return self._model.unembed(final[:, 0]), call

    def _run(self, ids: Int[Tensor, "row position"], call: Call, is_past_prompts: bool) -> Tensor:
        call.context = self
        if self._hooks:
            call.hook = self._hooks.hook(call.positions, is_past_prompts=is_past_prompts)
            call.sites = self._hooks.sites
        final = self._model.run_layers(self._model.embed(ids, call), call)
        call.context = None  # a cycle through it would hold the cache until the next collection
        return final

    def _can_be_graphed(self, n_steps: int) -> bool:
        """A replay runs no Python, and moves nothing between devices."""
        model, rotary = self._model, self._model.config.rotary
        regimes = {rotary.regime(n + more) for n in self._lengths for more in (0, n_steps)}
        experts = [block.ffn for block in model.blocks if isinstance(block.ffn, MixtureOfExperts)]
        return (
            [device.type for device in model.devices] == ["cuda"]
            and len(regimes) == 1
            and (self._hooks is None or self._hooks.is_tokenwise)
            and not model.has_torch_hooks()
            and all(each.is_grouped() for each in experts)
            # Elsewhere a grouped product asks the host where its groups end.
            and (not experts or torch.cuda.get_device_capability(model.device)[0] in (9, 10))
        )


def _run_and_record(
    step: Callable[[], tuple[Logits, Call]], device: torch.device
) -> tuple[tuple[Logits, Call], Callable[[], tuple[Logits, Call]]]:
    """One step's result, and a function that replays the next. The first run sets up the libraries,
    which must not happen while a graph is recorded."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        first = step()
        stream.synchronize()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            recorded = step()
        finally:
            graph.capture_end()

    def replay() -> tuple[Logits, Call]:
        graph.replay()
        return recorded

    return first, replay
