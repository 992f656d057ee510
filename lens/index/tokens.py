"""A corpus's tokens on disk, written once and then read a part at a time."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
from jaxtyping import Int
from safetensors.numpy import save_file

from ...models.errors import InputError
from ..corpus import MARGIN, Window

MAX_TOKENS = 500_000_000
_WINDOWS_PER_PART = 4096


class CorpusTokens:
    """Windows end to end, each with its BOS. A token's offset here is its address in the index.

    Each part holds its windows longest first. That is the order in which they are run, at any
    batch size, so the same copy of a repeated passage is always the one that is kept.
    """

    def __init__(self, windows: Iterable[Window], scratch: Path) -> None:
        windows, digest, self.n_tokens = iter(windows), hashlib.sha256(), 0
        token_path, window_path = scratch / "tokens", scratch / "windows"
        with token_path.open("wb") as token_file, window_path.open("wb") as window_file:
            while part := sorted(islice(windows, _WINDOWS_PER_PART), key=lambda w: -len(w.ids)):
                ids = np.fromiter(chain.from_iterable(window.ids for window in part), np.int32)
                ends = self.n_tokens + np.cumsum([len(window.ids) for window in part])
                rows = [[end, w.document, *_margins(w)] for end, w in zip(ends, part, strict=True)]
                for file, array in ((token_file, ids), (window_file, np.array(rows, np.int32))):
                    file.write(array.data)
                    digest.update(array.data)
                self.n_tokens += len(ids)
                if self.n_tokens > MAX_TOKENS:
                    raise InputError(
                        f"The corpus has more than the limit of {MAX_TOKENS:,} tokens."
                    )
        self.digest = digest.hexdigest()
        self.ids = np.memmap(token_path, np.int32, "r")
        self.windows = np.memmap(window_path, np.int32, "r").reshape(-1, 2 + 2 * MARGIN)

    def parts(self) -> Iterator[tuple[Int[np.ndarray, "window"], list[list[int]]]]:
        """The offsets at which a part's windows start, and their ids."""
        for first in range(0, len(self.windows), _WINDOWS_PER_PART):
            ends = self.windows[first : first + _WINDOWS_PER_PART, 0].astype(np.int64)
            starts = np.concatenate([[self.windows[first - 1, 0] if first else 0], ends[:-1]])
            yield starts, [self.ids[a:b].tolist() for a, b in zip(starts, ends, strict=True)]

    def save(self, path: Path) -> None:
        columns: dict[str, int | slice] = {
            "ends": 0,
            "documents": 1,
            "before": slice(2, 2 + MARGIN),
            "after": slice(-MARGIN, None),
        }
        arrays = {name: np.ascontiguousarray(self.windows[:, at]) for name, at in columns.items()}
        save_file({"ids": self.ids, **arrays}, path)


def _margins(window: Window) -> list[int]:
    """Filled with -1 past the document's ends."""
    blank = [-1] * MARGIN
    return (blank + window.before)[-MARGIN:] + (window.after + blank)[:MARGIN]
