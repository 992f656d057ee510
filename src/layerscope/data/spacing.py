"""Words in running text: where they stand, and where a space stands between two."""

import re
import unicodedata

_UNSPACED_SCRIPTS = (
    *("CJK", "HIRAGANA", "KATAKANA", "IDEOGRAPHIC", "FULLWIDTH"),
    *("THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"),
)


def is_unspaced(character: str) -> bool:
    """Whether its script puts no spaces between words."""
    return unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS)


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
    unspaced = is_unspaced(first) or is_unspaced(before)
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
