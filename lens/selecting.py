"""Many components at once. Half a million of them are rows of an array, not objects."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from layerscope.models.config import Config
from layerscope.models.errors import InputError, excerpt
from layerscope.models.sites import Site

from .components import KINDS, Component, Layers, find_component, find_layers, kinds_in, unit_counts

Numbers = Int[np.ndarray, "_component"]
_MOST_AXES = 2  # an expert, and its neuron


class Alike(NamedTuple):
    """The components of one kind in one layer."""

    layer: int
    kind: str
    numbers: Numbers  # where they stand among all, in rising order
    units: Int[np.ndarray, "_axis _component"]

    @property
    def site(self) -> Site:
        return Site(KINDS[self.kind].site, self.layer)


@dataclass(frozen=True)
class Components:
    """Each row has a layer, a kind's place in `KINDS`, and a unit that is filled up with zeros."""

    rows: Int[np.ndarray, "_component 4"]

    @classmethod
    def of(cls, components: Iterable[Component]) -> "Components":
        kinds, zeros = list(KINDS), (0,) * _MOST_AXES
        rows = [
            (layer, kinds.index(kind), *(unit + zeros)[:_MOST_AXES])
            for layer, kind, unit in components
        ]
        return cls(np.array(rows, int).reshape(-1, 2 + _MOST_AXES))

    @property
    def layers(self) -> Numbers:
        return self.rows[:, 0]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Component]:
        kinds = list(KINDS)
        for layer, number, *unit in self.rows.tolist():
            yield Component(layer, kinds[number], tuple(unit[: len(KINDS[kinds[number]].axes)]))

    def take(self, numbers: Numbers | list[int]) -> "Components":
        return Components(self.rows[numbers])

    def sites(self) -> set[Site]:
        return {alike.site for alike in self.by_layer_and_kind()}

    def by_layer_and_kind(self) -> Iterator[Alike]:
        keys = self.layers * len(KINDS) + self.rows[:, 1]
        order = keys.argsort(stable=True)
        distinct, starts = np.unique(keys[order], return_index=True)
        for key, numbers in zip(distinct.tolist(), np.split(order, starts[1:]), strict=False):
            layer, kind = key // len(KINDS), list(KINDS)[key % len(KINDS)]
            yield Alike(layer, kind, numbers, self.rows[numbers, 2 : 2 + len(KINDS[kind].axes)].T)

    def names(self) -> list[str]:
        names = np.empty(len(self), object)
        for layer, kind, numbers, units in self.by_layer_and_kind():
            spelling = f"L{layer}{KINDS[kind].spelling}"
            names[numbers] = list(map(spelling.format, *units.tolist())) if len(units) else spelling
        return list(names)


def components_of(config: Config, kinds: Iterable[str], layers: Iterable[int]) -> Components:
    parts = [Components.of([]).rows]
    for layer, kind in product(layers, kinds):
        if (counts := unit_counts(config, layer, kind)) is not None:
            shape = (*counts.values(), *[1] * _MOST_AXES)[:_MOST_AXES]
            rows = np.indices((1, 1, *shape)).reshape(2 + _MOST_AXES, -1).T
            parts.append(rows + Components.of([Component(layer, kind)]).rows)
    return Components(np.concatenate(parts))


def find_components(config: Config, names: Iterable[str], layers: Layers = None) -> Components:
    """Components by their own names or by those of groups, which `layers` narrows."""
    chosen = find_layers(config, layers)
    groups = dict.fromkeys(group for kind in KINDS.values() for group in kind.groups)
    parts = []
    for name in (part for each in names for part in each.replace(",", " ").split()):
        if name.lower() in groups:
            parts.append(components_of(config, kinds_in(name.lower()), chosen).rows)
            if not len(parts[-1]):
                raise InputError(f"There are no {name} in the chosen layers of this model.")
        elif not any(map(str.isdigit, name)):
            raise InputError(f"{excerpt(name)} is not one of {', '.join(groups)}, nor like L9H9.")
        else:
            component = find_component(config, name)
            if component.layer not in chosen:
                raise InputError(f"{component} is outside the chosen layers, {layers}.")
            parts.append(Components.of([component]).rows)
    if not parts:
        raise InputError(f"Name a component such as L9H9, or one of: {', '.join(groups)}.")
    rows = np.concatenate(parts)
    keys = np.ravel_multi_index(tuple(rows.T), rows.max(axis=0) + 1)
    _, firsts = np.unique(keys, return_index=True)
    return Components(rows[np.sort(firsts)])
