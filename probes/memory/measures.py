"""The table of measures: each by layer and pooled, with an interval and, if it has one, a null."""

from collections.abc import Iterator

import pandas as pd

from layerscope.results.intervals import UNKNOWN, Estimate, mean_of, median_of

LOWER, UPPER, ALL = "lower third", "upper third", "all layers"
COLUMNS = [
    *("measure", "layer", "group", "n", "value", "low", "high"),
    *(f"{part}{bound}" for part in ("null", "gain") for bound in ("", "_low", "_high")),
]
Row = tuple[object, ...]


class Measures:
    """Cases are rows of `layer`, `value`, perhaps `null`, and the `unit` that is independent."""

    def __init__(self, n_layers: int) -> None:
        third = max(1, round(n_layers / 3))
        self._bands = {LOWER: range(third), UPPER: range(n_layers - third, n_layers)}
        self._bands = self._bands if n_layers > 1 else {UPPER: range(1)}
        self._bands[ALL] = range(n_layers)
        self.rows: list[Row] = []
        self.by_neuron: dict[str, pd.Series[float]] = {}  # indexed by the rows of `AllNeurons`

    def add(
        self, measure: str, cases: pd.DataFrame, value: str | None = None, median: bool = False
    ) -> None:
        """The values are the column named like the measure, and the nulls that with `_null`."""
        value = value or measure
        if "neuron" in cases:
            self.by_neuron[measure] = cases.groupby("neuron")[value].mean()
        for layer, group, some in self._groups(cases[cases[value].notna()]):
            self.add_group(measure, group, some, value, layer, median)

    def add_group(
        self,
        measure: str,
        group: str,
        cases: pd.DataFrame,
        value: str,
        layer: int | None = None,
        median: bool = False,
    ) -> None:
        def estimate(values: "pd.Series[float]") -> Estimate:
            return median_of(values) if median else mean_of(values, cases.get("unit"))

        own, null, gain = estimate(cases[value]), UNKNOWN, UNKNOWN
        if (nulls := cases.get(f"{value}_null")) is not None:
            null, gain = estimate(nulls), estimate(cases[value].astype(float) - nulls)
            if cases[value].dtype == bool:  # few hits or none would give no width
                gain = own.minus(null)
        self.rows.append((measure, layer, group, len(cases), *own, *null, *gain))

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self.rows, columns=COLUMNS).astype({"layer": "Int64"})

    def _groups(self, cases: pd.DataFrame) -> Iterator[tuple[int | None, str, pd.DataFrame]]:
        for layer in sorted(cases["layer"].unique().tolist()):
            yield layer, "", cases[cases["layer"] == layer]
        for band, layers in self._bands.items():
            yield None, band, cases[cases["layer"].isin(layers)]


def pooled(table: pd.DataFrame, measure: str, group: str = ALL, part: str = "value") -> Estimate:
    """One estimate from the table. `part` is `value`, `null` or `gain`."""
    rows = table[(table["measure"] == measure) & (table["group"] == group)]
    columns = ["value", "low", "high"] if part == "value" else [part, f"{part}_low", f"{part}_high"]
    return Estimate(*map(float, rows[columns].iloc[0])) if len(rows) else UNKNOWN
