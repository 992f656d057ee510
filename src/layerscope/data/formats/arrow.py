"""Parquet, and the folders of Arrow files that `datasets` saves."""

import json
from collections.abc import Iterator
from pathlib import Path

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from layerscope.data.sources import file_type, open_binary
from layerscope.defaults import Location
from layerscope.models.errors import InputError

from .header import Record

SUFFIXES = (".parquet", ".arrow")
_STATE, _SPLITS = "state.json", "dataset_dict.json"


def is_saved_dataset(path: Location) -> bool:
    folder = Path(path).expanduser()
    return (folder / _STATE).is_file() and (folder / "dataset_info.json").is_file()


def has_splits(path: Location) -> bool:
    return (Path(path).expanduser() / _SPLITS).is_file()


def arrow_records(path: Location) -> Iterator[Record]:
    rows = (row for file in _files(path) for part in _parts(file) for row in part.to_pylist())
    return enumerate(rows, 1)


def _files(path: Location) -> list[Location]:
    folder = Path(path).expanduser()
    if has_splits(path):
        with open_binary(folder / _SPLITS) as file:
            splits = json.load(file)["splits"]
        if len(splits) > 1:
            raise InputError(
                f"{path} has the splits {', '.join(splits)}. Name one, as in {folder / splits[0]}."
            )
        return _files(folder / splits[0])
    if not is_saved_dataset(path):
        return [path]
    with open_binary(folder / _STATE) as file:
        return [folder / each["filename"] for each in json.load(file)["_data_files"]]


def _parts(path: Location) -> Iterator[pyarrow.RecordBatch]:
    with open_binary(path) as file:
        if file_type(path) == ".parquet":
            yield from pyarrow.parquet.ParquetFile(file).iter_batches(1024)
        else:
            yield from pyarrow.ipc.open_stream(file)
