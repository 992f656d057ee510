"""Cutting the tokens of an answer out of the jointly encoded prompt and answer."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import takewhile

from ...models.tokenizer import Tokenizer

_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "IDEOGRAPHIC", "FULLWIDTH", "THAI")


def spaced(prompt: str, answer: str) -> str:
    """The answer with the leading space that people and spreadsheets drop."""
    if not prompt or not answer or prompt[-1].isspace() or answer[0].isspace():
        return answer
    before, first = prompt[-1], answer[0]
    # What opens a bracket, a quotation, a number or a name stands apart from the word before it.
    begins = re.match(r"&|[@#]\w", answer) or (re.match(r"[-.]\d", answer) and not before.isdigit())
    begins_quotation = first == '"' and prompt.count('"') % 2 == 0 and not before.isdigit()
    is_mark = unicodedata.category(first) in ("Pc", "Pd", "Pe", "Pf", "Po")
    closes = is_mark and not (begins or begins_quotation)
    opens = unicodedata.category(before) in ("Ps", "Pi") or re.search(r"(\w-|\s[\"'$])$", prompt)
    unspaced = unicodedata.name(first, "").startswith(_UNSPACED_SCRIPTS)
    if closes or opens or unspaced or (before.isdigit() and first.isdigit()):
        return answer
    return " " + answer


def occurrences(part: str, text: str) -> list[tuple[int, int]]:
    """The characters of each place where the part stands: as whole words, if it ever does."""
    wanted = re.escape(part.strip())
    for pattern in (rf"(?<!\w){wanted}(?!\w)", wanted) if wanted else ():
        if found := [match.span() for match in re.finditer(pattern, text)]:
            return found
    return []


def split_answers(
    tokenizer: Tokenizer, prompt: str, answers: Sequence[str], bos: bool | None
) -> tuple[list[int], list[list[int]]]:
    """The tokens that all the answers follow, and each answer's own.

    Where an answer merges with the end of the prompt, the cut comes before the merged token.
    """
    alone, *joined = tokenizer.encode([prompt, *(prompt + answer for answer in answers)], bos)
    columns = zip(alone, *(ids[:-1] for ids in joined), strict=False)
    shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
    return shared, [ids[len(shared) :] for ids in joined]
