"""The files of a corpus that is given as folders, patterns or names."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePath

from layerscope.defaults import NOTES_FILE, Location
from layerscope.models.errors import InputError
from layerscope.results.protecting import check_not_output
from layerscope.results.workspace import is_result_folder

from . import conll
from .formats.arrow import is_saved_dataset
from .sources import file_type, hub_files, is_on_hub
from .tables import TABLE_SUFFIXES

log = logging.getLogger(__name__)

_TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", ".raw", ".tokens")
_READ_SUFFIXES = (*_TEXT_SUFFIXES, *TABLE_SUFFIXES, *conll.SUFFIXES)
# What describes a data set, and is no part of its text.
_PAPERWORK = re.compile(
    r"(?:read_?me|licen[cs]e(?: agreement)?|copying|citation|dataset_(?:infos?|dict|card)"
    r"|(?:md5|sha\d+)sums?)(?:[-_](?:mit|apache|cc|bsd|l?gpl)[-\w]*|[-_][a-z]{2})?(?:\.\w+)*"
    r"|(?-i:[\w-]*(?:README|LICEN[CS]E)[\w.-]*"
    r"|(?:NOTICE|AUTHORS|CHANGES|CHANGELOG|CONTRIBUTING|CREDITS)(?:\.\w+)?)",
    re.IGNORECASE,
)


def names_a_file(text: str) -> bool:
    if "\n" in text or not text:
        return False
    return is_on_hub(text) or os.path.exists(text) or file_type(text) in _READ_SUFFIXES  # noqa: PTH110 (long text is no error)


def files_of(source: Location) -> list[Location]:
    found = hub_files(os.fspath(source)) if is_on_hub(source) else list(_local_files(source))
    if found == [os.fspath(source)]:
        return [source]
    readable = [file for file in found if file_type(file) in (*_READ_SUFFIXES, "")]
    # A folder of nothing but READMEs is a corpus of them.
    texts = [file for file in readable if not _PAPERWORK.fullmatch(PurePath(file).name)] or readable
    if paperwork := sorted({*readable} - {*texts}):
        log.info(
            "Left out %d files that describe the data, such as %s", len(paperwork), paperwork[0]
        )
    if skipped := sorted({*found} - {*readable}):
        log.warning(
            "Skipped %d files that are neither text nor tables, such as %s. A file that is named "
            "directly is read as text.",
            len(skipped),
            skipped[0],
        )
    return [*texts]


def _local_files(source: Location) -> Iterator[str]:
    folder = Path(source).expanduser()
    if not os.fspath(source) or not os.path.exists(folder):  # noqa: PTH110 (long text is no error)
        advice = "" if isinstance(source, os.PathLike) else " If it is a text, give it in a Series."
        raise InputError(f"The corpus {os.fspath(source)[:200]!r} does not exist.{advice}")
    check_not_output(folder)
    if not folder.is_dir():
        yield os.fspath(source)
        return

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.")

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in seen:  # links may repeat a folder, or form a loop
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files = [Path(parent, name) for name in sorted({*names} - {NOTES_FILE}) if name[0] != "."]
        for file in files:  # even one that `max_tokens` keeps from being opened
            check_not_output(file)
        if is_saved_dataset(parent):
            yield parent
        elif not is_result_folder(Path(parent)):  # a workspace may lie inside the folder
            yield from map(str, files)
