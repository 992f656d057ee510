"""The scores of one experiment's sweeps, as they are shared among processes and kept on disk."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
import xxhash
from jaxtyping import Bool, Float
from safetensors import SafetensorError
from torch import Tensor

from layerscope.lens.checkpointing import Checkpoint
from layerscope.lens.processes import Processes
from layerscope.lens.selecting import Numbers
from layerscope.models.decoder import Decoder
from layerscope.models.devices import sent

log = logging.getLogger(__name__)

_FEWEST_ROWS_TO_SHARE = 8  # for each process; with fewer, they share the edits


@dataclass
class Tally:
    """The scores of edits, and last those of the base run. Another process's stay zero."""

    BASE = -1
    scores: Float[Tensor, "edit row"]
    is_left: Bool[np.ndarray, "edit row"]

    def rows_left(self) -> list[int]:
        return list(np.flatnonzero(self.is_left.any(axis=0)).tolist())

    def edits_left(self, rows: Numbers) -> Numbers:
        return np.flatnonzero(self.is_left[:-1, rows].any(axis=1))

    def enter(self, edits: Numbers, rows: Numbers, scores: Float[Tensor, "_edit _row"]) -> None:
        is_new = self.is_left[np.ix_(edits, rows)]
        edit_index, row_index, where = (
            sent(each, scores.device) for each in (edits[:, None], rows, is_new)
        )
        entered = self.scores[edit_index, row_index]
        self.scores[edit_index, row_index] = torch.where(where, scores.float(), entered)
        self.is_left[np.ix_(edits, rows)] = False


@dataclass
class Job:
    """By default, one process that keeps nothing."""

    processes: Processes = field(default_factory=Processes)
    checkpoint: Checkpoint | None = None
    _state: dict[str, Tensor] = field(default_factory=dict)

    def check_same(self, content: object) -> None:
        self.processes.check_same(_digest(content).encode())

    def resume(self, model: Decoder, folder: Path, key: object) -> None:
        """Keep checkpoints, and start from any that there is. `key` holds all that decides the
        scores, besides the weights and each sweep's own content."""
        name = f".checkpoint-{_digest(key)}-{self.processes.rank}-of-{self.processes.size}"
        self.checkpoint = Checkpoint(folder / name, model)
        if self.checkpoint.load(self._state.__setitem__) is not None:
            log.info("Resuming the sweep")

    def tally(self, content: object, n_edits: int, n_rows: int, device: torch.device) -> Tally:
        scores = torch.zeros(n_edits + 1, n_rows, device=device)
        is_left = torch.from_numpy(self._own_share(n_edits + 1, n_rows))
        if self.processes.size > 1:
            self.check_same(content)
        if self.checkpoint:
            name = _digest(content)
            scores = self._state.get(f"{name}.scores", scores).to(device)
            is_left = self._state.setdefault(f"{name}.left", is_left)
            self._state[f"{name}.scores"] = scores
        return Tally(scores, is_left.numpy())

    def _own_share(self, n_edits: int, n_rows: int) -> Bool[np.ndarray, "edit row"]:
        rank, size = self.processes.rank, self.processes.size
        share = np.zeros((n_edits, n_rows), bool)
        if n_rows >= _FEWEST_ROWS_TO_SHARE * size:
            share[:, rank::size] = True
        else:
            share[rank::size] = True
        return share

    def save_if_due(self) -> None:
        if self.checkpoint and self.checkpoint.is_due():
            try:
                self.checkpoint.save(self._state)
            except (OSError, SafetensorError) as error:  # the table can still be shown
                log.warning("The sweep goes on, but could not resume from here: %s", error)

    def close(self) -> None:
        self.processes.wait()
        if self.checkpoint:
            self.checkpoint.remove()


def _digest(content: object) -> str:
    def of_array(array: Any) -> object:
        return xxhash.xxh3_128_hexdigest(array.tobytes()) if array.ndim else array.item()

    return xxhash.xxh3_128_hexdigest(
        msgspec.json.encode(content, enc_hook=of_array, order="sorted")
    )
