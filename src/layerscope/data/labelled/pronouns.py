"""Coreference: a pronoun with its antecedent and a rival, both of which come before it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from random import Random
from typing import NamedTuple

from layerscope.data.public import fetch
from layerscope.data.tables import read_rows

from .passages import Label, Passage, Span


class Reference(NamedTuple):
    text: str
    place: str
    pronoun: Span
    antecedent: Span
    rival: Span
    is_test: bool = False

    def distance(self, mention: Span) -> int:
        return len(self.text[mention[1] : self.pronoun[1]].split())


_PEOPLE = {
    "he": "the king,the boy,my uncle,the waiter,the old man,the priest,my brother,the prince,the "
    "father,John,Peter,David,Thomas,Henry,Robert",
    "she": "the queen,the girl,my aunt,the waitress,the old woman,the nun,my sister,the princess,"
    "the mother,Mary,Anna,Laura,Susan,Emma,Alice",
    "they": "the soldiers,the children,my parents,the farmers,the students,the sailors,the "
    "neighbours,the guests,the twins,the workers",
}
_MEETINGS = (
    "{} met {} at the station,{} waved to {} from the bridge,{} wrote to {} last week,{} sat "
    "beside {} at dinner,{} argued with {} all morning,{} walked home with {},{} waited for {} "
    "outside,{} had lunch with {} on Sunday,{} called {},{} travelled north with {}"
).split(",")
_LINKS = (" because ", ", and later ", ", although ", ". Afterwards ", ", but then ", " before ")
_ENDINGS = ("left early.", "felt tired.", "had no money.", "went to bed.", "said nothing.")


def sample_references() -> list[Reference]:
    """Model-written templates, in which gender or number settles who is meant."""
    return list(islice(_generate(Random(0)), 400))


def _generate(random: Random) -> Iterator[Reference]:
    seen: set[str] = set()
    while True:
        pronouns = random.sample(list(_PEOPLE), 2)
        people = [random.choice(_PEOPLE[each].split(",")) for each in pronouns]
        meeting, meant = random.choice(_MEETINGS).format(*people), len(seen) % 2
        start = meeting[0].upper() + meeting[1:] + random.choice(_LINKS)
        second = meeting.index(people[1], len(people[0]))
        spans = [(0, len(people[0])), (second, second + len(people[1]))]
        if meeting not in seen:
            seen.add(meeting)
            text, pronoun = f"{start}{pronouns[meant]} {random.choice(_ENDINGS)}", pronouns[meant]
            place = f"coreference, row {len(seen)}"
            yield Reference(
                text, place, (len(start), len(start) + len(pronoun)), spans[meant], spans[1 - meant]
            )


def gap_references() -> Iterator[Reference]:
    """The rows of GAP that a causal model can solve at the pronoun, cut off there."""
    columns = ["Text", "A-coref", "B-coref"]
    columns += [name + part for name in ("Pronoun", "A", "B") for part in ("", "-offset")]
    for is_test, file in enumerate(fetch("gap")):
        for place, cells, _ in read_rows(file, columns):
            starts = {name: int(cells[f"{name}-offset"]) for name in ("Pronoun", "A", "B")}
            spans = {name: (at, at + len(cells[name])) for name, at in starts.items()}
            pronoun, (rival, meant) = (
                spans["Pronoun"],
                sorted("AB", key=lambda n: cells[f"{n}-coref"]),
            )
            is_whole = all(cells["Text"][a:b] == cells[name] for name, (a, b) in spans.items())
            if is_whole and cells["A-coref"] != cells["B-coref"] and max(spans.values()) == pronoun:
                text = cells["Text"][: pronoun[1]]
                yield Reference(text, place, pronoun, spans[meant], spans[rival], bool(is_test))


def matched_mentions(references: Iterable[Reference]) -> list[tuple[Reference, Span, bool]]:
    """Antecedents and rivals, as many of one as of the other at each distance from the pronoun."""
    by_distance: dict[object, tuple[list[Reference], list[Reference]]] = defaultdict(
        lambda: ([], [])
    )
    for each in references:
        for is_meant, mention in enumerate((each.rival, each.antecedent)):
            # In steps of a fifth, and apart for the nearer and the farther of the two.
            step = round(math.log(each.distance(mention), 1.2))
            is_nearer = mention == max(each.rival, each.antecedent)
            by_distance[each.is_test, step, is_nearer][is_meant].append(each)
    return [
        mention
        for rivals, meant in by_distance.values()
        for a, b in zip(rivals, meant, strict=False)
        for mention in ((a, a.rival, False), (b, b.antecedent, True))
    ]


def as_pairs(references: Iterable[Reference]) -> Iterator[Passage]:
    labels = defaultdict(list)
    for each, mention, is_meant in matched_mentions(references):
        labels[each].append(Label((mention, each.pronoun), "same" if is_meant else "different"))
    return (Passage(each.text, each.place, own, None, each.is_test) for each, own in labels.items())
