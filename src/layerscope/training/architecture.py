"""The architecture of a model to train, from the settings that a user typed."""

from collections.abc import Mapping
from typing import Any

from layerscope.models.config import Config, Rotary
from layerscope.models.errors import InputError, check_range
from layerscope.models.sites import check_layer

SMALL = {"vocab_size": 2048, "context": 128, "width": 64, "n_layers": 2, "n_heads": 4}
_TINY = 1e-30  # stands for "above zero"


def architecture_of(settings: Mapping[str, Any]) -> Config:
    config = Config.from_json(SMALL | dict(settings))
    if config.width % config.n_heads and not settings.get("head_width"):
        raise InputError(f"A width of {config.width} does not divide among {config.n_heads} heads.")
    check_range("norm_eps", config.norm_eps, 0)
    for window in config.windows:
        check_range("Each of the windows", 1 if window is None else window, 1)
    if config.experts:
        check_range("The experts' width", config.experts.width, 1)
        for layer in config.experts.dense_layers:
            check_layer(config, layer)
    if config.positions == "rotary":
        for rotary in {config.rotary_in(layer) for layer in range(config.n_layers)}:
            _check_rotary(rotary, config.head_width)
    return config


def _check_rotary(rotary: Rotary, head_width: int) -> None:
    check_range("The rotary fraction", rotary.fraction, 0, 1)
    check_range("The rotary theta", rotary.theta, 2)
    check_range("The rotary factor", rotary.factor, _TINY)
    n_pairs, is_odd = divmod(int(head_width * rotary.fraction), 2)
    if is_odd or not n_pairs:
        raise InputError(
            f"Rotary positions turn pairs of dimensions, but a fraction of {rotary.fraction} of a "
            f"head_width of {head_width} makes no whole pairs."
        )
    if rotary.scaling not in ("default", "linear"):
        check_range(f"With {rotary.scaling} scaling, original_context", rotary.original_context, 1)
    n_factors = {len(rotary.short_factors), len(rotary.long_factors)}
    if rotary.scaling == "longrope" and n_factors != {n_pairs}:
        raise InputError(f"longrope needs {n_pairs} short_factors, and as many long_factors.")
