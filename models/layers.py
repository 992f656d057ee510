"""The smallest parts: a linear map and a norm. Their weights start uninitialised.

Each computes in the type of its input. Given float32, a 16-bit model therefore uses float32
arithmetic, and widens its weights only while it reads them.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from .config import Config
from .products import linear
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
    outputs = inputs.new_empty(*inputs.shape[:-1], len(weight))
    step = max(1, _WEIGHTS_WIDENED_AT_ONCE // weight.shape[1])
    for start in range(0, len(weight), step):
        rows = slice(start, start + step)
        some_bias = None if bias is None else bias[rows].to(inputs.dtype)
        outputs[..., rows] = linear(inputs, weight[rows].to(inputs.dtype), some_bias, activation)
    return outputs


def soft_cap(values: Float[Tensor, "*shape"], cap: float | None) -> Float[Tensor, "*shape"]:
    return values if cap is None else cap * torch.tanh(values / cap)


class Linear(nn.Module):
    def __init__(self, n_in: int, n_out: int, bias: bool) -> None:
        super().__init__()
        self.weight = Weight(torch.empty(n_out, n_in))
        self.bias = Weight(torch.empty(n_out)) if bias else None

    def forward(
        self, inputs: Float[Tensor, "*batch n_in"], activation: str = "identity"
    ) -> Float[Tensor, "*batch n_out"]:
        return multiply(inputs, self.weight, self.bias, activation)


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
