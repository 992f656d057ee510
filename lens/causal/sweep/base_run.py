"""A forest's unedited run, from which edited runs restart."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
from jaxtyping import Bool
from torch import Tensor

from layerscope.models.call import Activations, Attend, Call, Heads, Hook
from layerscope.models.decoder import Decoder, Residual
from layerscope.models.sites import Site

from .forest import Forest, Layout
from .tiles import Tiles

# What an edit writes at each site, with a row for each mean or active node. Absent means zero.
Replacements = Mapping[Site, Activations]


@dataclass
class _AmongTrees:
    """A run of all nodes keeps the first ones' keys and values, for runs of the rest."""

    tiles: Tiles
    windows: tuple[int | None, ...]
    n_to_keep: int = 0
    fixed: dict[int, tuple[Heads, Heads]] = field(default_factory=dict)

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, attend: Attend) -> Heads:
        z = self.tiles.attend(q, k, v, self.fixed.get(layer), self.windows[layer], attend)
        if self.n_to_keep:
            self.fixed[layer] = k[:, : self.n_to_keep].clone(), v[:, : self.n_to_keep].clone()
        return z


def _among_trees(model: Decoder, layout: Layout, n_fixed: int = 0) -> _AmongTrees:
    return _AmongTrees(Tiles(layout.trees, n_fixed, model.device), model.config.windows)


def run_layout(
    model: Decoder,
    layout: Layout,
    hook: Hook,
    sites: Collection[Site],
    n_outputs: int | None = None,
    stop: int | None = None,
    *,
    context: _AmongTrees | None = None,
    in_float32: bool = False,
) -> Residual:
    call = Call(layout.positions, layout.regimes, n_outputs=n_outputs, in_float32=in_float32)
    embedded = model.embed(layout.ids, call)
    for node, (seed, scale) in layout.noise.items():
        noise = torch.randn(model.config.width, generator=torch.Generator().manual_seed(seed))
        embedded[0, node] += scale * noise.to(embedded)
    call.hook, call.sites = _after_standing(layout, hook, sites)
    call.context = context or _among_trees(model, layout)
    return model.run_layers(call.visit("embed", 0, embedded), call, stop=stop)


def _after_standing(
    layout: Layout, hook: Hook, sites: Collection[Site]
) -> tuple[Hook, Collection[Site]]:
    if layout.standing is None:
        return hook, sites
    apply_standing = layout.standing.hook(layout.marks)

    def both(site: Site, tensor: Activations) -> Activations:
        tensor = apply_standing(site, tensor)
        return hook(site, tensor) if site in sites else tensor

    return both, {*sites, *layout.standing.sites}


@torch.no_grad()
def replacements_for(
    model: Decoder, forest: Forest, sites: Collection[Site], means: Replacements, in_float32: bool
) -> Replacements:
    """Each has a leading axis over the forest's active nodes."""
    sources = forest.layout.sources[-forest.n_active :]
    if forest.donors is None:
        return {site: means[site][sources] for site in sites if site in means}
    donated = {}

    def keep(site: Site, tensor: Activations) -> Activations:
        donated[site] = tensor[0, sources]
        return tensor

    stop = 1 + max(site.layer for site in sites)
    run_layout(model, forest.donors, keep, sites, stop=stop, in_float32=in_float32)
    return donated


class BaseRun:
    """Edited runs compute only the active nodes, from one of the layers that are `starts`."""

    def __init__(
        self,
        model: Decoder,
        forest: Forest,
        in_float32: bool,
        starts: Collection[int],
        kept: Collection[Site],
    ) -> None:
        self.model, self._layout = model, forest.layout
        layout, n_fixed = forest.layout, len(forest) - forest.n_active
        self.standing_sites = layout.standing.sites if layout.standing else set()
        self.kept: dict[Site, Activations] = {}

        def keep(site: Site, tensor: Activations) -> Activations:
            self.kept[site] = tensor[:, -forest.n_active :].clone()
            return tensor

        whole, rest = _among_trees(model, layout), _among_trees(model, layout, n_fixed)
        whole.n_to_keep, rest.fixed = n_fixed, whole.fixed
        sites = {*kept, *map(entering, starts)}
        self.final = run_layout(
            model, layout, keep, sites, forest.n_scored, context=whole, in_float32=in_float32
        )
        self.edited: Bool[Tensor, "active"] = layout.edited[n_fixed:]
        self._call = Call(
            layout.positions[:, n_fixed:],
            layout.regimes[:, n_fixed:],
            context=rest,
            n_outputs=forest.n_scored,
            in_float32=in_float32,
            defers_check=True,
        )

    def rerun(
        self,
        start: int,
        stop: int | None,
        hook: Hook,
        sites: Collection[Site],
        residual: Residual | None = None,
    ) -> Residual:
        """Run layers, by default from the base run's state. The hook may widen its batch of 1."""
        self._call.hook, self._call.sites = _after_standing(self._layout, hook, sites)
        if residual is None:
            residual = self.kept[entering(start)]
        try:
            return self.model.run_layers(residual, self._call, start, stop)
        finally:
            self._call.hook = None  # a cycle through it would hold this run's memory

    def check_reruns(self) -> None:
        self._call.check_finite(self.model.dtype)


def entering(layer: int) -> Site:
    """Not `resid_pre`, since a rerun applies the standing edits there again."""
    return Site("resid_post", layer - 1) if layer else Site("embed", 0)
