"""A corpus's tokens on disk, written once and then read a part at a time."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice, pairwise
from pathlib import Path

import numpy as np
from jaxtyping import Int
from safetensors.numpy import save_file

from layerscope.data.corpus import MARGIN, MAX_TOKENS, Window
from layerscope.models.errors import InputError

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

    def share(self, rank: int, n_ranks: int) -> range:
        """One of `n_ranks` runs of windows with about as many tokens."""
        edges = [self.n_tokens * each // n_ranks for each in (rank, rank + 1)]
        return range(*(bisect_right(self.windows[:, 0], edge) for edge in edges))

    def start_of(self, window: int) -> int:
        return int(self.windows[window - 1, 0]) if window else 0

    def parts(self, windows: range) -> Iterator[tuple[Int[np.ndarray, "window"], list[list[int]]]]:
        """The offsets at which a part's windows start, and their ids."""
        for _, numbers in groupby(windows, lambda window: window // _WINDOWS_PER_PART):
            part = list(numbers)
            edges = list(map(self.start_of, [*part, part[-1] + 1]))
            yield np.array(edges[:-1]), [self.ids[a:b].tolist() for a, b in pairwise(edges)]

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
