"""From a result's manifest to the command that makes it again."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from ...models.checkpoints.files import split_model_name
from ...models.config import DEFAULT_MODEL, MODIFIED
from ..defaults import DEFAULT_CONTEXT, DEFAULT_TOP_K
from ..showing.display import visible

# The option that each command takes without a flag. `data` is the manifest's own field.
_ARGUMENTS = {
    **dict.fromkeys(("index", "neuron", "probe", "roles", "claim", "claims", "train"), "data"),
    **dict.fromkeys(("lens", "trace", "attention"), "prompt"),
    **dict.fromkeys(("tokens", "apply"), "text"),
    **dict.fromkeys(("ablate", "patch"), "components"),
    **{"search": "query", "attribute": "by", "generate": "prompts"},
}
_DEFAULTS: dict[str, object] = {
    **{"seed": 0, "dtype": "float32", "model": DEFAULT_MODEL, "context": DEFAULT_CONTEXT},
    **{"documents": "paragraphs", "text": "text", "prompt": "prompt", "answer": "answer"},
    **{"positions": "all", "mode": "zero", "direction": "restore", "examples": "top"},
    **{"kind": "logistic", "site": "resid_post", "k": 16, "control": True},
}
_NEGATED = ("bos", "control")  # False has a flag of its own
_JOINED = ("layers", "positions", "tasks", "only")


def command_for(manifest: Mapping[Any, Any], workspace: object = None) -> str:
    kind, options = manifest["kind"], dict(manifest["options"])
    options |= {"data": manifest["data"], "seed": manifest["seed"]}
    if manifest["model"].endswith(MODIFIED):
        return "# No command makes this: the weights were changed in Python."
    model, revision, seed = split_model_name(manifest["model"])
    options |= {"model": model, "revision": revision, "workspace": workspace}
    if seed is not None:
        if kind not in ("memory", "sub-updates", "claim", "claims"):
            return "# No command makes this on random weights. In Python, use model.untrained()."
        options |= {"untrained": True, "seed": seed}
    edits = options.pop("edits", None)
    remark = f"  # and, from Python: {visible(' '.join(edits))}" if edits else ""
    if kind not in ("neuron", "search"):
        options["dtype"] = manifest["dtype"]
    if kind == "train":
        options |= {"model": None, "to": model}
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
        options["corpus" if is_corpus else "task"] = (
            options.get("corpus") or manifest["data"] or None
        )
    arguments = options.pop(_ARGUMENTS.get(kind, ""), [])
    options.pop("data", None)
    words = ["layerscope", {"sub-updates": "memory", "claim": "claims"}.get(kind, kind)]
    flags = [word for name, value in options.items() for word in _flag(name, value)]
    arguments = arguments if isinstance(arguments, list) else [arguments]
    if any(argument.startswith("-") for argument in arguments):
        return " ".join(map(_quoted, [*words, *flags, "--", *arguments])) + remark
    return " ".join(map(_quoted, [*words, *arguments, *flags])) + remark


def model_flags(name: str, workspace: object) -> str:
    model, revision, _ = split_model_name(name)
    options = {"model": model, "revision": revision, "workspace": workspace}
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
