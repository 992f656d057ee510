"""HTML for tokens and messages. Every piece of a user's text is escaped here."""

from collections.abc import Sequence
from html import escape

import pandas as pd

from ..lens.display import NEGATIVE, POSITIVE, visible

STYLE = """<style>
.ls-token { white-space: pre; display: inline-block; border-radius: 2px; }
.ls-peak { outline: 1.5px solid currentColor; font-weight: 600; }
.ls-chip { white-space: pre; font-family: monospace; font-size: .85rem; border-radius: 4px;
  padding: 1px 6px; margin: 2px 3px 2px 0; display: inline-block; background: #8882; }
.ls-examples { border-collapse: collapse; width: 100%; font-size: .95rem; }
.ls-examples th { text-align: left; font-weight: 400; opacity: .7; font-size: .85rem; }
.ls-examples td, .ls-examples th { padding: 4px 10px 4px 0; border-bottom: 1px solid #8883; }
.ls-number { font-variant-numeric: tabular-nums; opacity: .75; }
.ls-note { opacity: .75; font-size: .9rem; overflow-wrap: anywhere; }
.ls-error { background: #d9302526; border-radius: 6px; padding: 12px 16px; }
[data-testid=stMainBlockContainer] { padding: 3.5rem 2.5rem; }
</style>"""


def text(content: str) -> str:
    return escape(visible(content))


def _tint(value: float, scale: float) -> str:
    strength = min(abs(value) / scale, 1) if scale else 0
    return f"background:{POSITIVE if value > 0 else NEGATIVE}{round(190 * strength):02x}"


def strip(tokens: Sequence[str], values: Sequence[float], scale: float, peak: int = -1) -> str:
    """Tokens shaded by value, with each value on hover.

    An empty token is the rest of a character that an earlier token shows, and appears as a dot.
    """
    return "".join(
        f'<span class="ls-token{" ls-peak" if at == peak else ""}" style="{_tint(value, scale)}" '
        f'title="{text(token)} {value:.3g}">{text(token) or "·"}</span>'
        for at, (token, value) in enumerate(zip(tokens, values, strict=True))
    )


def chips(tokens: Sequence[str], values: Sequence[float]) -> str:
    scale = 2 * max(map(abs, values), default=0)
    return "".join(
        f'<span class="ls-chip" style="{_tint(value, scale)}" title="{value:.3g}">'
        f"{_spaces_shown(token)}</span>"
        for token, value in zip(tokens, values, strict=True)
    )


def examples_table(examples: pd.DataFrame, scale: float) -> str:
    rows = [
        f'<tr><td class="ls-number">{row["activation"]:.2f}</td><td>'
        + strip(row["strip_tokens"], row["strip_activations"], scale, row["strip_position"])
        + f'</td><td><span class="ls-chip">{_spaces_shown(row["next_token"])}</span></td></tr>'
        for row in examples.to_dict("records")
    ]
    header = "<tr><th>Activation</th><th>Context</th><th>Next token</th></tr>"
    return f'<table class="ls-examples">{header}{"".join(rows)}</table>'


def _spaces_shown(token: str) -> str:
    return text(token).replace(" ", "␣")
