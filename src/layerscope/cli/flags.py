"""Groups of flags that only commands have: in Python, they are a model or a list of edits."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import layerscope as ls
from layerscope.defaults import DEFAULT_WORKSPACE
from layerscope.models.checkpoints.files import model_name
from layerscope.models.config import DEFAULT_MODEL
from layerscope.models.errors import InputError
from layerscope.options.declaring import Flag
from layerscope.options.shared import MODEL_PANEL, Device, Seed

if TYPE_CHECKING:
    from .output import Output

_of_model = partial(Flag, panel=MODEL_PANEL)
_of_results = partial(Flag, panel="Results")

Revision = Annotated[str | None, _of_model("A hub branch, tag or commit, such as step1000.")]
Dtype = Annotated[
    str | None,
    _of_model("float32, bfloat16 or float16.", shown="float32; on CUDA, the checkpoint's"),
]


@dataclass
class ModelName:
    model: Annotated[str, _of_model("A hub id or a folder.")] = DEFAULT_MODEL
    revision: Revision = None

    @property
    def name(self) -> str:
        return model_name(self.model, self.revision)


@dataclass
class Loading(ModelName):
    device: Device = None
    dtype: Dtype = None

    def load(self) -> "ls.Decoder":
        if self.device == "meta":
            raise InputError("The device meta holds no weights, and this command needs them.")
        return self._load_on(self.device)

    def _load_on(self, device: str | None) -> "ls.Decoder":
        return ls.load(self.model, revision=self.revision, device=device, dtype=self.dtype)

    def load_without_weights(self) -> "ls.Decoder":
        from layerscope.models.checkpoints.placing import pick_devices

        pick_devices(self.device)  # one that is absent is refused, as by every other command
        return self._load_on("meta")


@dataclass
class LoadingOrUntrained(Loading):
    untrained: Annotated[bool, _of_model("Use random weights, as a control.")] = False
    seed: Seed = 0

    def load(self) -> "ls.Decoder":
        model = super().load()
        return model.untrained(self.seed) if self.untrained else model


@dataclass
class SwitchedOff:
    zero: Annotated[list[str] | None, Flag("Keep a component off. May be repeated.")] = None

    def edits(self) -> "list[ls.Edit]":
        return [ls.zero(name) for name in self.zero or ()]


@dataclass
class InWorkspace:
    workspace: Annotated[Path, _of_results("The folder of results.")] = Path(DEFAULT_WORKSPACE)


@dataclass
class Results(InWorkspace):
    out: Annotated[
        Path | None, _of_results("Also write the table to a .csv, .json or .parquet file.")
    ] = None
    json: Annotated[bool, _of_results("Print all rows as JSON.")] = False

    def output(self, only_reads: bool = False) -> "Output":
        from .output import Output  # it imports pandas, which `--help` should not wait for

        return Output(**vars(self), only_reads=only_reads)
