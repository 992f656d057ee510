"""The smallest parts: a linear map and a norm. Their weights start uninitialised."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from .config import Config
from .products import linear


def soft_cap(values: Float[Tensor, "*shape"], cap: float | None) -> Float[Tensor, "*shape"]:
    return values if cap is None else cap * torch.tanh(values / cap)


class Linear(nn.Module):
    def __init__(self, n_in: int, n_out: int, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(n_out, n_in))
        self.bias = nn.Parameter(torch.empty(n_out)) if bias else None

    def forward(
        self, inputs: Float[Tensor, "*batch n_in"], activation: str = "identity"
    ) -> Float[Tensor, "*batch n_out"]:
        return linear(inputs, self.weight, self.bias, activation)


class Norm(nn.Module):
    """LayerNorm or RMSNorm over the trailing axes of the given shape."""

    def __init__(self, config: Config, *shape: int) -> None:
        super().__init__()
        self.kind, self.eps, self.shape = config.norm, config.norm_eps, shape
        self.weight = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.empty(shape)) if config.norm == "layer" else None

    @property
    def gain(self) -> Float[Tensor, "..."]:
        return self.weight.float() + 1 if self.kind == "rms_plus_one" else self.weight.float()

    def forward(self, inputs: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        if self.kind == "layer":
            return F.layer_norm(inputs, self.shape, self.weight, self.bias, self.eps)
        return F.rms_norm(inputs.float(), self.shape, self.gain, self.eps).to(inputs.dtype)


def norm_if(wanted: bool, config: Config, *shape: int) -> Norm | nn.Identity:
    return Norm(config, *shape) if wanted and config.norm != "none" else nn.Identity()
