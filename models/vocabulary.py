"""Turning token ids back into readable text, even where a character spans several tokens."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise


@dataclass(frozen=True)
class Vocabulary:
    bytes_of: Callable[[int], bytes]

    def text(self, ids: Iterable[int]) -> str:
        r"""Bytes that form no whole character appear as escapes, such as `\xe7`."""
        return _decode(b"".join(map(self.bytes_of, ids)))

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """One string per token, which join to the text. A split character goes to its first."""
        data, edges = self._joined(ids)
        edges = [0, *(_character_edge(data, edge, +1) for edge in edges[1:])]
        return [_decode(data[start:end]) for start, end in pairwise(edges)]

    def labels(self, ids: Iterable[int]) -> list[str]:
        """One string per token that can stand alone: `猫[2/3]` is the second of 猫's 3 tokens."""
        data, edges = self._joined(ids)
        labels = []
        for token, (start, end) in enumerate(pairwise(edges)):
            whole_start, whole_end = _character_edge(data, start, -1), _character_edge(data, end, 1)
            label = _decode(data[whole_start:whole_end])
            if (whole_start, whole_end) != (start, end):
                first, last = (bisect_right(edges, at) - 1 for at in (whole_start, whole_end - 1))
                label += f"[{token - first + 1}/{last - first + 1}]"
            labels.append(label)
        return labels

    def _joined(self, ids: Iterable[int]) -> tuple[bytes, list[int]]:
        parts = [self.bytes_of(token) for token in ids]
        return b"".join(parts), [0, *accumulate(map(len, parts))]


def _decode(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _character_edge(data: bytes, offset: int, step: int) -> int:
    """The nearest offset, in the direction of `step`, that is not inside a UTF-8 character."""
    while 0 < offset < len(data) and data[offset] & 0b1100_0000 == 0b1000_0000:
        offset += step
    return offset
