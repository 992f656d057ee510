"""Checking the strongest zero ablations against the mean.

Zeros are a state that the model never meets, so they can harm it at large. A component that a task
really needs matters also when it is only made typical.
"""

from collections.abc import Callable

import pandas as pd

_SMALLEST_SHARE = 0.25  # of the zero ablation's effect
_MOST_ROUNDS = 3

# From rows of a table to the effects of replacing their components by the mean.
MeanEffects = Callable[[list[int]], "pd.Series[float]"]


def with_confirmation(table: pd.DataFrame, mean_effects: MeanEffects, count: int) -> pd.DataFrame:
    """Add `mean_effect` and `confirmed` for the `count` strongest rows, and for the next as many
    while none is confirmed."""
    ranked = table["effect"].abs().sort_values(ascending=False, kind="stable").index.tolist()
    table["mean_effect"] = float("nan")
    table["confirmed"] = pd.Series(pd.NA, table.index, "boolean")
    for start in range(0, len(ranked), count)[:_MOST_ROUNDS]:
        rows = ranked[start : start + count]
        table.loc[rows, "mean_effect"] = mean_effects(rows).to_numpy()
        shares = table.loc[rows, "mean_effect"] / table.loc[rows, "effect"]
        table.loc[rows, "confirmed"] = ~(shares < _SMALLEST_SHARE)
        if table["confirmed"].any():
            break
    return table


def apart_from_unconfirmed(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows that may stand in a ranking, and those whose effect the mean did not bear out."""
    if "confirmed" not in table:
        return table, table[:0]
    stands = table["confirmed"].astype("boolean").fillna(True).astype(bool)
    return table[stands], table[~stands]
