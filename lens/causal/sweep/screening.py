"""Finding the strongest of many components: gradients shortlist them, and exact edits decide."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from layerscope.lens.selecting import Components
from layerscope.models.call import Activations
from layerscope.models.errors import InputError
from layerscope.models.sites import Site
from layerscope.results.progress import progress

from .base_run import replacements_for, run_layout
from .component_sets import ComponentSets
from .engine import Sweep
from .forest import Forest, pack
from .metrics import Final, read_nodes, scorer

log = logging.getLogger(__name__)

_ROUND_PER_WINNER, _SMALLEST_ROUND = 10, 200
_DIVERGENCE_DRAWS = 8


def strongest(
    sweep: Sweep, components: Components, top: int, rows: list[int]
) -> tuple[Components, dict[str, float]]:
    """The `top` components by absolute effect on `rows`, and a report if they were screened.

    The shortlist grows by rounds, until a round brings no new winner.
    """
    sweep = replace(sweep, examples=[sweep.examples[row] for row in rows])
    if callable(metric := sweep.metric):
        numbers = torch.tensor(rows, device=sweep.model.device)
        sweep = replace(sweep, metric=lambda logits, which: metric(logits, numbers[which]))
    size = max(_ROUND_PER_WINNER * top, _SMALLEST_ROUND)
    screened = len(components) > 2 * size
    queue = torch.arange(len(components))
    if screened:
        estimates, changes = _estimate(sweep, components)
        # A large change leaves the range where a gradient holds, so its size earns places too.
        by_estimate = estimates.abs().argsort(descending=True).argsort()
        by_change = changes.argsort(descending=True).argsort()
        queue = torch.minimum(by_estimate, 3 * by_change).argsort(stable=True)
    effects, end = torch.empty(0), 2 * size
    while True:
        shortlist = ComponentSets.singly(components.take(queue[len(effects) : end].numpy()))
        scores = sweep.run(shortlist, n_leaders=top)
        effects = torch.cat([effects, (scores.edited - scores.base).sum(dim=1)])
        best = effects.abs().argsort(descending=True, stable=True)[:top]
        if end >= len(components) or best.max() < end - size:
            break
        end += size
    winners = components.take(queue[best].numpy())
    if not screened:
        return winners, {}
    pairs = torch.stack([estimates[queue[: len(effects)]], effects])
    report = {
        "components": len(components),
        "edited": len(effects),
        "correlation": float(pairs.corrcoef()[0, 1].nan_to_num()),
        "foreseen": int((by_estimate[queue[best]] < top).sum()),
    }
    log.info(
        "Screened: gradients ranked %d components, and a shortlist of %d was really edited. On "
        "it, estimates and exact effects correlate at %.2f, and the estimates alone would have "
        "found %d of these %d.",
        *report.values(),
        len(best),
    )
    return winners, report


def _estimate(
    sweep: Sweep, components: Components
) -> tuple[Float[Tensor, "component"], Float[Tensor, "component"]]:
    """Each component's effect to first order, and the size of the change that it makes."""
    model, sites = sweep.model, components.sites()
    places = list(components.by_layer_and_kind())

    def by_component(by_site: dict[Site, Activations]) -> Float[Tensor, "component"]:
        totals = torch.zeros(len(components))
        for alike in places:
            summed = by_site[alike.site].sum(dim=0)[..., None].flatten(len(alike.units)).sum(dim=-1)
            totals[alike.numbers] = summed.cpu()[tuple(torch.from_numpy(alike.units))]
        return totals

    estimates, sizes = torch.zeros(len(components)), torch.zeros(len(components))
    seen: dict[Site, Activations] = {}

    def keep(site: Site, tensor: Activations) -> Activations:
        seen[site] = tensor.requires_grad_()
        return tensor

    processes = sweep.job.processes
    rows = range(len(sweep.examples))[processes.rank :: processes.size]
    with progress("Ranking by gradient", len(rows)) as advance:
        for forest in pack(model, sweep.examples, rows, sweep.standing):
            replacements = replacements_for(model, forest, sites, sweep.means, False)
            with torch.enable_grad():
                final = run_layout(model, forest.layout, keep, sites, forest.n_scored)
                objectives = list(_objectives(sweep, forest, final))
            changes = {}
            for site, tensor in seen.items():
                old = tensor.detach()[0, -forest.n_active :].float()
                change = (replacements[site][-len(old) :] if site in replacements else 0) - old
                is_edited = forest.layout.edited[-len(old) :].view(-1, *[1] * (old.ndim - 1))
                changes[site] = change * is_edited
            for objective in objectives:
                found = torch.autograd.grad(objective, list(seen.values()), retain_graph=True)
                gradients = {s: g[0, -forest.n_active :] for s, g in zip(seen, found, strict=True)}
                slopes = by_component({site: changes[site] * gradients[site] for site in seen})
                is_divergence = sweep.metric == "kl"
                estimates += slopes**2 / (2 * len(objectives)) if is_divergence else slopes
            sizes += by_component({site: change**2 for site, change in changes.items()})
            advance(len(forest.rows))
    return processes.summed(estimates), processes.summed(sizes)


def _objectives(sweep: Sweep, forest: Forest, final: Final) -> Iterator[Float[Tensor, ""]]:
    model = sweep.model
    if sweep.metric != "kl":
        total = scorer(model, forest, sweep.metric, final)(final).sum()
        if not total.requires_grad:
            raise InputError("`top` ranks by gradient, and this metric has none.")
        yield total
        return
    # KL is flat at the base run. Its curvature is the Fisher information, so the squared slope
    # of a random mix of log-probabilities, weighted like this, averages twice the divergence.
    nodes, _ = read_nodes(model, forest)
    log_probabilities = model.unembed(final[0, nodes]).float().log_softmax(dim=-1)
    generator = torch.Generator().manual_seed(forest.rows[0])
    for _ in range(_DIVERGENCE_DRAWS):
        mix = torch.randn(log_probabilities.shape, generator=generator).to(model.device)
        yield (mix * (log_probabilities.detach() / 2).exp() * log_probabilities).sum()
