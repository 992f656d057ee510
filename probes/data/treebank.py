"""Labelled text: words from CoNLL-U, or whole texts from a table."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import conllu
import pandas as pd
from conllu.exceptions import ParseException

from ..lens.sources import file_type, open_text
from ..lens.tables import Table, read_rows, source_name
from ..lens.workspace import Location
from ..models.errors import InputError

log = logging.getLogger(__name__)

SAMPLES = Path(__file__).with_name("samples")
SAMPLE_SETS = {"pos": SAMPLES / "pos.conllu", "sentiment": SAMPLES / "sentiment.csv"}
MAX_ITEMS = 2_000_000
_CONLLU_COLUMNS = ("form", "lemma", "upos", "xpos", "deprel")
Span = tuple[int, int]


class Item(NamedTuple):
    text: int
    span: Span | None  # of characters; None is the whole text
    label: str


@dataclass
class Labelled:
    name: str
    texts: list[str] = field(default_factory=list)
    places: list[str] = field(default_factory=list)  # each text's, for messages
    documents: list[int] = field(default_factory=list)  # each text's
    items: list[Item] = field(default_factory=list)

    def add(
        self, text: str, place: str, document: int, labels: list[tuple[Span | None, str]]
    ) -> None:
        self.items += [Item(len(self.texts), span, label) for span, label in labels]
        self.texts.append(text)
        self.places.append(place)
        self.documents.append(document)
        if len(self.items) > MAX_ITEMS:
            raise InputError(f"{self.name} has more than the limit of {MAX_ITEMS:,} labels.")

    def extend(self, other: "Labelled") -> None:
        self.items += [item._replace(text=item.text + len(self.texts)) for item in other.items]
        self.texts += other.texts
        self.places += other.places
        self.documents += other.documents


def read_labelled(source: Table, text: str = "text", label: str | None = None) -> Labelled:
    """`label` is a table's column, by default `label`, or a CoNLL-U column or feature (`upos`)."""
    data = Labelled(source_name(source))
    if isinstance(source, str):
        source = SAMPLE_SETS.get(source, source)
    if not isinstance(source, pd.DataFrame) and file_type(source) == ".conllu":
        _read_conllu(data, source, label or "upos")
    else:
        label = label or "label"
        for place, cells in read_rows(source, [text, label]):
            for column in (text, label):
                if not cells[column].strip():
                    raise InputError(f"{place}, has an empty {column!r}.")
            data.add(cells[text].strip(), place, 0, [(None, cells[label].strip())])
    if not data.items:
        raise InputError(f"{data.name} holds nothing with the label {label or 'upos'!r}.")
    return data


def _read_conllu(data: Labelled, path: Location, label: str) -> None:
    document, n_unlabelled = 0, 0
    with open_text(path) as file:
        try:
            for number, sentence in enumerate(conllu.parse_incr(file), 1):
                document += any(key.startswith("newdoc") for key in sentence.metadata)
                text, words = _aligned(sentence)
                labels = [(span, _word_label(word, label)) for word, span in words]
                kept: list[tuple[Span | None, str]] = [pair for pair in labels if pair[1] != "_"]
                n_unlabelled += len(labels) - len(kept)
                data.add(text, f"{data.name}, sentence {number}", document, kept)
        except (ParseException, KeyError) as error:
            place = f"{data.name}, sentence {len(data.texts) + 1}"
            raise InputError(f"{place}, is not valid CoNLL-U: {error}") from error
    if n_unlabelled and data.items:
        log.info("%s: %d words have no %s and are left out", data.name, n_unlabelled, label)


def _word_label(word: conllu.Token, label: str) -> str:
    if label.lower() in _CONLLU_COLUMNS:
        return str(word.get(label.lower()) or "_")
    features = {name.lower(): value for name, value in (word.get("feats") or {}).items()}
    return str(features.get(label.lower()) or "_")


def _aligned(sentence: conllu.TokenList) -> tuple[str, list[tuple[conllu.Token, Span]]]:
    """The sentence as it was written, and each word's characters in it."""
    surface = list(_surface_tokens(sentence))
    text = sentence.metadata.get("text") or ""
    if "".join(text.split()) != "".join("".join(token["form"].split()) for token, _ in surface):
        text = "".join(
            token["form"] + ("" if (token.get("misc") or {}).get("SpaceAfter") == "No" else " ")
            for token, _ in surface
        ).rstrip()
    characters = iter([at for at, character in enumerate(text) if not character.isspace()])

    def take(form: str) -> Span:
        taken = [next(characters) for _ in "".join(form.split())]
        return (taken[0], taken[-1] + 1) if taken else (0, 0)

    words = []
    for token, parts in surface:
        if "".join(part["form"] for part in parts) == token["form"]:
            words += [(part, take(part["form"])) for part in parts]
        else:  # French "du" stands for "de le", so both words get all of it
            span = take(token["form"])
            words += [(part, span) for part in parts]
    return text, words


def _surface_tokens(
    sentence: conllu.TokenList,
) -> Iterator[tuple[conllu.Token, list[conllu.Token]]]:
    """Each token that stands in the text, with its words. Empty nodes (4.1) stand nowhere."""
    words = {token["id"]: token for token in sentence if isinstance(token["id"], int)}
    covered = 0
    for token in sentence:
        match token["id"]:
            case (first, "-", last):
                covered = last
                yield token, [words[number] for number in range(first, last + 1)]
            case int(number) if number > covered:
                yield token, [token]
