"""The `generate` command, and the spelling of edits on a command line."""

import logging
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

import typer
from typer import Argument, Option

import layerscope as ls
from layerscope.models.errors import InputError, check_pairing, excerpt
from layerscope.results.display import visible

from . import options as o
from .grouping import with_groups

log = logging.getLogger(__name__)
app = typer.Typer()


def _edits_option(name: str, metavar: str, help: str) -> Any:
    return Option(name, metavar=metavar, help=help, rich_help_panel="Edits (each may be repeated)")


@app.command()
@with_groups
def generate(
    *,
    prompts: Annotated[list[str], Argument(help="One or more.")],
    max_new_tokens: int = 40,
    temperature: Annotated[
        float | None, Option(help="0 is greedy.", show_default="0, or 1 with --top-k or --top-p")
    ] = None,
    top_k: Annotated[int | None, Option(help="Sample among this many tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Sample within this much probability.")] = None,
    zero: Annotated[list[str] | None, _edits_option("--zero", "L9H9", "Ablate.")] = None,
    fixed: Annotated[list[str] | None, _edits_option("--set", "L10N2601=30", "Replace.")] = None,
    scale: Annotated[list[str] | None, _edits_option("--scale", "L9H9=2", "Multiply.")] = None,
    add: Annotated[
        list[str] | None,
        _edits_option("--add", "L6RESID=4*FILE.npy", "Add a number or a saved direction."),
    ] = None,
    steer: Annotated[
        list[str] | None, _edits_option("--steer", "LABEL=4", "Add a saved probe's direction.")
    ] = None,
    probe: o.Probe = None,
    layer: o.ProbeLayer = None,
    positions: Annotated[
        str | None,
        Option(
            help="Where edits act: all, text, last, or numbers.",
            show_default="all; text for --steer",
        ),
    ] = None,
    seed: o.Seed = 0,
    loading: o.Loading,
    bos: o.Bos = None,
    results: o.Results,
) -> None:
    """Continue prompts. With edits, the unedited text is shown too."""
    output = results.output()
    check_pairing("`--probe` or `--layer`", probe or layer, "`--steer`", steer)
    has_edits = zero or fixed or scale or add or steer
    check_pairing("`--positions`", positions not in (None, "all"), "an edit", has_edits)
    edits = [ls.zero(target, positions=positions or "all") for target in zero or ()]
    for flag, specs in (("set", fixed), ("scale", scale), ("add", add)):
        edits += [_parse_edit(flag, spec, positions or "all") for spec in specs or ()]
    steering = list(map(_parse_steering, steer or ()))
    loaded = loading.load()
    if steering:
        opened = ls.open_probe(loaded, probe, layer=layer, workspace=results.workspace)
        log.info("Steering with %s at %s", opened.result.name, opened.place)
        edits += [
            opened.steer(label, strength, positions or "text") for label, strength in steering
        ]
    streams, waiting = len(prompts) == 1 and not results.json, prompts[:1]

    def show(_: int, piece: str) -> None:
        _write("".join(waiting) + piece)
        waiting.clear()

    table = ls.generate(
        loaded,
        prompts,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        edits=edits,
        on_text=show if streams else None,
        bos=bos,
    )
    for number, row in enumerate([] if results.json else table.to_dict("records")):
        _write("".join(waiting) if streams else "\n" * (number > 0) + row["prompt"] + row["text"])
        _write(f"\n\nUnedited:\n{row['prompt']}{row['unedited']}\n" if edits else "\n")
    output.store(table, loaded)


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
