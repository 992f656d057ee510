"""The kinds of chart that reports and pages share, in one visual language."""

from collections.abc import Sequence

import altair as alt
import pandas as pd

from .display import NEGATIVE, POSITIVE

Chart = alt.Chart | alt.LayerChart

# After blue and orange come colours of Okabe and Ito's set, for colour-blind readers.
SERIES = [NEGATIVE, POSITIVE, "#009e73", "#cc79a7", "#56b4e9", "#b8a000", "#8c6bb1", "#a0522d"]
GREY = "#888888"
INK = "currentColor"  # the text colour of the page or report, in a light or a dark theme
PICK = "pick"  # the name of the selection that a click makes


def lines(
    points: pd.DataFrame,
    y: str,
    *,
    x: str = "layer",
    spec: str = ".2f",
    from_zero: bool = True,
    height: int = 260,
    domain: Sequence[str] = (),
) -> alt.LayerChart:
    """`points` has `x`, `series`, `value`, `low` and `high`. A `control` series is dashed."""
    points = points.reindex(columns=[x, "series", "value", "low", "high", "control"])
    points["control"] = points["control"].eq(True)
    names = list(dict.fromkeys(points["series"]))
    controls = set(points["series"][points["control"]])
    colours = [SERIES[n % len(SERIES)] for n in range(len(names))]
    if len(controls) == 1:
        colours = [GREY if n in controls else c for n, c in zip(names, colours, strict=True)]
    legend = alt.Legend(orient="top", title=None, labelLimit=320, columns=3, symbolOpacity=1)
    base = alt.Chart(points).encode(
        x=alt.X(
            f"{x}:O",
            scale=alt.Scale(domain=list(dict.fromkeys([*domain, *points[x].tolist()]))),
            axis=level_axis(),
        ),
        color=alt.Color("series:N", scale=alt.Scale(domain=names, range=colours), legend=legend),
    )
    axis = {"title": y, "axis": alt.Axis(format=spec), "scale": alt.Scale(zero=from_zero)}
    dashes = alt.Scale(domain=[False, True], range=[[1, 0], [5, 4]])
    tooltip = [x, "series", *_numbers(["value", "low", "high"], spec)]
    layers = [
        base.mark_area(opacity=0.15).encode(y=alt.Y("low:Q", **axis), y2="high:Q"),  # type: ignore[arg-type]
        base.mark_line().encode(
            y="value:Q", strokeDash=alt.StrokeDash("control:N", scale=dashes, legend=None)
        ),
        base.mark_point(filled=True, size=45, opacity=1, cursor="pointer")
        .encode(y="value:Q", tooltip=tooltip)
        .add_params(alt.selection_point(PICK, fields=[x])),
    ]
    return alt.LayerChart(layer=layers, height=height)


def bars(
    rows: pd.DataFrame, label: str, value: str, *, title: str = "", spec: str = ".3f"
) -> alt.LayerChart:
    """One bar for each row, with the interval from `low` to `high` where there is one."""
    rows = rows.reindex(columns=[label, value, "low", "high"])
    base = alt.Chart(rows).encode(
        y=alt.Y(f"{label}:N", sort=None, title=None, axis=alt.Axis(labelLimit=300)),
        tooltip=[label, *_numbers([value, "low", "high"], spec)],
    )
    colour = alt.when(alt.datum[value] > 0).then(alt.value(POSITIVE)).otherwise(alt.value(NEGATIVE))
    filled = base.mark_bar(opacity=0.85).encode(
        x=alt.X(f"{value}:Q", title=title or value, axis=alt.Axis(format=spec.replace("f", "~f"))),
        color=colour,
    )
    layers = [
        filled.add_params(alt.selection_point(PICK, fields=[label])),
        base.mark_rule(color=INK, strokeWidth=1.5).encode(x="low:Q", x2="high:Q"),
    ]
    return alt.LayerChart(layer=layers, height=70 + 24 * len(rows))


def level_axis() -> alt.Axis:
    return alt.Axis(labelAngle=0, labelOverlap=True)


def _numbers(columns: Sequence[str], spec: str) -> list[alt.Tooltip]:
    return [alt.Tooltip(f"{column}:Q", format=spec) for column in columns]
