"""What a sweep needs to know of the changes that it scores."""

from collections.abc import Collection, Sequence
from typing import Protocol, runtime_checkable

from layerscope.models.decoder import Residual
from layerscope.models.sites import Site

from .base_run import BaseRun, Replacements


@runtime_checkable
class Interventions(Protocol):
    """Numbered changes to the forward pass, each of which is scored on its own."""

    def __len__(self) -> int: ...

    def first_layer(self, number: int) -> int:
        """Before it, the base run holds."""

    def replaced_sites(self, number: int) -> Collection[Site]:
        """Where it writes a donor's activations, or a mean."""

    def frozen_sites(self) -> Collection[Site]:
        """Where any of them reads the base run's activations."""

    def run(self, numbers: Sequence[int], base: BaseRun, replacements: Replacements) -> Residual:
        """The final stream under each. Their first layers come in rising order."""
