"""From labelled text to a problem: numbered targets, and splits that no group or copy crosses."""

import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from random import Random

import numpy as np

from layerscope.data.labelled.passages import Labelled
from layerscope.models.errors import InputError, excerpt

from .collecting import Placement

log = logging.getLogger(__name__)

MAX_LABELS = 2000
_HELD_OUT_ONE_IN = 5
_ENOUGH_DOCUMENTS = 10
_FEWEST_ITEMS = 8
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")


def plain(text: str) -> str:
    """Texts that differ only in case, spacing and Unicode form count as copies."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def groups_of(data: Labelled) -> list[int]:
    """For each item, its group or document if the data marks enough, and otherwise its text."""
    marked = {passage.group for passage in data.passages if not passage.is_test}
    by_group = data.is_grouped or len(marked) >= _ENOUGH_DOCUMENTS
    numbers: dict[tuple[bool, str], int] = {}
    keys = [
        (True, p.group) if by_group and p.group else (False, plain(p.text)) for p in data.passages
    ]
    return [numbers.setdefault(keys[item.passage], len(numbers)) for item in data.items]


def hold_out(groups: Sequence[int], labels: Sequence[str | float], seed: int) -> list[bool]:
    """Every fifth group, after shuffling and sorting by label, so that both sides are alike."""
    label_of = dict(zip(groups, labels, strict=True))
    order = sorted(Random(seed).sample(list(label_of), len(label_of)), key=label_of.__getitem__)
    held_out = set(order[_HELD_OUT_ONE_IN // 2 :: _HELD_OUT_ONE_IN] or order[-1:])
    return [group in held_out for group in groups]


class Problem:
    """`train` and `test` number the data's items. The first `n_fit` of `train` are fitted while the
    penalty is chosen on the rest."""

    def __init__(self, data: Labelled, placement: Placement, is_numeric: bool, seed: int) -> None:
        self.data, self.is_numeric = data, is_numeric
        self.slots, is_placed = placement.locate(data)
        values: list[str | float] = [item.label for item in data.items]
        if is_numeric:
            values = [*self._numbers()]
        groups = np.array(groups_of(data))
        is_test = np.array([data.passages[item.passage].is_test for item in data.items])
        if not is_test.any():
            is_test = np.array(hold_out(groups.tolist(), values, seed))
        train = np.flatnonzero(is_placed & ~is_test)
        self.test = self._without_copies(train, np.flatnonzero(is_placed & is_test))
        if len(train) < _FEWEST_ITEMS or len(set(groups[train])) < 2 or not len(self.test):
            what = "groups" if data.is_grouped else "different texts"
            raise InputError(f"{data.name} has too few {what} to fit and test a probe.")
        is_check = np.array(hold_out(groups[train].tolist(), [values[n] for n in train], seed))
        self.train, self.n_fit = (
            np.append(train[~is_check], train[is_check]),
            int((~is_check).sum()),
        )
        self.clusters = np.unique(groups[self.test], return_inverse=True)[1]

        if not self.clusters.any():
            log.warning("The test items form one group, so their scores have no interval")

        if len(known := {values[n] for n in train}) < 2:
            raise InputError(f"{data.name} has only one label to train on, {excerpt(str(*known))}.")
        self.labels = ["value"] if is_numeric else self._checked_labels()
        self.targets = np.array(values, np.float32) if is_numeric else self._numbered()
        self.truth = self.targets[self.test]
        self.control = self._control(seed) if data.n_spans == 1 and not is_numeric else None

    def _place(self, item: int) -> str:
        return self.data.passages[self.data.items[item].passage].place

    def _numbers(self) -> Iterator[float]:
        """A comma is a decimal mark if no label has a point, and some label rules thousands out."""
        labels = [item.label for item in self.data.items]
        is_decimal = not any("." in label for label in labels) and any(
            "," in label and not _THOUSANDS.fullmatch(label) for label in labels
        )
        dotted = [label for label in labels if "." in label]
        if (
            dotted
            and all(_THOUSANDS.fullmatch(label.replace(".", ",")) for label in dotted)
            and any(re.fullmatch(r"[-+]?\d{3}", label) for label in labels)
        ):
            raise InputError(
                f"{self._place(labels.index(dotted[0]))}, has the label {excerpt(dotted[0])}, "
                "whose point may mark thousands. Save the numbers with no mark for thousands or, "
                "if these are decimals, with a fourth decimal place."
            )
        for item, label in enumerate(labels):
            written = label.replace(",", ".") if is_decimal else label
            if not (_NUMBER.fullmatch(written) and math.isfinite(float(written))):
                raise InputError(
                    f"{self._place(item)}, has the label {excerpt(label)}. Ridge needs plain "
                    "numbers, such as 1234.5, with one kind of decimal mark and none for thousands."
                )
            yield float(written)

    def _without_copies(self, train: np.ndarray, test: np.ndarray) -> np.ndarray:
        """Different groups can hold the same sentence, and so can a test set that was given."""
        texts, items = [plain(passage.text) for passage in self.data.passages], self.data.items
        seen = {texts[items[n].passage] for n in train}
        is_new = np.array([texts[items[n].passage] not in seen for n in test], bool)
        if n_copies := int((~is_new).sum()):
            if n_copies == len(test) and any(passage.is_test for passage in self.data.passages):
                raise InputError(
                    "Every test text is also a training text, so a score would measure only "
                    "memory. Give other texts, or no test set."
                )
            log.info(
                "%d of %d test items repeat a training text and are not scored", n_copies, len(test)
            )
        return np.asarray(test[is_new])

    def _checked_labels(self) -> list[str]:
        name, items = self.data.name, self.data.items
        known = sorted({items[n].label for n in self.train})
        if len(known) > MAX_LABELS or len(known) == len(self.train):
            raise InputError(
                f"{name} has {len(known):,} different labels for {len(self.train):,} training "
                f"items. A probe takes up to {MAX_LABELS:,}, and they must recur. Is this the "
                "right column? Numbers need `--kind ridge`."
            )
        if len(known) > 10 and all(_NUMBER.fullmatch(each.replace(",", ".")) for each in known):
            values = sorted(float(each.replace(",", ".")) for each in known)
            if any(value % 1 for value in values) or values[-1] - values[0] > 2 * len(values):
                raise InputError(
                    f"{name} has {len(known)} different numbers as labels, which look like "
                    "amounts. Use `--kind ridge` or, if they are classes, put a letter before each."
                )
            log.info(
                "%d whole numbers are read as classes. Amounts need `--kind ridge`.", len(known)
            )
        spellings: dict[str, str] = {}
        for number, (_, spans, label) in enumerate(items):
            gist = re.sub(r"(?<=\d)[.,]0+$", "", plain(label)).rstrip(".")
            if not spans and (first := spellings.setdefault(gist, label)) != label:
                raise InputError(
                    f"{self._place(number)}, has the label {excerpt(label)}, and an earlier row "
                    f"has {excerpt(first)}. Spell them alike, or rename one if they differ."
                )
        counts = Counter(item.label for item in items)
        listed = ", ".join(f"{excerpt(label)} ({n:,})" for label, n in counts.most_common(6))
        log.info("%s has %d labels: %s%s", name, len(counts), listed, ", …" * (len(counts) > 6))
        lone = [n for n, item in enumerate(items) if counts[item.label] == 1]
        if lone and not self.data.n_spans:
            first = f"{excerpt(items[lone[0]].label)} in {self._place(lone[0])}"
            log.warning("Labels that only one row has: %d (first: %s)", len(lone), first)
        return known

    def _numbered(self) -> np.ndarray:
        """Labels that training lacks get numbers past those that a probe can predict."""
        items, numbers = self.data.items, {label: n for n, label in enumerate(self.labels)}
        targets = np.array([numbers.setdefault(item.label, len(numbers)) for item in items])
        if unseen := self.test[targets[self.test] >= len(self.labels)].tolist():
            first = f"{excerpt(items[unseen[0]].label)} in {self._place(unseen[0])}"
            if len(unseen) == len(self.test):
                raise InputError(f"No test label occurs in training. The first is {first}.")
            log.warning(
                "%d test items have labels that training lacks, and count as wrong. "
                "The first is %s.",
                *(len(unseen), first),
            )
        return targets

    def _control(self, seed: int) -> np.ndarray:
        """Hewitt and Liang's task: each word type has one label, drawn from the real ones."""
        types: dict[str, int] = {}
        words = [types.setdefault(self.data.words(i)[0], len(types)) for i in self.data.items]
        drawn = np.random.default_rng(seed % 2**32).choice(self.targets[self.train], len(types))
        return np.asarray(drawn[words])
