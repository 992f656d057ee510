"""The built-in tasks, as endless streams of rows. Their words and facts are model-written."""

from collections.abc import Callable, Iterator
from random import Random

TaskRow = dict[str, str]


def _ioi(random: Random) -> Iterator[TaskRow]:
    """Indirect object identification (Wang et al. 2022). The corruption swaps the giver."""
    names = (
        "Mary John Tom James Dan Martin Amy Anna Paul Sarah Mark Laura David Kate Peter Emma "
        "Michael Rachel Jack Alice Robert Susan Daniel Lucy"
    ).split()
    templates = (
        "When {} and {} went to the {place}, {giver} gave a {thing} to",
        "After {} and {} arrived at the {place}, {giver} handed a {thing} to",
        "While {} and {} were working at the {place}, {giver} passed a {thing} to",
        "Then, {} and {} went to the {place}. {giver} gave a {thing} to",
    )
    while True:
        template, pair = random.choice(templates), random.sample(names, 2)
        giver, receiver = random.sample(pair, 2)
        scene = {
            "place": random.choice(("store park school office station garden hospital").split()),
            "thing": random.choice(("drink book ring ball letter snack bag key").split()),
        }
        yield {
            "prompt": template.format(*pair, giver=giver, **scene),
            "answer": receiver,
            "foil": giver,
            "corrupted": template.format(*pair, giver=receiver, **scene),
        }


def _induction(random: Random) -> Iterator[TaskRow]:
    """A list of words starts again. The corruption changes the word that is to be copied."""
    words = (
        "apple river stone chair cloud horse paper glass music train bread light ocean tiger "
        "window garden silver doctor pencil market forest bottle winter island camera engine "
        "castle mirror coffee button planet ladder rabbit candle bridge jacket"
    ).split()
    while True:
        foil, *listed = random.sample(words, 9)
        at = random.randrange(3, 7)
        changed = [*listed[:at], foil, *listed[at + 1 :]]
        yield {
            "prompt": " ".join(listed + listed[:at]),
            "answer": listed[at],
            "foil": foil,
            "corrupted": " ".join(changed + listed[:at]),
        }


def _greater_than(random: Random) -> Iterator[TaskRow]:
    """Hanna et al. 2023. Every ending above `threshold` is right, and every other is wrong."""
    nouns = ("war reign famine siege dynasty voyage feud truce rebellion alliance plague").split()
    while True:
        noun, century, year = random.choice(nouns), random.randint(11, 17), random.randint(2, 98)
        template = f" The {noun} lasted from the year {century}{{:02}} to the year {century}"
        yield {
            "prompt": template.format(year),
            "threshold": str(year),
            "corrupted": template.format(1),
        }


def _agreement(random: Random) -> Iterator[TaskRow]:
    """A verb agrees with its subject, past a nearer noun. The corruption flips the subject."""
    nouns = ("author farmer pilot doctor teacher driver singer student guard officer").split()
    links = ["near the", "behind the", "next to the", "who liked the", "who met the"]
    verbs = [("is", "are"), ("was", "were"), ("has", "have")]
    while True:
        (subject, attractor), plural = random.sample(nouns, 2), random.randrange(2)
        forms, verb = (subject, subject + "s"), random.choice(verbs)
        rest = f"{random.choice(links)} {attractor}{'' if plural else 's'}"
        yield {
            "prompt": f"The {forms[plural]} {rest}",
            "answer": verb[plural],
            "foil": verb[1 - plural],
            "corrupted": f"The {forms[1 - plural]} {rest}",
            "subject": forms[plural],
        }


_FACTS = {
    "The capital of {} is the city of": (
        "France:Paris,Italy:Rome,Spain:Madrid,Germany:Berlin,Japan:Tokyo,Russia:Moscow,"
        "Egypt:Cairo,Greece:Athens,Poland:Warsaw,Austria:Vienna,Ireland:Dublin,Norway:Oslo,"
        "China:Beijing,Iran:Tehran,Cuba:Havana,Thailand:Bangkok"
    ),
    "Most people in {} speak": (
        "Brazil:Portuguese,Mexico:Spanish,Austria:German,Egypt:Arabic,Australia:English,"
        "Iran:Persian,Argentina:Spanish,Jordan:Arabic"
    ),
    "{} plays the sport of": (
        "Michael Jordan:basketball,Tiger Woods:golf,Roger Federer:tennis,Lionel Messi:soccer,"
        "Tom Brady:football,Wayne Gretzky:hockey,Babe Ruth:baseball,LeBron James:basketball"
    ),
    "The {} is made by": (
        "iPhone:Apple,Xbox:Microsoft,PlayStation:Sony,Kindle:Amazon,Wii:Nintendo,Mustang:Ford"
    ),
}


def _facts(random: Random) -> Iterator[TaskRow]:
    """Factual recall. The corruption asks about another subject, whose object is the foil."""
    facts = [(t, *fact.split(":")) for t, listed in _FACTS.items() for fact in listed.split(",")]
    while True:
        template, subject, answer = random.choice(facts)
        _, other, foil = random.choice([f for f in facts if f[0] == template and f[2] != answer])
        yield {
            "prompt": template.format(subject),
            "answer": answer,
            "foil": foil,
            "corrupted": template.format(other),
            "subject": subject,
        }


GENERATORS: dict[str, Callable[[Random], Iterator[TaskRow]]] = {
    "ioi": _ioi,
    "induction": _induction,
    "greater-than": _greater_than,
    "agreement": _agreement,
    "facts": _facts,
}
