"""Undoing hard wrapping. Its line breaks are no part of the text, and a model is surprised by each.

Prose was wrapped if its lines end where the next word would not have fitted, and mostly in the
middle of a sentence. Code, verse and lists end their lines for reasons of their own.
"""

import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

from .spacing import is_unspaced

Lines = Sequence[str]  # of one paragraph, without their line ends

_NARROWEST, _NARROWEST_PAIR = 16, 50  # columns; two lines alone say little
_FULL, _NEARLY_FULL = 0.93, 0.75  # of the width, with the next word; people rewrap by hand
_CODE = re.compile(
    r"[{}<>=|\\\t]|\w[(\[]|[a-z]_[a-z]|\w\.[a-z]{2}|^\s*(?:#|//|/?\*\s|import |from \S+ import )"
)
_OWN_LINE = re.compile(r"\s*(?:[-*+•·–]\s|\(?(?:\d{1,3}|[a-z])[.)]\s|\d{1,3}、|#|```|[A-Z]\w*: )")
_SENTENCE_END = re.compile(r"[.!?](?:\W|$)|[。！？।؟]")


def unwrapped(paragraphs: Sequence[Lines]) -> list[str]:
    """Paragraphs that are clearly wrapped tell the width, by which their neighbours are judged."""
    own_widths = list(map(_wrapped_at, paragraphs))
    known = [width for width in own_widths if width]
    usual = median(known) if known else 0
    at_usual = [pair for lines in paragraphs for pair in pairwise(lines) if _is_soft(*pair, usual)]
    if not _break_sentences(at_usual):  # a stanza can look wrapped, but not a book of them
        usual = 0
    # Among code, an indented paragraph is a docstring or a comment.
    is_among_code = sum(map(_is_code, paragraphs)) > len(paragraphs) / 10
    return [
        _with_soft_breaks_joined(
            lines, 0 if is_among_code and _indent(lines[-1]) else width or usual
        )
        for lines, width in zip(paragraphs, own_widths, strict=True)
    ]


def joined(lines: Lines) -> str:
    """The lines as one, with a space only where the script has them."""
    filled = [line.strip() for line in lines if line.strip()]
    return "".join([*filled[:1], *(_glue(*pair) + pair[1] for pair in pairwise(filled))])


def all_joined(text: str) -> str:
    return "\n\n".join(joined(each.split("\n")) for each in re.split(r"\n\s*\n", text))


def _glue(line: str, following: str) -> str:
    is_hyphenated = bool(re.search(r"\w(?:-|--|—)$", line[-3:]))
    if line[-2:] != "--" and line[-1] == "-" and following.startswith(("and ", "or ")):
        return " "  # as in first- and second-hand
    return "" if is_hyphenated or is_unspaced(line[-1]) or is_unspaced(following[0]) else " "


def _with_soft_breaks_joined(lines: Lines, width: float) -> str:
    if not (width and lines[1:]) or _is_code(lines) or _is_verse(lines):
        return "\n".join(lines)
    runs = [[lines[0]]]
    for line, following in pairwise(lines):
        if _is_soft(line, following, width):
            runs[-1].append(following)
        else:
            runs.append([following])
    return "\n".join(joined(run) if run[1:] else run[0] for run in runs)


def _wrapped_at(lines: Lines) -> int | None:
    if len(lines) < 2 or _is_code(lines) or not any(map(_SENTENCE_END.search, lines)):
        return None
    widths = sorted(map(_columns, lines))
    width = widths[int(0.95 * len(widths))]  # an address that cannot be broken sticks out
    if width < (_NARROWEST if len(lines) > 2 else _NARROWEST_PAIR):
        return None
    full = [pair for pair in pairwise(lines) if _is_soft(*pair, width, _FULL)]
    return width if len(full) >= 0.7 * (len(lines) - 1) and _break_sentences(full) else None


def _is_soft(line: str, following: str, width: float, share: float = _NEARLY_FULL) -> bool:
    """Whether the line may end only because the next word would not have fitted."""
    if not width or _indent(following) > _indent(line) or _OWN_LINE.match(following):
        return False
    start = following.lstrip()
    word = start[0] if is_unspaced(start[0]) else start.split()[0]
    return _columns(line) + 1 + _columns(word) > share * width


def _break_sentences(breaks: Sequence[tuple[str, str]]) -> bool:
    n_at_marks = sum(_ends_with_mark(line) for line, _ in breaks)
    n_capitals = sum(map(_starts_with_capital, (following for _, following in breaks)))
    return bool(breaks) and n_at_marks <= len(breaks) / 2 and n_capitals <= 0.6 * len(breaks)


def _is_code(lines: Lines) -> bool:
    n_marked = sum(bool(_CODE.search(line)) for line in lines)
    return n_marked > max(1, len(lines) / 3) or any(
        '"""' in each or "```" in each for each in lines
    )


def _is_verse(lines: Lines) -> bool:
    """Its lines all start with a capital or, in a script that has none, all end with a mark."""
    is_punctuated = is_unspaced(lines[0].lstrip()[0]) and all(map(_ends_with_mark, lines))
    return len(lines) > 3 and (is_punctuated or all(map(_starts_with_capital, lines)))


def _ends_with_mark(line: str) -> bool:
    return unicodedata.category(line.rstrip()[-1]).startswith("P")


def _starts_with_capital(line: str) -> bool:
    return line.lstrip(" \t\"'“‘(_")[:1].isupper()


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _columns(line: str) -> int:
    line = line.rstrip()
    if line.isascii():
        return len(line)
    return len(line) + sum(unicodedata.east_asian_width(each) in "WF" for each in line)
