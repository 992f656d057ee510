"""A tree's unedited run, from which edited runs restart."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from layerscope.models.call import Activations, Cache, Call, Heads, Hook, KeysAndValues
from layerscope.models.decoder import Decoder, Residual
from layerscope.models.sites import Site

from .standing import StandingEdits
from .tree import Layout, Tree

# What an edit writes at each site, with a row for each mean or active node. Absent means zero.
Replacements = Mapping[Site, Activations]


def run_layout(
    model: Decoder,
    layout: Layout,
    standing: StandingEdits | None,
    hook: Hook,
    sites: Collection[Site],
    n_outputs: int | None = None,
    stop: int | None = None,
    *,
    cache: Cache | None = None,
    in_float32: bool = False,
) -> Residual:
    call = Call(layout.positions, layout.regimes, visible=layout.visible, cache=cache)
    call.hook, call.sites = _after_standing(standing, layout.marks, hook, sites)
    call.n_outputs, call.in_float32 = n_outputs, in_float32
    embedded = model.embed(layout.ids, replace(call, hook=None))
    for node, (seed, scale) in layout.noise.items():
        noise = torch.randn(model.config.width, generator=torch.Generator().manual_seed(seed))
        embedded[0, node] += scale * noise.to(embedded)
    return model.run_layers(call.visit("embed", 0, embedded), call, stop=stop)


def _after_standing(
    standing: StandingEdits | None,
    marks: Int[Tensor, "1 node"],
    hook: Hook,
    sites: Collection[Site],
) -> tuple[Hook, Collection[Site]]:
    if standing is None:
        return hook, sites
    apply_standing = standing.hook(marks)

    def both(site: Site, tensor: Activations) -> Activations:
        tensor = apply_standing(site, tensor)
        return hook(site, tensor) if site in sites else tensor

    return both, {*sites, *standing.sites}


@torch.no_grad()
def replacements_for(
    model: Decoder, tree: Tree, sites: Collection[Site], means: Replacements, in_float32: bool
) -> Replacements:
    """Each has a leading axis over the tree's active nodes."""
    sources = tree.layout.sources[-tree.n_active :]
    if tree.donors is None:
        return {site: means[site][sources] for site in sites if site in means}
    donated = {}

    def keep(site: Site, tensor: Activations) -> Activations:
        donated[site] = tensor[0, sources]
        return tensor

    stop = 1 + max(site.layer for site in sites)
    run_layout(model, tree.donors, tree.standing, keep, sites, stop=stop, in_float32=in_float32)
    return donated


class BaseRun:
    """Edited runs compute only the active nodes. To them, this is the cache of all the others."""

    def __init__(
        self, model: Decoder, tree: Tree, in_float32: bool, keep: Collection[Site] = ()
    ) -> None:
        self.model, self.tree = model, tree
        self.n_fixed = len(tree) - tree.n_active
        self.kept: dict[Site, Activations] = {}
        self._fixed: dict[int, KeysAndValues] = {}
        self.standing_sites = tree.standing.sites if tree.standing else set()
        # A rerun applies a layer's standing edits again, so it starts from before them.
        ends = (Site("resid_post", layer) for layer in range(model.config.n_layers - 1))
        self._entering = [Site("embed", 0), *ends]
        kept = {*keep, *self._entering}
        cache = self if self.n_fixed else None

        def hook(site: Site, tensor: Activations) -> Activations:
            self.kept[site] = tensor[:, -tree.n_active :].clone()
            return tensor

        layout, active = tree.layout, slice(self.n_fixed, None)
        self.final = run_layout(
            model,
            layout,
            tree.standing,
            hook,
            kept,
            tree.n_scored,
            cache=cache,
            in_float32=in_float32,
        )
        self.edited: Bool[Tensor, "active"] = layout.edited[active]
        self._call = Call(
            layout.positions[:, active],
            layout.regimes[:, active],
            visible=layout.visible[:, active],
            key_positions=layout.positions,
            cache=cache,
            n_outputs=tree.n_scored,
            in_float32=in_float32,
        )

    def extend(self, layer: int, keys: Heads, values: Heads) -> list[KeysAndValues]:
        if layer in self._fixed:
            return [self._fixed[layer], (keys, values)]
        # This is the base run itself, which computes every node.
        self._fixed[layer] = keys[:, : self.n_fixed].clone(), values[:, : self.n_fixed].clone()
        return [(keys, values)]

    def rerun(
        self,
        start: int,
        stop: int | None,
        hook: Hook,
        sites: Collection[Site],
        residual: Residual | None = None,
    ) -> Residual:
        """Run layers, by default from the base run's state. The hook may widen its batch of 1."""
        marks = self.tree.layout.marks[:, self.n_fixed :]
        self._call.hook, self._call.sites = _after_standing(self.tree.standing, marks, hook, sites)
        if residual is None:
            residual = self.kept[self._entering[start]]
        return self.model.run_layers(residual, self._call, start, stop)
