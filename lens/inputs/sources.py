"""Opening users' files, which may be compressed or lie on the Hugging Face hub."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path, PurePath
from typing import Any

import fsspec

from ...models.errors import InputError
from ..results.workspace import Location

NOT_UTF8 = 'is not UTF-8 text. Save it as UTF-8; Excel calls that "CSV UTF-8".'
_HUB = "hf://"
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")


def is_on_hub(path: Location) -> bool:
    return os.fspath(path).startswith(_HUB)


def file_type(path: Location) -> str:
    """The suffix in lower case, looking past one that names a compression."""
    name = PurePath(os.fspath(path).lower())
    return name.with_suffix("").suffix if name.suffix in _COMPRESSED else name.suffix


def hub_files(path: str) -> list[str]:
    """The file itself, the files under a folder, or those that match a pattern with `*`."""
    with _named_failures(path):
        hub = fsspec.filesystem("hf")
        if "*" not in path and hub.info(path)["type"] == "file":
            return [path]
        found = hub.glob(path) if "*" in path else hub.find(path)
    if not found:
        raise InputError(f"{path} matches no file.")
    return sorted(_HUB + name for name in found if not PurePath(name).name.startswith("."))


def open_text(path: Location, newline: str | None = None) -> AbstractContextManager[Any]:
    """Open a UTF-8 file. Failures while reading it name the file."""
    return _opened(path, "rt", encoding="utf-8-sig", newline=newline)


def open_binary(path: Location) -> AbstractContextManager[Any]:
    return _opened(path, "rb")


@contextmanager
def _opened(path: Location, mode: str, **options: Any) -> Iterator[Any]:
    name = os.fspath(path) if is_on_hub(path) else str(Path(path).expanduser().absolute())
    # Left to itself, fsspec would also open a zip archive, and read only its first member.
    options["compression"] = "infer" if name.lower().endswith(_COMPRESSED) else None
    store = fsspec.filesystem("hf" if is_on_hub(path) else "file")
    with _named_failures(path), store.open(name, mode, **options) as file:
        yield file


@contextmanager
def _named_failures(path: Location) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist.") from error
    except IsADirectoryError as error:
        raise InputError(f"{path} is a folder. Name one of its files.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} {NOT_UTF8}") from error
    except Exception as error:  # each decompressor and the hub's client has errors of its own
        raise InputError(f"{path} cannot be read: {error}") from error
