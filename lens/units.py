"""Units: components that are one number at each token, and write a vector times that number."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from layerscope.models.config import Config
from layerscope.models.errors import InputError, check_choice
from layerscope.models.sites import Site

from .components import KINDS, Component, find_component, kinds_in, unit_counts
from .selecting import components_of


@dataclass(frozen=True)
class Units:
    """One layer's units of a group, numbered straight through, as the index has them."""

    config: Config
    layer: int
    group: str = "neurons"

    @cached_property
    def kind(self) -> str:
        groups = {group for kind in KINDS.values() if kind.is_unit for group in kind.groups}
        check_choice("kind of unit", self.group, sorted(groups))
        for kind in kinds_in(self.group):
            if KINDS[kind].is_unit and unit_counts(self.config, self.layer, kind):
                return kind
        raise InputError(f"Layer {self.layer} has no units called {self.group}.")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple((unit_counts(self.config, self.layer, self.kind) or {}).values())

    @property
    def site(self) -> Site:
        return Site(KINDS[self.kind].site, self.layer)

    @property
    def is_signed(self) -> bool:
        return KINDS[self.kind].is_signed(self.config)

    def __len__(self) -> int:
        return math.prod(self.shape)

    def name(self, number: int) -> str:
        unit = tuple(map(int, np.unravel_index(number, self.shape)))
        return str(Component(self.layer, self.kind, unit))

    def names(self) -> list[str]:
        return components_of(self.config, [self.kind], [self.layer]).names()

    def number(self, component: Component) -> int:
        return int(np.ravel_multi_index(component.unit, self.shape))


def find_unit(config: Config, text: str) -> Component:
    component = find_component(config, text)
    if not KINDS[component.kind].is_unit:
        raise InputError(f"{component} is not a neuron. A neuron is written like L8N2049.")
    return component
