"""HTML for tokens, for pages and notebooks alike. Every piece of a user's text is escaped here."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import SupportsFloat

from layerscope.models.errors import InputError

from .display import NEGATIVE, POSITIVE, visible

TOKEN_STYLE = """
.ls-token { white-space: pre; display: inline-block; border-radius: 2px; }
.ls-peak { outline: 1.5px solid currentColor; font-weight: 600; position: relative; }
.ls-chip { white-space: pre; font-family: monospace; font-size: .85rem; border-radius: 4px;
  padding: 1px 6px; margin: 2px 3px 2px 0; display: inline-block; background: #8882; }
"""


def text(content: object) -> str:
    return escape(visible(str(content)))


def spaces_shown(token: str) -> str:
    return token.replace(" ", "␣")


def tint(value: float, scale: float) -> str:
    """Orange above zero and blue below, with an opacity that suits a light or a dark page."""
    strength = min(abs(value) / scale, 1) if scale and value == value else 0
    return f"background:{POSITIVE if value > 0 else NEGATIVE}{round(190 * strength):02x}"


def strip(tokens: Sequence[str], values: Sequence[float], scale: float, peak: int = -1) -> str:
    """Tokens shaded by value, with each value on hover.

    An empty token is the rest of a character that an earlier token shows, and appears as a dot.
    """
    return "".join(
        f'<span class="ls-token{" ls-peak" if at == peak else ""}" style="{tint(value, scale)}" '
        f'title="{text(token)} {value:.3g}">'
        f"{text(token if token.strip(' ') else spaces_shown(token)) or '·'}</span>"
        for at, (token, value) in enumerate(zip(tokens, values, strict=True))
    )


def chip(token: str, style: str = "", title: str = "") -> str:
    attributes = f'class="ls-chip" style="{style}" title="{text(title)}"'
    return f"<span {attributes}>{text(spaces_shown(token))}</span>"


def chips(tokens: Sequence[str], values: Sequence[float]) -> str:
    scale = 2 * max(map(abs, values), default=0)
    pairs = zip(tokens, values, strict=True)
    return "".join(chip(token, tint(value, scale), f"{value:.3g}") for token, value in pairs)


@dataclass(frozen=True)
class TokenView:
    html: str

    def _repr_html_(self) -> str:
        return f"<style>{TOKEN_STYLE}</style><div>{self.html}</div>"


def shade(
    tokens: Sequence[str], values: Iterable[SupportsFloat], scale: float | None = None
) -> TokenView:
    """Tokens shaded by values, as a notebook shows them. `scale` is the value of full colour."""
    numbers = [float(value) for value in values]
    if len(numbers) != len(tokens):
        raise InputError(f"There are {len(tokens)} tokens, but {len(numbers)} values.")
    return TokenView(strip(tokens, numbers, scale or max(map(abs, numbers), default=0)))
