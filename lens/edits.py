"""Edits: changes to a component or a site, at chosen positions, for the length of one call."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real

import numpy as np
from torch import Tensor

from layerscope.data.prompts import Prompts
from layerscope.defaults import A_MASK, Location
from layerscope.models.call import Activations
from layerscope.models.config import Config
from layerscope.models.errors import InputError
from layerscope.models.sites import AXES, Site, SiteSpec, feature_axes, find_sites

from .components import find_component
from .positions import Positions, positions_name

Change = Callable[[Activations], Activations]
Value = float | np.number | Tensor | np.ndarray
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
    is_tokenwise: bool = False  # its function reads each token alone, and stays on the device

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


Edits = Edit | Iterable[Edit] | None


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
    return Edit("zero", target, WithValue(0, _new), positions, site, _flag("zero", target))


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
    return _with_value("replace by", "set", _new, target, value, positions, site)


def scale(
    target: SiteSpec, factor: Value, *, positions: Positions = "all", site: str | None = None
) -> Edit:
    """Multiply the target."""
    return _with_value("scale by", "scale", operator.mul, target, factor, positions, site)


def add(
    target: SiteSpec, vector: Value, *, positions: Positions = "all", site: str | None = None
) -> Edit:
    """Add a number or a vector to the target."""
    return _with_value("add", "add", operator.add, target, vector, positions, site)


def _with_value(
    verb: str,
    option: str,
    combine: Callable[[Activations, Activations], Activations],
    target: SiteSpec,
    value: Value,
    positions: Positions,
    site: str | None,
) -> Edit:
    change, flag = WithValue(_kept(value), combine), _flag(option, target, value)
    return Edit(f"{verb} {_brief(value)}", target, change, positions, site, flag)


def _new(_: Activations, value: Activations) -> Activations:
    return value


def _flag(option: str, target: SiteSpec, value: Value | None = None) -> tuple[str, str] | None:
    if not (isinstance(target, str) and isinstance(value, Real | None)):
        return None
    return option, target if value is None else f"{target}={value}"


def listed_edits(edits: Edits) -> list[Edit]:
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


def edit_options(edits: Edits, flags: Sequence[str] = ("zero",)) -> dict[str, object]:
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
