"""How memories add up to a layer's output, and layers to a prediction.

As in the papers, r is the residual after attention, y the FFN's output, and o what follows.
Residual states are read through the final norm, and y and the values raw.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from layerscope.lens.index.all_neurons import AllNeurons
from layerscope.lens.inspection.weights import largest, layer_values, value_norms
from layerscope.models.call import Activations
from layerscope.models.decoder import Decoder
from layerscope.models.sites import Site
from layerscope.options.inspecting import SubUpdatesOptions

from .measures import Measures

BREAKDOWN = ("agreement", "residual", "ffn", "composition")
_SCORES = {"max": torch.amax, "mean": torch.mean, "min": torch.amin}


class _Step(NamedTuple):
    """What one FFN does to the prediction."""

    before: Int[Tensor, "prefix"]
    after: Int[Tensor, "prefix"]
    fall: Float[Tensor, "prefix"]  # in rank, of the token that led before
    final_probability: Float[Tensor, "prefix"]  # before


class Composition:
    def __init__(
        self, model: Decoder, all_neurons: AllNeurons, random: np.random.Generator
    ) -> None:
        self.model, self.all_neurons, self.random = model, all_neurons, random
        self.norms = {layer: value_norms(model, layer) for layer in all_neurons.index.layers}
        self.cases: list[pd.DataFrame] = []

    def watch(
        self,
        records: dict[Site, Activations],
        windows: Int[Tensor, "prefix"],
        following: Int[Tensor, "prefix"],
    ) -> None:
        """The records at `neurons` are coefficients. A null takes the neighbouring prefix's."""
        n_layers = self.model.config.n_layers
        final = _top(self.model.unembed(records[Site("resid_post", n_layers - 1)]))
        steps = [self._step(records, layer, final) for layer in range(n_layers)]
        before, after, falls, _ = map(torch.stack, zip(*steps, strict=True))
        # Saturation: the last FFN before which the final token did not lead, if it led after it.
        unsettled = (before != final) | (after != final)
        is_last_unsettled = unsettled & (unsettled.flip(0).cumsum(dim=0).flip(0) == 1)
        saturates = is_last_unsettled & (after == final)
        worst = falls.argmax(dim=0)

        for layer in self.all_neurons.index.layers:
            step = steps[layer]
            output = _top(self.model.project(records[Site("mlp_out", layer)]))
            kept, taken = step.after == step.before, step.after == output
            kinds = (kept & taken, kept & ~taken, ~kept & taken, ~kept & ~taken)
            columns = {
                "unit": windows,
                **{
                    f"breakdown_{name}": is_so for name, is_so in zip(BREAKDOWN, kinds, strict=True)
                },
                # The paper rules this case out, but a final norm with a bias does not.
                "overruled_by_norm": (step.before == output) & ~kept,
                "refinement": step.before == final,
                "refinement_null": step.before == final.roll(1),
                # Any residual stream nears its own last state, even one of random weights.
                "true_token_on_top": step.before == following,
                "final_probability": step.final_probability,
                "saturation": saturates[layer],
                "elimination": (worst == layer) & (step.fall > 0),
                **self._memories(records, layer, output),
                **self._sub_updates(
                    records, layer, {"saturation": final, "elimination": step.before}
                ),
            }
            frame = pd.DataFrame({name: c.cpu().numpy() for name, c in columns.items()})
            self.cases.append(frame.assign(layer=layer))

    def measure(self, measures: Measures) -> None:
        cases = pd.concat(self.cases, ignore_index=True)
        for name in map(str, cases.columns.drop(["unit", "layer"])):
            event, _, score = name.partition("_")
            if not name.endswith("_null"):
                measures.add(name, cases[cases[event]] if score in _SCORES else cases)

    def _step(
        self, records: dict[Site, Activations], layer: int, final: Int[Tensor, "prefix"]
    ) -> _Step:
        r, o = (
            self.model.unembed(records[Site(name, layer)]).float()
            for name in ("resid_mid", "resid_post")
        )
        before, after = _top(r), _top(o)
        fall = o.gt_(o.gather(1, before[:, None])).sum(dim=1)
        return _Step(before, after, fall, r.softmax(dim=1).gather(1, final[:, None])[:, 0])

    def _memories(
        self, records: dict[Site, Activations], layer: int, output: Int[Tensor, "prefix"]
    ) -> dict[str, Tensor]:
        """A memory is active if the activation function's input is above zero."""
        active, weights = records[Site("neuron_pre", layer)] > 0, records[Site("neurons", layer)]
        ends = self.all_neurons.value_ids[self.all_neurons.neurons["layer"] == layer, :, 0]
        promoted, suppressed = torch.from_numpy(ends).to(output.device).T
        predictions = torch.where(weights >= 0, promoted, suppressed).masked_fill_(~active, -1)
        return {
            "active": active_share(records[Site("neuron_pre", layer)]),
            "zero_agreement": (predictions != output[:, None]).all(dim=1),
            "zero_agreement_null": (predictions != output.roll(1)[:, None]).all(dim=1),
        }

    def _sub_updates(
        self, records: dict[Site, Activations], layer: int, tokens: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """What the dominant sub-updates, and as many random ones, add to each event's token."""
        weights, values = records[Site("neurons", layer)].float(), layer_values(self.model, layer)
        sizes = weights.abs() * self.norms[layer]
        dominant = sizes.topk(min(SubUpdatesOptions.top, len(values))).indices
        drawn = dominant.new_tensor(self.random.integers(len(values), size=dominant.shape))
        columns = {}
        for suffix, chosen in (("", dominant), ("_null", drawn)):
            total = sizes.sum(dim=1).clamp(min=1e-30)
            columns[f"dominance{suffix}"] = sizes.gather(1, chosen).sum(dim=1) / total
            updates = weights.gather(1, chosen)[..., None] * values[chosen]
            for event, token in tokens.items():
                scores = (updates * self.model.unembedding[token, None]).sum(dim=2)
                for name, reduce in _SCORES.items():
                    columns[f"{event}_{name}{suffix}"] = reduce(scores, dim=1)  # type: ignore[operator]
        return columns


def active_share(inputs: Float[Tensor, "row neuron"]) -> Float[Tensor, "row"]:
    """Among the neurons that ran: those of experts that were not chosen are exactly zero."""
    return (inputs > 0).sum(dim=1) / (inputs != 0).sum(dim=1).clamp(min=1)


def _top(logits: Float[Tensor, "prefix vocab"]) -> Int[Tensor, "prefix"]:
    return largest(logits, 1)[1][:, 0]
