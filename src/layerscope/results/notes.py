"""Users' notes on components. The file only grows, so no save can undo another."""

import json
import logging
import os
from datetime import UTC, datetime
from typing import Any

from layerscope.defaults import DEFAULT_WORKSPACE, NOTES_FILE, Location
from layerscope.models.errors import InputError
from layerscope.models.origin import Identity

from .identifying import identify
from .workspace import FORMAT_VERSION, Result, Workspace

log = logging.getLogger(__name__)

MAX_NOTE_CHARACTERS = 100_000


def read_notes(model: object, workspace: Location = DEFAULT_WORKSPACE) -> dict[str, str]:
    """The newest note on each component of these weights. A model may be given by its name."""
    store = Workspace(workspace)
    path = store.folder / NOTES_FILE
    if not path.exists():
        return {}
    identity = identify(model, store)
    results = [each for each in store.results() if each.manifest.get("fingerprint")]
    notes: dict[str, str] = {}
    for line in filter(None, path.read_bytes().splitlines()):
        try:
            record = json.loads(line)
            if _is_about(record, identity, results):
                notes[record["component"]] = record["note"]
        except (ValueError, KeyError, TypeError, AttributeError):
            log.warning("Skipping a damaged line of %s", path)
    return {component: note for component, note in notes.items() if note}


def _is_about(record: dict[str, Any], model: Identity, results: list[Result]) -> bool:
    """A note with no fingerprint was written beside the results that its model's name then had."""
    if record.get("fingerprint"):
        return bool(record["fingerprint"] == model.fingerprint)
    named = [each.manifest for each in results if each.manifest["model"] == record["model"]]
    named = [manifest for manifest in named if manifest["kind"] == "index"] or named
    if not named:
        return bool(record["model"] == model.origin.name)
    written = datetime.fromisoformat(record["created"])
    earlier = (
        manifest
        for manifest in named
        if datetime.fromisoformat(manifest["created"]).replace(microsecond=0) <= written
    )
    return model.made(next(earlier, named[-1]))


def keep_note(
    model: object, component: str, note: str, workspace: Location = DEFAULT_WORKSPACE
) -> None:
    if len(note) > MAX_NOTE_CHARACTERS:
        raise InputError(f"A note holds up to {MAX_NOTE_CHARACTERS:,} characters.")
    identity = identify(model, Workspace(workspace))
    record = {
        "format": FORMAT_VERSION,
        "model": identity.origin.name,
        "fingerprint": identity.fingerprint,
        "component": component,
        "note": note,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
    }
    with (Workspace(workspace).folder / NOTES_FILE).open("ab", buffering=0) as file:
        # One write, which starts a new line even after one that a full disk cut short.
        line = f"\n{json.dumps(record)}".encode()
        if file.write(line) < len(line):
            raise OSError("The note was not saved: the disk is full.")
        os.fsync(file.fileno())
