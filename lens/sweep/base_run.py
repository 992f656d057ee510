"""A tree's unedited run, from which edited runs restart."""

from collections.abc import Collection, Mapping

import torch
from jaxtyping import Bool
from torch import Tensor

from ...models.call import Activations, Call, Heads, Hook, KeysAndValues
from ...models.decoder import Decoder, Residual
from ...models.sites import Site
from .tree import Layout, Tree

# What an edit writes at each site: a mean, or one value for each active node. Absent means zero.
Replacements = Mapping[Site, Activations]


def run_layout(
    model: Decoder,
    layout: Layout,
    hook: Hook,
    sites: Collection[Site],
    n_outputs: int | None = None,
    stop: int | None = None,
) -> Residual:
    call = Call(layout.positions, layout.regimes, hook, sites, layout.visible, n_outputs=n_outputs)
    embedded = model.embed(layout.ids, call)
    for node, (seed, scale) in layout.noise.items():
        noise = torch.randn(model.config.width, generator=torch.Generator().manual_seed(seed))
        embedded[0, node] += scale * noise.to(embedded)
    return model.run_layers(embedded, call, stop=stop)


@torch.no_grad()
def replacements_for(
    model: Decoder, tree: Tree, sites: Collection[Site], means: Replacements
) -> Replacements:
    """Each has a leading axis over the tree's active nodes."""
    if tree.donors is None:
        return {site: mean.expand(tree.n_active, *mean.shape) for site, mean in means.items()}
    donated = {}
    nodes = tree.layout.donor_nodes[-tree.n_active :]

    def keep(site: Site, tensor: Activations) -> Activations:
        donated[site] = tensor[0, nodes]
        return tensor

    run_layout(model, tree.donors, keep, sites, stop=1 + max(site.layer for site in sites))
    return donated


class BaseRun:
    """Edited runs compute only the active nodes. To them, this is the cache of all the others."""

    def __init__(self, model: Decoder, tree: Tree, keep: Collection[Site] = ()) -> None:
        self.model, self.tree = model, tree
        self.n_fixed = len(tree) - tree.n_active
        self.kept: dict[Site, Activations] = {}
        self._fixed: dict[Site, Activations] = {}
        layers = range(model.config.n_layers)
        kept = {*keep, *(Site("resid_pre", layer) for layer in layers)}
        cached = {Site(name, layer) for name in "kv" for layer in layers if self.n_fixed}

        def hook(site: Site, tensor: Activations) -> Activations:
            if site in kept:
                self.kept[site] = tensor[:, -tree.n_active :].clone()
            if site in cached:
                self._fixed[site] = tensor[:, : self.n_fixed].clone()
            return tensor

        layout, active = tree.layout, slice(self.n_fixed, None)
        self.final = run_layout(model, layout, hook, kept | cached, tree.n_scored)
        self.edited: Bool[Tensor, "active"] = layout.edited[active]
        self._call = Call(
            layout.positions[:, active],
            layout.regimes[:, active],
            visible=layout.visible[:, active],
            key_positions=layout.positions,
            cache=self if self.n_fixed else None,
            n_outputs=tree.n_scored,
        )

    def extend(self, layer: int, keys: Heads, values: Heads) -> list[KeysAndValues]:
        return [(self._fixed[Site("k", layer)], self._fixed[Site("v", layer)]), (keys, values)]

    def rerun(
        self,
        start: int,
        stop: int | None,
        hook: Hook,
        sites: Collection[Site],
        residual: Residual | None = None,
    ) -> Residual:
        """Run layers, by default from the base run's state. The hook may widen its batch of 1."""
        self._call.hook, self._call.sites = hook, sites
        if residual is None:
            residual = self.kept[Site("resid_pre", start)]
        return self.model.run_layers(residual, self._call, start, stop)
