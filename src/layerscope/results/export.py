"""Tables as files. JSON and Parquet keep text exactly; CSV keeps it from running as a formula."""

import csv
import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from layerscope.models.checkpoints.files import SMALL_FILES
from layerscope.models.errors import InputError

from .replacing import write_whole
from .workspace import is_result_folder

# A spreadsheet may trim leading space before it looks for a formula.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")


def as_json(table: pd.DataFrame) -> str:
    """pandas's own writer counts decimal places, and would round a small probability to zero."""

    def plain(value: Any) -> object:
        if isinstance(value, dict):
            return {key: plain(part) for key, part in value.items()}
        if isinstance(value, list | tuple | np.ndarray):
            return [plain(part) for part in (value.tolist() if hasattr(value, "tolist") else value)]
        if isinstance(value, float):
            return float(f"{value:.10g}") if math.isfinite(value) else None
        return None if value is pd.NA else value

    return json.dumps(plain(table.to_dict("records")), separators=(",", ":"))


def as_csv(table: pd.DataFrame) -> str:
    def cell(value: object) -> object:
        if isinstance(value, str):
            return "'" + value if _FORMULA.match(value) else value
        if pd.api.types.is_list_like(value):
            return json.dumps(value, default=lambda array: array.tolist(), ensure_ascii=False)
        return value

    cells = table.apply(lambda c: c if pd.api.types.is_numeric_dtype(c) else c.map(cell))
    # Every text is quoted, so that no other separator can start a new cell inside it.
    return str(cells.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n"))


FORMATS: dict[str, Callable[[pd.DataFrame], bytes]] = {
    ".csv": lambda table: as_csv(table).encode(),
    ".json": lambda table: as_json(table).encode(),
    ".parquet": lambda table: table.to_parquet(index=False),
}


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"{path} should end in .csv, .json or .parquet.")
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(f"{path} cannot be written: it is a folder, or its folder is unusable.")
    is_checkpoint = any(path.parent.glob("*.safetensors")) and path.name in SMALL_FILES
    if path.exists() and (is_checkpoint or is_result_folder(path.parent)):
        raise InputError(f"--out would overwrite {path}, a part of a model or of a stored result.")


def write_table(table: pd.DataFrame, path: Path) -> None:
    check_destination(path)
    write_whole(path, FORMATS[path.suffix.lower()](table))
