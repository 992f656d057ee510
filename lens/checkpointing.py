"""Saving long work now and then, so that it can resume."""

import time
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError
from layerscope.results.replacing import replacing

SECONDS_BETWEEN_SAVES = 20.0
_LARGEST_SHARE_SPENT_SAVING = 0.02


class Checkpoint:
    """The file's name must stand for the data and the options. It serves only the same weights."""

    def __init__(self, path: Path, model: Decoder) -> None:
        self._path, self._model = path, model
        self._due = time.monotonic() + SECONDS_BETWEEN_SAVES

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def save(self, tensors: dict[str, Tensor], n_done: int = 0) -> None:
        started = time.monotonic()
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._path) as draft:
                save_file(tensors, draft, {"done": str(n_done), "weights": self._weights()})
        finally:
            pause = (time.monotonic() - started) / _LARGEST_SHARE_SPENT_SAVING
            self._due = started + max(SECONDS_BETWEEN_SAVES, pause)

    def load(self, restore: Callable[[str, Tensor], object]) -> int | None:
        """Pass on each saved tensor, and give `n_done`. None says that nothing was saved."""
        if not self._path.exists():
            return None
        try:
            with safe_open(self._path, "pt", backend="pread") as stored:
                if stored.metadata().get("weights") != self._weights():
                    return None
                for name in stored.keys():  # noqa: SIM118 (not a dict)
                    restore(name, stored.get_tensor(name))
                return int(stored.metadata()["done"])
        except SafetensorError as error:
            raise InputError(f"{self._path} is damaged. Delete it to start over.") from error

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)

    def _weights(self) -> str:
        identity = self._model.identity()
        return identity.fingerprint + identity.architecture
