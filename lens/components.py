"""Components as the field writes them: L9H9, L8N2049, L3MLP, L3ATTN, L4E2, L4E2N17."""

import operator
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from layerscope.models.config import Config
from layerscope.models.errors import InputError, excerpt
from layerscope.models.sites import Site, check_layer, feature_axes

Layers = str | int | np.integer | Iterable[int | np.integer] | None


class Kind(NamedTuple):
    spelling: str  # after the layer, with a `{}` for each of the axes
    site: str  # where its activations are, and where an edit of it acts
    groups: tuple[str, ...]  # the names that stand for all of them
    axes: tuple[str, ...] = ()  # those of the site's that tell one from another
    vectors: str = ""  # from a block, the path to what each writes for an activation of 1
    writes_to: str = ""  # the site to which those vectors are added as they are, if they are
    # A unit is one number at each token. It is signed if values below zero say more than "off".
    is_unit: bool = False
    is_signed: Callable[[Config], bool] = operator.attrgetter("gated")


_NEURON = Kind("N{}", "neurons", ("neurons",), ("neuron",), "ffn.values", "mlp_out", is_unit=True)
KINDS = {
    "head": Kind("H{}", "z", ("heads",), ("head",), "attention.output_weights", "attn_out"),
    "neuron": _NEURON,
    "expert neuron": _NEURON._replace(spelling="E{}N{}", axes=("expert", "neuron"), writes_to=""),
    "expert": Kind("E{}", "neurons", ("experts",), ("expert",)),
    "attention": Kind("ATTN", "attn_out", ("layers", "attention")),
    "mlp": Kind("MLP", "mlp_out", ("layers", "mlps")),
    "resid": Kind("RESID", "resid_pre", ("resid",)),
}


class Component(NamedTuple):
    layer: int
    kind: str
    unit: tuple[int, ...] = ()  # indexes the site's axes after batch and position

    def __str__(self) -> str:
        return f"L{self.layer}{KINDS[self.kind].spelling.format(*self.unit)}"

    @property
    def site(self) -> Site:
        return Site(KINDS[self.kind].site, self.layer)

    @classmethod
    def parse(cls, text: str) -> "Component":
        number = "([0-9]{1,9})"
        for name, kind in KINDS.items():
            pattern = f"L{number}{kind.spelling.replace('{}', number)}"
            if found := re.fullmatch(pattern, text.strip().upper()):
                layer, *unit = map(int, found.groups())
                return cls(layer, name, tuple(unit))
        raise InputError(
            f"{excerpt(text)} is not a component. Write L9H9 for a head, L8N2049 for a neuron, "
            "L3ATTN or L3MLP for a layer, and L4E2 or L4E2N17 for an expert or its neuron."
        )


def kinds_in(group: str) -> list[str]:
    return [name for name, kind in KINDS.items() if group in kind.groups]


def unit_counts(config: Config, layer: int, kind: str) -> dict[str, int] | None:
    """The sizes that bound a component's numbers, or None if the layer has no such components."""
    wanted = KINDS[kind].axes
    leading = [*feature_axes(config, Site(KINDS[kind].site, layer)).items()][: len(wanted)]
    return dict(leading) if tuple(axis for axis, _ in leading) == wanted else None


def find_component(config: Config, text: str) -> Component:
    component = Component.parse(text)
    layer = component.layer
    try:
        check_layer(config, layer)
    except InputError as error:
        raise InputError(f"{component}: {error}") from None
    counts = unit_counts(config, layer, component.kind)
    if counts is None and component.kind == "neuron":
        raise InputError(f"{component}: layer {layer} has experts. Name one, as in L{layer}E0N0.")
    if counts is None:
        raise InputError(f"{component}: layer {layer} has no experts.")
    for number, (noun, count) in zip(component.unit, counts.items(), strict=True):
        if number >= count:
            raise InputError(f"{component} is out of range: a layer has {noun}s 0-{count - 1}.")
    return component


def find_head(config: Config, text: str) -> Component:
    component = find_component(config, text)
    if component.kind != "head":
        raise InputError(f"{component} is not a head. A head is written like L9H9.")
    return component


def find_layers(config: Config, layers: Layers) -> list[int]:
    """Layers from numbers or from text such as `0,8-11`. Ranges include both ends."""
    if layers is None:
        return list(range(config.n_layers))
    if isinstance(layers, str):
        layers = parse_numbers(layers, "layers, such as 8-11 or 0,3")
    listed = list(layers) if isinstance(layers, Iterable) else [layers]
    if any(isinstance(each, bool) or not hasattr(each, "__index__") for each in listed):
        raise InputError("Layers are whole numbers, or text such as `8-11`.")
    chosen = sorted(set(map(operator.index, listed)))
    if not chosen:
        raise InputError("The list of layers is empty.")
    for layer in (chosen[0], chosen[-1]):
        check_layer(config, layer)
    return chosen


def parse_numbers(text: str, expected: str) -> list[int]:
    numbers: list[int] = []
    for part in text.split(","):
        found = re.fullmatch(r"\s*(-?[0-9]{1,6})\s*(?:-\s*([0-9]{1,6})\s*)?", part)
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not span:
            raise InputError(f"{excerpt(text)} does not name {expected}.")
        numbers += span
    return numbers
