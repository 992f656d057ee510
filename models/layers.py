"""The smallest parts: a linear map and a norm. Their weights start uninitialised.

Each computes in the type of its input. Given float32, a 16-bit model therefore uses float32
arithmetic, and widens its weights only while it reads them.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from . import devices
from .config import Config
from .products import ACTIVATIONS, linear
from .watching import Weight

_WEIGHTS_WIDENED_AT_ONCE = 2**22


def widened(values: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """In at least float32."""
    return values.float() if values.itemsize < 4 else values


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def multiply(
    inputs: Float[Tensor, "*batch n_in"],
    weight: Float[Tensor, "n_out n_in"],
    bias: Float[Tensor, "n_out"] | None = None,
    activation: str = "identity",
) -> Float[Tensor, "*batch n_out"]:
    """`linear`, for weights that may be narrower than the inputs."""
    if weight.itemsize >= inputs.itemsize:
        return linear(inputs, weight, bias, activation)
    if _splits_inputs(inputs, weight):
        product = _split_product(inputs, weight)
        return ACTIVATIONS[activation][0](product if bias is None else product + bias)
    outputs = inputs.new_empty(*inputs.shape[:-1], len(weight))
    step = max(1, devices.at_once(weight.device, _WEIGHTS_WIDENED_AT_ONCE) // weight.shape[1])
    for start in range(0, len(weight), step):
        rows = slice(start, start + step)
        some_bias = None if bias is None else bias[rows].to(inputs.dtype)
        outputs[..., rows] = linear(inputs, weight[rows].to(inputs.dtype), some_bias, activation)
    return outputs


def _splits_inputs(inputs: Float[Tensor, "..."], weight: Float[Tensor, "..."]) -> bool:
    has_types = (inputs.dtype, weight.dtype) == (torch.float32, torch.bfloat16)
    return has_types and inputs.is_cuda and not torch.is_grad_enabled()


def _split_product(
    inputs: Float[Tensor, "*batch n_in"], weight: Float[Tensor, "n_out n_in"]
) -> Float[Tensor, "*batch n_out"]:
    """A float32 is nearly the sum of two bfloat16s, whose products a GPU adds up in float32. That
    is within 1e-5 of the float32 product, and several times as fast."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    leading = rows.bfloat16()
    terms = torch.cat([leading, (rows - leading).bfloat16()])
    large, small = torch.mm(terms, weight.T, out_dtype=torch.float32).tensor_split(2)
    return (large + small).view(*inputs.shape[:-1], len(weight))


def soft_cap(values: Float[Tensor, "*shape"], cap: float | None) -> Float[Tensor, "*shape"]:
    return values if cap is None else cap * torch.tanh(values / cap)


class Linear(nn.Module):
    def __init__(self, n_in: int, n_out: int, bias: bool) -> None:
        super().__init__()
        self.weight = Weight(torch.empty(n_out, n_in))
        self.bias = Weight(torch.empty(n_out)) if bias else None

    def forward(
        self,
        inputs: Float[Tensor, "*batch n_in"],
        activation: str = "identity",
        rows: slice | None = None,
    ) -> Float[Tensor, "*batch n_out"]:
        """`rows` computes only some of the outputs."""
        if rows is None:
            return multiply(inputs, self.weight, self.bias, activation)
        bias = None if self.bias is None else self.bias[rows]
        return multiply(inputs, self.weight[rows], bias, activation)


class Norm(nn.Module):
    """LayerNorm or RMSNorm over the trailing axes of the given shape."""

    def __init__(self, config: Config, *shape: int) -> None:
        super().__init__()
        self.kind, self.eps, self.shape = config.norm, config.norm_eps, shape
        self.weight = Weight(torch.empty(shape))
        self.bias = Weight(torch.empty(shape)) if config.norm == "layer" else None

    @property
    def gain(self) -> Float[Tensor, "..."]:
        return widened(self.weight) + 1 if self.kind == "rms_plus_one" else widened(self.weight)

    def forward(self, inputs: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        if self.bias is None:
            normed = F.rms_norm(widened(inputs), self.shape, self.gain, self.eps)
        else:
            bias = widened(self.bias)
            normed = F.layer_norm(widened(inputs), self.shape, self.gain, bias, self.eps)
        return normed.to(inputs.dtype)


def norm_if(wanted: bool, config: Config, *shape: int) -> Norm | nn.Identity:
    return Norm(config, *shape) if wanted and config.norm != "none" else nn.Identity()
