"""Keeping a command's output from replacing any file that it reads."""

import os
from contextvars import ContextVar
from pathlib import Path

from layerscope.models.errors import InputError

_output: ContextVar[Path | None] = ContextVar("output", default=None)


def declare_output(path: Path) -> None:
    """From here on, in this context, reading the file is refused."""
    _output.set(path if path.exists() else None)


def check_not_output(path: str | os.PathLike[str]) -> None:
    """Every reader calls this, so the refusal comes before the work."""
    output, read = _output.get(), Path(path).expanduser()
    if output and read.exists() and read.samefile(output):
        raise InputError(f"--out would overwrite {output}, which this command reads.")
