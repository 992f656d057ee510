"""Mean activations over a reference, for mean ablation."""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from jaxtyping import Float

from layerscope.data.prompts import Sequences
from layerscope.models.call import Activations
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError
from layerscope.models.sites import Site, feature_axes
from layerscope.results.progress import progress

from .batching import batches, tally
from .templates import Fit, best_fit, find_templates

MAX_MEANS_GB = 16
POOLED = 0  # the row of the mean over all positions


class Means(NamedTuple):
    tables: dict[Site, Float[torch.Tensor, "row ..."]]
    rows: list[list[int]]  # for each prompt and position, its row of the tables; past them, row 0


def has_mean(reference: Sequences) -> bool:
    """False where the mean would be the activation itself."""
    contexts = {tuple(sequence[:3]) for sequence in reference if len(sequence) > 1}
    return len(contexts) > 1 or any(len(context) == 3 for context in contexts)


def site_means(
    model: Decoder, sites: Collection[Site], reference: Sequences, prompts: Sequences = ()
) -> Means:
    """Each site's means over the reference, without the first position's huge values.

    For one of the `prompts` that follows a template of the reference, each position has its own
    mean over that template's members. That keeps what the template says, and removes only what
    fills it. All else gets the mean over every position. An expert's neurons are averaged over the
    tokens that went to that expert.
    """
    for site in sites:
        if site.position_axis != 1:
            raise InputError(f"{site.name!r} has no mean: its shape depends on the prompt.")
    if not has_mean(reference):
        raise InputError(
            "The reference for the mean has fewer than two tokens past the first position, so "
            "the mean would be the activation itself. Give a larger reference."
        )
    rows, first_rows, n_rows = _assign_rows(reference, prompts)
    shapes = {site: [*feature_axes(model.config, site).values()] for site in sites}
    if (gigabytes := 4 * n_rows * sum(map(math.prod, shapes.values())) / 1e9) > MAX_MEANS_GB:
        raise InputError(
            f"The means would take {gigabytes:,.0f} GB, and the limit is {MAX_MEANS_GB}. Ablate "
            "fewer layers at a time."
        )
    totals = {site: torch.zeros(n_rows, *shapes[site], device=model.device) for site in sites}
    counts = {site: torch.zeros_like(totals[site][..., :1]) for site in sites}

    def add(site: Site, tensor: Activations) -> None:
        text = tensor[real].float()
        counted = torch.ones_like(text[..., :1])
        if list(feature_axes(model.config, site)) == ["expert", "neuron"]:
            counted = text.any(dim=-1, keepdim=True).float()
        parts = [(each.sum(dim=0), each[in_templates]) for each in (text, counted)]
        for sums, (pooled, by_position) in zip((totals[site], counts[site]), parts, strict=True):
            sums[POOLED] += pooled
            sums.index_add_(0, targets, by_position)

    with progress("Averaging the reference", sum(map(len, reference))) as advance:
        for batch in batches(model, reference):
            with batch.halved_if_short():
                numbers, positions = batch.mask[:, 1:].nonzero(as_tuple=True)
                real = (numbers, positions + 1)
                firsts = numbers.new_tensor([first_rows.get(row, POOLED) for row in batch.rows])
                (in_templates,) = (firsts[numbers] != POOLED).nonzero(as_tuple=True)
                targets = (firsts[numbers] + positions + 1)[in_templates]
                tally(model, batch, sites, add)
                advance(sum(batch.lengths))
    for site, table in totals.items():
        table /= counts[site].clamp(min=1)
        table.copy_(torch.where(counts[site] > 0, table, table[POOLED]))
    return Means(totals, rows)


def _assign_rows(
    reference: Sequences, prompts: Sequences
) -> tuple[list[list[int]], dict[int, int], int]:
    """The prompts' rows, the first row of each reference sequence that counts, and the number of
    rows. Only the templates that some prompt follows get any."""
    templates = find_templates(reference) if prompts else []
    own = {
        tuple(reference[member]): Fit(number, list(range(len(template.pattern))))
        for number, template in enumerate(templates)
        for member in template.members
    }
    fits = [own.get(tuple(prompt)) or best_fit(prompt, templates) for prompt in prompts]
    starts, n_rows = {}, 1
    for number in sorted({fit.template for fit in fits if fit}):
        starts[number] = n_rows
        n_rows += len(templates[number].pattern)
    rows = [
        [POOLED if at is None else starts[fit.template] + at for at in fit.places] if fit else []
        for fit in fits
    ]
    first_rows = {row: start for n, start in starts.items() for row in templates[n].members}
    return rows, first_rows, n_rows
