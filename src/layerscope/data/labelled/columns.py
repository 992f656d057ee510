"""A label for each word of a file of CoNLL columns."""

import logging
from collections.abc import Iterator, Sequence

from layerscope.data.conll import IOB_TAG, has_tags_first, read_sentences, running_text
from layerscope.defaults import Location
from layerscope.models.errors import InputError, excerpt

from .passages import Label, Passage, check_items, word_spans

log = logging.getLogger(__name__)

_MOST_TAGS_TO_CHOOSE_AMONG = 3


def read_columns(path: Location, word: str | None, label: str | None) -> Iterator[Passage]:
    """Columns count from 1. By default the word's is the first that does not number the words, and
    the label's is the last that holds IOB tags, or else the last."""
    sentences, rows = [], []
    for sentence in read_sentences(path):
        sentences.append(sentence)
        rows += sentence.rows
        check_items(path, len(rows))
    if not rows:
        return
    width, header = len(rows[0]), sentences[0].header
    is_numbered = all(row[0] == str(n) for s in sentences for n, row in enumerate(s.rows, 1))
    tagged = [at for at in range(1, width) if all(IOB_TAG.fullmatch(row[at]) for row in rows)]
    if label is None and not tagged and width - is_numbered - 1 > _MOST_TAGS_TO_CHOOSE_AMONG:
        raise InputError(f"{path} has {width} columns. Give the labels' number with `--label`.")
    word_at, label_at = int(is_numbered), max(tagged, default=width - 1)
    if has_tags_first(rows) and not is_numbered:
        word_at, label_at = 1, 0
    word_at = _column(path, word, header, width, word_at)
    label_at = _column(path, label, header, width, label_at)
    log.info("%s: words from column %d, and labels from column %d", path, word_at + 1, label_at + 1)
    document = None
    for sentence in sentences:
        document = f"{path} {sentence.line}" if "newdoc" in sentence.comments else document
        words, tags = ([row[at] for row in sentence.rows] for at in (word_at, label_at))
        text, labels = tagged_text(words, tags, sentence.comments.get("text"))
        yield Passage(text, f"{path}, line {sentence.line}", labels, document)


def tagged_text(
    words: Sequence[str], tags: Sequence[str], written: str | None = None
) -> tuple[str, list[Label]]:
    text, spans = word_spans(words, written, running_text(words))
    return text, [Label((span,), tag) for span, tag in zip(spans, tags, strict=True)]


def _column(
    path: Location, given: str | None, header: Sequence[str], width: int, default: int
) -> int:
    if given is None:
        return default
    if given.lower() in header:
        return header.index(given.lower())
    if not (given.isdecimal() and 1 <= int(given) <= width):
        raise InputError(f"{path} has the columns 1 to {width}, and no {excerpt(given)}.")
    return int(given) - 1
