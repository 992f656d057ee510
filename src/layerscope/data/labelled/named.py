"""Probe data by name: the built-in samples and the public sets."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from layerscope.data.public import DATA_SETTING, PUBLIC_TASKS, data_folder, fetch
from layerscope.data.tables import read_rows
from layerscope.models.errors import InputError

from .columns import read_columns
from .passages import SAMPLES, Label, Passage
from .pronouns import as_pairs, gap_references, sample_references
from .rows import read_table
from .treebank import read_treebank

# Each is a file, and the label that it is read for by default.
SAMPLE_FILES = {
    "pos": (SAMPLES / "pos.conllu", None),
    "syntax": (SAMPLES / "syntax.conllu", "deprel"),
    "entities": (SAMPLES / "entities.iob2", None),
    **{name: (SAMPLES / f"{name}.csv", None) for name in ("sentiment", "intent")},
}
TREEBANKS = ("ud-english", "ud-chinese")


def split(train: Iterable[Passage], test: Iterable[Passage]) -> Iterator[Passage]:
    yield from (passage._replace(is_test=False) for passage in train)
    yield from (passage._replace(is_test=True) for passage in test)


def public_treebank(name: str, label: str) -> Iterator[Passage]:
    return split(*(read_treebank(file, label) for file in fetch(name)))


def _blimp() -> Iterator[Passage]:
    """Whether a verb agrees with its subject. Both forms of a sentence stay on one side."""
    for number, row in enumerate(PUBLIC_TASKS["blimp"]().to_dict("records"), 1):
        for column, name in (("answer", "agrees"), ("foil", "disagrees")):
            text = f"{row['prompt']} {row[column]}"
            label = Label(((len(row["prompt"]) + 1, len(text)),), name)
            yield Passage(text, f"blimp, row {number}", [label], row["prompt"])


def _relations() -> Iterator[Passage]:
    """A player's sport, read at the end of the name."""
    facts = PUBLIC_TASKS["relations"]().query("relation == 'plays pro sport'")
    return read_table(facts, "subject", "answer", ["subject"])


def _clinc() -> Iterator[Passage]:
    parts = json.loads(fetch("clinc150")[0].read_bytes())
    for part in ("train", "test"):
        for number, (text, intent) in enumerate(parts[part], 1):
            place = f"clinc150 {part}, row {number}"
            yield Passage(text, place, [Label((), intent)], is_test=part == "test")


def _isarcasm() -> Iterator[Passage]:
    for file, column in zip(fetch("isarcasm"), ("tweet", "text"), strict=True):
        for place, cells, _ in read_rows(file, [column, "sarcastic"]):
            if text := cells[column].strip():  # one published row is empty
                yield Passage(
                    text, place, [Label((), cells["sarcastic"])], is_test=column == "text"
                )


def sentiment_files() -> list[Path]:
    folder = data_folder()
    return sorted(folder.glob("uci_sentiment/*_labelled.txt")) if folder else []


def _uci_sentiment() -> Iterator[Passage]:
    if not (files := sentiment_files()):
        raise InputError(
            "The Sentiment Labelled Sentences (Kotzias et al. 2015, CC BY 4.0) have no pinned "
            "source. Get them from the UCI repository and give a file's path, or put them in "
            f"uci_sentiment/ under the folder that {DATA_SETTING} names."
        )
    return (passage for file in files for passage in read_table(file, "1", "2"))


READY_MADE: dict[str, Callable[[], Iterator[Passage]]] = {
    "coreference": lambda: as_pairs(sample_references()),
    "sarcasm": lambda: read_table(SAMPLES / "sarcasm.csv", group="pair"),
    "uner": lambda: split(*(read_columns(file, None, None) for file in fetch("uner"))),
    "blimp": _blimp,
    "gap": lambda: as_pairs(gap_references()),
    "clinc150": _clinc,
    "isarcasm": _isarcasm,
    "relations": _relations,
    "uci-sentiment": _uci_sentiment,
}
