"""From a name, a file or a DataFrame to labelled text."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from layerscope.data.conll import conll_kind
from layerscope.data.tables import Table, is_path, source_name
from layerscope.defaults import Location
from layerscope.models.errors import InputError, check_choice, check_pairing, check_range
from layerscope.models.tokenizer import Tokenizer

from . import columns, named
from .passages import Labelled, Passage
from .rows import read_table
from .treebank import read_treebank

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reading:
    """Which parts of a file are meant. `None` is the format's default."""

    text: str | None = None
    label: str | None = None
    spans: Sequence[str] = ()
    group: str | None = None
    format: str | None = None

    def labelled(self, data: Table, test: Table | None = None) -> Labelled:
        passages = self._passages(data)
        if test is not None:
            passages = named.split(
                (p for p in passages if not p.is_test), self._test_passages(test)
            )
        read = Labelled.of(source_name(data), passages, self.group is not None)
        sides = {passage.is_test for passage in read.passages if passage.labels}
        for source, side in ((data, False), (test, True)):
            if source is not None and side not in sides:
                label = f" with the label {self.label!r}" if self.label else ""
                raise InputError(f"{source_name(source)} holds nothing{label}.")
        if len({len(item.spans) for item in read.items}) > 1:
            raise InputError("The training and the test data label different kinds of thing.")
        if self.group and (loose := [p for p in read.passages if p.group is None]):
            raise InputError(f"{loose[0].place}, has no {self.group!r} to be grouped by.")
        return read

    def _test_passages(self, source: Table) -> list[Passage]:
        """Of a named set that has a test half, only that."""
        passages = Labelled.of(source_name(source), self._passages(source)).passages
        return [passage for passage in passages if passage.is_test] or passages

    def _passages(self, source: Table) -> Iterator[Passage]:
        name, label = source if isinstance(source, str) else "", self.label
        if name in named.READY_MADE:
            self._refuse(name, "text", "label", "spans", "group")
            return named.READY_MADE[name]()
        if name in named.TREEBANKS:
            self._refuse(name, "text", "spans", "group")
            return named.public_treebank(name, label or "upos")
        if name in named.SAMPLE_FILES:
            source, default = named.SAMPLE_FILES[name]
            label = label or default
        check_choice("format", self.format or "table", ("table", "conllu", "conll"))
        if not is_path(source):
            check_pairing("A CoNLL format", self.format not in (None, "table"), "a file", False)
            rows = list(source) if isinstance(source, Iterator) else source  # read more than once
            return read_table(rows, self.text, label, self.spans, self.group)
        kind = self._format_of(source, label)
        if kind == "conllu":
            self._refuse("CoNLL-U", "text", "spans")
            return read_treebank(source, label or "upos", self.group)
        if kind == "conll":
            self._refuse("A file of CoNLL columns", "spans", "group")
            return columns.read_columns(source, self.text, label)
        return read_table(source, self.text, label, self.spans, self.group)

    def _format_of(self, path: Location, label: str | None) -> str:
        if self.format in ("table", "conllu"):
            return self.format
        if self.format is None and self.spans:
            return "conllu" if conll_kind(path) == "conllu" else "table"
        found = conll_kind(path)
        if found == "conllu" and any(name and name.isdecimal() for name in (self.text, label)):
            return "conll"  # its columns are asked for by number
        return found or self.format or "table"

    def _refuse(self, what: str, *options: str) -> None:
        for option in options:
            if getattr(self, option) not in (None, (), [], "text"):
                raise InputError(f"{what} takes no `{option.rstrip('s')}` option.")


def sampled(data: Labelled, tokenizer: Tokenizer, max_tokens: int | None, seed: int) -> Labelled:
    """Random passages with about so many tokens. Of a given test set's share, a third.

    The draw is a hash of the text, so sets that label the same sentences keep the same ones.
    """
    if max_tokens is None:
        return data
    check_range("max_tokens", max_tokens, 100)
    has_test = any(passage.is_test for passage in data.passages)
    room: list[float] = [max_tokens * 2 / 3, max_tokens / 3] if has_test else [max_tokens]
    kept = set()
    for number, passage in sorted(
        enumerate(data.passages),
        key=lambda p: hashlib.sha256(f"{seed} {p[1].text}".encode()).digest(),
    ):
        if room[passage.is_test] > 0:
            room[passage.is_test] -= len(tokenizer.encode([passage.text])[0])
            kept.add(number)
    if len(kept) < len(data.passages):
        log.info("%s: using %d of %d texts", data.name, len(kept), len(data.passages))
    return replace(data, passages=[data.passages[number] for number in sorted(kept)])
