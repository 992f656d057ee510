"""Users' notes on components. The file only grows, so no save can undo another."""

import json
import logging
import os
from datetime import UTC, datetime

from ...models.errors import InputError
from ..defaults import DEFAULT_WORKSPACE, NOTES_FILE
from .workspace import FORMAT_VERSION, Location, Workspace

log = logging.getLogger(__name__)

MAX_NOTE_CHARACTERS = 100_000


def read_notes(model: str, workspace: Location = DEFAULT_WORKSPACE) -> dict[str, str]:
    """The newest note on each component of the model with this name."""
    path = Workspace(workspace).folder / NOTES_FILE
    notes: dict[str, str] = {}
    for line in filter(None, path.read_bytes().splitlines()) if path.exists() else ():
        try:
            record = json.loads(line)
            notes |= {record["component"]: record["note"]} if record["model"] == model else {}
        except (ValueError, KeyError, TypeError):
            log.warning("Skipping a damaged line of %s", path)
    return {component: note for component, note in notes.items() if note}


def keep_note(
    model: str, component: str, note: str, workspace: Location = DEFAULT_WORKSPACE
) -> None:
    if len(note) > MAX_NOTE_CHARACTERS:
        raise InputError(f"A note holds up to {MAX_NOTE_CHARACTERS:,} characters.")
    record = {"format": FORMAT_VERSION, "model": model, "component": component, "note": note}
    record["created"] = datetime.now(UTC).isoformat(timespec="seconds")
    with (Workspace(workspace).folder / NOTES_FILE).open("ab", buffering=0) as file:
        # One write, which starts a new line even after one that a full disk cut short.
        line = f"\n{json.dumps(record)}".encode()
        if file.write(line) < len(line):
            raise OSError("The note was not saved: the disk is full.")
        os.fsync(file.fileno())
