"""Running a batch of edits from a tree's base run."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from ...models.call import Activations, Hook
from ...models.decoder import Residual
from ...models.ffn import FFN
from ...models.layers import Norm, widened
from ...models.sites import Site
from ..components import Component
from .base_run import BaseRun, Replacements

Group = Sequence[Component]  # edited together


class EditBatch:
    """Groups of components, each edited in its own row of a batch."""

    def __init__(self, base: BaseRun, groups: Sequence[Group], replacements: Replacements) -> None:
        self.base, self.replacements, self._n_groups = base, replacements, len(groups)
        listed = defaultdict(list)
        for row, group in enumerate(groups):
            for component in dict.fromkeys(group):
                listed[component.layer, component.kind].append((row, *component.unit))
        # For each site and kind of component there: the batch rows, then the units' numbers.
        self._indices: dict[Site, list[Int[Tensor, "axis edit"]]] = defaultdict(list)
        for (layer, kind), entries in listed.items():
            indices = torch.tensor(entries, device=base.model.device).T
            self._indices[Component(layer, kind).site].append(indices)

    def run(self, starts: list[int]) -> Residual:
        """`starts` holds each group's first layer, in rising order.

        A group joins the batch at its first edit. Up to there, one row serves all that join.
        """
        joining = {layer: len(list(same)) for layer, same in groupby(starts)}
        residual, n_running = None, 0
        for layer in range(starts[0], self.base.model.config.n_layers):
            parts = []
            if n_running:
                parts.append(self.base.rerun(layer, layer + 1, *self.hook(0, n_running), residual))
            if n_joining := joining.get(layer, 0):
                hook, sites = self.hook(n_running, n_running + n_joining)
                parts.append(self.base.rerun(layer, layer + 1, hook, sites))
            residual = torch.cat(parts) if len(parts) > 1 else parts[0]
            n_running += n_joining
        assert residual is not None
        return residual

    def hook(self, first: int, end: int) -> tuple[Hook, set[Site]]:
        """A hook that edits a range of the groups, and the sites that it needs."""

        model, pending = self.base.model, {}
        # A few neurons change an FFN's output by their value vectors, which spares every row the
        # whole down projection. A norm on that output, or routing, rules this out.
        by_value = {
            site.layer
            for site, (indices, *_) in self._indices.items()
            if site.name == "neurons"
            and isinstance(model.blocks[site.layer].ffn, FFN)
            and not isinstance(model.blocks[site.layer].ffn_out_norm, Norm)
            and indices.shape[1] <= self._n_groups
        }

        def edit(site: Site, tensor: Activations) -> Activations:
            by_row = tensor.expand(end - first, *tensor.shape[1:])
            if site.name == "neurons" and site.layer in by_value:
                for (rows, _, neurons), old, new in self._changes(site, by_row, first, end):
                    values = model.blocks[site.layer].ffn.values[neurons]
                    pending[site.layer] = rows, (widened(new) - old)[..., None] * values[:, None]
                return tensor
            tensor = by_row.clone()
            if site.name == "mlp_out" and site.layer in pending:
                tensor.index_add_(0, *pending.pop(site.layer))
            for index, _, new in self._changes(site, tensor, first, end):
                tensor[index] = new.to(tensor.dtype)
            return tensor

        return edit, {*self._indices, *(Site("mlp_out", layer) for layer in by_value)}

    def _changes(
        self, site: Site, tensor: Activations, first: int, end: int
    ) -> Iterator[tuple[tuple[Any, ...], Activations, Activations]]:
        """For each kind of component edited at the site: its index, and its old and new values."""
        n_nodes = tensor.shape[1]  # in the last layer, only the scored ones
        for indices in self._indices.get(site, ()):
            rows, *units = indices[:, (indices[0] >= first) & (indices[0] < end)]
            index = (rows - first, slice(None), *units)
            old = tensor[index]
            new = old.new_zeros(())
            if site in self.replacements:
                new = self.replacements[site][(slice(-n_nodes, None), *units)]
                new = new.transpose(0, 1) if units else new
            where = self.base.edited[-n_nodes:].view(-1, *[1] * (old.ndim - 2))
            yield index, old, torch.where(where, new, old)
