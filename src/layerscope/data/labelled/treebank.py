"""CoNLL-U: a label for each word, or for each pair of a word and its head."""

import logging
from collections.abc import Iterator
from random import Random

import conllu
from conllu.exceptions import ParseException

from layerscope.data.sources import open_text
from layerscope.defaults import Location
from layerscope.models.errors import InputError
from layerscope.models.tokenizer import MAX_CHARACTERS

from .passages import Label, Passage, Span, word_spans

log = logging.getLogger(__name__)

_COLUMNS = ("form", "lemma", "upos", "xpos", "deprel")
_Words = list[tuple[conllu.Token, Span]]


def read_treebank(path: Location, label: str, group: str | None = None) -> Iterator[Passage]:
    """`group` is the key of a comment, which holds until the next comment with that key."""
    number, n_unlabelled, current, random = 0, 0, None, Random(0)
    with open_text(path, longest_line=MAX_CHARACTERS) as file:
        try:
            for sentence in conllu.parse_incr(file):
                if group:
                    current = sentence.metadata.get(group, current)
                elif any(key.startswith("newdoc") for key in sentence.metadata):
                    current = f"{path} {number}"
                text, words = _aligned(sentence)
                if label.lower() in ("arc", "arc-label"):
                    labels = list(_arcs(words, label.lower() == "arc-label", random))
                else:
                    labels = [Label((span,), _word_label(word, label)) for word, span in words]
                kept = [each for each in labels if each.name != "_"]
                number, n_unlabelled = number + 1, n_unlabelled + len(labels) - len(kept)
                yield Passage(text, f"{path}, sentence {number}", kept, current)
        except (ParseException, KeyError) as error:
            raise InputError(
                f"{path}, sentence {number + 1}, is not valid CoNLL-U: {error}"
            ) from error
    if n_unlabelled:
        log.info("%s: %d words have no %s and are left out", path, n_unlabelled, label)


def _word_label(word: conllu.Token, label: str) -> str:
    if label.lower() in _COLUMNS:
        return str(word.get(label.lower()) or "_")
    features = (word.get("misc") or {}) | (word.get("feats") or {})
    return str({name.lower(): value for name, value in features.items()}.get(label.lower()) or "_")


def _arcs(words: _Words, by_relation: bool, random: Random) -> Iterator[Label]:
    """Each word and its head. Unless `by_relation`, each is set against a pair that is no arc and
    lies as far apart, so that distance tells nothing."""
    spans = {word["id"]: span for word, span in words}
    arcs = {(word["id"], word["head"]): word["deprel"] for word, _ in words if word.get("head")}
    for (dependent, head), relation in arcs.items():
        if by_relation:
            yield Label((spans[dependent], spans[head]), relation)
            continue
        shifted = [(n, n + head - dependent) for n in spans if n + head - dependent in spans]
        if others := [(a, b) for a, b in shifted if (a, b) not in arcs and (b, a) not in arcs]:
            a, b = random.choice(others)
            yield Label((spans[dependent], spans[head]), "arc")
            yield Label((spans[a], spans[b]), "no arc")


def _aligned(sentence: conllu.TokenList) -> tuple[str, _Words]:
    """The sentence as it was written, and each word's characters in it."""
    pieces: list[tuple[str, list[conllu.Token]]] = []
    rebuilt = ""
    for token, parts in _surface_tokens(sentence):
        is_joined = (token.get("misc") or {}).get("SpaceAfter") == "No"
        rebuilt += token["form"] + " " * (not is_joined)
        if "".join(part["form"] for part in parts) == token["form"]:
            pieces += [(part["form"], [part]) for part in parts]
        else:  # French "du" stands for "de le", so both words get all of it
            pieces.append((token["form"], parts))
    text, spans = word_spans([form for form, _ in pieces], sentence.metadata.get("text"), rebuilt)
    return text, [(w, span) for (_, parts), span in zip(pieces, spans, strict=True) for w in parts]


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
