"""The probes page: scores by layer beside their controls, the mistakes behind them, and roles."""

import pandas as pd
import streamlit as st

from layerscope.dashboards import html
from layerscope.dashboards.jobs import show_remarks
from layerscope.dashboards.view import View
from layerscope.dashboards.widgets import (
    choice,
    clickable,
    data_name,
    footer,
    heading,
    message,
    pick,
)
from layerscope.models.errors import InputError
from layerscope.probes.linear.places import best_row, places_of, score_name
from layerscope.probes.roles.figure import READING, role_figure, task_summary
from layerscope.results import charts
from layerscope.results.workspace import Result

_TABS = ("Scores", "Mistakes", "Your text", "Roles", "New probe")
_LABELS_SHOWN, _MISTAKES_SHOWN = 24, 200


def show(view: View) -> None:
    tab = choice("View", "tab", _TABS, tabs=True)
    if tab == "Roles":
        _roles(view)
    elif tab == "New probe":
        from .probe_trial import new_probe

        new_probe(view)
    elif result := pick(view, "Probe", ["probe"], "probe DATA"):
        table = result.table()
        score, places = score_name(table), places_of(table)
        best = places[best_row(table)]
        if tab == "Scores":
            _scores(view, result, table, score, best)
            return
        if not (result.folder / "predictions.parquet").exists():
            raise InputError(f"{result.name} holds only scores. Run the probe again for the rest.")
        place = choice("Layer", "at", places, best, width=140)
        if tab == "Mistakes":
            _mistakes(view, result, place, is_numeric=score == "r2")
        else:
            from .probe_trial import read_text

            read_text(view, result, place)


def _scores(view: View, result: Result, table: pd.DataFrame, score: str, best: str) -> None:
    spec, top = ".2f" if score == "r2" else ".0%", table.iloc[best_row(table)]
    message(
        f"{data_name(result)}: best at layer {best}, with {score} {top[score]:.3f} on "
        f"{top['n_test']:,} held-out items. Bands are 95% intervals, and dashed lines baselines."
    )
    if "majority" in table and top["low"] <= top["majority"]:
        message("That is not measurably better than always giving the commonest label.")
    show_remarks(result)
    if "component" in table:
        heads = table[table["layer"] != "embed"]
        floor = heads[score].min()
        cells = {
            name: html.Cell(
                value - floor,
                f"{name}: {value:.3f}",
                f"{100 * value:.0f}",
                html.address("heads", id=name),
            )
            for name, value in heads[["component", score]].to_numpy()
        }
        clickable(html.head_grid(cells), "heads")
    else:
        curves = {score: "", "f1": "f1_"}
        baselines = ["majority", "embedding", "control", "untrained"]
        left, right = st.columns(2, gap="large") if "selectivity" in table else (st, None)
        left.altair_chart(_curves(table, curves, baselines, score, spec))
        if right:
            right.altair_chart(
                _curves(table, {"selectivity": "selectivity_"}, [], "accuracy less control", spec)
            )
    if "neurons" in table:
        heading("The neurons that carry it")
        rows = [
            (layer, html.Html(" ".join(map(html.component_link, names.split()))))
            for layer, names in table[["layer", "neurons"]][1:].to_numpy()
        ]
        clickable(html.table(["layer", "neurons"], rows), "neurons")
    st.dataframe(table, hide_index=True)
    footer(view, table, result.name)


def _curves(
    table: pd.DataFrame, curves: dict[str, str], baselines: list[str], axis: str, spec: str
) -> charts.Chart:
    """`curves` gives the prefix of each column's bounds."""
    names = {"f1": "macro-F1", "control": "control task"}
    parts = [
        pd.DataFrame(
            {"layer": table["layer"], "series": names.get(name, name), "value": table[name]}
        )
        .assign(control=name in baselines)
        .assign(**{end: table[curves[name] + end] for end in ("low", "high") if name in curves})
        for name in (*curves, *baselines)
        if name in table
    ]
    return charts.lines(pd.concat(parts), axis, spec=spec, from_zero=False, height=380)


def _mistakes(view: View, result: Result, place: str, is_numeric: bool) -> None:
    stored = result.table("predictions")
    items = stored[["label", place, "span", "text"]].rename(columns={place: "predicted"})
    if is_numeric:
        errors = (items["label"].str.replace(",", ".").astype(float) - items["predicted"]).abs()
        wrong = items.loc[errors.sort_values(ascending=False).index]
    else:
        items = items.astype(str)
        wrong = items[items["label"] != items["predicted"]]
    left, right = st.columns([4, 3], gap="medium") if not is_numeric else (None, st.container())
    if left:
        cell = st.query_params.get("label"), st.query_params.get("predicted")
        with left:
            clickable(_confusion(items, wrong, cell), "confusion")
            message("Rows are true labels and columns predictions. Click a cell for its items.")
        chosen = items[(items["label"] == cell[0]) & (items["predicted"] == cell[1])]
        wrong = chosen if len(chosen) else wrong
    with right:
        message(f"{len(wrong):,} items, of {len(items):,} tested.")
        shown = wrong.head(_MISTAKES_SHOWN).drop(columns=[] if result.manifest["spans"] else "span")
        st.html(f'<div class="ls-tall ls-mistakes">{html.frame(shown)}</div>')
        footer(view, wrong, "mistakes", result.manifest)


def _confusion(
    items: pd.DataFrame, wrong: pd.DataFrame, chosen: tuple[str | None, str | None]
) -> str:
    """Of many labels, those with the most mistakes. The shade is a cell's share of its row."""
    involved = pd.concat([wrong["label"], wrong["predicted"], items["label"].drop_duplicates()])
    labels = sorted(involved.value_counts().index[:_LABELS_SHOWN])
    totals, cells = items["label"].value_counts(), {}
    for true, predicted, count in (
        items.value_counts(["label", "predicted"]).reset_index().to_numpy()
    ):
        if true in labels and predicted in labels:
            share = (count / totals[true]) ** 0.5 * (-1 if true == predicted else 1)
            href, title = (
                html.address(label=true, predicted=predicted),
                f"{true} read as {predicted}",
            )
            cells[labels.index(true), labels.index(predicted)] = html.Cell(
                share, title, str(count), href, (true, predicted) == chosen
            )
    return html.grid(labels, labels, cells, 1.0, upright=True)


def _roles(view: View) -> None:
    if result := pick(view, "Roles", ["roles"], "roles"):
        table = result.table()
        st.altair_chart(role_figure(table, 800), width="content")
        message(READING)
        st.html(html.frame(task_summary(table)))
        footer(view, table, result.name)
