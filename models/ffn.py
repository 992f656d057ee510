"""Feed-forward layers, dense or a mixture of experts. A neuron is one input of `down`."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from .call import Activations, Call
from .config import Config, Experts
from .layers import Linear, widened
from .products import ACTIVATIONS

Stream = Float[Tensor, "_batch position width"]


def _neurons(
    config: Config, projected: Activations, visit: Callable[[str, Activations], Activations]
) -> Activations:
    """A gated FFN's `up` holds the gate's rows, then the rows that the gate multiplies."""
    pre, *gated = projected.chunk(2 if config.gated else 1, dim=-1)
    active = ACTIVATIONS[config.activation][0](visit("neuron_pre", pre))
    return visit("neurons", active * gated[0] if gated else active)


class FFN(nn.Module):
    def __init__(self, config: Config, layer: int, n_neurons: int) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        self.up = Linear(config.width, n_neurons * (2 if config.gated else 1), config.ffn_bias)
        self.down = Linear(n_neurons, config.width, config.ffn_bias)

    @property
    def keys(self) -> Float[Tensor, "neuron width"]:
        return self.up.weight[: self.down.weight.shape[1]]

    @property
    def values(self) -> Float[Tensor, "neuron width"]:
        return self.down.weight.T

    def forward(self, inputs: Stream, call: Call) -> Stream:
        def visit(name: str, tensor: Activations) -> Activations:
            return call.visit(name, self.layer, tensor)

        if self.config.gated or call.watches("neuron_pre", self.layer):
            neurons = _neurons(self.config, call.each_token(self.up, inputs), visit)
        else:
            activated = partial(self.up, activation=self.config.activation)
            neurons = visit("neurons", call.each_token(activated, inputs))
        return call.each_token(self.down, neurons)


class MixtureOfExperts(nn.Module):
    """Each token runs through only the experts that the router picks for it."""

    def __init__(self, config: Config, layer: int, settings: Experts) -> None:
        super().__init__()
        self.config, self.layer, self.settings = config, layer, settings
        self.router = Linear(config.width, settings.count, bias=False)
        self.members = [FFN(config, layer, settings.width) for _ in range(settings.count)]
        self.experts = nn.ModuleList(self.members)

    @property
    def keys(self) -> Float[Tensor, "expert neuron width"]:
        return torch.stack([expert.keys for expert in self.members])

    @property
    def values(self) -> Float[Tensor, "expert neuron width"]:
        return torch.stack([expert.values for expert in self.members])

    def route(
        self, logits: Float[Tensor, "*token expert"]
    ) -> tuple[Float[Tensor, "*token chosen"], Int[Tensor, "*token chosen"]]:
        weights, chosen = logits.softmax(dim=-1, dtype=torch.float32).topk(self.settings.active)
        if self.settings.renormalise:
            weights = weights / weights.sum(dim=-1, keepdim=True)
        return weights.to(logits.dtype), chosen

    def gates(self, logits: Float[Tensor, "token expert"]) -> Float[Tensor, "token expert"]:
        """Each expert's weight, which is zero where it was not chosen."""
        weights, chosen = self.route(logits)
        return torch.zeros_like(logits).scatter(1, chosen, weights)

    def forward(self, inputs: Stream, call: Call) -> Stream:
        # Rounded logits would tie, and send tokens to other experts.
        logits = self.router(widened(inputs))
        weights, chosen = self.route(call.visit("router", self.layer, logits))

        def visit(name: str, routed: Activations) -> Activations:
            """A hook sees every expert, with zeros for those that the token did not go to."""
            if not call.watches(name, self.layer):
                return routed
            everyone = routed.new_zeros(*routed.shape[:2], self.settings.count, routed.shape[-1])
            everyone = everyone.scatter(2, chosen[..., None].expand_as(routed), routed)
            return call.visit(name, self.layer, everyone).take_along_dim(chosen[..., None], dim=2)

        projected = _dispatch([expert.up for expert in self.members], inputs[:, :, None], chosen)
        neurons = _neurons(self.config, projected, visit)
        outputs = _dispatch([expert.down for expert in self.members], neurons, chosen)
        return (outputs * weights[..., None]).sum(dim=2)


def _dispatch(
    maps: Sequence[Linear],
    inputs: Float[Tensor, "batch position #chosen n_in"],
    chosen: Int[Tensor, "#batch position chosen"],
) -> Float[Tensor, "batch position chosen n_out"]:
    """Apply to each input the linear map of the expert that was chosen for it."""
    chosen = chosen.expand(len(inputs), -1, -1)
    inputs = inputs.expand(*chosen.shape, -1)
    outputs = inputs.new_empty(*chosen.shape, len(maps[0].weight))
    for expert in chosen.unique().tolist():
        slots = (chosen == expert).nonzero(as_tuple=True)
        outputs[slots] = maps[expert](inputs[slots]).to(outputs.dtype)  # autocast may differ
    return outputs
