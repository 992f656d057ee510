"""From a sweep's scores to a table of effects, for ablation and patching alike."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from layerscope.lens.selecting import Components
from layerscope.models.errors import check_range
from layerscope.results.intervals import ratio_interval

from .sweep.component_sets import ComponentSets
from .sweep.engine import Sweep
from .sweep.forest import Example
from .sweep.rounding import Scores
from .sweep.screening import strongest

log = logging.getLogger(__name__)

_ROWS_TO_HOLD_OUT_FROM = 40


@dataclass(frozen=True)
class EffectScale:
    """An effect is the sum over rows of (score - origin), divided by the sum of their units."""

    units: Float[Tensor, "row"]
    origins: Float[Tensor, "row"] | None = None  # None: the unedited scores

    @classmethod
    def per_prediction(cls, examples: Sequence[Example]) -> "EffectScale":
        return cls(torch.tensor([float(example.n_read) for example in examples]))

    def table(self, names: list[str], scores: Scores, rows: list[int]) -> pd.DataFrame:
        origins = scores.base if self.origins is None else self.origins
        changes, units = (scores.edited[:, rows] - origins[rows]).numpy(), self.units[rows].numpy()
        effect, low, high = ratio_interval(changes, units)
        columns = {
            "component": names,
            "baseline": float(scores.base[rows].double().sum() / units.sum()),
            "effect": effect,
            "low": low,
            "high": high,
        }
        if scores.rounding is not None:
            margin = scores.rounding.numpy() / abs(units.mean())
            # One row gives no interval of its own, so the rounding is all of it.
            columns["low"] = np.where(margin > 0, np.fmin(low, effect) - margin, low)
            columns["high"] = np.where(margin > 0, np.fmax(high, effect) + margin, high)
            columns["rounding"] = margin
        return pd.DataFrame(columns | {"per_prompt": list(changes / units.mean())})


def component_effects(
    sweep: Sweep,
    components: Components,
    scale: EffectScale,
    top: int | None = None,
    n_spare: int = 0,
    seed: int = 0,
) -> pd.DataFrame:
    """Edit each component in turn, or find the `top` ones.

    The sweep's last `n_spare` rows serve only to check the winners. Without them, a task that is
    large enough keeps a quarter of its rows out of the choice.
    """
    rows = list(range(len(sweep.examples) - n_spare))
    own = replace(sweep, examples=sweep.examples[: len(rows)])
    if top is None:
        return scale.table(components.names(), own.run(ComponentSets.singly(components)), rows)
    check_range("top", top, 1)
    held_out = list(range(len(rows), len(sweep.examples)))
    if not held_out and len(rows) >= _ROWS_TO_HOLD_OUT_FROM:
        held_out = sorted(Random(seed).sample(rows, len(rows) // 4))
    choosing = sorted({*rows} - {*held_out})
    winners, screening = strongest(own, components, top, choosing)
    scores = sweep.run(ComponentSets.singly(winners), "Scoring the winners", len(winners))
    table = scale.table(winners.names(), scores, rows)
    if held_out:
        log.info(
            "The winners were chosen on %d rows. `held_out` is their effect on %d others.",
            len(choosing),
            len(held_out),
        )
        checked = scale.table(winners.names(), scores, held_out)[["effect", "low", "high"]]
        table[["held_out", "held_out_low", "held_out_high"]] = checked
    if screening:
        table["screened"], table["estimate_correlation"] = True, screening["correlation"]
    strength = (scores.edited - scores.base)[:, rows].sum(dim=1).abs()
    table = table.iloc[strength.argsort(descending=True, stable=True).numpy()]
    table.attrs["screening"] = screening
    return table.reset_index(drop=True)
