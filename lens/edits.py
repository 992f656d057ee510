"""Edits: changes to a component or a site, at chosen positions, for the length of one call."""

import operator
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from layerscope.data.corpus import CorpusReader
from layerscope.data.corpus_files import names_a_file
from layerscope.data.prompts import Prompts, Sequences, encode_prompts, pad
from layerscope.defaults import A_MASK, DEFAULT_CONTEXT
from layerscope.models.call import Activations
from layerscope.models.config import Config
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError
from layerscope.models.sites import AXES, Site, SiteSpec, feature_axes, find_sites
from layerscope.results.workspace import Location

from .components import find_component
from .means import Means, read_reference, site_means
from .positions import Positions, check_positions, positions_name, select_positions

Change = Callable[[Activations], Activations]
Value = float | np.number | Tensor | np.ndarray
# A change that is bound to a site. It is also told each token's absolute position.
_BoundChange = Callable[[Activations, Int[Tensor, "#batch position"]], Activations]
# Where each kind of component can be edited besides its usual site.
_OTHER_SITES = {
    "z": ("q", "k", "v", "scores", "pattern", "z", "head_out"),
    "neurons": ("neuron_pre", "neurons"),
}


@dataclass(frozen=True, eq=False)
class Mean:
    reference: Prompts | Location | None


@dataclass(frozen=True, eq=False)
class WithValue:
    value: Value
    combine: Callable[[Activations, Activations], Activations]  # the old values, and `value`


@dataclass(frozen=True, eq=False)
class Edit:
    name: str
    target: SiteSpec
    change: Change | Mean | WithValue
    positions: Positions = "all"
    site: str | None = None
    flag: tuple[str, str] | None = None  # a command's option for it, and that option's value
    other_flags: Mapping[str, str] = field(default_factory=dict)  # that must go with it

    def __repr__(self) -> str:
        site = f" at {self.site}" if self.site else ""
        return f"<{self.name}: {self.target}{site}, positions {self.positions}>"

    def places(self, config: Config) -> list[tuple[Site, tuple[int, ...]]]:
        """The sites that the edit acts on, each with the index of its unit there."""
        if not isinstance(self.target, str) and all(isinstance(n, str) for n in self.target):
            raise InputError("An edit has one target. Give a list of edits, one for each.")
        if not isinstance(self.target, str) or not any(map(str.isdigit, self.target)):
            if self.site:
                raise InputError("`site=` goes with a head or a neuron, not with another site.")
            return [(site, ()) for site in find_sites(config, self.target)]
        component = find_component(config, self.target)
        site = component.site
        if self.site:
            allowed = _OTHER_SITES.get(site.name, (site.name,))
            if self.site not in allowed:
                raise InputError(f"{component} has no {self.site!r}, only: {', '.join(allowed)}.")
            site = Site(self.site, site.layer)
        if "kv_head" in AXES[site.name]:
            count = feature_axes(config, site)["kv_head"]
            if component.unit[0] >= count:
                raise InputError(f"{component}: {site.name!r} has only KV heads 0-{count - 1}.")
        return [(site, component.unit)]


def edit(
    target: SiteSpec, function: Change, *, positions: Positions = "all", site: str | None = None
) -> Edit:
    """Replace the target's activations by `function(activations)`.

    The target is a component (`"L9H9"`), a site in one layer (`("resid_post", 6)`) or a site in
    all layers. `site=` moves a head's or a neuron's edit, as in `site="v"`. The function gets its
    own copy at every position; its result is used at the chosen ones.
    """
    return Edit("function", target, lambda values: function(values.clone()), positions, site)


def zero(target: SiteSpec, *, positions: Positions = "all", site: str | None = None) -> Edit:
    """Set the target to zero."""
    return Edit("zero", target, torch.zeros_like, positions, site, _flag("zero", target))


def mean(
    target: SiteSpec,
    reference: Prompts | Location | None = None,
    *,
    positions: Positions = "all",
    site: str | None = None,
) -> Edit:
    """Set the target to its mean over some prompts or a corpus's file, by default those run.

    Where a prompt follows a template of the reference, each position gets its own mean over that
    template's prompts. The first position is neither averaged nor changed.
    """
    return Edit("mean", target, Mean(reference), positions, site)


def replace(
    target: SiteSpec, value: Value, *, positions: Positions = "all", site: str | None = None
) -> Edit:
    """Set the target to a number, a vector, or a tensor recorded from another run."""
    return Edit(
        f"replace by {_brief(value)}",
        target,
        WithValue(_kept(value), lambda _, new: new),
        positions,
        site,
        _flag("set", target, value),
    )


def scale(
    target: SiteSpec, factor: Value, *, positions: Positions = "all", site: str | None = None
) -> Edit:
    """Multiply the target."""
    return Edit(
        f"scale by {_brief(factor)}",
        target,
        WithValue(_kept(factor), operator.mul),
        positions,
        site,
        _flag("scale", target, factor),
    )


def add(
    target: SiteSpec, vector: Value, *, positions: Positions = "all", site: str | None = None
) -> Edit:
    """Add a number or a vector to the target."""
    return Edit(
        f"add {_brief(vector)}",
        target,
        WithValue(_kept(vector), operator.add),
        positions,
        site,
        _flag("add", target, vector),
    )


def _flag(option: str, target: SiteSpec, value: Value | None = None) -> tuple[str, str] | None:
    if not (isinstance(target, str) and isinstance(value, Real | None)):
        return None
    return option, target if value is None else f"{target}={value}"


def listed_edits(edits: Edit | Iterable[Edit] | None) -> list[Edit]:
    listed = [edits] if isinstance(edits, Edit) else list(edits or ())
    if not all(isinstance(each, Edit) for each in listed):
        raise InputError("Edits are made with ls.zero, mean, replace, scale, add or edit.")
    return listed


def _kept(value: Value) -> Value:
    """A copy, since the caller may reuse its buffer. A value that is being learned stays itself."""
    if isinstance(value, Tensor):
        return value if value.requires_grad else value.clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def _brief(value: Value) -> str:
    return f"a tensor {list(value.shape)}" if isinstance(value, Tensor | np.ndarray) else str(value)


def _fitted(value: Value, activations: Activations) -> Activations:
    tensor = torch.as_tensor(value, dtype=activations.dtype, device=activations.device)
    try:
        return tensor.expand_as(activations)
    except RuntimeError:
        raise InputError(
            f"An edit's value has shape {list(tensor.shape)}, which does not fit the "
            f"activations' {list(activations.shape)}."
        ) from None


def _reference_ids(model: Decoder, reference: Prompts | Location, bos: bool | None) -> Sequences:
    if isinstance(reference, os.PathLike) or (
        isinstance(reference, str) and names_a_file(reference)
    ):
        context = min(DEFAULT_CONTEXT, model.config.context)
        return read_reference(model, CorpusReader(reference), context, bos)
    return encode_prompts(model, reference, bos)


class Editor:
    """Edits bound to a model and to prompts, to which `n_more` tokens may be added."""

    def __init__(
        self,
        model: Decoder,
        edits: Edit | Iterable[Edit],
        prompts: Sequences,
        bos: bool | None = None,
        n_more: int = 0,
    ) -> None:
        lengths = [len(prompt) for prompt in prompts]
        self._lengths = torch.tensor(lengths, device=model.device)[:, None]
        self.by_site: dict[Site, list[tuple[Edit, tuple[int, ...], _BoundChange]]]
        self.by_site = defaultdict(list)
        edits = listed_edits(edits)
        placed = [(each, *place) for each in edits for place in each.places(model.config)]
        for each in edits:
            check_positions(each.positions, lengths, n_more)

        means = {}  # one pass for each reference, however many edits share it
        averaged = [(e.change, site) for e, site, _ in placed if isinstance(e.change, Mean)]
        for key, source in {id(m.reference): m.reference for m, _ in averaged}.items():
            reference = prompts if source is None else _reference_ids(model, source, bos)
            sites = {site for each, site in averaged if id(each.reference) == key}
            means[key] = site_means(model, sites, reference, prompts)
        for each, site, unit in placed:
            if isinstance(each.change, Mean):
                change = _to_means(means[id(each.change.reference)], site, unit)
            else:
                change = _bound(each.change, model.config, site, unit)
            self.by_site[site].append((each, unit, change))

    def apply(
        self, site: Site, tensor: Activations, positions: Int[Tensor, "#batch position"]
    ) -> Activations:
        for each, unit, change in self.by_site.get(site, ()):
            chosen = select_positions(each.positions, positions, self._lengths)
            if isinstance(each.change, Mean):
                chosen = chosen & (positions > 0)
            if chosen.any():
                tensor = _changed(site, tensor, unit, change, positions, chosen)
        return tensor


def _to_means(means: Means, site: Site, unit: tuple[int, ...]) -> _BoundChange:
    table = means.tables[site].movedim(0, len(unit))[unit]
    # Row 0, the mean over all positions, serves whatever lies past a prompt's own rows.
    rows, _ = pad([[*each, 0] for each in means.rows], table.device)

    def change(_: Activations, positions: Int[Tensor, "#batch position"]) -> Activations:
        return table[rows.take_along_dim(positions.clamp(max=rows.shape[1] - 1), dim=1)]

    return change


def _bound(
    change: Change | WithValue, config: Config, site: Site, unit: tuple[int, ...]
) -> _BoundChange:
    if not isinstance(change, WithValue):
        return lambda old, _: change(old)
    value, sizes = change.value, tuple(feature_axes(config, site).values())
    if unit and isinstance(value, Tensor | np.ndarray):
        # Of a record of the whole site, a head or a neuron takes its own part.
        first = _first_unit_axis(site)
        n_axes = 2 + len(sizes) + ("key" in AXES[site.name])
        if value.ndim == n_axes and value.shape[first : first + len(unit)] == sizes[: len(unit)]:
            value = value[(slice(None),) * first + unit]
    return lambda old, _: change.combine(old, _fitted(value, old))


def _first_unit_axis(site: Site) -> int:
    return 1 if site.position_axis == 2 else 2


def _changed(
    site: Site,
    tensor: Activations,
    unit: tuple[int, ...],
    change: _BoundChange,
    positions: Int[Tensor, "#batch position"],
    chosen: Bool[Tensor, "batch position"],
) -> Activations:
    heads_first = site.position_axis == 2
    index = (slice(None),) * _first_unit_axis(site) + unit
    old = tensor[index]
    new = change(old, positions)
    if not isinstance(new, Tensor):
        raise InputError(f"An edit's function must return a tensor, not {type(new).__name__}.")
    where: Tensor = chosen[:, None] if heads_first and not unit else chosen
    where = where.reshape(*where.shape, *[1] * (old.ndim - where.ndim))
    edited = tensor.clone()
    edited[index] = torch.where(where, _fitted(new, old), old)
    return edited


def edit_options(
    edits: Edit | Iterable[Edit] | None, flags: Sequence[str] = ("zero",)
) -> dict[str, object]:
    """For a manifest: the edits as a command's `flags` spell them, or else as `edits`.

    A command applies its flags in the order given here, so a target's edits must keep to it. It
    has one `--positions` for them all, if that is among the flags.
    """
    listed = listed_edits(edits)
    unspelled: dict[str, object] = {"edits": list(map(repr, listed))}
    specs, reached = defaultdict[str, list[str]](list), defaultdict[SiteSpec, int](int)
    others: dict[str, str] = {}
    is_moved = False
    for each in listed:
        flag, spec = each.flag or ("", "")
        if each.site or flag not in flags[reached[each.target] :]:
            return unspelled
        if any(others.setdefault(name, value) != value for name, value in each.other_flags.items()):
            return unspelled
        reached[each.target] = flags.index(flag)
        specs[flag].append(spec)
        is_moved |= positions_name(each.positions) != ("text" if flag == "steer" else "all")
    if is_moved:
        others["positions"], *more = {positions_name(each.positions) for each in listed}
        if more or "positions" not in flags or others["positions"] == A_MASK:
            return unspelled
    return {**specs, **others}
