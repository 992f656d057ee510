"""What a page works with: one model's results, and the model itself once it is needed."""

import hashlib
import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

import pandas as pd
import streamlit as st

from layerscope.lens.index.reading import NeuronIndex
from layerscope.lens.index.searching import Finder
from layerscope.models.checkpoints.files import files_stamp, held_folder
from layerscope.models.errors import InputError
from layerscope.models.origin import Identity, Origin
from layerscope.results.identifying import identify
from layerscope.results.replacing import write_whole
from layerscope.results.reproducing import model_flags
from layerscope.results.workspace import Result, Workspace

if TYPE_CHECKING:
    from layerscope.models.decoder import Decoder


@dataclass(frozen=True)
class View:
    workspace: Path
    identity: Identity
    results: list[Result]  # newest first: those of these weights, and all others under their name
    device: str | None = None
    dtype: str | None = None

    @classmethod
    def of(
        cls,
        workspace: Path,
        name: str,
        results: list[Result],
        device: str | None,
        dtype: str | None,
    ) -> "View":
        origin = Origin.named(name)
        stamp = files_stamp(held_folder(origin))
        if not results:
            identity = Identity(replace(origin, files_stamp=stamp), "", "")
        elif stamp and origin.is_checkpoint:
            identity = _identified(name, str(workspace), stamp)
        else:
            identity = identify(name, Workspace(workspace))
        own = [r for r in results if r.manifest["model"] == name or identity.made(r.manifest)]
        return cls(workspace, identity, own, device, dtype)

    def of_kind(self, *kinds: str, of_model: bool = False) -> list[Result]:
        """`of_model` keeps only the results of the model's present weights."""
        found = [result for result in self.results if result.manifest["kind"] in kinds]
        return [result for result in found if self.is_current(result) or not of_model]

    def is_current(self, result: Result) -> bool:
        return self.identity.made(result.manifest)

    def model(self, behind: Result | None = None) -> "Decoder":
        """`behind` is a result that will be shown beside the model's own output."""
        if self.identity.origin.state != "stored":
            raise InputError("These weights were made in Python, so the page cannot load them.")
        dtype = behind.manifest["dtype"] if behind else self.dtype
        model, identity = _loaded(self.identity.origin, self.device, dtype)
        if behind and not identity.made(behind.manifest):
            raise InputError(f"{behind.name} was made with other weights than the model has now.")
        return model

    def architecture(self) -> "Decoder":
        return _loaded(self.identity.origin, "meta", self.dtype)[0]

    def command(self, start: str) -> str:
        """A command line that begins so, for this model and workspace."""
        return f"layerscope {start} {model_flags(self.identity.origin, self.workspace)}"

    def keep_input(self, name: str, content: bytes) -> Path:
        """Store what was typed or uploaded, so that a command can read it again."""
        folder = self.workspace / ".inputs" / hashlib.sha256(content).hexdigest()[:12]
        path = folder / (PurePath(name.replace("\\", "/")).name.lstrip(".") or "input")
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            write_whole(path, content)
        return path


def without_input_folder(text: str) -> str:
    """What `keep_input` stored is known to its user by its file name."""
    return re.sub(r"\S*\.inputs[/\\][0-9a-f]{12}[/\\]", "", text)


@st.cache_resource(max_entries=3, show_spinner="Loading the model")
def _loaded(origin: Origin, device: str | None, dtype: str | None) -> tuple["Decoder", Identity]:
    from layerscope.models.checkpoints.loading import load

    model = load(origin.source, revision=origin.revision, device=device, dtype=dtype)
    if device == "meta":
        return model, Identity(origin, "", "")
    model = model if origin.random_seed is None else model.untrained(origin.random_seed)
    return model, model.identity()


@st.cache_resource(show_spinner="Checking the weights")
def _identified(name: str, workspace: str, stamp: str) -> Identity:
    return identify(name, Workspace(workspace))


def opened_index(result: Result) -> tuple[Finder, pd.DataFrame]:
    """The index, and its neurons' statistics by name."""
    return _opened_index(str(result.folder), result.manifest["created"], result)


@st.cache_resource(max_entries=3, show_spinner="Opening the index")
def _opened_index(folder: str, created: str, _result: Result) -> tuple[Finder, pd.DataFrame]:
    finder = Finder(NeuronIndex(_result))
    return finder, finder.with_agreement().set_index("component", drop=False)
