"""Labelled text, whatever file it came from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from layerscope.models.errors import InputError

SAMPLES = Path(__file__).parents[1] / "samples"
MAX_ITEMS = 2_000_000

Span = tuple[int, int]  # of characters, without the end


class Label(NamedTuple):
    spans: tuple[Span, ...]  # none for a whole text, one for a word, two for a pair
    name: str


class Passage(NamedTuple):
    text: str
    place: str  # for messages
    labels: list[Label]
    group: str | None = None  # a document, or what the user's column says
    is_test: bool = False


class Item(NamedTuple):
    passage: int
    spans: tuple[Span, ...]
    label: str


@dataclass(frozen=True)
class Labelled:
    name: str
    passages: list[Passage]
    is_grouped: bool = False  # by request, and not only where the file marks its documents

    @classmethod
    def of(cls, name: str, passages: Iterable[Passage], is_grouped: bool = False) -> "Labelled":
        kept, n_items = [], 0
        for passage in passages:
            kept.append(passage)
            check_items(name, n_items := n_items + len(passage.labels))
        return cls(name, kept, is_grouped)

    @cached_property
    def items(self) -> list[Item]:
        return [Item(n, *label) for n, each in enumerate(self.passages) for label in each.labels]

    @property
    def n_spans(self) -> int:
        return len(self.items[0].spans)

    def words(self, item: Item) -> list[str]:
        return [self.passages[item.passage].text[start:end] for start, end in item.spans]


def check_items(source: object, n_items: int) -> None:
    if n_items > MAX_ITEMS:
        raise InputError(f"{source} has more than the limit of {MAX_ITEMS:,} labels.")


def word_spans(words: Sequence[str], written: str | None, rebuilt: str) -> tuple[str, list[Span]]:
    """The text as written, if the words spell it, or else as rebuilt; and where each word is."""
    bare = ["".join(word.split()) for word in words]
    text = written if written and "".join(written.split()) == "".join(bare) else rebuilt.rstrip()
    characters = iter([at for at, character in enumerate(text) if not character.isspace()])
    taken = ([next(characters) for _ in word] for word in bare)
    return text, [(some[0], some[-1] + 1) if some else (0, 0) for some in taken]
