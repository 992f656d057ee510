"""Ablating several components together, beside random sets like them."""

from collections.abc import Sequence
from random import Random

import numpy as np
import pandas as pd

from layerscope.lens.components import Component
from layerscope.lens.selecting import components_of
from layerscope.models.decoder import Decoder

from .effects import EffectScale
from .sweep.component_sets import ComponentSets
from .sweep.engine import Sweep

_RANDOM_SETS = 20
_CURVE_POINTS = 8


def random_orders(model: Decoder, chosen: list[Component], seed: int) -> list[list[Component]]:
    """Lists like `chosen`, in which each component gives way to a random one of its kind."""
    random, kinds = Random(seed), [component.kind for component in chosen]
    layers = range(model.config.n_layers)
    pools = {
        kind: list(components_of(model.config, [kind], layers)) for kind in dict.fromkeys(kinds)
    }
    orders = []
    for _ in range(_RANDOM_SETS):
        drawn = {kind: random.sample(pool, kinds.count(kind)) for kind, pool in pools.items()}
        orders.append([drawn[kind].pop() for kind in kinds])
    return orders


def joint_effect(
    sweep: Sweep, chosen: list[Component], orders: Sequence[list[Component]], scale: EffectScale
) -> pd.DataFrame:
    """One row for the whole set. Its `curve` removes ever more of it, in the order given."""
    counts = list(range(1, len(chosen) + 1))
    if len(counts) > _CURVE_POINTS:
        counts = np.unique(np.geomspace(1, len(chosen), _CURVE_POINTS).round()).astype(int).tolist()
    groups = [order[:count] for order in (chosen, *orders) for count in counts]
    rows = list(range(len(sweep.examples)))
    table = scale.table([""] * len(groups), sweep.run(ComponentSets.of(groups)), rows)
    random = table["effect"].to_numpy()[len(counts) :].reshape(len(orders), len(counts))
    curve = table[: len(counts)].assign(
        component="+".join(map(str, chosen)),
        removed=counts,
        random_effect=random.mean(axis=0),
        random_min=random.min(axis=0),
        random_max=random.max(axis=0),
    )
    points = curve[
        ["removed", "effect", "low", "high", "random_effect", "random_min", "random_max"]
    ]
    return (
        curve.tail(1)
        .assign(curve=pd.Series([points.to_dict("records")], curve.index[-1:]))
        .reset_index(drop=True)
    )
