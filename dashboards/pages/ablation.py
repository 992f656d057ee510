"""The ablation page: a sweep as a clickable map, and the prompts behind each effect."""

import re
from typing import Any

import pandas as pd
import streamlit as st

from layerscope.dashboards import html
from layerscope.dashboards.jobs import show_remarks
from layerscope.dashboards.view import View
from layerscope.dashboards.widgets import (
    chart,
    clickable,
    data_name,
    footer,
    go,
    heading,
    message,
    pick,
    section,
)
from layerscope.lens.causal.confirming import NOT_CONFIRMED, Standing, by_standing
from layerscope.results import charts, markup
from layerscope.results.intervals import Estimate
from layerscope.results.workspace import Result

_BARS, _PROMPTS_SHOWN, _MOST_CELLS = 20, 200, 20_000
_MEANINGS = {
    "ablate": "the effect is the ablated {metric} minus the baseline of {baseline:.3f}, "
    "in mode {mode} at positions {positions}.",
    "patch": "the effect is 0 at the corrupted run's {metric}, {corrupted:.3f}, "
    "and 1 at the clean run's, {clean:.3f} ({direction}).",
    "trace": "the effect is the probability that the answer regains, "
    "from {corrupted:.3f} towards {clean:.3f}.",
    "attribute": "the effect is a direct share of the logit's lead, {total:.3f}, over the "
    "foil's or else the vocabulary's mean.",
}


def show(view: View) -> None:
    is_empty = not view.of_kind(*_MEANINGS)
    with st.expander("Run a new sweep", is_empty, key="new-sweep", on_change="rerun") as box:
        if box.open:
            from .sweep_form import sweep_form

            with section():
                if made := sweep_form(view):
                    go(html.address("ablation", sweep=made))
                    st.rerun()
    result = pick(view, "Sweep", list(_MEANINGS), "ablate heads --task ioi")
    if result is None:
        return
    table, kind = result.table(), result.manifest["kind"]
    first = table.iloc[0].to_dict()
    subject = data_name(result) or result.manifest["options"]["prompt"]
    if result.standing_edits:
        subject += f", with {', '.join(result.standing_edits)}"
    intervals = " Intervals are 95%." * bool(table["low"].notna().any())
    message(f"{subject}: {_MEANINGS[kind].format_map(first)}{intervals}")
    show_remarks(result)
    # Where the clean run is patched, no change is an effect of 1.
    change = table["effect"] - (first.get("direction") == "corrupt")
    names = table["component"] + (
        " at " + table["position"].astype(str) if "position" in table else ""
    )
    rows = table.assign(name=names, change=change)
    standing = by_standing(rows)
    ranked, unconfirmed = standing.ranked, standing.unconfirmed
    strongest = ranked.loc[ranked["change"].abs().nlargest(_BARS).index]
    chosen = st.query_params.get("pick", "")
    chosen = chosen if (names == chosen).any() else [*strongest["name"], *names][0]
    if "curve" in table:
        _curve(pd.DataFrame(list(first["curve"])))
    elif drawn := _map(rows, chosen):
        left, right = st.columns(2, gap="large")
        shaded = change.drop(unconfirmed.index) if len(unconfirmed) < len(rows) else change
        with left:
            legend = html.legend(shaded.min(), shaded.max(), "is the range of the changes.")
            clickable(drawn + legend, "map")
        with right:
            if len(strongest):
                st.altair_chart(charts.bars(strongest, "name", "effect"))
            _set_apart(standing)
    else:
        if len(strongest):
            bars = charts.bars(strongest, "name", "effect")
            chosen = chart(bars, result.name).get("name", chosen)
        _set_apart(standing)
    footer(view, table, result.name)
    _details(result, rows[names == chosen].iloc[0].to_dict())


def _set_apart(standing: Standing) -> None:
    confirmed, unconfirmed, unchecked = standing
    if len(confirmed) and (len(unconfirmed) or len(unchecked)):
        message("The bars are the strongest effects that the mean confirms.")
    if len(unconfirmed):
        message(NOT_CONFIRMED, "text")
        clickable(html.frame(unconfirmed[["component", "effect", "mean_effect"]]), "unconfirmed")
    if len(unchecked):
        with st.expander("Weaker, and not checked against the mean"):
            clickable(html.frame(unchecked[["component", "effect"]].head(_BARS)), "unchecked")


def _map(rows: pd.DataFrame, chosen: str) -> str:
    if len(rows) > _MOST_CELLS:
        return ""

    def cell(row: dict[Any, Any]) -> html.Cell:
        title = f"{row['name']}: {_estimate(row)}"
        href = html.address(pick=row["name"])
        return html.effect_cell(row, row["change"], title, href)._replace(
            is_chosen=row["name"] == chosen
        )

    if "position" in rows:
        components = {name: n for n, name in enumerate(rows["component"].unique())}
        tokens = dict(rows[["position", "token"]].to_numpy())
        columns = {position: n for n, position in enumerate(tokens)}
        cells = {
            (components[r["component"]], columns[r["position"]]): cell(r)
            for r in rows.to_dict("records")
        }
        labels = list(map(markup.spaces_shown, tokens.values()))
        return html.grid(list(components), labels, cells, upright=True)
    heads = rows[rows["component"].str.fullmatch(r"L\d+H\d+")]
    if 2 * len(heads) > len(rows):
        return html.head_grid({row["component"]: cell(row) for row in heads.to_dict("records")})
    return ""


def _estimate(row: dict[Any, Any]) -> str:
    return Estimate(row["effect"], row["low"], row["high"]).text("+.3f")


def _curve(points: pd.DataFrame) -> None:
    random = {
        "value": points["random_effect"],
        "low": points["random_min"],
        "high": points["random_max"],
    }
    parts = [
        points.assign(series="the chosen components", value=points["effect"]),
        points.assign(series="random sets: mean and range", control=True, **random),
    ]
    st.altair_chart(charts.lines(pd.concat(parts), "effect", x="removed", height=340))


def _details(result: Result, row: dict[Any, Any]) -> None:
    heading("Prompt by prompt")
    effects = list(row.get("per_prompt", []))
    prompts = result.manifest.get("prompts") or []
    order = sorted(range(len(effects)), key=lambda n: -abs(effects[n]))[:_PROMPTS_SHOWN]
    scale = max(map(abs, effects), default=0)
    rows = [
        (
            n + 1,
            html.Html(markup.chip(f"{effects[n]:+.3f}", markup.tint(effects[n], scale))),
            prompts[n] if n < len(prompts) else "",
        )
        for n in order
    ]
    is_single = re.fullmatch(r"L\w+", row["name"])
    name = html.component_link(row["name"]) if is_single else html.safe(row["name"])
    table = html.table(["row", "effect", "prompt"], rows)
    clickable(
        f'<p class="ls-picked"><b>{name}</b>: {_estimate(row)}</p>'
        f'<div class="ls-tall">{table}</div>',
        "details",
    )
