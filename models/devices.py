"""What differs between a processor and a GPU."""

import numpy as np
import torch
from jaxtyping import Float, Shaped
from torch import Tensor

_LARGER_ON_A_GPU = 16


def is_accelerator(device: torch.device) -> bool:
    """Such a device runs ahead of the host, so work there is large, dense and waits for nothing."""
    return device.type != "cpu"


def at_once(device: torch.device, on_a_processor: int) -> int:
    """The size of a part of some work, given the one that suits a processor's caches."""
    return on_a_processor * _LARGER_ON_A_GPU if is_accelerator(device) else on_a_processor


def free_bytes(device: torch.device) -> int:
    """Of a CUDA device, with what torch holds there for reuse."""
    held = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + held


def in_float64(values: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """On their own device, unless that is MPS, which has no such type."""
    return (values.cpu() if values.is_mps else values).double()


def sent(
    values: Shaped[Tensor | np.ndarray, "*shape"], device: torch.device
) -> Shaped[Tensor, "*shape"]:
    """On the device. CUDA takes its own copy of them, so the host need not wait for it."""
    return torch.as_tensor(values).contiguous().to(device, non_blocking=device.type == "cuda")
