"""The ablation page: a layer-by-head map, or the strongest components of any other sweep."""

import altair as alt
import pandas as pd
import streamlit as st

from ..lens.components import Component
from ..lens.display import NEGATIVE, POSITIVE
from .widgets import View, data_name, message, table_with_download

_BARS = 25
_TOOLTIP = [alt.Tooltip("component:N")] + [
    alt.Tooltip(f"{column}:Q", format=".3f") for column in ("effect", "low", "high")
]


def show(view: View) -> None:
    result = view.pick("Sweep", ("ablate",), "layerscope ablate heads --task ioi")
    if result is None:
        return
    table = result.table()
    first = table.iloc[0]
    st.subheader("Effect of ablation", anchor=False)
    message(
        f"{data_name(result)}, mode {first['mode']}, positions {first['positions']}. The effect is "
        f"the ablated {first['metric']} minus the baseline of {first['baseline']:.3f}, over "
        f"{len(first['per_prompt'])} prompts, with a 95% interval."
    )
    table = table.loc[table["effect"].abs().sort_values(ascending=False).index]
    effects = table[["component", "effect", "low", "high"]]
    if "curve" in table:
        st.altair_chart(_curve(pd.DataFrame(list(first["curve"]))))
    elif effects["component"].str.contains("H").all():
        left, right = st.columns([3, 2], gap="large")
        left.altair_chart(_head_map(effects))
        right.altair_chart(_bars(effects.head(15)))
    else:
        st.altair_chart(_bars(effects.head(_BARS)))
    table_with_download(table, result.name)


def _colour(effects: pd.DataFrame) -> alt.Color:
    reach = float(effects["effect"].abs().max()) or 1.0
    colours = [NEGATIVE, "#88888814", POSITIVE]
    return alt.Color(
        "effect:Q", scale=alt.Scale(domain=[-reach, 0, reach], range=colours, interpolate="rgb")
    )


def _head_map(effects: pd.DataFrame) -> alt.Chart:
    heads = list(map(Component.parse, effects["component"]))
    placed = effects.assign(layer=[h.layer for h in heads], head=[h.unit[0] for h in heads])
    chart: alt.Chart = (
        alt.Chart(placed, height=460)
        .mark_rect()
        .encode(
            x=alt.X("head:O", axis=alt.Axis(labelAngle=0)),
            y="layer:O",
            color=_colour(effects),
            tooltip=_TOOLTIP,
        )
    )
    return chart


def _bars(effects: pd.DataFrame) -> alt.LayerChart:
    rows = alt.Chart(effects).encode(
        y=alt.Y("component:N", sort=None, title=None), tooltip=_TOOLTIP
    )
    bars = rows.mark_bar().encode(
        x=alt.X("effect:Q", title="effect"), color=_colour(effects).legend(None)
    )
    intervals = rows.mark_rule(color="gray").encode(x="low:Q", x2="high:Q")
    return alt.LayerChart(layer=[bars, intervals], height=460)


def _curve(points: pd.DataFrame) -> alt.LayerChart:
    counts = alt.Chart(points).encode(x=alt.X("removed:O", title="components removed"))
    random = counts.mark_errorbar(color="gray", ticks=True).encode(
        y=alt.Y("random_min:Q", title="effect (grey: range of random sets)"), y2="random_max:Q"
    )
    chosen = counts.mark_line(point=True, color=NEGATIVE).encode(y="effect:Q")
    return alt.LayerChart(layer=[random, chosen], height=380)
