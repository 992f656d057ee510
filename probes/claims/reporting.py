"""The report on claims. Its parts also make the dashboard's page."""

import json
from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from layerscope.results import report
from layerscope.results.display import visible

FIGURES_FILE = "figures.json"


def summary(table: pd.DataFrame) -> str:
    rows = (
        f"<tr><td>{row['claim']}</td><td>{escape(visible(row['statement']))}</td>"
        f"<td>{report.badge(row['verdict'])}</td></tr>"
        for row in table.to_dict("records")
    )
    return f'<table class="ls-table">{"".join(rows)}</table>'


def account(row: Mapping[Any, Any]) -> str:
    """All that is said about one claim."""
    parts = [
        report.heading(f"{row['claim']}. {row['statement']}"),
        f"<p>{report.badge(row['verdict'])}</p>",
        *(
            report.paragraph(row[part], f"{part.title()}.")
            for part in ("experiment", "criterion", "control")
        ),
        *map(report.finding, row["findings"]),
    ]
    if len(row["asides"]):
        parts += [report.paragraph("Apart from the verdict:"), *map(report.finding, row["asides"])]
    return "".join(parts)


def write_claims(table: pd.DataFrame, figures: Mapping[str, Any], folder: Path) -> None:
    (folder / FIGURES_FILE).write_text(json.dumps(figures))
    setting = (
        f"Data: {table.attrs['data']}. A part holds if its whole 95% interval is past the bar, "
        "fails if none of it is, and is otherwise inconclusive. A claim fails with any of its "
        "parts."
    )
    parts = [report.paragraph(setting), summary(table)]
    for row in table.to_dict("records"):
        figure = figures[str(row["claim"])]
        parts += [account(row), report.svg(figure) if figure else ""]
    title = f"The textbook Transformer, tested on {table.attrs['model']}"
    report.write_report(folder / report.REPORT_FILE, title, parts)
