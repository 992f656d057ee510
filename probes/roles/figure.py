"""The one figure of `roles`: task by layer, above the loss when each sublayer is removed."""

import altair as alt
import numpy as np
import pandas as pd

from layerscope.lens.components import Component
from layerscope.results import charts
from layerscope.results.display import POSITIVE

READING = (
    "Each cell is a probe's macro-F1 in percent, shaded from the task's worst layer to its best. "
    "A diamond marks the peak, and a circle the first layer with 90% of the peak's gain over the "
    "embeddings. Lines through them are 95% intervals. A task with no circle gains nothing "
    "significant. Below is the rise in loss when one attention or FFN layer is set to zero."
)


def depth_name(depth: float) -> str:
    return "nowhere" if np.isnan(depth) else "embed" if depth < 0 else str(int(depth))


def task_summary(table: pd.DataFrame) -> pd.DataFrame:
    """A row for each task, with its depths in words."""
    by_task = table.groupby("task", sort=False)
    summary = by_task.first().reindex(columns=["data", "n_test", "majority_f1"])
    summary["embed_f1"], summary["peak_f1"] = by_task["f1"].first(), by_task["f1"].max()
    for name in ("peak", "emerges"):
        depths = by_task[[name, f"{name}_low", f"{name}_high"]].first().map(depth_name)
        summary[name] = [
            at if at == "nowhere" else f"{at} ({low} to {high})"
            for at, low, high in depths.to_numpy()
        ]
    return summary.reset_index()


def role_figure(table: pd.DataFrame, width: int = 620) -> alt.VConcatChart:
    layers, tasks = list(dict.fromkeys(table["layer"])), list(dict.fromkeys(table["task"]))
    scores = table.groupby("task")["f1"]
    span = (scores.transform("max") - scores.transform("min")).clip(lower=0.05)
    cells = table[["task", "layer", "f1", "f1_low", "f1_high"]].assign(
        shade=1 - (scores.transform("max") - table["f1"]) / span, percent=100 * table["f1"]
    )
    x = alt.X(
        "layer:O",
        scale=alt.Scale(domain=layers),
        axis=charts.level_axis(),
        title="layer",
    )
    y = alt.Y("task:O", scale=alt.Scale(domain=tasks), title=None)
    base = alt.Chart(cells).encode(x=x, y=y)
    shade = alt.Color(
        "shade:Q",
        scale=alt.Scale(range=["#2f7ed80d", "#2f7ed899"], interpolate="rgb"),
        legend=None,
    )
    tooltip = [
        "task",
        "layer",
        *(alt.Tooltip(n, format=".1%") for n in ("f1", "f1_low", "f1_high")),
    ]
    marks = [base.mark_rect().encode(color=shade, tooltip=tooltip)]
    if len(layers) <= 25:
        marks.append(
            base.mark_text(fontSize=11, color=charts.INK).encode(
                text=alt.Text("percent:Q", format=".0f")
            )
        )
    for name, shape, offset, colour in (
        ("peak", "diamond", -13, charts.INK),
        ("emerges", "circle", 13, POSITIVE),
    ):
        columns = {name: "layer", f"{name}_low": "low", f"{name}_high": "high"}
        depths = table.groupby("task")[list(columns)].first().dropna(subset=name)
        depths = depths.dropna(axis="columns", how="all").map(depth_name).rename(columns=columns)
        at = alt.Chart(depths.reset_index()).encode(y=y)
        marks += [
            at.mark_rule(yOffset=offset, color=colour, strokeWidth=1.5).encode(
                x=alt.X("low:O", title="layer"), x2="high:O"
            ),
            at.mark_point(
                shape=shape, yOffset=offset, color=colour, filled=True, size=60, opacity=1
            ).encode(x=x),
        ]
    removal = pd.DataFrame(table.attrs["removal"]).rename(columns={"effect": "value"})
    parts = list(map(Component.parse, removal["component"]))
    removal["layer"] = [str(part.layer) for part in parts]
    removal["series"] = [
        "FFN removed" if part.kind == "mlp" else "attention removed" for part in parts
    ]
    loss = charts.lines(removal, "rise in loss", spec=".1f", height=150, domain=layers)
    top = alt.LayerChart(layer=marks, height=42 * len(tasks), width=width)
    figure: alt.VConcatChart = alt.vconcat(top, loss.properties(width=width))
    figure.resolve = alt.Resolve(scale=alt.ScaleResolveMap(color="independent"))
    return figure
