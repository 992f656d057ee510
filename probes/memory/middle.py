"""Is a neuron one pattern: do its top triggers predict where it fires in mid-range?"""

from collections import defaultdict

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from scipy.stats import mannwhitneyu
from torch import Tensor

from layerscope.lens.index.all_neurons import AllNeurons
from layerscope.models.decoder import Decoder

from .keys import sample_keys
from .measures import Measures

MIDDLE = (0.25, 0.75)  # of the neuron's highest activation in the index
_KEYS = 200


class MiddleRange:
    def __init__(
        self, model: Decoder, all_neurons: AllNeurons, random: np.random.Generator
    ) -> None:
        self.model, self.all_neurons = model, all_neurons
        self.keys = {
            n: sample_keys(all_neurons, n, _KEYS, random) for n in all_neurons.index.layers
        }
        self.levels: dict[int, list[Tensor]] = defaultdict(list)
        self.tokens: dict[int, list[Tensor]] = defaultdict(list)

    def watch(
        self, layer: int, neurons: Float[Tensor, "token neuron"], ids: Int[Tensor, "token"]
    ) -> None:
        all_neurons, keys = self.all_neurons, self.keys[layer]
        columns = keys - all_neurons.neurons["layer"].searchsorted(layer)
        peaks = torch.from_numpy(all_neurons.own_side(all_neurons.activations)[keys, 0])
        self.levels[layer].append(neurons[:, columns.tolist()].float().cpu() / peaks)
        self.tokens[layer].append(ids.cpu())

    def measure(self, measures: Measures) -> None:
        cases, triggers = [], self.all_neurons.own_side(self.all_neurons.tokens)
        embedding = self.model.embedding.float().cpu()
        embedding = F.normalize(embedding - embedding.mean(dim=0))
        for layer, keys in self.keys.items():
            tokens, which = torch.cat(self.tokens[layer]).unique(return_inverse=True)
            vectors = embedding[tokens]
            for key, levels in zip(keys, torch.cat(self.levels[layer]).T, strict=True):
                own = torch.from_numpy(np.unique(triggers[key][triggers[key] >= 0])).long()
                is_trigger = torch.isin(tokens, own)[which].float()
                nearness = (embedding[own] @ vectors.T).amax(dim=0)[which]
                low, top = levels < MIDDLE[0], levels >= MIDDLE[1]
                shares = [float(is_trigger[part].mean()) for part in (~low & ~top, top)]
                chance = float(is_trigger.mean())
                cases.append(
                    [layer, key, *shares, chance, chance, _auc(nearness, ~low & ~top, low), 0.5]
                )
        names = ["middle_on_triggers", "top_on_triggers"]
        columns = [
            "layer",
            "neuron",
            *names,
            *(f"{name}_null" for name in names),
            "middle_auc",
            "middle_auc_null",
        ]
        for name in (*names, "middle_auc"):
            measures.add(name, pd.DataFrame(cases, columns=columns))


def _auc(
    scores: Float[Tensor, "token"], high: Bool[Tensor, "token"], low: Bool[Tensor, "token"]
) -> float:
    """The chance that a `high` token scores above a `low` one, with ties counted as half."""
    if not (high.any() and low.any()):
        return np.nan
    n_wins = mannwhitneyu(scores[high], scores[low], method="asymptotic").statistic
    return float(n_wins) / int(high.sum() * low.sum())
