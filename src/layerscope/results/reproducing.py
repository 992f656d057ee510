"""From a result's manifest to the command that makes it again."""

import json
import re
import shlex
from collections.abc import Mapping
from typing import Any

from layerscope.defaults import A_MASK, DEFAULT_CONFIRMED, DEFAULT_CONTEXT, DEFAULT_TOP_K
from layerscope.models.config import DEFAULT_MODEL
from layerscope.models.origin import Origin

from .display import visible

# A manifest's field for what a Python caller gave, and no command can.
FROM_PYTHON = "from_python"

# The option that each command takes without a flag. `data` is the manifest's own field.
_ARGUMENTS = {
    **dict.fromkeys(("index", "neuron", "probe", "roles", "claim", "claims", "train"), "data"),
    **dict.fromkeys(("lens", "trace", "attention"), "prompt"),
    **dict.fromkeys(("tokens", "apply"), "text"),
    **dict.fromkeys(("ablate", "patch"), "components"),
    "search": "query",
    "attribute": "by",
    "generate": "prompts",
}
_DEFAULTS: dict[str, object] = {
    "seed": 0,
    "dtype": "float32",
    "model": DEFAULT_MODEL,
    "context": DEFAULT_CONTEXT,
    "documents": "auto",
    "text": "text",
    "prompt": "prompt",
    "answer": "answer",
    "positions": "all",
    "mode": "zero",
    "direction": "restore",
    "examples": "top",
    "kind": "logistic",
    "site": "resid_post",
    "k": 16,
    "control": True,
    "confirm": DEFAULT_CONFIRMED,
}
_NEGATED = ("bos", "control")  # False has a flag of its own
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
    kind, options, origin = manifest["kind"], dict(manifest["options"]), Origin.of(manifest)
    options |= {"data": manifest["data"], "seed": manifest["seed"]}
    options |= {"model": origin.source, "revision": origin.revision, "workspace": workspace}
    if origin.random_seed is not None:
        options |= {"untrained": True, "seed": origin.random_seed}
    if kind not in ("neuron", "search"):
        options["dtype"] = manifest["dtype"]
    if kind == "train":
        options |= {"model": None, "to": origin.source}
        options["set"] = [f"{k}={json.dumps(v)}" for k, v in options.pop("config").items()]
    if kind in ("index", "train"):
        options["data"] = options.pop("corpus", manifest["data"])
    if kind == "index":
        is_whole = len(options["layers"]) == manifest["config"]["n_layers"]
        options |= {"layers": None} if is_whole else {}
        options |= {"top_k": None} if options["top_k"] == DEFAULT_TOP_K else {}
    if kind in ("ablate", "patch", "attribute"):
        metric = options.pop("metric", None)
        options["metric"] = "kl" if metric == "KL" else None
        is_corpus = options.get("corpus") or metric == "loss"
        if not (is_corpus or options.get("reference")):
            options |= {"documents": None, "context": None}
        options["corpus" if is_corpus else "task"] = (
            options.get("corpus") or manifest["data"] or None
        )
    arguments = options.pop(_ARGUMENTS.get(kind, ""), [])
    options.pop("data", None)
    words = ["layerscope", {"sub-updates": "memory", "claim": "claims"}.get(kind, kind)]
    flags = [word for name, value in options.items() for word in _flag(name, value)]
    if kind == "trace" and options["answer"] == _DEFAULTS["answer"]:  # a text, and no column
        flags += ["--answer", "answer"]
    arguments = arguments if isinstance(arguments, list) else [arguments]
    if any(argument.startswith("-") for argument in arguments):
        return " ".join(map(_quoted, [*words, *flags, "--", *arguments]))
    return " ".join(map(_quoted, [*words, *arguments, *flags]))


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
        "the choice of a BOS": kind == "sub-updates" and options.get("bos") is not None,
        " ".join(options.get("edits") or ()): bool(options.get("edits")),
    }
    return next((name for name, holds in obstacles.items() if holds), "")


def _is_in_memory(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"DataFrame|<\w+>", name))


def model_flags(origin: Origin, workspace: object) -> str:
    options = {"model": origin.source, "revision": origin.revision, "workspace": workspace}
    return " ".join(_quoted(word) for each in options.items() for word in _flag(*each))


def _flag(name: str, value: object) -> list[str]:
    flag = "--" + name.replace("_", "-")
    if value is None or (name in _DEFAULTS and value == _DEFAULTS[name]):
        return []
    if isinstance(value, bool):
        return [flag] if value else [f"--no-{name}"] if name in _NEGATED else []
    values = value if isinstance(value, list) else [value]
    values = [",".join(map(str, values))] if name in _JOINED else values
    return [word for each in values for word in (flag, str(each))]


def _quoted(word: str) -> str:
    """Line breaks and controls are spelled out, in the `$'...'` form of bash and zsh."""
    if visible(word) == word:
        return shlex.quote(word)
    return "$'" + visible(word.replace("\\", "\\\\").replace("'", "\\'")) + "'"
