"""Sweeping a 16-bit model, whose products round by more than a typical neuron's effect."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from layerscope.lens.selecting import Numbers

N_LEADERS = 25  # as many as a command prints
_SAMPLED = 16  # others, which show how large the rounding is
_MARGIN = 2.5  # in root mean squares of the error, whose tails are heavier than a normal's


class Scores(NamedTuple):
    base: Float[Tensor, "row"]
    edited: Float[Tensor, "group row"]
    # In a 16-bit sweep: how far each group's mean score may be off. It is 0 for the leaders.
    rounding: Float[Tensor, "group"] | None = None


# From the numbers of some groups, and whether to use float32 arithmetic, to their scores.
Measure = Callable[[Numbers, bool], Scores]


def with_exact_leaders(measure: Measure, n_groups: int, n_leaders: int = N_LEADERS) -> Scores:
    """Measure every group in 16 bits, and again in float32 each that may be among the leaders.

    Where the rounding outweighs even their effects, that is every group.
    """
    everyone = np.arange(n_groups)
    if n_groups <= 2 * (n_leaders + _SAMPLED):
        return measure(everyone, True)._replace(rounding=torch.zeros(n_groups))
    rough = measure(everyone, False)
    changes = rough.edited - rough.base
    rough_effects = changes.mean(dim=1)
    ranked = rough_effects.abs().argsort(descending=True, stable=True)
    sampled = Random(0).sample(range(n_leaders, n_groups), _SAMPLED)
    chosen = ranked[[*range(n_leaders), *sampled]]
    is_exact = torch.zeros(n_groups, dtype=torch.bool)
    while len(chosen):
        chosen = chosen.sort().values  # neighbours share a batch
        exact = measure(chosen.numpy(), True)
        changes[chosen], is_exact[chosen] = exact.edited - exact.base, True
        effects = changes[is_exact].mean(dim=1)
        margin = _MARGIN * (effects - rough_effects[is_exact]).square().mean().sqrt()
        weakest_leader = effects.abs().topk(n_leaders).values[-1]
        may_lead = ~is_exact & (rough_effects.abs() + margin > weakest_leader)
        chosen = ranked[may_lead[ranked]][: int(is_exact.sum())]
    return Scores(exact.base, changes.add_(exact.base), margin * ~is_exact)
