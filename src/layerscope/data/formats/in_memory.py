"""Tables that are Python objects: DataFrames, lists, dicts and the data sets of `datasets`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from layerscope.models.errors import InputError

from .header import Record, match_columns


def is_texts(source: object) -> bool:
    is_sequence = isinstance(source, list | tuple | pd.Series | pd.Index | np.ndarray)
    if not (is_sequence and isinstance(source, Iterable)):
        return False
    present = (each for each in source if not (pd.api.types.is_scalar(each) and pd.isna(each)))
    return all(isinstance(each, str) for each in present)


def memory_records(source: Any, required: Sequence[str]) -> Iterator[Record]:
    if isinstance(source, Mapping):
        source = _from_mapping(source)
    elif hasattr(source, "to_pandas") and not hasattr(source, "features"):  # a Dataset streams
        source = source.to_pandas()
    if isinstance(source, pd.DataFrame):
        yield from _frame_records(source, required)
        return
    if not isinstance(source, Iterable) or isinstance(source, bytes | set):
        raise InputError(
            "A table is a path, a DataFrame, a list of dicts or a Dataset, not a "
            f"{type(source).__name__}."
        )
    for number, row in enumerate(source, 1):
        if isinstance(row, Mapping):
            yield number, {str(column): cell for column, cell in row.items()}
        elif isinstance(row, list | tuple):
            yield number, {str(column): cell for column, cell in enumerate(row, 1)}
        elif len(required) == 1:
            yield number, {required[0]: row}
        else:
            raise InputError(f"Row {number} should be a dict of {', '.join(required)}.")


def _from_mapping(source: Mapping[Any, Any]) -> Any:
    """Splits, columns, or the cells of one row."""
    if source and all(hasattr(each, "features") for each in source.values()):
        if len(source) > 1:
            raise InputError(f"The data set has the splits {', '.join(source)}. Pass one of them.")
        return next(iter(source.values()))
    if all(map(pd.api.types.is_scalar, source.values())):
        return [source]
    try:
        return pd.DataFrame(dict(source))
    except ValueError as error:
        raise InputError(f"This dict is no table of columns: {error}.") from error


def _frame_records(frame: pd.DataFrame, required: Sequence[str]) -> Iterator[Record]:
    header = [str(column) for column in frame.columns]
    match_columns("The DataFrame", header, required)
    columns = [frame.iloc[:, at] for at in range(len(header))]
    # One empty cell turns a column of whole numbers into floats, and 1990 would read 1990.0.
    columns = [
        each.convert_dtypes() if each.dtype.kind == "f" and each.hasnans else each
        for each in columns
    ]
    for number, cells in enumerate(zip(*columns, strict=True), 1):
        yield number, dict(zip(header, cells, strict=True))
