"""Recognising a chat that a template has written out as text, so that it is kept whole."""

import re
from collections.abc import Collection

# The marks of ChatML, Llama, Gemma, Mistral, Phi, Zephyr, OLMo and DeepSeek.
_OPENS = (
    r"<\|(?:im_start|start_header_id|system|user|assistant)\|>|<start_of_turn>|\[INST\]|<｜User｜>"
)
_CLOSES = r"<\|(?:im_end|eot_id|eom_id|end)\|>|<end_of_turn>|</s>|<｜end▁of▁sentence｜>"

TURN_MARK = re.compile(f"{_OPENS}|{_CLOSES}|<s>")
_OPENING = re.compile(_OPENS)
_TURN_START = re.compile(rf"\s*(?:<[^<>\s]+>\s*)?(?:{_OPENS})")  # perhaps after a BOS
_CHAT_START = re.compile(
    rf"\s*(?:(?:<s>|<bos>|<\|begin_of_text\|>)\s*(?:{_OPENS})|(?:{_OPENS})system\b|<\|system\|>)"
)
_OPEN_OR_CLOSE = re.compile(rf"(?P<opens>{_OPENS})|{_CLOSES}|<\|endoftext\|>")
_ANY_MARK = re.compile(r"<[|｜][^<>\s]+>|<\w+_\w+>|\[/?[A-Z_]{3,}\]")


def marks_in(template: str) -> frozenset[str]:
    """The marks that a chat template writes out."""
    return frozenset(_ANY_MARK.findall(template))


def is_chat(text: str, own_marks: Collection[str] = ()) -> bool:
    others = (mark for mark in own_marks if mark != "<|endoftext|>")
    return bool(_OPENING.search(text)) or any(mark in text for mark in others)


def starts_turn(text: str) -> bool:
    return bool(_TURN_START.match(text))


def starts_chat(text: str) -> bool:
    """Only a chat's first turn follows a BOS, or is the system's."""
    return bool(_CHAT_START.match(text))


def is_inside_turn(line: str, was_inside: bool) -> bool:
    """Whether a turn is open after this line of a chat."""
    marks = list(_OPEN_OR_CLOSE.finditer(line))
    return bool(marks[-1]["opens"]) if marks else was_inside
