"""What a sweep needs to know of the changes that it scores."""

from collections.abc import Collection
from typing import Protocol, runtime_checkable

from layerscope.lens.selecting import Numbers
from layerscope.models.decoder import Residual
from layerscope.models.sites import Site

from .base_run import BaseRun, Replacements


@runtime_checkable
class Interventions(Protocol):
    """Numbered changes to the forward pass, each of which is scored on its own."""

    @property
    def first_layers(self) -> Numbers:
        """For each, the layer before which the base run holds."""

    def replaced_sites(self, numbers: Numbers) -> Collection[Site]:
        """Where these write a donor's activations, or a mean."""

    def kept_sites(self) -> Collection[Site]:
        """Where any of them reads the base run's activations."""

    def run(self, numbers: Numbers, base: BaseRun, replacements: Replacements) -> Residual:
        """The final stream under each. Their first layers come in rising order."""
