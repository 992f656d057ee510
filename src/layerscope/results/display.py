"""Making any text safe and legible where people read it."""

import unicodedata

# Orange and blue stay apart for colour-blind readers, and tint both light and dark backgrounds.
POSITIVE, NEGATIVE = "#e8710a", "#2f7ed8"

# Controls, line separators, and the invisible marks that reorder or hide text.
_UNSEEN = ("Cc", "Cf", "Cs", "Zl", "Zp")


def visible(text: str) -> str:
    r"""Characters that would act, and not show, become escapes such as `\n` and `\x1b`."""
    return "".join(
        ascii(character)[1:-1] if unicodedata.category(character) in _UNSEEN else character
        for character in text
    )


def quoted(token: str) -> str:
    """Quotation marks show a token's spaces."""
    return f"'{visible(token)}'"
