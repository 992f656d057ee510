"""What a command does with its table: save it, write it, and print it."""

import logging
import math
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from rich.console import Console
from rich.table import Table
from rich.text import Text

from layerscope.lens.causal.confirming import NOT_CONFIRMED, by_standing
from layerscope.models.errors import InputError
from layerscope.options.declaring import Options
from layerscope.results.display import quoted, visible
from layerscope.results.export import as_json, check_destination, write_table
from layerscope.results.protecting import declare_output
from layerscope.results.workspace import Model, NotSaved, Workspace, finish

log = logging.getLogger(__name__)

type Strength = pd.Series[float] | None
_ROWS_SHOWN, _CONTEXT_SHOWN = 25, 60
_QUOTED = ("token", "next_token", "context", "promoted", "suppressed", "key_token", "predicted")
# These stand once above the table where all of its rows agree.
_HEADINGS = (
    *("mode", "positions", "metric", "baseline", "direction", "clean", "corrupted", "to", "total"),
    *("majority", "embedding", "mean_mae", "n_train", "n_test", "probe", "at"),
    *("screened", "estimate_correlation", "relation", "found", "projection", "predicted"),
)


@dataclass
class Output:
    """Made before the work starts, so that a bad destination costs none of it."""

    workspace: Path
    out: Path | None
    json: bool
    only_reads: bool = False  # such a command also works where nothing can be saved

    def __post_init__(self) -> None:
        if self.out:
            check_destination(self.out)
            declare_output(self.out)
        if not self.only_reads:
            Workspace(self.workspace).check_writable()

    def run(
        self,
        experiment: Callable[..., pd.DataFrame],
        model: Model | str | None,
        options: Options | None = None,
        **others: object,
    ) -> pd.DataFrame:
        """The experiment's table, saved and exported. A full disk does not cost it."""
        keywords = vars(options or Options()) | others
        try:
            table = experiment(**keywords) if model is None else experiment(model, **keywords)
            if self.only_reads and Workspace(self.workspace).is_writable():
                loaded = None if isinstance(model, str) else model
                finish(table, table.attrs, loaded, self.workspace)
        except NotSaved as error:
            self.show(error.table)
            self._export(error.table)
            raise
        if table.columns.empty:  # under torchrun, only the first process has the result
            sys.exit(0)
        self._export(table)
        return table

    def _export(self, table: pd.DataFrame) -> None:
        if self.json:
            print(as_json(table))
        try:
            if self.out:
                write_table(table, self.out)
        except (OSError, InputError):
            self.show(table)
            raise

    def heading(self, text: str) -> None:
        if not self.json:
            print(f"\n{text}")

    def gap(self) -> None:
        if not self.json:
            print()

    def show_findings(self, findings: Iterable[Mapping[Any, Any]]) -> None:
        """Each has a `verdict`, a `claim`, and its `evidence` or the `parts` that it rests on."""
        width = shutil.get_terminal_size().columns - 1
        for each in [] if self.json else findings:
            print(f"\n{each['verdict'].upper()}: {visible(each['claim'])}")
            parts = each.get("parts", ())
            items = [f"- {part['claim']} [{part['verdict']}] {part['evidence']}" for part in parts]
            for text in items or [each["evidence"]]:
                hanging = "    " if items else "  "
                print(textwrap.fill("  " + visible(text), width, subsequent_indent=hanging))

    def show(self, table: pd.DataFrame, rank_by: Strength = None) -> None:
        """Print for people. Of a long table, they see the first rows by `rank_by`."""
        if self.json:
            return
        n_shown = max(_ROWS_SHOWN, table.attrs.get("options", {}).get("top") or 0)
        if "confirmed" in table:
            _print_by_standing(table, n_shown)
        elif rank_by is None or len(table) <= n_shown:
            _print_table(table)
        else:
            _print_table(table.loc[rank_by.nlargest(n_shown).index])
        if rank_by is not None and len(table) > n_shown:
            log.info("The strongest %d of %d rows. --out and --json give all.", n_shown, len(table))


def _print_by_standing(table: pd.DataFrame, n_shown: int) -> None:
    confirmed, unconfirmed, unchecked = by_standing(
        table.loc[table["effect"].abs().nlargest(n_shown).index]
    )
    _print_heading(table)
    for title, rows in (
        ("Confirmed by the mean.", confirmed),
        (NOT_CONFIRMED, unconfirmed),
        ("Weaker, and not checked against the mean. --confirm N checks more.", unchecked),
    ):
        if len(rows):
            print(f"\n{title}")
            _print_table(rows.drop(columns=["confirmed", *_HEADINGS], errors="ignore"))


def _print_table(table: pd.DataFrame) -> None:
    table = table.dropna(axis="columns", how="all") if len(table) else table
    shared = _print_heading(table)
    lists = [
        name
        for name in table
        if len(table) and name != "promotes" and pd.api.types.is_list_like(table[name].iloc[0])
    ]
    table = table.drop(columns=[*shared, *lists, "strip_position"], errors="ignore")
    printed = Table(box=None, pad_edge=False)
    for name in map(str, table.columns):
        is_number = pd.api.types.is_numeric_dtype(table[name])
        printed.add_column(
            name,
            justify="right" if is_number or name == "context" else "left",
            overflow="fold",
            no_wrap=is_number,
        )
    for row in table.to_dict("records"):
        printed.add_row(*(Text(_cell(str(name), value)) for name, value in row.items()))
    _console().print(printed)


def _print_heading(table: pd.DataFrame) -> list[str]:
    """Print what all rows agree in, and name those columns."""
    shared = [name for name in _HEADINGS if name in table and table[name].nunique() == 1]
    if shared:
        heading = "  ".join(f"{name}: {_cell(name, table[name].iloc[0])}" for name in shared)
        _console().print(Text(heading, style="bold"))
    return shared


def _console() -> Console:
    # Off a terminal nothing limits the width, and a cut line would lose text.
    return Console(width=None if sys.stdout.isatty() else 100_000, highlight=False)


def print_histogram(histogram: pd.DataFrame) -> None:
    """Bars on a log scale, since a neuron's rare high values are the ones that matter."""
    filled = histogram[histogram["share"] > 0]
    # Bins near zero are many and narrow, so they are pooled on each side.
    near = float(filled[["low", "high"]].abs().min(axis="columns").max()) / 32
    pools = filled["low"].mask(filled["low"].between(-near, 0, "left"), -near)
    pools = pools.mask(pools.between(0, near, "left"), 0)
    bins = filled.groupby(pools).agg({"low": "min", "high": "max", "share": "sum"})
    print("Share of tokens, with bars on a log scale:")
    for low, high, share in bins.itertuples(index=False):
        bar = "#" * max(1, round(6 * (5 + math.log10(share))))
        print(f"{low:>9.3g} to {high:<9.3g}{share:>8.2%} {bar}")


def _cell(column: str, value: object) -> str:
    if isinstance(value, float):
        return f"{value:.2e}" if 0 < abs(value) < 5e-4 else f"{value:.4f}"
    if isinstance(value, int) and abs(value) >= 1_000_000:
        return f"{value:,}"
    if isinstance(value, list):
        return " ".join(map(quoted, value))
    text = str(value)
    if column == "context" and len(text) > _CONTEXT_SHOWN:
        text = "…" + text[-_CONTEXT_SHOWN:]
    return quoted(text) if column in _QUOTED else visible(text)
