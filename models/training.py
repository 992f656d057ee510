"""Next-token training, one step at a time."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from .decoder import Decoder
from .errors import check_range

_EVALUATED_AT_ONCE = 4096  # tokens


class Sequences(NamedTuple):
    """Rows of equal length, of which the last `n_scored` tokens are to be predicted."""

    ids: Int[Tensor, "row position"]
    n_scored: int


@dataclass(frozen=True)
class Schedule:
    """The rate rises over the first steps, and then falls along a cosine to a tenth."""

    steps: int
    batch_size: int
    learning_rate: float = 3e-3
    warm_up: float = 0.05  # as a share of the steps
    seed: int = 0

    def __post_init__(self) -> None:
        check_range("The number of steps", self.steps, 0, 10**9)
        check_range("The batch size", self.batch_size, 1, 10**6)
        check_range("The learning rate", self.learning_rate, 0, 10)

    def rate(self, step: int) -> float:
        rise = min(1, (step + 1) / max(1, self.warm_up * self.steps))
        return self.learning_rate * rise * (0.55 + 0.45 * math.cos(math.pi * step / self.steps))


class Trainer:
    """AdamW with clipped gradients. A step's batch depends only on the seed and its number, so a
    run that resumes from `state` goes on exactly as it would have."""

    def __init__(self, model: Decoder, schedule: Schedule, is_mixed: bool = False) -> None:
        self.model, self.schedule, self.n_steps, self.is_mixed = model, schedule, 0, is_mixed
        self._optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True)

    @torch.enable_grad()
    def step(self, data: Sequences) -> float:
        schedule = self.schedule
        generator = torch.Generator().manual_seed(
            (schedule.seed * 1_000_003 + self.n_steps) % 2**32
        )
        rows = torch.randint(len(data.ids), (schedule.batch_size,), generator=generator)
        with torch.autocast(self.model.device.type, torch.bfloat16, self.is_mixed):
            loss = F.cross_entropy(*_predict(self.model, data.ids[rows], data.n_scored))
        self._optimiser.param_groups[0]["lr"] = schedule.rate(self.n_steps)
        self._optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)
        self._optimiser.step()
        self.n_steps += 1
        return float(loss.detach())

    def state(self) -> dict[str, Tensor]:
        moments = self._optimiser.state_dict()["state"]
        state = {f"{n}/{name}": value for n, own in moments.items() for name, value in own.items()}
        return state | self.model.state_dict() | {"steps": torch.tensor(self.n_steps)}

    def restore(self, state: dict[str, Tensor]) -> None:
        self.n_steps = int(state.pop("steps"))
        whole = self._optimiser.state_dict()
        for key in [key for key in state if "/" in key]:
            number, name = key.split("/")
            whole["state"].setdefault(int(number), {})[name] = state.pop(key)
        self._optimiser.load_state_dict(whole)
        self.model.load_state_dict(state)


@torch.no_grad()
def evaluate(model: Decoder, data: Sequences) -> tuple[float, float]:
    """The mean loss, and the share of tokens that are predicted right."""
    totals = torch.zeros(2)
    for ids in data.ids.split(max(1, _EVALUATED_AT_ONCE // data.ids.shape[1])):
        logits, targets = _predict(model, ids, data.n_scored)
        loss = F.cross_entropy(logits, targets, reduction="sum")
        totals += torch.stack([loss, (logits.argmax(dim=1) == targets).sum()]).cpu()
    loss_per_token, accuracy = (totals / (len(data.ids) * data.n_scored)).tolist()
    return loss_per_token, accuracy


def _predict(
    model: Decoder, ids: Int[Tensor, "row position"], n_scored: int
) -> tuple[Float[Tensor, "token vocab"], Int[Tensor, "token"]]:
    ids = ids.to(model.device).long()
    call = model.plain_call([ids.shape[1] - 1])
    call.n_outputs = n_scored
    final = model.run_layers(model.embed(ids[:, :-1], call), call)
    return model.unembed(final).flatten(0, 1).float(), ids[:, -n_scored:].flatten()
