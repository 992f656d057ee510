"""Scoring many edits on many rows. The result equals one full rerun for each edit."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ...models.call import Activations, Hook
from ...models.decoder import Decoder, Residual
from ...models.errors import InputError
from ...models.sites import Site
from ..batching import tokens_per_batch
from ..components import Component
from ..progress import progress
from .base_run import BaseRun, Replacements, replacements_for
from .metrics import Metric, scorer
from .tree import Example, Tree, pack

MAX_SCORES = 200_000_000  # edits times rows
Group = Sequence[Component]  # edited together


class Scores(NamedTuple):
    base: Float[Tensor, "row"]
    edited: Float[Tensor, "group row"]


@dataclass(frozen=True)
class Sweep:
    """Edits write each example's donor, or else these means, or else zeros."""

    model: Decoder
    examples: Sequence[Example]
    metric: Metric = "log_probability"
    means: Replacements = field(default_factory=dict)
    memory_gb: float | None = None

    def batch_size(self, tree: Tree) -> int:
        return max(1, tokens_per_batch(self.model, self.memory_gb, len(tree)) // tree.n_active)

    @torch.no_grad()
    def run(self, groups: Sequence[Group], description: str = "Sweeping") -> Scores:
        model, n_rows = self.model, len(self.examples)
        if len(groups) * n_rows > MAX_SCORES:
            raise InputError(
                f"{len(groups):,} edits on {n_rows:,} rows exceed the limit of {MAX_SCORES:,} "
                "scores. Use fewer layers or rows, or `--top`."
            )
        starts = [min(component.layer for component in group) for group in groups]
        order = sorted(range(len(groups)), key=starts.__getitem__)
        costs = torch.tensor([model.config.n_layers - start for start in starts] or [0])
        sites = {component.site for group in groups for component in group}
        scores = Scores(torch.empty(n_rows), torch.empty(len(groups), n_rows))
        work = int(costs.sum()) * sum(example.length for example in self.examples)
        with progress(description, work) as advance:
            for tree in pack(model, self.examples):
                base, rows = BaseRun(model, tree), torch.tensor(tree.rows)
                score = scorer(model, tree, self.metric, base.final)
                scores.base[rows] = score(base.final)[0].cpu()
                size = sum(self.examples[row].length for row in tree.rows)
                if not groups or not base.edited.any():
                    scores.edited[:, rows] = scores.base[rows]
                    advance(int(costs.sum()) * size)
                    continue
                replacements = replacements_for(model, tree, sites, self.means)
                for batch in torch.tensor(order).split(self.batch_size(tree)):
                    numbers = batch.tolist()
                    edits = EditBatch(base, [groups[n] for n in numbers], replacements)
                    final = edits.run([starts[n] for n in numbers])
                    scores.edited[batch[:, None], rows] = score(final).cpu()
                    advance(int(costs[batch].sum()) * size)
        return scores


class EditBatch:
    """Groups of components, each edited in its own row of a batch."""

    def __init__(self, base: BaseRun, groups: Sequence[Group], replacements: Replacements) -> None:
        self.base, self.replacements = base, replacements
        listed = defaultdict(list)
        for row, group in enumerate(groups):
            for component in group:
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

        def edit(site: Site, tensor: Activations) -> Activations:
            n_nodes = tensor.shape[1]  # in the last layer, only the scored ones
            tensor = tensor.expand(end - first, *tensor.shape[1:]).clone()
            for indices in self._indices[site]:
                rows, *units = indices[:, (indices[0] >= first) & (indices[0] < end)]
                index = (rows - first, slice(None), *units)
                old = tensor[index]
                new = old.new_zeros(())
                if site in self.replacements:
                    new = self.replacements[site][(slice(-n_nodes, None), *units)]
                    new = new.transpose(0, 1) if units else new
                where = self.base.edited[-n_nodes:].view(-1, *[1] * (old.ndim - 2))
                tensor[index] = torch.where(where, new, old)
            return tensor

        return edit, set(self._indices)
