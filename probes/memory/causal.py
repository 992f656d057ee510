"""Does a memory that fires on held-out text help to predict the token that really comes next?"""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from layerscope.lens.index.all_neurons import AllNeurons
from layerscope.lens.inspection.weights import value_norms
from layerscope.models.call import Activations, Attend, Call, Heads, Mask, visible_keys
from layerscope.models.decoder import Decoder
from layerscope.models.sites import Site
from layerscope.results.progress import progress

from .measures import Measures

SIZE_TOLERANCE = 1.15  # the control's update is within this factor of the memory's
_TOKENS_PER_CASE = 32  # in each layer
_ABLATIONS_AT_ONCE = 256
_COLUMNS = ["layer", "unit", "position", "memory", "control", "matched", "size_ratio"]


class CausalTest:
    """A memory fires where it would have entered its list of triggers. Its control is the neuron
    of the same layer, not firing at that token, whose update is nearest in size."""

    def __init__(
        self,
        model: Decoder,
        all_neurons: AllNeurons,
        windows: list[list[int]],
        random: np.random.Generator,
    ) -> None:
        self.model, self.windows, self.random = model, windows, random
        self.layers = all_neurons.neurons["layer"].to_numpy()
        self.n_cases = math.ceil(sum(map(len, windows)) / _TOKENS_PER_CASE)
        weakest = np.fmin.reduce(all_neurons.levels, axis=1)
        thresholds = np.where(weakest > 0, weakest, np.inf) * np.where(
            all_neurons.is_negative, -1, 1
        )
        self.thresholds = {
            layer: torch.from_numpy(thresholds[all_neurons.neurons["layer"] == layer])
            .float()
            .to(model.device)
            for layer in all_neurons.index.layers
        }
        self.norms = {layer: value_norms(model, layer) for layer in all_neurons.index.layers}
        self.firings: list[pd.DataFrame] = []

    def watch(
        self,
        layer: int,
        neurons: Float[Tensor, "token neuron"],
        coefficients: Float[Tensor, "token neuron"],
        windows: Int[Tensor, "token"],
        positions: Int[Tensor, "token"],
    ) -> None:
        fires = neurons / self.thresholds[layer] >= 1
        found = fires.nonzero()
        tokens, memories = found[self.random.permutation(len(found))[: self.n_cases].tolist()].T
        sizes = coefficients[tokens].float().abs() * self.norms[layer]
        ratios = sizes / sizes.gather(1, memories[:, None])
        gaps, controls = ratios.log().abs().masked_fill_(fires[tokens], torch.inf).min(dim=1)
        columns = [torch.full_like(tokens, layer), windows[tokens], positions[tokens], memories]
        columns += [
            controls,
            gaps <= math.log(SIZE_TOLERANCE),
            ratios.gather(1, controls[:, None])[:, 0],
        ]
        arrays = (column.cpu().numpy() for column in columns)
        self.firings.append(pd.DataFrame(dict(zip(_COLUMNS, arrays, strict=True))))

    def measure(self, measures: Measures) -> None:
        firings = pd.concat(self.firings, ignore_index=True)
        measures.add("matched", firings)
        cases = firings[firings["matched"]].sample(frac=1, random_state=self.random)
        cases = cases.groupby("layer").head(self.n_cases).assign(drop=0.0, drop_null=0.0)
        with progress("Ablating memories and their controls", len(cases)) as advance:
            for window, ids in enumerate(self.windows):
                own = cases.index[cases["unit"] == window]
                for start in range(0, len(own), _ABLATIONS_AT_ONCE):
                    some = cases.loc[own[start : start + _ABLATIONS_AT_ONCE]]
                    places = [
                        some[["position", "layer", n]].to_numpy() for n in ("memory", "control")
                    ]
                    drops = log_probability_drops(
                        self.model, ids, torch.tensor(np.concatenate(places))
                    )
                    cases.loc[some.index, ["drop", "drop_null"]] = drops.view(2, -1).T.numpy()
                    advance(len(some))
        cases["neuron"] = self.layers.searchsorted(cases["layer"]) + cases["memory"]
        measures.add("ablation_drop", cases, "drop")
        measures.add("size_ratio", cases)


class _Masked(NamedTuple):
    windows: tuple[int | None, ...]
    positions: Int[Tensor, "1 token"]
    visible: Mask

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, attend: Attend) -> Heads:
        near = visible_keys(self.positions, self.positions, self.windows[layer])
        return attend(q, k, v, self.visible & near)


@torch.no_grad()
def log_probability_drops(
    model: Decoder, ids: list[int], ablations: Int[Tensor, "ablation 3"]
) -> Float[Tensor, "ablation"]:
    """What the next token loses when one neuron is zeroed at one position, for each row of
    position, layer and neuron.

    Each ablation is a copy of its token, set after the text, that sees the text before it.
    """
    at, layers, _ = ablations.to(model.device).T
    tokens, length = at.new_tensor(ids), int(at.max()) + 1
    slots = torch.arange(length + len(at), device=model.device)
    positions = torch.cat([slots[:length], at])
    visible = (slots == slots[:, None]) | ((slots < length) & (positions < positions[:, None]))
    copies = torch.stack([torch.arange(length, len(slots)), ablations[:, 2]])
    places = {
        Site("neurons", layer): copies[:, ablations[:, 1] == layer].to(model.device)
        for layer in set(layers.tolist())
    }

    def zero(site: Site, activations: Activations) -> Activations:
        flat = activations.flatten(2)
        flat[(0, *places[site])] = flat.new_zeros(())
        return flat.view_as(activations)

    regime = torch.tensor([[model.config.rotary.regime(len(ids))]])
    context = _Masked(model.config.windows, positions[None], visible[None])
    # One neuron's effect is smaller than the rounding of 16-bit products.
    call = Call(positions[None], regime, zero, set(places), context, in_float32=True)
    final = model.run_layers(model.embed(tokens[positions][None], call), call)[0]
    read, which = torch.cat([at, slots[length:]]).unique(return_inverse=True)
    logits = model.unembed(final[read]).float()
    scores = logits.gather(1, tokens[positions[read] + 1, None])[:, 0] - logits.logsumexp(dim=1)
    clean, ablated = scores[which].chunk(2)
    return (clean - ablated).cpu()
