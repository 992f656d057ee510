"""Components as the field writes them: L9H9, L8N2049, L3MLP, L3ATTN, L4E2, L4E2N17."""

import operator
import re
from collections.abc import Iterable
from itertools import product
from typing import Literal, NamedTuple

import numpy as np

from layerscope.models.config import Config
from layerscope.models.errors import InputError, excerpt
from layerscope.models.sites import Site, check_layer

Layers = str | int | np.integer | Iterable[int | np.integer] | None

# Each kind's spelling after the layer, and the site where an edit of it acts.
_KINDS = {
    "resid": ("RESID", "resid_pre"),
    "head": ("H{}", "z"),
    "attention": ("ATTN", "attn_out"),
    "neuron": ("N{}", "neurons"),
    "expert": ("E{}", "neurons"),
    "expert neuron": ("E{}N{}", "neurons"),
    "mlp": ("MLP", "mlp_out"),
}
GROUPS = {
    "heads": ("head",),
    "neurons": ("neuron", "expert neuron"),
    "experts": ("expert",),
    "layers": ("attention", "mlp"),
    "attention": ("attention",),
    "mlps": ("mlp",),
    "resid": ("resid",),
}


class Component(NamedTuple):
    layer: int
    kind: str
    unit: tuple[int, ...] = ()  # indexes the site's axes after batch and position

    def __str__(self) -> str:
        return f"L{self.layer}{_KINDS[self.kind][0].format(*self.unit)}"

    @property
    def site(self) -> Site:
        return Site(_KINDS[self.kind][1], self.layer)

    @classmethod
    def parse(cls, text: str) -> "Component":
        number = "([0-9]{1,9})"
        for kind, (spelling, _) in _KINDS.items():
            pattern = f"L{number}{spelling.replace('{}', number)}"
            if found := re.fullmatch(pattern, text.strip().upper()):
                layer, *unit = map(int, found.groups())
                return cls(layer, kind, tuple(unit))
        raise InputError(
            f"{excerpt(text)} is not a component. Write L9H9 for a head, L8N2049 for a neuron, "
            "L3ATTN or L3MLP for a layer, and L4E2 or L4E2N17 for an expert or its neuron."
        )


def _unit_counts(config: Config, layer: int) -> dict[str, dict[str, int]]:
    """The kinds of component that a layer has, each with the sizes that bound its numbers."""
    counts = {"resid": {}, "head": {"head": config.n_heads}, "attention": {}, "mlp": {}}
    if experts := config.experts_in(layer):
        expert = {"expert": experts.count}
        return counts | {"expert": expert, "expert neuron": expert | {"neuron": experts.width}}
    return counts | {"neuron": {"neuron": config.ffn_width}}


def find_component(config: Config, text: str) -> Component:
    component = Component.parse(text)
    layer = component.layer
    try:
        check_layer(config, layer)
    except InputError as error:
        raise InputError(f"{component}: {error}") from None
    counts = _unit_counts(config, layer).get(component.kind)
    if counts is None and component.kind == "neuron":
        raise InputError(f"{component}: layer {layer} has experts. Name one, as in L{layer}E0N0.")
    if counts is None:
        raise InputError(f"{component}: layer {layer} has no experts.")
    for number, (noun, count) in zip(component.unit, counts.items(), strict=True):
        if number >= count:
            raise InputError(f"{component} is out of range: a layer has {noun}s 0-{count - 1}.")
    return component


def find_unit(config: Config, text: str, noun: Literal["head", "neuron"]) -> Component:
    component = find_component(config, text)
    if not component.kind.endswith(noun):
        example = "L9H9" if noun == "head" else "L8N2049"
        raise InputError(f"{component} is not a {noun}. A {noun} is written like {example}.")
    return component


def components_of(config: Config, kinds: Iterable[str], layers: Iterable[int]) -> list[Component]:
    return [
        Component(layer, kind, unit)
        for layer, kind in product(layers, kinds)
        if (counts := _unit_counts(config, layer).get(kind)) is not None
        for unit in product(*map(range, counts.values()))
    ]


def neuron_at(config: Config, layer: int, number: int) -> Component:
    """The layer's neurons are numbered straight through its experts."""
    if experts := config.experts_in(layer):
        return Component(layer, "expert neuron", divmod(number, experts.width))
    return Component(layer, "neuron", (number,))


def find_components(config: Config, names: Iterable[str], layers: Layers = None) -> list[Component]:
    """Components by their own names or by those of `GROUPS`, which `layers` narrows."""
    chosen = find_layers(config, layers)
    found: list[Component] = []
    for name in (part for each in names for part in each.replace(",", " ").split()):
        if name.lower() in GROUPS:
            members = components_of(config, GROUPS[name.lower()], chosen)
            if not members:
                raise InputError(f"There are no {name} in the chosen layers of this model.")
            found += members
        elif not any(map(str.isdigit, name)):
            raise InputError(f"{excerpt(name)} is not one of {', '.join(GROUPS)}, nor like L9H9.")
        else:
            found.append(find_component(config, name))
            if found[-1].layer not in chosen:
                raise InputError(f"{found[-1]} is outside the chosen layers, {layers}.")
    if not found:
        raise InputError(f"Name a component such as L9H9, or one of: {', '.join(GROUPS)}.")
    return list(dict.fromkeys(found))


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
