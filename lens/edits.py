"""Edits: changes to a component or a site, at chosen positions, for the length of one call."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Real

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from ..models.call import Activations
from ..models.config import Config
from ..models.decoder import Decoder
from ..models.errors import InputError
from ..models.sites import AXES, Site, SiteSpec, feature_axes, find_sites
from .components import find_component
from .inputs.prompts import Prompts, Sequences, encode_prompts
from .means import site_means
from .positions import Positions, check_positions, select_positions

Change = Callable[[Activations], Activations]
Value = float | Tensor
# Where each kind of component can be edited besides its usual site.
_OTHER_SITES = {
    "z": ("q", "k", "v", "scores", "pattern", "z", "head_out"),
    "neurons": ("neuron_pre", "neurons"),
}


@dataclass(frozen=True, eq=False)
class Mean:
    reference: Prompts | None


@dataclass(frozen=True, eq=False)
class Edit:
    name: str
    target: SiteSpec
    change: Change | Mean
    positions: Positions = "all"
    site: str | None = None
    flag: tuple[str, str] | None = None  # a command's option for it, and what follows the target

    def __repr__(self) -> str:
        site = f" at {self.site}" if self.site else ""
        return f"<{self.name}: {self.target}{site}, positions {self.positions}>"

    def places(self, config: Config) -> list[tuple[Site, tuple[int, ...]]]:
        """The sites that the edit acts on, each with the index of its unit there."""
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
    return Edit("zero", target, torch.zeros_like, positions, site, ("zero", ""))


def mean(
    target: SiteSpec,
    reference: Prompts | None = None,
    *,
    positions: Positions = "all",
    site: str | None = None,
) -> Edit:
    """Set the target to its mean over the reference, by default the prompts that are run.

    The first position is neither averaged nor changed.
    """
    return Edit("mean", target, Mean(reference), positions, site)


def replace(
    target: SiteSpec, value: Value, *, positions: Positions = "all", site: str | None = None
) -> Edit:
    """Set the target to a number, a vector, or a tensor recorded from another run."""
    return Edit(
        f"replace by {_brief(value)}",
        target,
        lambda values: _fitted(value, values),
        positions,
        site,
        _flag("set", value),
    )


def scale(
    target: SiteSpec, factor: Value, *, positions: Positions = "all", site: str | None = None
) -> Edit:
    """Multiply the target."""
    return Edit(
        f"scale by {_brief(factor)}",
        target,
        lambda values: values * _fitted(factor, values),
        positions,
        site,
        _flag("scale", factor),
    )


def add(
    target: SiteSpec, vector: Value, *, positions: Positions = "all", site: str | None = None
) -> Edit:
    """Add a number or a vector to the target."""
    return Edit(
        f"add {_brief(vector)}",
        target,
        lambda values: values + _fitted(vector, values),
        positions,
        site,
        _flag("add", vector),
    )


def _flag(option: str, value: Value) -> tuple[str, str] | None:
    return (option, f"={value}") if isinstance(value, Real) else None


def listed_edits(edits: Edit | Iterable[Edit] | None) -> list[Edit]:
    listed = [edits] if isinstance(edits, Edit) else list(edits or ())
    if not all(isinstance(each, Edit) for each in listed):
        raise InputError("Edits are made with ls.zero, mean, replace, scale, add or edit.")
    return listed


def _brief(value: Value) -> str:
    return f"a tensor {list(value.shape)}" if isinstance(value, Tensor) else str(value)


def _fitted(value: Value, activations: Activations) -> Activations:
    tensor = torch.as_tensor(value, dtype=activations.dtype, device=activations.device)
    try:
        return tensor.expand_as(activations)
    except RuntimeError:
        raise InputError(
            f"An edit's value has shape {list(tensor.shape)}, which does not fit the "
            f"activations' {list(activations.shape)}."
        ) from None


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
        self.by_site: dict[Site, list[tuple[Edit, tuple[int, ...], Change]]] = defaultdict(list)
        edits = listed_edits(edits)
        placed = [(each, *place) for each in edits for place in each.places(model.config)]
        for each in edits:
            check_positions(each.positions, lengths, n_more)

        means = {}  # one pass for each reference, however many edits share it
        averaged = [(e.change, site) for e, site, _ in placed if isinstance(e.change, Mean)]
        for key, source in {id(m.reference): m.reference for m, _ in averaged}.items():
            reference = prompts if source is None else encode_prompts(model, source, bos)
            sites = {site for each, site in averaged if id(each.reference) == key}
            means[key] = site_means(model, sites, reference)
        for each, site, unit in placed:
            change = each.change
            if isinstance(change, Mean):
                change = means[id(change.reference)][site][unit].expand_as
            self.by_site[site].append((each, unit, change))

    def apply(
        self, site: Site, tensor: Activations, positions: Int[Tensor, "#batch position"]
    ) -> Activations:
        for each, unit, change in self.by_site.get(site, ()):
            chosen = select_positions(each.positions, positions, self._lengths)
            if isinstance(each.change, Mean):
                chosen = chosen & (positions > 0)
            if chosen.any():
                tensor = _changed(site, tensor, unit, change, chosen)
        return tensor


def _changed(
    site: Site,
    tensor: Activations,
    unit: tuple[int, ...],
    change: Change,
    chosen: Bool[Tensor, "batch position"],
) -> Activations:
    heads_first = site.position_axis == 2
    index = (slice(None),) * (1 if heads_first else 2) + unit
    old = tensor[index]
    new = change(old)
    if not isinstance(new, Tensor):
        raise InputError(f"An edit's function must return a tensor, not {type(new).__name__}.")
    where: Tensor = chosen[:, None] if heads_first and not unit else chosen
    where = where.reshape(*where.shape, *[1] * (old.ndim - where.ndim))
    edited = tensor.clone()
    edited[index] = torch.where(where, _fitted(new, old), old)
    return edited


def edit_options(
    edits: Edit | Iterable[Edit] | None, flags: Sequence[str] = ("zero",)
) -> dict[str, list[str]]:
    """For a manifest: the edits as a command's `flags` spell them, and any others as `edits`.

    A command applies its flags in the order given here, so a target's edits must keep to it.
    """
    options, reached = defaultdict(list), defaultdict[SiteSpec, int](int)
    for each in listed_edits(edits):
        flag, suffix = each.flag or ("", "")
        is_everywhere = isinstance(each.positions, str) and each.positions == "all"
        is_spelled = flag in flags[reached[each.target] :] and is_everywhere and not each.site
        if is_spelled and isinstance(each.target, str):
            reached[each.target] = flags.index(flag)
            options[flag].append(each.target + suffix)
        else:
            options["edits"].append(repr(each))
    return dict(options)
