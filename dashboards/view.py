"""What a page works with: one model's results, and the model itself once it is needed."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

import pandas as pd
import streamlit as st

from ..lens.index.reading import NeuronIndex, is_current
from ..lens.index.searching import Finder
from ..lens.results.replacing import write_whole
from ..lens.results.reproducing import model_flags
from ..lens.results.workspace import Result
from ..models.checkpoints.files import split_model_name, weights_stamp
from ..models.errors import InputError

if TYPE_CHECKING:
    from ..models.decoder import Decoder


@dataclass(frozen=True)
class View:
    workspace: Path
    model_name: str
    results: list[Result]  # newest first
    device: str | None = None
    dtype: str = "float32"

    def of_kind(self, *kinds: str, of_model: bool = False) -> list[Result]:
        """`of_model` loads the model, and keeps only the results of its present weights."""
        found = [result for result in self.results if result.manifest["kind"] in kinds]
        if not of_model:
            return found
        identity = _loaded(self.model_name, self.device, self.dtype, self._stamp)[1]
        return [result for result in found if result.is_of(identity)]

    def model(self, behind: Result | None = None) -> "Decoder":
        """`behind` is a result that will be shown beside the model's own output."""
        dtype = behind.manifest["dtype"] if behind else self.dtype
        model, identity = _loaded(self.model_name, self.device, dtype, self._stamp)
        if behind and not behind.is_of(identity):
            raise InputError(f"{behind.name} was made with other weights than the model has now.")
        return model

    def is_current(self, index: Result) -> bool:
        return _is_current(str(index.folder), self._stamp, index)

    def architecture(self) -> "Decoder":
        return _loaded(self.model_name, "meta", self.dtype, self._stamp)[0]

    def command(self, start: str) -> str:
        """A command line that begins so, for this model and workspace."""
        return f"layerscope {start} {model_flags(self.model_name, self.workspace)}"

    def keep_input(self, name: str, content: bytes) -> Path:
        """Store what was typed or uploaded, so that a command can read it again."""
        folder = self.workspace / ".inputs" / hashlib.sha256(content).hexdigest()[:12]
        path = folder / (PurePath(name.replace("\\", "/")).name.lstrip(".") or "input")
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            write_whole(path, content)
        return path

    @property
    def _stamp(self) -> list[int]:
        folder = Path(split_model_name(self.model_name)[0])
        return weights_stamp(folder) if folder.is_absolute() else []


def without_input_folder(text: str) -> str:
    """What `keep_input` stored is known to its user by its file name."""
    return re.sub(r"\S*\.inputs[/\\][0-9a-f]{12}[/\\]", "", text)


@st.cache_resource(max_entries=3, show_spinner="Loading the model")
def _loaded(
    name: str, device: str | None, dtype: str, stamp: list[int]
) -> tuple["Decoder", dict[str, str]]:
    from ..models.checkpoints.loading import load

    source, revision, seed = split_model_name(name)
    model = load(source, revision=revision, device=device, dtype=dtype)
    if device == "meta":
        return model, {}
    model = model if seed is None else model.untrained(seed)
    return model, model.identity()


@st.cache_data(show_spinner="Checking the weights")
def _is_current(folder: str, stamp: list[int], _index: Result) -> bool:
    return is_current(_index)


def opened_index(result: Result) -> tuple[Finder, pd.DataFrame]:
    """The index, and its neurons' statistics by name."""
    return _opened_index(str(result.folder), result.manifest["created"], result)


@st.cache_resource(max_entries=3, show_spinner="Opening the index")
def _opened_index(folder: str, created: str, _result: Result) -> tuple[Finder, pd.DataFrame]:
    finder = Finder(NeuronIndex(_result))
    return finder, finder.with_agreement().set_index("component", drop=False)
