"""Held-out splits that keep a document, and the copies of a text, on one side."""

from collections.abc import Sequence
from random import Random

from .labelled import Labelled

_HELD_OUT_ONE_IN = 5
_ENOUGH_DOCUMENTS = 10


def plain(text: str) -> str:
    """Texts that differ only in case and spacing count as copies."""
    return " ".join(text.casefold().split())


def groups_of(data: Labelled) -> list[int]:
    """For each item, its document if the data marks enough of them, and otherwise its text."""
    by_text = data.documents
    if len(set(by_text)) < _ENOUGH_DOCUMENTS:
        numbers: dict[str, int] = {}
        by_text = [numbers.setdefault(plain(text), len(numbers)) for text in data.texts]
    return [by_text[item.text] for item in data.items]


def hold_out(groups: Sequence[int], labels: Sequence[str], seed: int) -> list[bool]:
    """Every fifth group, after shuffling and sorting by label, so that both sides are alike."""
    label_of = dict(zip(groups, labels, strict=True))
    order = sorted(Random(seed).sample(list(label_of), len(label_of)), key=label_of.__getitem__)
    held_out = set(order[_HELD_OUT_ONE_IN // 2 :: _HELD_OUT_ONE_IN])
    return [group in held_out for group in groups]
