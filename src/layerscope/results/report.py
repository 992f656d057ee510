"""Reports: one HTML file, with its figures inside as SVG, and no script or outside link."""

from collections.abc import Iterable, Mapping
from html import escape
from pathlib import Path
from typing import Any

import altair as alt
import vl_convert

from .charts import GREY, Chart
from .display import NEGATIVE, POSITIVE, visible
from .verdicts import NOT_SUPPORTED, SUPPORTED

REPORT_FILE = "report.html"
Figure = Chart | alt.VConcatChart

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 50rem; margin: 2rem auto; padding: 0 1rem;
  color: #222; background: #fff; }
h2 { font-size: 1.15rem; margin: 2.2rem 0 .4rem; } p { margin: .4rem 0; }
svg { max-width: 100%; height: auto; }
"""


def specification(chart: Figure) -> dict[str, Any]:
    """A chart as Vega-Lite, with its data inside."""
    sized = chart if isinstance(chart, alt.VConcatChart) else chart.properties(width=620)
    return dict(sized.configure(font="sans-serif").configure_view(stroke=None).to_dict())


def svg(chart: Figure | dict[str, Any]) -> str:
    plain = chart if isinstance(chart, dict) else specification(chart)
    return vl_convert.vegalite_to_svg(plain, allowed_base_urls=[])


def badge(verdict: str) -> str:
    colour = {SUPPORTED: NEGATIVE, NOT_SUPPORTED: POSITIVE}.get(verdict, GREY)
    style = f"background:{colour}44;border-radius:4px;padding:1px 8px;white-space:nowrap"
    return f'<b style="{style}">{escape(verdict)}</b>'


def paragraph(text: str, lead: str = "") -> str:
    return f"<p>{f'<b>{escape(lead)}</b> ' if lead else ''}{escape(visible(text))}</p>"


def heading(text: str) -> str:
    return f"<h2>{escape(visible(text))}</h2>"


def finding(row: Mapping[str, str]) -> str:
    claim, evidence = (escape(visible(row[part])) for part in ("claim", "evidence"))
    return f"<p>{badge(row['verdict'])} <b>{claim}</b> {evidence}</p>"


def write_report(path: Path, title: str, parts: Iterable[str]) -> None:
    title = escape(visible(title))
    head = f'<meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>'
    page = f'<!doctype html><html lang="en">{head}<h1>{title}</h1>\n' + "\n".join(parts)
    path.write_text(page + "</html>\n", encoding="utf-8")
