"""Reading a probe result's table, without torch."""

import pandas as pd


def score_name(table: pd.DataFrame) -> str:
    return "r2" if "r2" in table else "accuracy"


def places_of(table: pd.DataFrame) -> list[str]:
    """What each row's probe reads: `embed`, a layer's number, or a head."""
    return list(table.get("component", table["layer"]))


def best_row(table: pd.DataFrame) -> int:
    """The embeddings, in row 0, are the baseline and no candidate."""
    return 1 + int(table[score_name(table)][1:].fillna(0).argmax())
