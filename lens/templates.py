"""Finding the templates that prompts were made from, by their tokens alone."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from layerscope.data.prompts import Sequences

MAX_TEMPLATES = 100
_LARGEST_SHARE_ALONE = 0.25  # in running text, a few sentences resemble each other by chance
_LONGEST_STRETCH = 1.5  # of a prompt against its template
_SLOT = -1


class Template(NamedTuple):
    members: list[int]  # rows of the reference, which are all equally long
    pattern: list[int]  # the tokens that most members share, and -1 where they vary


class Fit(NamedTuple):
    template: int
    places: list[int | None]  # for each position of a prompt, the template's own


def find_templates(reference: Sequences) -> list[Template]:
    """Groups of equal length that agree in most tokens, or none if the reference is free text."""
    rows_by_length = defaultdict(list)
    for row, sequence in enumerate(reference):
        rows_by_length[len(sequence)].append(row)
    templates, n_alone = [], 0
    for rows in rows_by_length.values():
        tokens = np.array([reference[row] for row in rows])
        for group in _alike(tokens):
            if _varies(tokens[group]):
                templates.append(Template([rows[n] for n in group], _pattern(tokens[group])))
            else:
                n_alone += len(group)
            if n_alone > _LARGEST_SHARE_ALONE * len(reference) or len(templates) > MAX_TEMPLATES:
                return _as_one_template(tokens) if len(rows_by_length) == 1 else []
    return templates


def best_fit(prompt: Sequence[int], templates: list[Template]) -> Fit | None:
    """The template of whose fixed tokens the prompt has most, if that is over half of them.

    A slot may take more tokens than it does in the template, as a rare name does.
    """
    best, most = None, (0, False)
    for number, (_, pattern) in enumerate(templates):
        if not 1 / _LONGEST_STRETCH <= len(prompt) / len(pattern) <= _LONGEST_STRETCH:
            continue
        n_fixed = len(pattern) - 1 - pattern[1:].count(_SLOT)
        places = _aligned(prompt, pattern)
        pairs = zip(prompt[1:], places[1:], strict=True)
        n_shared = sum(place is not None and token == pattern[place] for token, place in pairs)
        score = (n_shared, len(prompt) == len(pattern))
        if n_shared > n_fixed / 2 and score > most:
            best, most = Fit(number, places), score
    return best


def _alike(tokens: Int[np.ndarray, "row position"]) -> Iterator[Int[np.ndarray, "_member"]]:
    left = np.arange(len(tokens))
    while len(left):
        n_shared = (tokens[left, 1:] == tokens[left[0], 1:]).sum(axis=1)
        is_member = 2 * n_shared > tokens.shape[1] - 1
        is_member[0] = True
        yield left[is_member]
        left = left[~is_member]


def _varies(tokens: Int[np.ndarray, "row position"]) -> bool:
    """The mean of copies would be the activation itself."""
    return bool((tokens != tokens[0]).any())


def _pattern(tokens: Int[np.ndarray, "row position"]) -> list[int]:
    middle = np.sort(tokens, axis=0)[len(tokens) // 2]  # where a majority's token must stand
    is_fixed = 2 * (tokens == middle).sum(axis=0) > len(tokens)
    return list(np.where(is_fixed, middle, _SLOT).tolist())


def _as_one_template(tokens: Int[np.ndarray, "row position"]) -> list[Template]:
    """Prompts of one length that all have some token in one place were aligned on purpose."""
    is_aligned = len(tokens) > 2 and (tokens[:, 1:] == tokens[0, 1:]).all(axis=0).any()
    if not (is_aligned and _varies(tokens)):
        return []
    return [Template(list(range(len(tokens))), _pattern(tokens))]


def _aligned(prompt: Sequence[int], pattern: list[int]) -> list[int | None]:
    if len(prompt) == len(pattern):
        pairs = zip(prompt, pattern, strict=True)
        if all(fixed in (token, _SLOT) for token, fixed in pairs):
            return list(range(len(prompt)))
    places: list[int | None] = []
    matcher = SequenceMatcher(None, prompt, pattern, autojunk=False)
    for _, start, end, first, last in matcher.get_opcodes():
        # A word has been seen whole at its last token, so slots are aligned at their ends.
        shifted = (max(first, position - end + last) for position in range(start, end))
        places += [place if first < last else None for place in shifted]
    return places
