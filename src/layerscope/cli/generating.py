"""The `generate` command, and the spelling of edits on a command line."""

import logging
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import layerscope as ls
from layerscope.models.errors import InputError, check_pairing, excerpt
from layerscope.options.declaring import Flag
from layerscope.options.inspecting import GenerateOptions
from layerscope.options.shared import ProbeLayer, ProbeName
from layerscope.results.display import visible

from .commands import command
from .flags import Loading, Results

log = logging.getLogger(__name__)

_edit = partial(Flag, panel="Edits (each may be repeated)")
_Specs = list[str] | None


@dataclass
class _EditFlags:
    zero: Annotated[_Specs, _edit("Ablate.", metavar="L9H9")] = None
    fixed: Annotated[_Specs, _edit("Replace.", name="set", metavar="L10N2601=30")] = None
    scale: Annotated[_Specs, _edit("Multiply.", metavar="L9H9=2")] = None
    add: Annotated[
        _Specs, _edit("Add a number or a saved direction.", metavar="L6RESID=4*FILE.npy")
    ] = None
    steer: Annotated[_Specs, _edit("Add a saved probe's direction.", metavar="LABEL=4")] = None
    probe: ProbeName = None
    layer: ProbeLayer = None
    positions: Annotated[
        str | None,
        Flag("Where edits act: all, text, last, or numbers.", shown="all; text for --steer"),
    ] = None

    def __post_init__(self) -> None:
        check_pairing("`--probe` or `--layer`", self.probe or self.layer, "`--steer`", self.steer)
        has_edits = self.zero or self.fixed or self.scale or self.add or self.steer
        check_pairing("`--positions`", self.positions not in (None, "all"), "an edit", has_edits)
        self._steering = list(map(_parse_steering, self.steer or ()))

    def edits(self) -> "list[ls.Edit]":
        positions = self.positions or "all"
        edits = [ls.zero(target, positions=positions) for target in self.zero or ()]
        for flag, specs in (("set", self.fixed), ("scale", self.scale), ("add", self.add)):
            edits += [_parse_edit(flag, spec, positions) for spec in specs or ()]
        return edits

    def steering(self, model: "ls.Decoder", workspace: Path) -> "list[ls.Edit]":
        if not self.steer:
            return []
        opened = ls.open_probe(model, self.probe, layer=self.layer, workspace=workspace)
        log.info("Steering with %s at %s", opened.result.name, opened.place)
        return [opened.steer(*each, self.positions or "text") for each in self._steering]


@command
def generate(
    options: GenerateOptions, flags: _EditFlags, loading: Loading, results: Results
) -> None:
    """Continue prompts. With edits, the unedited text is shown too."""
    output, edits = results.output(), flags.edits()
    model = loading.load()
    edits += flags.steering(model, results.workspace)
    unwritten = list(options.prompts)
    streams = len(unwritten) == 1 and not results.json

    def stream(_: int, piece: str) -> None:
        _write("".join(unwritten) + piece)
        unwritten.clear()

    table = output.run(
        ls.generate, model, options, edits=edits, on_text=stream if streams else None
    )
    for number, row in enumerate([] if results.json else table.to_dict("records")):
        _write("".join(unwritten) if streams else "\n" * (number > 0) + row["prompt"] + row["text"])
        _write(f"\n\nUnedited:\n{row['prompt']}{row['unedited']}\n" if edits else "\n")


def _write(text: str) -> None:
    sys.stdout.write("\n".join(map(visible, text.split("\n"))))
    sys.stdout.flush()


def _parse_steering(spec: str) -> tuple[str, float]:
    label, _, strength = spec.rpartition("=")
    if not re.fullmatch(r"[-+]?\d*\.?\d+(e[-+]?\d+)?", strength):
        raise InputError(f"{excerpt(spec)} should be LABEL=NUMBER.")
    return label or "value", float(strength)


def _parse_edit(flag: str, spec: str, positions: str) -> "ls.Edit":
    import numpy as np
    import torch

    makers: dict[str, Callable[..., ls.Edit]] = {
        "set": ls.replace,
        "scale": ls.scale,
        "add": ls.add,
    }
    make = makers[flag]
    target, _, value = spec.partition("=")
    try:
        if not value.endswith(".npy"):
            return make(target, float(value), positions=positions)
        factor, _, path = value.rpartition("*")
        vector = torch.from_numpy(np.load(path).astype(np.float32))  # never unpickles
        edit = make(target, float(factor or 1) * vector, positions=positions)
        return replace(edit, flag=(flag, spec))
    except (ValueError, EOFError) as error:
        raise InputError(
            f"{excerpt(spec)} should be COMPONENT=NUMBER or COMPONENT=[NUMBER*]FILE.npy, where "
            "the file holds an array of numbers."
        ) from error
