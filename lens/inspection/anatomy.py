"""`info` and `tokens`: what a model is made of, and how it cuts text. Neither needs weights."""

from collections import Counter
from dataclasses import fields
from itertools import groupby

import pandas as pd

from layerscope.defaults import Location
from layerscope.models.checkpoints.loading import AnyModel, as_decoder
from layerscope.models.config import Config
from layerscope.models.decoder import Decoder
from layerscope.models.sites import AXES, Site, feature_axes, layers_with
from layerscope.options.declaring import with_options
from layerscope.options.inspecting import TokensOptions
from layerscope.results.workspace import describe, finish


def info(model: AnyModel, *, workspace: Location | None = None) -> pd.DataFrame:
    """Three sections: the `architecture`, the `sites` with their shapes, and the `parameters`."""
    model = as_decoder(model, needs_weights=False)
    config, ledger = (
        model.config,
        Counter(dict.fromkeys(("embedding", "attention", "FFN", "norms"), 0)),
    )
    for name, weight in model.named_parameters():
        parts = {"_norm.": "norms", ".attention.": "attention", ".ffn.": "FFN", "": "embedding"}
        ledger[next(part for mark, part in parts.items() if mark in name)] += weight.numel()
    total = ledger.total()
    rows: list[tuple[object, ...]] = [
        *(
            ("architecture", name, value, None, None)
            for name, value in _architecture(config).items()
        ),
        *(
            ("sites", name, shapes, None, None)
            for name in AXES
            if (shapes := _shapes(config, name))
        ),
        *(
            ("parameters", part, f"{n * model.dtype.itemsize / 1e6:,.1f} MB", n, n / total)
            for part, n in {**ledger, "total": total}.items()
        ),
    ]
    table = pd.DataFrame(rows, columns=["section", "name", "value", "parameters", "share"])
    return _filed(table.astype({"parameters": "Int64"}), "info", model, {}, workspace)


@with_options(TokensOptions)
def tokens(model: AnyModel, options: TokensOptions) -> pd.DataFrame:
    """The ids that the model is given. `猫[2/3]` is the second of three tokens for 猫."""
    model = as_decoder(model, needs_weights=False)
    (ids,) = model.tokenizer.encode([options.text], options.bos)
    labels = model.tokenizer.vocabulary.labels(ids)
    table = pd.DataFrame({"position": range(len(ids)), "id": ids, "token": labels})
    return _filed(table, "tokens", model, options.recorded(), options.workspace)


def _filed(
    table: pd.DataFrame,
    kind: str,
    model: Decoder,
    options: dict[str, object],
    workspace: Location | None,
) -> pd.DataFrame:
    manifest = describe(kind, model, "", options, options) | {"fingerprint": None}
    return finish(table, manifest, None, workspace)


def _architecture(config: Config) -> dict[str, str]:
    settings = {field.name: getattr(config, field.name) for field in fields(config)}
    settings["windows"] = config.windows if any(config.windows) else None
    for name in ("rotary", "window_rotary", "experts"):
        if part := settings[name]:
            # longrope's factors would fill the screen
            changed = [
                f for f in fields(part) if getattr(part, f.name) != f.default or f.name == "theta"
            ]
            shown = [f.name for f in changed if not f.name.endswith("_factors")]
            settings[name] = ", ".join(f"{each} {getattr(part, each)}" for each in shown)
    if config.positions != "rotary":
        del settings["rotary"]
    return {name: str(value) for name, value in settings.items() if value is not None}


def _shapes(config: Config, name: str) -> str:
    def shape(layer: int) -> str:
        sizes = feature_axes(config, Site(name, layer))
        axes = [axis for axis in AXES[name] if axis in ("position", "key") or axis in sizes]
        axes = [axes[0], *sizes] if axes[0] == "position" else axes
        return f"[{', '.join(['batch', *(f'{a} {sizes[a]}' if a in sizes else a for a in axes)])}]"

    layers = layers_with(config, name)
    alike = {key: list(group) for key, group in groupby(sorted(layers, key=shape), shape)}
    if len(alike) == 1 and len(layers) in (1, config.n_layers) and name != "router":
        return next(iter(alike))
    return "; ".join(f"{key} in layers {', '.join(map(str, some))}" for key, some in alike.items())
