"""Checking the strongest zero ablations against the mean.

Zeros are a state that the model never meets, so they can harm it at large. A component that a task
really needs matters also when it is only made typical.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

NOT_CONFIRMED = "Not confirmed: zeros matter here, but the mean does little or the opposite."

_SMALLEST_SHARE = 0.25  # of the zero ablation's effect
_MOST_ROUNDS = 3

# From rows of a table to the effects of replacing their components by the mean.
MeanEffects = Callable[[list[int]], Float[np.ndarray, "row"]]


def with_confirmation(table: pd.DataFrame, mean_effects: MeanEffects, count: int) -> pd.DataFrame:
    """Add `mean_effect` and `confirmed` for the `count` strongest rows, and for the next as many
    while none is confirmed."""
    ranked = table["effect"].abs().sort_values(ascending=False, kind="stable").index.tolist()
    table["mean_effect"] = float("nan")
    table["confirmed"] = pd.Series(pd.NA, table.index, "boolean")
    for start in range(0, len(ranked), count)[:_MOST_ROUNDS]:
        rows = ranked[start : start + count]
        table.loc[rows, "mean_effect"] = mean_effects(rows)
        shares = table.loc[rows, "mean_effect"] / table.loc[rows, "effect"]
        table.loc[rows, "confirmed"] = ~(shares < _SMALLEST_SHARE)
        if table["confirmed"].any():
            break
    return table


class Standing(NamedTuple):
    """A table's rows by what the mean said of them. With no check at all, every row is `ranked`."""

    ranked: pd.DataFrame
    unconfirmed: pd.DataFrame
    unchecked: pd.DataFrame


def by_standing(table: pd.DataFrame) -> Standing:
    if "confirmed" not in table:
        return Standing(table, table[:0], table[:0])
    rows = table.sort_values("effect", key=abs, ascending=False, kind="stable")
    verdicts = rows["confirmed"].astype("boolean")
    return Standing(rows[verdicts], rows[~verdicts], rows[verdicts.isna()])
