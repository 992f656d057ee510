"""Feed-forward layers, dense or a mixture of experts. A neuron is one input of `down`."""

from collections.abc import Callable
from typing import cast

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from .call import Activations, Call
from .config import Config, Experts
from .experts import dispatch, stack_weights, stacked_weights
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

        if call.watches("neuron_pre", self.layer):
            neurons = _neurons(self.config, call.each_token(self.up, inputs), visit)
        else:
            neurons = visit("neurons", call.each_token(self._activated, inputs))
        return call.each_token(self.down, neurons)

    def _activated(self, inputs: Float[Tensor, "*token width"]) -> Float[Tensor, "*token neuron"]:
        """Two products leave two plain arrays, which multiply faster than the halves of one."""
        if not self.config.gated:
            return cast(Tensor, self.up(inputs, self.config.activation))
        n_neurons = len(self.up.weight) // 2
        gates = self.up(inputs, self.config.activation, slice(n_neurons))
        return cast(Tensor, gates * self.up(inputs, rows=slice(n_neurons, None)))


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

    def _maps(self) -> tuple[list[Linear], list[Linear]]:
        return [each.up for each in self.members], [each.down for each in self.members]

    def group(self) -> None:
        for maps in self._maps():
            stack_weights(maps)

    def is_grouped(self) -> bool:
        return all(stacked_weights(maps) is not None for maps in self._maps())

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

        ups, downs = self._maps()
        neurons = _neurons(self.config, dispatch(ups, inputs[:, :, None], chosen), visit)
        return (dispatch(downs, neurons, chosen) * weights[..., None]).sum(dim=2)
