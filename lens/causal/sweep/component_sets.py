"""The usual intervention: replacing the activations of a component, or of several at once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from layerscope.lens.components import Component
from layerscope.models.call import Activations, Hook
from layerscope.models.decoder import Residual
from layerscope.models.ffn import FFN
from layerscope.models.layers import Norm, widened
from layerscope.models.sites import Site

from .base_run import BaseRun, Replacements

Group = Sequence[Component]  # edited together
_WRITES_TO = {"z": "attn_out", "neurons": "mlp_out"}


@dataclass(frozen=True)
class ComponentSets:
    groups: Sequence[Group]

    @classmethod
    def singly(cls, components: Iterable[Component]) -> "ComponentSets":
        return cls([[component] for component in components])

    def __len__(self) -> int:
        return len(self.groups)

    def first_layer(self, number: int) -> int:
        return min(component.layer for component in self.groups[number])

    def replaced_sites(self, number: int) -> set[Site]:
        return {component.site for component in self.groups[number]}

    def frozen_sites(self) -> set[Site]:
        return set()

    def run(self, numbers: Sequence[int], base: BaseRun, replacements: Replacements) -> Residual:
        batch = EditBatch(base, [self.groups[number] for number in numbers], replacements)
        return batch.run([self.first_layer(number) for number in numbers])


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
        pending = {}
        # A few heads or neurons change their sublayer's output by their own rows of its last
        # matrix, which spares every row of the batch that whole product.
        written = {
            site: Site(_WRITES_TO[site.name], site.layer)
            for site, (indices, *_) in self._indices.items()
            if self._adds_to_the_stream(site) and indices.shape[1] <= self._n_groups
        }

        def edit(site: Site, tensor: Activations) -> Activations:
            by_row = tensor.expand(end - first, *tensor.shape[1:])
            if site in written:
                for (rows, _, units), old, new in self._changes(site, by_row, first, end):
                    changes = torch.atleast_3d(widened(new) - old)
                    pending[written[site]] = rows, changes @ self._output_weights(site, units)
                return tensor
            tensor = by_row.clone()
            if site in pending:
                tensor.index_add_(0, *pending.pop(site))
            for index, _, new in self._changes(site, tensor, first, end):
                tensor[index] = new.to(tensor.dtype)
            return tensor

        return edit, {*self._indices, *written.values()}

    def _adds_to_the_stream(self, site: Site) -> bool:
        """A norm on the sublayer's output, or routing, rules that out."""
        block = self.base.model.blocks[site.layer]
        if site.name == "z":
            return not isinstance(block.attn_out_norm, Norm)
        is_dense = site.name == "neurons" and isinstance(block.ffn, FFN)
        return is_dense and not isinstance(block.ffn_out_norm, Norm)

    def _output_weights(
        self, site: Site, units: Int[Tensor, "edit"]
    ) -> Float[Tensor, "edit unit_width width"]:
        block = self.base.model.blocks[site.layer]
        if site.name == "z":
            return widened(block.attention.output_weights[units])
        return widened(block.ffn.values[units, None])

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
