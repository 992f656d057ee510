"""Corpora: text files, folders and tables, read as documents and cut into windows of tokens."""

import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path, PurePath
from typing import NamedTuple

import pandas as pd

from ...models.decoder import Decoder
from ...models.errors import InputError, check_choice, check_range
from ...models.tokenizer import MAX_CHARACTERS
from ..defaults import NOTES_FILE
from ..results.workspace import Location
from .prompts import check_fits
from .sources import file_type, hub_files, is_on_hub, open_text
from .tables import TABLE_SUFFIXES, Table, read_rows, source_name

log = logging.getLogger(__name__)

Corpus = Table | Iterable[Table]
MAX_TOKENS = 500_000_000
MARGIN = 4  # a character has at most this many tokens
_TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", ".raw", ".tokens", "")
_SENTENCE = re.compile(r"#\s*text\s*=\s*(.*)")  # in CoNLL-U
_WRAPPED_PARAGRAPHS = 5
_CHARACTERS_PER_TOKENISATION = 200_000


class Window(NamedTuple):
    ids: list[int]  # with the BOS, where there is one
    document: int
    # The document's tokens just outside: what came next, and the rest of a character that is cut.
    before: list[int]
    after: list[int]


@dataclass
class CorpusReader:
    corpus: Corpus
    documents: str = "paragraphs"  # what a document is in a text file
    text: str = "text"  # the column of a table
    max_tokens: int | None = None  # in all windows together

    def __post_init__(self) -> None:
        check_choice(
            "kind of document", self.documents, ("paragraphs", "unwrapped", "lines", "files")
        )
        if self.max_tokens is not None:
            check_range("max_tokens", self.max_tokens, 2)
        corpus = self.corpus
        is_single = isinstance(corpus, str | os.PathLike | pd.DataFrame)
        given: list[Table] = [corpus] if is_single else list(corpus)  # type: ignore[list-item, arg-type]
        self.names = [source_name(source) for source in given]
        self._sources = [file for source in given for file in _files(source)]

    def texts(self) -> Iterator[str]:
        for source in self._sources:
            for text in self._texts_of(source):
                if len(text) > MAX_CHARACTERS:
                    raise InputError(
                        f"{source_name(source)} has a document of over "
                        f"{MAX_CHARACTERS:,} characters. If each line is a text of its "
                        "own, pass `--documents lines`."
                    )
                if "\0" in text:
                    raise InputError(f"{source_name(source)} is not UTF-8 text: it has NUL bytes.")
                if text.strip():
                    yield text

    def windows(self, model: Decoder, context: int, bos: bool | None = None) -> Iterator[Window]:
        """Windows of at most `context` tokens, the BOS included. None crosses documents."""
        room = self.max_tokens or sys.maxsize
        for window in self._all_windows(model, context, bos):
            ids = window.ids
            if len(ids) > room:
                if room > 1:
                    yield window._replace(
                        ids=ids[:room], after=(ids[room:] + window.after)[:MARGIN]
                    )
                log.info("Stopped after %d tokens, as asked. The corpus goes on.", self.max_tokens)
                return
            room -= len(ids)
            yield window

    def _all_windows(self, model: Decoder, context: int, bos: bool | None) -> Iterator[Window]:
        tokenizer = model.tokenizer
        check_range("The context", context, 2, model.config.context)
        prefix = tokenizer.prefix(bos)
        # Packed text marks the ends of its documents with these, and they would top every list.
        boundaries = {tokenizer.bos_id, *tokenizer.end_ids}
        step, n_documents, n_cut, n_predicted = context - len(prefix), 0, 0, 0
        for texts in _portions(self.texts()):
            for encoded in tokenizer.encode(texts, bos=False):
                for is_boundary, tokens in groupby(encoded, boundaries.__contains__):
                    if is_boundary:
                        continue
                    ids = list(tokens)
                    for start in range(0, len(ids), step):
                        window = prefix + ids[start : start + step]
                        check_fits(model, window, "A document")
                        n_predicted += len(window) - 1
                        end = start + step
                        margins = ids[max(0, start - MARGIN) : start], ids[end : end + MARGIN]
                        yield Window(window, n_documents, *margins)
                    n_documents, n_cut = n_documents + 1, n_cut + (len(ids) > step)
        if not n_predicted:
            raise InputError(f"The corpus is empty: there is no text in {', '.join(self.names)}.")
        names = ", ".join(PurePath(name).name for name in self.names)
        log.info("%s: %d documents, of which %d were cut into windows", names, n_documents, n_cut)

    def _texts_of(self, source: Table) -> Iterator[str]:
        if isinstance(source, pd.DataFrame) or file_type(source) in TABLE_SUFFIXES:
            yield from (row.cells[self.text] for row in read_rows(source, [self.text]))
            return
        with open_text(source) as file:
            if file_type(source) == ".conllu":
                yield from (found[1] for line in file if (found := _SENTENCE.match(line)))
                return
            lines: list[str] = []
            length = n_wrapped = 0
            while line := file.readline(MAX_CHARACTERS + 2):
                ends = {"lines": True, "files": False}.get(self.documents, line.isspace())
                lines.append(line)
                length += len(line)
                if length > MAX_CHARACTERS + 1:
                    yield "".join(lines)  # to be refused, before any more is read
                if ends:
                    n_wrapped += len(lines) > 4 and all(55 < len(each) < 82 for each in lines[:-2])
                    if n_wrapped == _WRAPPED_PARAGRAPHS and self.documents == "paragraphs":
                        log.warning(
                            "%s seems hard-wrapped. `--documents unwrapped` joins its lines.",
                            source,
                        )
                        n_wrapped += 1
                    yield self._joined(lines)
                    lines, length = [], 0
            yield self._joined(lines)

    def _joined(self, lines: list[str]) -> str:
        if self.documents == "unwrapped":
            return " ".join(map(str.strip, lines)).strip()
        return "".join(lines).rstrip().lstrip("\n")


def _files(source: Table) -> list[Table]:
    if isinstance(source, pd.DataFrame):
        return [source]
    found = hub_files(os.fspath(source)) if is_on_hub(source) else _local_files(source)
    if found == [os.fspath(source)]:
        return [source]
    readable: list[Table] = [f for f in found if file_type(f) in _TEXT_SUFFIXES + TABLE_SUFFIXES]
    if is_on_hub(source):  # a data set's card is no part of its text
        readable = [file for file in readable if not str(file).endswith("/README.md")]
    skipped = sorted({*found} - {*readable})
    if skipped:
        log.warning(
            "Skipped %d files that are neither text nor tables, such as %s. A file that is named "
            "directly is read as text.",
            len(skipped),
            skipped[0],
        )
    return readable


def _local_files(source: Location) -> list[str]:
    folder = Path(source).expanduser()
    if not os.fspath(source) or not os.path.exists(folder):  # noqa: PTH110 (long text is no error)
        raise InputError(f"The corpus {os.fspath(source)[:200]!r} does not exist.")
    if not folder.is_dir():
        return [os.fspath(source)]

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.")

    found, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in seen:  # links may repeat a folder, or form a loop
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        # A workspace may lie inside the folder, and its results are no part of the corpus.
        if not {"manifest.json", "table.parquet"} <= set(names):
            found += [
                str(Path(parent, name))
                for name in sorted({*names} - {NOTES_FILE})
                if name[0] != "."
            ]
    return found


def _portions(texts: Iterable[str]) -> Iterator[list[str]]:
    portion: list[str] = []
    length = 0
    for text in texts:
        portion.append(text)
        length += len(text)
        if length >= _CHARACTERS_PER_TOKENISATION:
            yield portion
            portion, length = [], 0
    yield portion
