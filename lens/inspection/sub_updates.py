"""`sub_updates`: an FFN's output as a sum of values, each times its coefficient (Geva 2022)."""

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from layerscope.lens.components import find_layers
from layerscope.lens.entry import experiment
from layerscope.lens.recording import run
from layerscope.lens.units import Units
from layerscope.models.decoder import Decoder
from layerscope.models.errors import check_range
from layerscope.models.ffn import MixtureOfExperts
from layerscope.options.declaring import with_options
from layerscope.options.inspecting import SubUpdatesOptions

from .filing import finish_reading
from .weights import largest, layer_values, value_norms

_TOKENS_SHOWN = 3


def coefficients(
    model: Decoder,
    layer: int,
    neurons: Float[Tensor, "token neuron"],
    router: Float[Tensor, "token expert"] | None,
) -> Float[Tensor, "token neuron"]:
    """The activations, times the router's weights where the layer has experts."""
    ffn = model.blocks[layer].ffn
    if router is None or not isinstance(ffn, MixtureOfExperts):
        return neurons
    return neurons * ffn.gates(router).repeat_interleave(neurons.shape[1] // router.shape[1], dim=1)


@experiment
@with_options(SubUpdatesOptions)
@torch.no_grad()
def sub_updates(model: Decoder, options: SubUpdatesOptions) -> pd.DataFrame:
    """Each layer's largest sub-updates at one token, and the tokens that each promotes.

    `dominance` is |coefficient| * |value| as a share of the layer's sum. `logit` is what the
    sub-update adds to the token that the model predicts, under the raw projection.
    """
    check_range("top", options.top, 1, 1000)
    config = model.config
    record = ["neurons", "router"] if config.experts else ["neurons"]
    result = run(
        model,
        options.prompt,
        record=[*record, ("resid_post", -1)],
        edits=options.edits,
        bos=options.bos,
    )
    position = result.only_position(options.position)
    predicted = model.unembed(result["resid_post", -1][0, position]).argmax()
    parts, updates = [], []
    for layer in find_layers(config, options.layers):
        router = result["router", layer][:, position] if config.experts_in(layer) else None
        neurons = result["neurons", layer][:, position].flatten(1)
        weights, values = coefficients(model, layer, neurons, router)[0], layer_values(model, layer)
        sizes = weights.float().abs() * value_norms(model, layer)
        chosen = sizes.topk(min(options.top, len(sizes))).indices
        updates.append(weights[chosen, None].float() * values[chosen])
        columns = {
            "layer": layer,
            "component": list(map(Units(config, layer).name, chosen.tolist())),
            "coefficient": weights[chosen].tolist(),
            "dominance": (sizes[chosen] / sizes.sum()).tolist(),
        }
        parts.append(pd.DataFrame(columns))
    logits, text = model.project(torch.cat(updates)), model.tokenizer.vocabulary.text
    promoted = largest(logits, _TOKENS_SHOWN)[1].tolist()
    table = pd.concat(parts, ignore_index=True).assign(
        logit=logits[:, predicted].tolist(),
        promotes=pd.Series([[text([token]) for token in row] for row in promoted]),
        predicted=text([int(predicted)]),
        projection="raw",
    )
    return finish_reading("sub-updates", table, result, options, position=position)
