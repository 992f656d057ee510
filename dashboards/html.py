"""HTML for tables, maps and links. Text is escaped unless it is marked as `Html`."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any, NamedTuple
from urllib.parse import urlencode

import pandas as pd

from layerscope.lens.components import KINDS, Component
from layerscope.results import markup

STYLE = f"""<style>{markup.TOKEN_STYLE}
.ls-table {{ border-collapse: collapse; width: 100%; font-size: .9rem; }}
.ls-table th {{ text-align: left; font-weight: 400; opacity: .7; font-size: .82rem; }}
.ls-table td, .ls-table th {{ padding: 3px 10px 3px 0; border-bottom: 1px solid #8883;
  font-variant-numeric: tabular-nums; }}
.ls-mistakes td:nth-child(n+3) {{ overflow-wrap: anywhere; min-width: 5rem; }}
.ls-wide .ls-grid td > * {{ min-width: 2.7em; line-height: 2.3em; min-height: 2.3em; }}
.ls-scroll {{ overflow: auto; max-width: 100%; }}
.ls-grid {{ border-collapse: separate; border-spacing: 2px; font-size: .76rem; }}
.ls-grid th {{ font-weight: 400; opacity: .75; white-space: pre; padding: 0 4px;
  text-align: right; }}
.ls-grid thead th {{ text-align: center; vertical-align: bottom; }}
.ls-upright thead span {{ writing-mode: sideways-lr; max-height: 8em; overflow: hidden; }}
.ls-grid td {{ padding: 0; border-radius: 3px; box-shadow: inset 0 0 0 1px #8882; }}
.ls-grid td > * {{ display: block; min-width: 1.7em; min-height: 1.7em; line-height: 1.7em;
  padding: 0 3px; text-align: center; white-space: pre; max-width: 7.5em; overflow: hidden; }}
.ls-grid td:empty {{ box-shadow: none; }}
a.ls-link {{ color: inherit; text-decoration: underline dotted; text-underline-offset: 3px; }}
.ls-grid a.ls-link, .ls-tokens a.ls-link {{ text-decoration: none; }}
.ls-grid a:hover, .ls-tokens a:hover > *, .ls-chosen {{ outline: 2px solid currentColor; }}
.ls-tall {{ max-height: 24rem; overflow-y: auto; }}
.ls-matches {{ max-height: 11.5rem; overflow-y: auto; }}
.ls-columns {{ display: flex; flex-wrap: wrap; gap: 1.5rem; }}
.ls-columns > * {{ flex: 1 1 15rem; }}
.ls-word {{ display: inline-flex; flex-direction: column; text-align: center;
  margin: 0 4px 8px 0; }}
.ls-bars {{ display: flex; align-items: flex-end; gap: 1px; height: 70px; }}
.ls-bars > span {{ flex: 1; min-height: 1px; }}
.ls-ends {{ display: flex; justify-content: space-between; }}
.ls-note, .ls-ends {{ opacity: .78; font-size: .88rem; overflow-wrap: anywhere; }}
.ls-text {{ white-space: pre-wrap; overflow-wrap: anywhere; }}
.ls-command {{ font: .78rem monospace; opacity: .75; user-select: all; white-space: pre;
  overflow: hidden; text-overflow: ellipsis; }}
.ls-command:hover, td .ls-command {{ white-space: pre-wrap; overflow-wrap: anywhere; }}
.ls-account h2 {{ font-size: 1.2rem; padding: 0 0 .5rem; }} .ls-account p {{ margin: .4rem 0; }}
.ls-error {{ background: #d9302526; border-radius: 6px; padding: 12px 16px; }}
[data-testid=stMainBlockContainer] {{ padding: 4.1rem 2rem; }}
[data-testid=stMainBlockContainer] h3 {{ font-size: 1.15rem; padding: .5rem 0 .3rem; }}
</style>"""


class Html(str):
    """Markup that is already safe."""


class Cell(NamedTuple):
    value: float  # sets the shade
    title: str = ""
    label: str = ""
    href: str = ""
    is_chosen: bool = False


def safe(content: object) -> str:
    if isinstance(content, Html):
        return content
    return markup.text(f"{content:.3g}" if isinstance(content, float) else content)


def address(page: str = "", **parameters: object) -> str:
    """Without a page, the parameters change on the present one."""
    return f"{page}?{urlencode(parameters)}"


def link(content: object, href: str, title: str = "") -> Html:
    return Html(
        f'<a class="ls-link" href="{escape(href)}" title="{safe(title)}">{safe(content)}</a>'
    )


def component_link(name: str) -> Html:
    """A head or a neuron leads to its page. Anything else stays text."""
    kind = Component.parse(name).kind
    page = "neurons" if KINDS[kind].is_unit else "heads" if kind == "head" else None
    return link(name, address(page, id=name)) if page else Html(safe(name))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Html:
    head = "".join(f"<th>{safe(heading)}</th>" for heading in headings)
    body = "".join(f"<tr>{''.join(f'<td>{safe(cell)}</td>' for cell in row)}</tr>" for row in rows)
    return Html(
        f'<div class="ls-scroll"><table class="ls-table"><tr>{head}</tr>{body}</table></div>'
    )


def frame(rows: pd.DataFrame, tokens: Sequence[str] = ()) -> Html:
    """Components become links, and the columns named in `tokens` show their spaces."""

    def cell(column: str, value: object) -> object:
        if value is pd.NA or value != value:
            return ""
        if column in tokens:
            return Html(
                "".join(map(markup.chip, value if isinstance(value, list) else [str(value)]))
            )
        return component_link(str(value)) if column == "component" else value

    cells = ([cell(str(c), value) for c, value in row.items()] for row in rows.to_dict("records"))
    return table([str(column).replace("_", " ") for column in rows.columns], cells)


def grid(
    rows: Sequence[object],
    columns: Sequence[object],
    cells: Mapping[tuple[int, int], Cell],
    scale: float | None = None,
    upright: bool = False,
) -> Html:
    """A heat map. Cells are keyed by the numbers of their row and column."""
    scale = scale or max((abs(cell.value) for cell in cells.values()), default=0)

    def drawn(cell: Cell | None) -> str:
        if cell is None:
            return "<td></td>"
        content = f'<span title="{safe(cell.title)}">{safe(cell.label)}</span>'
        content = link(cell.label, cell.href, cell.title) if cell.href else content
        chosen = ' class="ls-chosen"' * cell.is_chosen
        return f'<td{chosen} style="{markup.tint(cell.value, scale)}">{content}</td>'

    head = "".join(f"<th><span>{safe(column)}</span></th>" for column in columns)
    lines = (
        "".join(drawn(cells.get((r, c))) for c in range(len(columns))) for r in range(len(rows))
    )
    body = "".join(
        f"<tr><th>{safe(r)}</th>{line}</tr>" for r, line in zip(rows, lines, strict=True)
    )
    return Html(
        f'<div class="ls-scroll"><table class="ls-grid{" ls-upright" * upright}"><thead><tr>'
        f"<th></th>{head}</tr></thead>{body}</table></div>"
    )


def effect_cell(row: Mapping[Any, Any], value: float, title: str, href: str) -> Cell:
    """An effect that the mean did not confirm is marked, and takes no shade."""
    if row.get("confirmed") is False:
        return Cell(0, f"{title}; not confirmed: {row['mean_effect']:+.3f} by the mean", "?", href)
    return Cell(value, title, "", href)


def head_grid(cells: Mapping[str, Cell], scale: float | None = None) -> Html:
    """A map of layer by head, from cells by the heads' names."""
    heads = {Component.parse(name): cell for name, cell in cells.items()}
    layers = sorted({head.layer for head in heads})
    placed = {(layers.index(head.layer), head.unit[0]): cell for head, cell in heads.items()}
    numbers = range(1 + max(number for _, number in placed))
    return wide(grid([f"L{layer}" for layer in layers], [f"H{n}" for n in numbers], placed, scale))


def wide(heat_map: Html) -> Html:
    return Html(f'<div class="ls-wide">{heat_map}</div>')


def legend(low: float, high: float, what: str) -> Html:
    scale = max(-low, high)
    ends = [markup.chip(f"{value:.3g}", markup.tint(value, scale)) for value in (low, high)]
    return Html(f'<div class="ls-note">{ends[0]} to {ends[1]} {safe(what)}</div>')
