"""The workspace: a folder of results, each a folder with a JSON manifest that never changes.

A result is written under a hidden name and renamed when it is whole, so an interruption or a
second command cannot damage what is there.
"""

import hashlib
import json
import logging
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import pandas as pd
from safetensors import SafetensorError

from layerscope.defaults import DEFAULT_WORKSPACE, Location
from layerscope.models.errors import InputError
from layerscope.models.origin import Identity, Origin

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
Manifest = dict[Any, Any]  # JSON; the keys are typed as loosely as pandas types `attrs`
AddFiles = Callable[[Path], object]  # writes more files into a result's folder

_MANIFEST, _TABLE = "manifest.json", "table.parquet"


@runtime_checkable
class Model(Protocol):
    """What the workspace needs of a model. Naming `Decoder` would import torch."""

    @property
    def origin(self) -> Origin: ...

    @property
    def dtype(self) -> object: ...

    def identity(self) -> Identity: ...


@dataclass(frozen=True)
class Result:
    folder: Path
    manifest: Manifest

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def standing_edits(self) -> list[str]:
        """Those under which the model ran, in words."""
        options = self.manifest["options"]
        return [f"{name} off" for name in options.get("zero") or ()] + (options.get("edits") or [])

    def table(self, name: str = "table") -> pd.DataFrame:
        """The main table, or another that the result holds."""
        try:
            table = pd.read_parquet(self.folder / f"{name}.parquet")
        except (OSError, ValueError) as error:
            raise InputError(f"The result {self.folder} is damaged: {error}") from error
        table.attrs = self.manifest | {"folder": str(self.folder)}
        return table


class NotSaved(OSError):
    """The work was done, and `table` holds it."""

    def __init__(self, table: pd.DataFrame, cause: Exception) -> None:
        super().__init__(f"The result could not be saved: {cause}")
        self.table = table


class Workspace:
    def __init__(self, folder: Location = DEFAULT_WORKSPACE) -> None:
        self.folder = Path(folder).expanduser()
        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"The workspace {self.folder} is a file, not a folder.")

    def __fspath__(self) -> str:
        return str(self.folder)

    def __str__(self) -> str:
        return str(self.folder)

    def nearest_existing(self) -> Path:
        """The folder is made only when a result is saved."""
        return next(p for p in (self.folder, *self.folder.absolute().parents) if p.exists())

    def is_writable(self) -> bool:
        nearest = self.nearest_existing()
        return nearest.is_dir() and os.access(nearest, os.W_OK)

    def check_writable(self) -> None:
        if not self.is_writable():
            raise InputError(f"The workspace {self.folder} cannot be written to.")

    def results(
        self, kind: str | None = None, of: Identity | None = None, **fields: object
    ) -> list[Result]:
        """Newest first, narrowed to a kind, a model, and manifests that have the given fields."""
        found = []
        for path in self.folder.glob(f"[!.]*/{_MANIFEST}"):
            try:
                manifest = json.loads(path.read_bytes())
                if manifest["format"] > FORMAT_VERSION:
                    raise ValueError("it was written by a newer layerscope")
                wanted = {"kind": kind or manifest["kind"], **fields}
                if all(manifest.get(key) == value for key, value in wanted.items()):
                    found.append((manifest["created"], path.parent, manifest))
            except (ValueError, KeyError, TypeError) as error:
                log.warning("Skipping %s, which cannot be read: %s", path, error)
        newest = (Result(folder, manifest) for _, folder, manifest in sorted(found, reverse=True))
        return [result for result in newest if of is None or of.made(result.manifest)]

    def save(
        self, table: pd.DataFrame, model: Model | None = None, add_files: AddFiles | None = None
    ) -> Result:
        """Store a result, bound to the weights of the model that made it."""
        if model is not None:
            table.attrs.update(model.identity().manifest_fields())
        with self.draft() as draft:
            if add_files:
                add_files(draft)
            return self.publish(draft, table)

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """A hidden folder to fill and then `publish`. It is removed if that does not happen."""
        folder = self.folder / f".draft-{secrets.token_hex(8)}"
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def publish(self, draft: Path, table: pd.DataFrame) -> Result:
        """The manifest is the table's `attrs`."""
        created = datetime.now(UTC).isoformat(timespec="microseconds")
        manifest = {"format": FORMAT_VERSION, **table.attrs, "created": created}
        manifest.pop("folder", None)  # where an earlier copy of the table lies
        table.to_parquet(draft / _TABLE, index=False)
        (draft / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        for path in draft.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        subject = Path(manifest["data"]).name if manifest["data"] else ""
        stem = "-".join(re.findall(r"[^\W_]+", f"{manifest['kind']} {subject}".lower()))[:48]
        for attempt in count(1):
            folder = self.folder / (stem if attempt == 1 else f"{stem}-{attempt}")
            try:
                draft.rename(folder)  # fails if another result has the name
                break
            except OSError:
                if not folder.exists():
                    raise
        log.info("Saved as %s", folder)
        return Result(folder, manifest)


def dtype_name(model: Model) -> str:
    return str(model.dtype).removeprefix("torch.")


def describe(
    kind: str, model: Model, data: str, content: object, options: Mapping[str, object]
) -> Manifest:
    """A manifest. `data` names the input, and `content` is what gets hashed for it."""
    plain_options = json.loads(json.dumps(options, default=_plain))
    return {
        "kind": kind,
        "model": model.origin.name,
        "origin": asdict(model.origin),
        "dtype": dtype_name(model),
        "data": data,
        "data_hash": hashlib.sha256(json.dumps(content, default=_plain).encode()).hexdigest(),
        "seed": plain_options.pop("seed", None),
        "options": plain_options,
    }


def finish(
    table: pd.DataFrame,
    manifest: Manifest,
    model: Model | None,
    workspace: Location | None,
    add_files: AddFiles | None = None,
) -> pd.DataFrame:
    """Attach the manifest to a table and, given a workspace, save both there."""
    table.attrs = manifest
    if workspace is not None:
        try:
            table.attrs["folder"] = str(Workspace(workspace).save(table, model, add_files).folder)
        except (OSError, SafetensorError) as error:
            raise NotSaved(table, error) from error
    return table


def is_result_folder(folder: Path) -> bool:
    return (folder / _MANIFEST).exists() and (folder / _TABLE).exists()


def _plain(value: Any) -> object:
    if isinstance(value, range | set):
        return list(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return getattr(value, "__name__", str(value))
