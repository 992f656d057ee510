"""The usual intervention: replacing the activations of a component, or of several at once."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from layerscope.lens.components import KINDS, Component
from layerscope.lens.inspection.weights import output_vectors
from layerscope.lens.selecting import Components, Numbers
from layerscope.models.call import Activations, Hook
from layerscope.models.decoder import Residual
from layerscope.models.devices import sent
from layerscope.models.layers import widened
from layerscope.models.sites import Site

from .base_run import BaseRun, Replacements


@dataclass(frozen=True)
class ComponentSets:
    """The members of set n, which are edited together, lie between `edges[n]` and the next."""

    members: Components
    edges: Numbers

    @classmethod
    def of(cls, sets: Iterable[Iterable[Component]]) -> "ComponentSets":
        distinct = [dict.fromkeys(each) for each in sets]
        members = Components.of(member for each in distinct for member in each)
        return cls(members, np.cumsum([0, *map(len, distinct)]))

    @classmethod
    def singly(cls, components: Components) -> "ComponentSets":
        return cls(components, np.arange(len(components) + 1))

    @cached_property
    def first_layers(self) -> Numbers:
        return np.minimum.reduceat(self.members.layers, self.edges[:-1])

    def take(self, numbers: Numbers) -> "ComponentSets":
        sizes = self.edges[numbers + 1] - self.edges[numbers]
        edges = np.append(0, sizes.cumsum())
        shifts = (self.edges[numbers] - edges[:-1]).repeat(sizes)
        return ComponentSets(self.members.take(np.arange(edges[-1]) + shifts), edges)

    def replaced_sites(self, numbers: Numbers) -> set[Site]:
        return self.take(numbers).members.sites()

    def kept_sites(self) -> set[Site]:
        return set()

    def run(self, numbers: Numbers, base: BaseRun, replacements: Replacements) -> Residual:
        return EditBatch(base, self.take(numbers), replacements).run()


class _Targets(NamedTuple):
    """The components of one kind that a batch edits at a site."""

    kind: str
    rows: Numbers  # of the batch, in rising order
    indices: Int[Tensor, "_axis edit"]  # on the device: those rows, and then the units


class EditBatch:
    """Sets of components, each edited in its own row of a batch."""

    def __init__(self, base: BaseRun, sets: ComponentSets, replacements: Replacements) -> None:
        self.base, self.replacements, self._first_layers = base, replacements, sets.first_layers
        owners = np.arange(len(sets.edges) - 1).repeat(np.diff(sets.edges))
        self._targets: dict[Site, list[_Targets]] = defaultdict(list)
        for alike in sets.members.by_layer_and_kind():
            rows = owners[alike.numbers]
            indices = sent(np.vstack([rows, alike.units]), base.model.device)
            self._targets[alike.site].append(_Targets(alike.kind, rows, indices))
        self._shortcuts = {site: to for site in self._targets if (to := self._shortcut(site))}

    def run(self) -> Residual:
        """A set joins the batch at its first edit. Up to there, one row serves all that join."""
        joining = Counter(self._first_layers.tolist())
        residual, n_running = None, 0
        for layer in range(min(joining), self.base.model.config.n_layers):
            parts = []
            if n_running:
                parts.append(self.base.rerun(layer, layer + 1, *self.hook(0, n_running), residual))
            if joining[layer]:
                hook, sites = self.hook(n_running, n_running + joining[layer])
                parts.append(self.base.rerun(layer, layer + 1, hook, sites))
            residual = torch.cat(parts) if len(parts) > 1 else parts[0]
            n_running += joining[layer]
        assert residual is not None
        return residual

    def hook(self, first: int, end: int) -> tuple[Hook, set[Site]]:
        """A hook that edits a range of the rows, and the sites that it needs."""
        pending = {}

        def edit(site: Site, tensor: Activations) -> Activations:
            by_row = tensor.expand(end - first, *tensor.shape[1:])
            if site in self._shortcuts:
                for kind, (rows, _, units), old, new in self._changes(site, by_row, first, end):
                    changes = torch.atleast_3d(widened(new) - old)
                    vectors = output_vectors(self.base.model, site.layer, kind)
                    vectors = widened(vectors[units.to(vectors.device)]).to(changes.device)
                    written = changes @ vectors.view(len(units), -1, vectors.shape[-1])
                    pending[self._shortcuts[site]] = rows, written
                return tensor
            tensor = by_row.clone()
            if site in pending:
                tensor.index_add_(0, *pending.pop(site))
            for _, index, _, new in self._changes(site, tensor, first, end):
                tensor[index] = new.to(tensor.dtype)
            return tensor

        sites = {site for site in self._targets if any(self._within(site, first, end))}
        return edit, sites | {to for site, to in self._shortcuts.items() if site in sites}

    def _shortcut(self, site: Site) -> Site | None:
        """A few heads or neurons change their sublayer's output by their own vectors, which spares
        every row that whole product. A norm or a standing edit on the way rules it out."""
        targets, *others = self._targets[site]
        writes_to, config = KINDS[targets.kind].writes_to, self.base.model.config
        is_few = not others and len(targets.rows) <= len(self._first_layers)
        is_normed = config.block in ("output", "sandwich") and config.norm != "none"
        is_edited = any(each.layer == site.layer for each in self.base.standing_sites)
        if not writes_to or not is_few or is_normed or is_edited:
            return None
        return Site(writes_to, site.layer)

    def _within(self, site: Site, first: int, end: int) -> Iterator[_Targets]:
        for kind, rows, indices in self._targets.get(site, ()):
            start, stop = rows.searchsorted([first, end]).tolist()
            if start < stop:
                yield _Targets(kind, rows[start:stop], indices[:, start:stop])

    def _changes(
        self, site: Site, tensor: Activations, first: int, end: int
    ) -> Iterator[tuple[str, tuple[Any, ...], Activations, Activations]]:
        """For each kind of component edited at the site: its index, and its old and new values."""
        n_nodes = tensor.shape[1]  # in the last layer, only the scored ones
        for kind, _, (rows, *units) in self._within(site, first, end):
            index = (rows - first, slice(None), *units)
            old = tensor[index]
            new = old.new_zeros(())
            if site in self.replacements:
                new = self.replacements[site][(slice(-n_nodes, None), *units)]
                new = new.transpose(0, 1) if units else new
            where = self.base.edited[-n_nodes:].view(-1, *[1] * (old.ndim - 2))
            yield kind, index, old, torch.where(where, new, old)
