"""Matrix products with their activations, by the route that is fastest on this processor."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

_INSTRUCTIONS = (
    torch.backends.cpu.get_cpu_capability() if torch.backends.mkldnn.is_available() else ""
)

# Freeing one block teaches glibc to keep blocks of that size for reuse (see mallopt(3)). Otherwise
# each layer's tensors go back to the system, and faulting them in again takes a sixth of a sweep.
torch.empty(32_000_000, dtype=torch.uint8, device="cpu")

# Each function, and the name and variant under which oneDNN applies it inside a product.
ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], str, str]] = {
    "relu": (F.relu, "relu", ""),
    "gelu": (F.gelu, "gelu", "none"),
    "gelu_tanh": (partial(F.gelu, approximate="tanh"), "gelu", "tanh"),
    "silu": (F.silu, "swish", ""),
    "identity": (lambda values: values, "none", ""),
    "off": (torch.zeros_like, "", ""),
}


def linear(
    inputs: Float[Tensor, "*batch n_in"],
    weight: Float[Tensor, "n_out n_in"],
    bias: Float[Tensor, "n_out"] | None = None,
    activation: str = "identity",
) -> Float[Tensor, "*batch n_out"]:
    """`F.linear` and an activation, by the fastest float32 route where no gradient is needed.

    PyTorch sends float32 products to MKL, which leaves AVX-512 unused on AMD processors, where
    oneDNN then runs twice as fast. With AVX2 alone, MKL leads on many rows, unless the output is
    very narrow or as wide as a vocabulary, and oneDNN's tanh is slow.
    """
    function, name, variant = ACTIVATIONS[activation]
    plain = inputs.is_cpu and inputs.dtype == torch.float32 and inputs.numel() * len(weight) > 0
    if not plain or "AVX" not in _INSTRUCTIONS or torch.is_grad_enabled():
        return function(F.linear(inputs, weight, bias))
    if "512" in _INSTRUCTIONS and name:
        return _onednn(inputs, weight, bias, name, [], variant)
    product = _avx2_product(inputs, weight, bias)
    return _gelu_in_place(product) if activation == "gelu_tanh" else function(product)


def _avx2_product(
    inputs: Float[Tensor, "*batch n_in"],
    weight: Float[Tensor, "n_out n_in"],
    bias: Float[Tensor, "n_out"] | None,
) -> Float[Tensor, "*batch n_out"]:
    n_out, n_in = weight.shape
    n_rows = inputs.numel() // n_in
    if n_rows >= 384 and 32 < n_out <= 16 * n_in:
        return F.linear(inputs, weight, bias)
    if not 7 <= n_rows <= 24 or n_out < 256:
        return _onednn(inputs, weight, bias, "none", [], "")
    # oneDNN repacks its second operand at every call, so a short prompt takes that place.
    rows = F.pad(inputs.reshape(n_rows, n_in), (0, 0, 0, -n_rows % 8))
    product = _onednn(weight, rows, None, "none", [], "").T[:n_rows].contiguous()
    return (product if bias is None else product.add_(bias)).view(*inputs.shape[:-1], n_out)


def _onednn(*arguments: object) -> Float[Tensor, "..."]:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(*arguments)
    return product


def _gelu_in_place(values: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """The tanh form, as (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u)), in parts that stay in the cache."""
    slope = -math.sqrt(8 / math.pi) / math.log(2)
    for x in values.view(-1).split(2**20):
        exponent = torch.addcmul(x.new_tensor(slope), x, x, value=0.044715 * slope).mul_(x)
        x.div_(exponent.exp2_().add_(1))
    return values
