"""The memory page: what held, each figure with its null, and the neurons behind a point."""

import pandas as pd
import streamlit as st

from layerscope.dashboards import html
from layerscope.dashboards.view import View
from layerscope.dashboards.widgets import chart, choice, clickable, footer, heading, message, pick
from layerscope.probes.memory.figures import FIGURES, Figure
from layerscope.results import report

_GROUPS = {
    "Values": ("agreement", "rank", "confidence", "precision"),
    "Keys": ("patterns", "removal"),
    "Composition": ("active", "zero-agreement", "refinement", "breakdown"),
    "Sub-updates": ("dominance", "saturation"),
    "Further tests": ("causal", "middle"),
}
_NEURONS_SHOWN = 12


def show(view: View) -> None:
    result = pick(view, "Study", ["memory"], "memory")
    if result is None:
        return
    table, tab = result.table(), choice("Figures", "tab", [*_GROUPS, "What held"], tabs=True)
    if tab in _GROUPS:
        slots = [slot for _ in _GROUPS[tab][::2] for slot in st.columns(2, gap="large")]
        for slot, name in zip(slots, _GROUPS[tab], strict=True):
            with slot:
                figure = FIGURES[name]
                heading(figure.title)
                point = chart(figure.chart(table).properties(height=300), f"{result.name}-{name}")
                message(
                    figure.reading if point else f"{figure.reading} Click a point for its neurons."
                )
                if point:
                    behind = _behind(result.table("neurons"), figure, point)
                    clickable(html.frame(behind.head(_NEURONS_SHOWN), ["token", "promoted"]), name)
                    footer(view, behind, f"{name}-neurons", result.manifest)
    else:
        st.html("".join(map(report.finding, result.manifest["findings"])))
    message(result.manifest["setting"])
    footer(view, table, result.name)


def _behind(neurons: pd.DataFrame, figure: Figure, point: dict[str, object]) -> pd.DataFrame:
    ((axis, value),) = point.items()
    order = figure.by.removeprefix("-")
    some = neurons[(neurons[axis] == int(str(value))) & neurons[order].notna()]
    some = some.sort_values([order, "confidence"], ascending=[figure.by.startswith("-"), False])
    return some[["component", "token", "promoted", order]]
