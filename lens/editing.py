"""Applying edits to the activations of given prompts."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from layerscope.data.prompts import Sequences
from layerscope.models.call import Activations, Hook
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError
from layerscope.models.sites import AXES, Site, feature_axes

from .edits import Edit, Edits, Mean, WithValue, listed_edits
from .means import POOLED, Means, site_means
from .positions import check_positions, select_positions

Indices = Int[Tensor, "_batch _position"]
# From activations, and each token's prompt and position, to the new activations.
_Change = Callable[[Activations, Indices, Indices], Activations]


class BoundEdit(NamedTuple):
    edit: Edit
    site: Site
    unit: tuple[int, ...]
    change: _Change
    chosen: Bool[Tensor, "prompt position"]
    acts_past_prompts: bool
    is_tokenwise: bool  # it reads nothing but each token's own activations, and only on the device
    mean_rows: Int[Tensor, "prompt position"] | None = None


class Editor:
    """Edits bound to a model and to prompts, to which `n_more` tokens may be added.

    All that depends on the prompts is put on the device here, so a pass never waits for the host.
    """

    def __init__(
        self,
        model: Decoder,
        edits: Edits,
        prompts: Sequences,
        bos: bool | None = None,
        n_more: int = 0,
    ) -> None:
        lengths = [len(prompt) for prompt in prompts]
        positions = torch.arange(max(lengths) + n_more)[None]
        ends = torch.tensor(lengths)[:, None]
        edits = listed_edits(edits)
        places = {each: each.places(model.config) for each in edits}
        for each in places:
            check_positions(each.positions, lengths, n_more)
        means = _means_by_edit(model, places, prompts, bos)
        self._rows = torch.arange(len(prompts), device=model.device)[:, None]
        self.bound: list[BoundEdit] = []
        for each in edits:
            chosen, mean_rows = select_positions(each.positions, positions, ends), None
            if each in means:
                chosen = chosen & (positions > 0)
                filler = [POOLED] * positions.shape[1]
                listed = [own + filler[len(own) :] for own in means[each].rows]
                mean_rows = torch.tensor(listed, device=model.device)
            acts_past_prompts = bool((chosen & (positions >= ends)).any())
            chosen = chosen.to(model.device)
            for site, unit in places[each]:
                if mean_rows is None:
                    change, is_tokenwise = _bound(each, model, site, unit)
                else:
                    change, is_tokenwise = _to_means(means[each], mean_rows, site, unit), True
                self.bound.append(
                    BoundEdit(
                        each, site, unit, change, chosen, acts_past_prompts, is_tokenwise, mean_rows
                    )
                )

    @property
    def sites(self) -> set[Site]:
        return {each.site for each in self.bound}

    @property
    def is_tokenwise(self) -> bool:
        return all(each.is_tokenwise for each in self.bound)

    def hook(
        self, positions: Indices, rows: Indices | None = None, is_past_prompts: bool = False
    ) -> Hook:
        """For a pass over the tokens at these positions, by default one row for each prompt."""
        prompts = self._rows if rows is None else rows
        by_site = defaultdict(list)
        for each in self.bound:
            if each.acts_past_prompts or not is_past_prompts:
                by_site[each.site].append(each)

        def apply(site: Site, tensor: Activations) -> Activations:
            n_computed = tensor.shape[site.position_axis]  # the last layer may drop positions
            for each in by_site.get(site, ()):
                tensor = _changed(
                    each, tensor, prompts[:, -n_computed:], positions[:, -n_computed:]
                )
            return tensor

        return apply


def _means_by_edit(
    model: Decoder,
    places: dict[Edit, list[tuple[Site, tuple[int, ...]]]],
    prompts: Sequences,
    bos: bool | None,
) -> dict[Edit, Means]:
    """One pass for each reference, however many edits share it."""
    references, sharing = {}, defaultdict(list)
    for each in places:
        if isinstance(each.change, Mean):
            references[id(each.change.reference)] = each.change.reference
            sharing[id(each.change.reference)].append(each)
    found: dict[Edit, Means] = {}
    for key, reference in references.items():
        from .references import reference_ids  # its readers would slow down a first `ls.run`

        ids = prompts if reference is None else reference_ids(model, reference, bos)
        sites = {site for each in sharing[key] for site, _ in places[each]}
        found |= dict.fromkeys(sharing[key], site_means(model, sites, ids, prompts))
    return found


def _to_means(means: Means, mean_rows: Indices, site: Site, unit: tuple[int, ...]) -> _Change:
    table = means.tables[site].movedim(0, len(unit))[unit]
    return lambda _, rows, positions: table[mean_rows[rows, positions]]


def _bound(edit: Edit, model: Decoder, site: Site, unit: tuple[int, ...]) -> tuple[_Change, bool]:
    """The change, and whether it is tokenwise."""
    change = edit.change
    if callable(change):
        return lambda old, *_: change(old), edit.is_tokenwise
    assert isinstance(change, WithValue)
    dtype = torch.promote_types(model.dtype, torch.float32)
    value = torch.as_tensor(change.value, dtype=dtype, device=model.device)
    sizes = tuple(feature_axes(model.config, site).values())
    if unit and isinstance(change.value, Tensor | np.ndarray):
        # Of a record of the whole site, a head or a neuron takes its own part.
        first = _first_unit_axis(site)
        n_axes = 2 + len(sizes) + ("key" in AXES[site.name])
        if value.ndim == n_axes and value.shape[first : first + len(unit)] == sizes[: len(unit)]:
            value = value[(slice(None),) * first + unit]
    token_axes = value.shape[: max(0, value.ndim - len(sizes) + len(unit))]
    is_tokenwise = site.position_axis == 1 and all(size == 1 for size in token_axes)
    return lambda old, *_: change.combine(old, _fitted(value, old)), is_tokenwise


def _fitted(value: Activations, activations: Activations) -> Activations:
    try:
        return value.to(activations).expand_as(activations)
    except RuntimeError:
        raise InputError(
            f"An edit's value has shape {list(value.shape)}, which does not fit the "
            f"activations' {list(activations.shape)}."
        ) from None


def _first_unit_axis(site: Site) -> int:
    return 1 if site.position_axis == 2 else 2


def _changed(
    bound: BoundEdit, tensor: Activations, rows: Indices, positions: Indices
) -> Activations:
    index = (slice(None),) * _first_unit_axis(bound.site) + bound.unit
    old = tensor[index]
    new = bound.change(old, rows, positions)
    if not isinstance(new, Tensor):
        raise InputError(f"An edit's function must return a tensor, not {type(new).__name__}.")
    chosen = bound.chosen[rows, positions]
    if bound.site.position_axis == 2 and not bound.unit:  # the heads come first
        chosen = chosen[:, None]
    chosen = chosen.reshape(*chosen.shape, *[1] * (old.ndim - chosen.ndim))
    edited = tensor.clone()
    edited[index] = torch.where(chosen, _fitted(new, old), old)
    return edited
