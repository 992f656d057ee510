"""From a result's manifest to the command that makes it again."""

import json
import re
import shlex
from collections.abc import Mapping
from typing import Any

from layerscope.defaults import A_MASK, FROM_PYTHON
from layerscope.models.config import DEFAULT_MODEL
from layerscope.models.origin import Origin
from layerscope.options.declaring import FlaggedField, Options, flagged_fields

from .display import visible

# Kinds of result whose command has another name.
_COMMANDS = {"sub-updates": "memory", "claim": "claims"}
_JOINED = ("layers", "positions", "tasks", "only")
_OWN_METRICS = (
    *("KL", "loss", "log-probability"),
    *("log-probability difference", "logit difference", "probability difference"),
)
_TAKE_UNTRAINED = ("memory", "sub-updates", "claim", "claims")
_NAMES_OF_DATA = ("corpus", "reference", "test", "sentiment")


def command_for(manifest: Mapping[Any, Any], workspace: object = None) -> str:
    """Or a comment, where a command could only run some other experiment."""
    if obstacle := _obstacle(manifest):
        return f"# No command makes this: {visible(obstacle)} came from Python."
    kind, values = manifest["kind"], _values(manifest)
    command = _COMMANDS.get(kind, kind)
    declared = flagged_fields(Options.of_kind.get(kind) or Options.of_kind.get(command, Options))
    arguments = []
    for name in (name for name, field in declared.items() if field.flag.is_argument):
        # An argument that names the data is kept in the manifest's own field.
        given = values.pop(name, [] if kind == "memory" else manifest["data"])
        arguments += given if isinstance(given, list) else [given]
    flags = [word for name in values for word in _flag(name, values[name], declared.get(name))]
    if kind == "train":  # its model is its product
        flags += _flag("workspace", workspace)
    else:
        flags += _model_words(Origin.of(manifest), workspace)
    is_like_a_flag = any(argument.startswith("-") for argument in arguments)
    words = [*flags, "--", *arguments] if is_like_a_flag else [*arguments, *flags]
    return " ".join(map(_quoted, ["layerscope", command, *words]))


def _values(manifest: Mapping[Any, Any]) -> dict[str, Any]:
    """The options as they would be typed, where a manifest keeps them otherwise."""
    kind, origin = manifest["kind"], Origin.of(manifest)
    values = dict(manifest["options"]) | {"seed": manifest["seed"]}
    if origin.random_seed is not None:
        values |= {"untrained": True, "seed": origin.random_seed}
    if kind not in ("neuron", "search"):  # the default depends on the device
        values["dtype"] = manifest["dtype"]
    if kind == "train":
        values["to"] = origin.source
        values["data"] = values.pop("corpus", manifest["data"])
        values["set"] = [
            f"{name}={json.dumps(each)}" for name, each in values.pop("config").items()
        ]
    if kind == "index" and len(values["layers"]) == manifest["config"]["n_layers"]:
        del values["layers"]
    if kind in ("ablate", "patch", "attribute"):
        metric = values.pop("metric", None)
        values["metric"] = "kl" if metric == "KL" else None
        is_corpus = values.get("corpus") or metric == "loss"
        if not (is_corpus or values.get("reference")):
            values |= {"documents": None, "context": None}
        values["corpus" if is_corpus else "task"] = values.get("corpus") or manifest["data"] or None
    return values


def _obstacle(manifest: Mapping[Any, Any]) -> str:
    kind, options, origin = manifest["kind"], manifest["options"], Origin.of(manifest)
    data = [options.get(name) for name in _NAMES_OF_DATA]
    if kind not in ("memory", "erase"):  # these name the data of a stored result
        data.append(manifest["data"])
    names = [name for each in data for name in (each if isinstance(each, list) else [each])]
    is_seeded_alike = kind in _TAKE_UNTRAINED and manifest["seed"] in (None, origin.random_seed)
    obstacles = {
        "the model": origin.state != "stored",
        "the random weights": origin.random_seed is not None and not is_seeded_alike,
        manifest.get(FROM_PYTHON, ""): FROM_PYTHON in manifest,
        "the data": any(map(_is_in_memory, names)),
        "the metric": options.get("metric", "KL") not in _OWN_METRICS,
        "the positions": str(options.get("positions")).startswith((A_MASK, "slice(", "[[")),
        " ".join(options.get("edits") or ()): bool(options.get("edits")),
    }
    return next((name for name, holds in obstacles.items() if holds), "")


def _is_in_memory(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"DataFrame|<\w+>", name))


def model_flags(origin: Origin, workspace: object) -> str:
    return " ".join(map(_quoted, _model_words(origin, workspace)))


def _model_words(origin: Origin, workspace: object) -> list[str]:
    source = None if origin.source == DEFAULT_MODEL else origin.source
    values = {"model": source, "revision": origin.revision, "workspace": workspace}
    return [word for name, value in values.items() for word in _flag(name, value)]


def _flag(name: str, value: object, declared: FlaggedField | None = None) -> list[str]:
    flag = "--" + name.replace("_", "-")
    if value is None or (declared and value == declared.default):
        return []
    if isinstance(value, bool):
        is_negatable = declared and declared.flag.is_negatable
        return [flag] if value else [f"--no-{name}"] if is_negatable else []
    values = value if isinstance(value, list) else [value]
    values = [",".join(map(str, values))] if name in _JOINED else values
    return [word for each in values for word in (flag, str(each))]


def _quoted(word: str) -> str:
    """Line breaks and controls are spelled out, in the `$'...'` form of bash and zsh."""
    if visible(word) == word:
        return shlex.quote(word)
    return "$'" + visible(word.replace("\\", "\\\\").replace("'", "\\'")) + "'"
