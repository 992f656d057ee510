"""Matrix products with their activations, by the route that is fastest on this processor."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

_INSTRUCTIONS = (
    torch.backends.cpu.get_cpu_capability() if torch.backends.mkldnn.is_available() else ""
)

# Freeing one block teaches glibc to keep blocks of that size for reuse (see mallopt(3)). Otherwise
# each layer's tensors go back to the system, and faulting them in again takes a sixth of a sweep.
torch.empty(32_000_000, dtype=torch.uint8, device="cpu")

# Each function, and the name and variant under which oneDNN applies it inside a product. Its ReLU
# is not used, since it turns NaN into zero.
ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], str, str]] = {
    "relu": (F.relu, "", ""),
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
    if "AVX" not in _INSTRUCTIONS or not _is_plain_product(inputs, weight, bias):
        return function(F.linear(inputs, weight, bias))
    if "512" in _INSTRUCTIONS:
        product = _onednn(inputs, weight, bias, name or "none", [], variant)
        return product if name else function(product)
    product = _avx2_product(inputs, weight, bias)
    return _gelu_in_place(product) if activation == "gelu_tanh" else function(product)


def _is_plain_product(
    inputs: Float[Tensor, "*batch n_in"],
    weight: Float[Tensor, "n_out n_in"],
    bias: Float[Tensor, "n_out"] | None,
) -> bool:
    """oneDNN's operator only multiplies. It knows no derivatives, autocast or tensor subclasses,
    and reads a bias as if its values lay side by side."""
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    if not torch.backends.mkldnn.enabled or torch.compiler.is_compiling():
        return False
    if bias is not None and not (bias.is_contiguous() and _holds_only_numbers(bias)):
        return False
    return _holds_only_numbers(inputs) and _holds_only_numbers(weight)


def _holds_only_numbers(tensor: Float[Tensor, "..."]) -> bool:
    return (
        tensor.is_cpu
        and tensor.dtype == torch.float32
        and tensor.layout == torch.strided
        and tensor.numel() > 0
        and (type(tensor) is Tensor or nn.Parameter in type(tensor).__mro__)
        and torch.func.debug_unwrap(tensor) is tensor  # not under vmap or jvp
        and unpack_dual(tensor).tangent is None
    )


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
