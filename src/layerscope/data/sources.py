"""Opening users' files, which may be compressed or lie on the Hugging Face hub."""

import bz2
import gzip
import io
import lzma
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path, PurePath
from typing import Any

import fsspec
from compression import zstd

from layerscope.defaults import Location
from layerscope.models.errors import InputError
from layerscope.results.protecting import check_not_output

NOT_UTF8 = 'is not UTF-8 text. Save it as UTF-8; Excel calls that "CSV UTF-8".'
MAX_LINE_CHARACTERS = 100_000_000
_HUB = "hf://"
_COMPRESSED: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
}


class FileName(str):
    """A string that is known to name a file, as a command's argument does, and is never a text."""

    def __fspath__(self) -> str:
        return str(self)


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


class _Text(io.TextIOWrapper):
    """Iterating refuses a line past the limit before it has filled the memory."""

    longest_line: int

    def __next__(self) -> str:  # type: ignore[override]
        if not (line := self.readline(self.longest_line + 1)):
            raise StopIteration
        if len(line) > self.longest_line:
            raise ValueError(f"it has a line of over {self.longest_line:,} characters.")
        return line


@contextmanager
def open_text(
    path: Location, newline: str | None = None, longest_line: int = MAX_LINE_CHARACTERS
) -> Iterator[io.TextIOWrapper]:
    """Open a UTF-8 file. Failures while reading it name the file."""
    with open_binary(path) as raw, _Text(raw, "utf-8-sig", newline=newline) as file:
        file.longest_line = longest_line
        yield file


@contextmanager
def open_binary(path: Location) -> Iterator[Any]:
    name = os.fspath(path) if is_on_hub(path) else str(Path(path).expanduser().absolute())
    check_not_output(name)
    decompressed = _COMPRESSED.get(PurePath(name).suffix.lower(), nullcontext)
    store = fsspec.filesystem("hf" if is_on_hub(path) else "file")
    with _named_failures(path), store.open(name, "rb") as raw, decompressed(raw) as file:
        yield file


@contextmanager
def _named_failures(path: Location) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist.") from error
    except IsADirectoryError as error:
        raise InputError(f"{path} is a folder. Name one of its files.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} {NOT_UTF8}") from error
    except Exception as error:  # each decompressor and the hub's client has errors of its own
        raise InputError(f"{path} cannot be read: {error}") from error
