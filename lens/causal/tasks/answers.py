"""An answer's spelling and tokens, cut out of the jointly encoded prompt and answer."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import takewhile

from layerscope.data.spacing import is_unspaced, spaced
from layerscope.models.tokenizer import Tokenizer

_PLAIN_WORD_END = re.compile(r"(?:^|\s)[\"“‘(]?[^\W\d_]+(?:['’-][^\W\d_]+)*$")


def spellings(prompt: str, answer: str) -> tuple[str, str]:
    """The answer as prose would space it, and the other way if the text may be meant so."""
    answer = answer.rstrip(" \t\xa0") or answer  # padding in a cell would be scored as a token
    if prompt.endswith(" ") and answer.strip(" "):
        answer = answer.removeprefix(" ")
    usual = spaced(prompt, answer)
    is_settled = prompt[-1].isspace() or answer[0].isspace() or answer in (".", ",")
    if is_settled or (is_unspaced(prompt[-1]) and is_unspaced(answer[0])):
        return usual, usual
    return usual, " " + answer if usual == answer else answer


def reads_as_prose(prompt: str, answer: str) -> bool:
    """A word after a plain word nearly always has a space. In code, among digits or between
    scripts, either spelling is a guess."""
    first = answer.lstrip()[:1]
    if not first.isalnum() or is_unspaced(prompt[-1]) or is_unspaced(first):
        return False
    if unicodedata.name(first, "").startswith("HANGUL"):  # its particles join the word before
        return False
    return bool(_PLAIN_WORD_END.search(prompt[-100:]))


def split_answers(
    tokenizer: Tokenizer, prompt: str, answers: Sequence[str | int], bos: bool | None
) -> tuple[list[int], list[list[int]]]:
    """The tokens that all the answers follow, and each answer's own.

    Where an answer merges with the end of the prompt, the cut comes before the merged token. An
    answer that is a number is a token's id.
    """
    texts = [prompt + answer if isinstance(answer, str) else prompt for answer in answers]
    alone, *joined = tokenizer.encode([prompt, *texts], bos)
    for ids, answer in zip(joined, answers, strict=True):
        ids += [answer] if isinstance(answer, int) else []
    columns = zip(alone, *(ids[:-1] for ids in joined), strict=False)
    shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
    return shared, [ids[len(shared) :] for ids in joined]
