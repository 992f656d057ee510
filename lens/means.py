"""Mean activations over a reference, for mean ablation."""

from collections.abc import Collection

import torch

from ..models.call import Activations
from ..models.decoder import Decoder
from ..models.errors import InputError
from ..models.sites import Site, feature_axes
from .batching import batches, watch
from .inputs.prompts import Sequences
from .showing.progress import progress


def site_means(
    model: Decoder, sites: Collection[Site], reference: Sequences
) -> dict[Site, Activations]:
    """Each site's mean over the reference's tokens, without the first position's huge values.

    An expert's neurons are averaged over the tokens that went to that expert.
    """
    for site in sites:
        if site.position_axis != 1:
            raise InputError(f"{site.name!r} has no mean: its shape depends on the prompt.")
    contexts = {tuple(sequence[:3]) for sequence in reference if len(sequence) > 1}
    if len(contexts) < 2 and all(len(context) < 3 for context in contexts):
        raise InputError(
            "The reference for the mean has fewer than two tokens past the first position, so "
            "the mean would be the activation itself. Give a larger reference."
        )
    totals: dict[Site, Activations] = {}
    counts: dict[Site, Activations] = {}

    def add(site: Site, tensor: Activations) -> None:
        text = tensor[:, 1:][batch.mask[:, 1:]].float()
        counted = torch.ones_like(text[..., :1])
        if list(feature_axes(model.config, site)) == ["expert", "neuron"]:
            counted = text.any(dim=-1, keepdim=True).float()
        totals[site] = text.sum(dim=0) + totals.get(site, 0)
        counts[site] = counted.sum(dim=0) + counts.get(site, 0)

    with progress("Averaging the reference", sum(map(len, reference))) as advance:
        for batch in batches(model, reference):
            watch(model, batch, sites, add)
            advance(int(batch.mask.sum()))
    return {site: (totals[site] / counts[site].clamp(min=1)).to(model.dtype) for site in sites}
