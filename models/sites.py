"""Sites: the places in the forward pass where a hook can read or replace a tensor."""

import math
from typing import NamedTuple

from .config import Config
from .errors import InputError, check_choice

# Each site's axes after the batch axis, in the order that the forward pass reaches them.
AXES = {
    "embed": ("position", "width"),
    "resid_pre": ("position", "width"),
    "q": ("position", "head", "head_width"),
    "k": ("position", "kv_head", "head_width"),
    "v": ("position", "kv_head", "head_width"),
    "scores": ("head", "position", "key"),
    "pattern": ("head", "position", "key"),
    "z": ("position", "head", "head_width"),
    "head_out": ("position", "head", "width"),
    "attn_out": ("position", "width"),
    "resid_mid": ("position", "width"),
    "router": ("position", "expert"),
    "neuron_pre": ("position", "neuron"),
    "neurons": ("position", "neuron"),
    "mlp_out": ("position", "width"),
    "resid_post": ("position", "width"),
}


class Site(NamedTuple):
    name: str
    layer: int  # `embed` counts as part of layer 0

    @property
    def position_axis(self) -> int:
        return 1 + AXES[self.name].index("position")


SiteSpec = str | tuple[str, int]


def layers_with(config: Config, name: str) -> list[int]:
    if name == "embed":
        return [0]
    layers = range(config.n_layers)
    return [layer for layer in layers if name != "router" or config.experts_in(layer)]


def check_layer(config: Config, layer: int) -> None:
    if not 0 <= layer < config.n_layers:
        last = config.n_layers - 1
        raise InputError(f"Layer {layer} is out of range: the model has layers 0-{last}.")


def find_sites(config: Config, spec: SiteSpec) -> list[Site]:
    """The site `(name, layer)`, or a name's site in every layer. Layer -1 is the last."""
    name, layer = (spec, None) if isinstance(spec, str) else spec
    check_choice("site", name, AXES)
    layers = layers_with(config, name)
    if layer is not None:
        layer += config.n_layers if -config.n_layers <= layer < 0 else 0
        check_layer(config, layer)
        layers = [layer] if layer in layers else []
    if not layers:
        where = "This model" if layer is None else f"Layer {layer}"
        raise InputError(f"{where} has no {name!r} site.")
    return [Site(name, layer) for layer in layers]


def feature_axes(config: Config, site: Site) -> dict[str, int]:
    """The names and sizes of the site's axes whose size the model fixes."""
    experts = config.experts_in(site.layer)
    sizes = {
        "width": config.width,
        "head": config.n_heads,
        "kv_head": config.n_kv_heads,
        "head_width": config.head_width,
        "expert": experts.count if experts else 0,
        "neuron": config.neuron_shape(site.layer)[-1],
    }
    axes = AXES[site.name]
    if experts and "neuron" in axes:
        axes = ("expert", "neuron")
    return {axis: sizes[axis] for axis in axes if axis in sizes}


def n_features(config: Config, site: Site) -> int:
    return math.prod(feature_axes(config, site).values())
