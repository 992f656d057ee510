"""Corpora: text files, folders and tables, read as documents and cut into windows of tokens."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import PurePath
from typing import Any, NamedTuple

from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError, check_choice, check_range
from layerscope.models.tokenizer import MAX_CHARACTERS

from . import conll
from .corpus_files import files_of, names_a_file
from .formats.in_memory import is_texts
from .prompts import check_fits
from .sources import file_type
from .tables import Table, is_path, is_table_file, read_rows, source_name
from .text_files import DOCUMENT_KINDS, read_documents
from .wrapping import all_joined

log = logging.getLogger(__name__)

Corpus = Table  # or a list of tables, of text files and folders, or of texts
MAX_TOKENS = 500_000_000
_DEFAULT_CONTEXT = 128
MARGIN = 4  # a character has at most this many tokens
_MOST_PATHS_TYPED = 20  # in a longer list, a text such as "data" may name a folder by chance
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
    documents: str = "auto"  # what a document is in a text file
    text: str = "text"  # the column of a table
    max_tokens: int | None = None  # in all windows together

    def __post_init__(self) -> None:
        check_choice("kind of document", self.documents, DOCUMENT_KINDS)
        if self.max_tokens is not None:
            check_range("max_tokens", self.max_tokens, 2)
        if isinstance(self.corpus, Iterator):
            self.corpus = list(self.corpus)
        given: list[Any] = list(self.corpus) if _lists_sources(self.corpus) else [self.corpus]  # type: ignore[arg-type]
        self.names = [source_name(source) for source in given]
        self._sources: list[Table] = [
            file for source in given for file in (files_of(source) if is_path(source) else [source])
        ]

    @property
    def has_text_files(self) -> bool:
        return any(is_path(source) and not is_table_file(source) for source in self._sources)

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
        step, n_documents, n_cut, n_predicted = context - len(prefix), 0, 0, 0
        for texts in _portions(self.texts()):
            for text, encoded in zip(texts, tokenizer.encode(texts, bos=False), strict=True):
                # Packed text marks the ends of its documents, and the marks would top every list.
                ends = tokenizer.document_ends(text)
                for is_end, tokens in groupby(encoded, ends.__contains__):
                    ids = [] if is_end else list(tokens)
                    if ids[:1] == prefix:  # a chat's template writes the BOS out
                        ids = ids[len(prefix) :]
                    if not ids:
                        continue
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
        if is_path(source) and file_type(source) in conll.SUFFIXES:
            return conll.read_texts(source)
        if is_path(source) and self.documents == "auto" and conll.conll_kind(source):
            log.info("%s is read as CoNLL: a word on each line, and its tags", source)
            return conll.read_texts(source)
        if is_path(source) and not is_table_file(source):
            return read_documents(source, self.documents)
        texts = (row.cells[self.text] for row in read_rows(source, [self.text]))
        return map(all_joined, texts) if self.documents == "unwrapped" else texts


def _lists_sources(corpus: Any) -> bool:
    """A list of strings holds paths, unless they read as texts. A mistyped path is no text."""
    if not isinstance(corpus, list | tuple):
        return False
    if any(isinstance(each, os.PathLike) for each in corpus):
        return True
    if not is_texts(corpus):
        return not any(isinstance(each, dict) for each in corpus)
    if len(corpus) <= _MOST_PATHS_TYPED and any(os.path.exists(str(each)) for each in corpus):  # noqa: PTH110 (long text is no error)
        return True
    texts = [each for each in corpus if not (isinstance(each, str) and names_a_file(each))]
    is_prose = any(" " in str(text) or not str(text).isascii() for text in texts)
    return not (is_prose and len(texts) > len(corpus) / 2)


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


def window_length(model: Decoder, asked: int | None = None) -> int:
    return min(_DEFAULT_CONTEXT, model.config.context) if asked is None else asked
