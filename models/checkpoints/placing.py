"""Choosing the devices of a model, and the device of each of its layers."""

import os
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import nn

from layerscope.models.decoder import Decoder
from layerscope.models.devices import free_bytes
from layerscope.models.errors import InputError

_LARGEST_SHARE_FOR_WEIGHTS = 0.85  # of a GPU's free memory; the rest is for batches
DeviceChoice = str | torch.device | None


def pick_device(device: DeviceChoice) -> torch.device:
    present = ["cpu"]
    if torch.backends.mps.is_available():
        present = ["mps", "mps:0", *present]
    if torch.cuda.is_available():
        present = ["cuda", *(f"cuda:{n}" for n in range(torch.cuda.device_count())), *present]
        if "LOCAL_RANK" in os.environ:  # under torchrun, each process takes a GPU of its own
            present.insert(0, f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}")
    name = present[0] if device in (None, "auto") else str(device)
    if name not in present:
        raise InputError(f"Device {name!r} is not available. Present: {', '.join(present)}.")
    return torch.device(name)


def pick_devices(device: DeviceChoice) -> list[torch.device]:
    """Several may be named, with commas between them."""
    if str(device) == "meta":
        return [torch.device("meta")]
    if device is None:
        return [pick_device(None)]
    return [pick_device(name.strip()) for name in str(device).split(",")]


def layer_devices(model: Decoder, device: DeviceChoice) -> list[torch.device]:
    """A device for the embeddings, and one for each layer. The model need have no weights yet.

    Named devices share the weights evenly. With none named, a model that does not fit on one GPU
    is spread over them all, by their free memory.
    """
    chosen = pick_devices(device)
    sizes = [_n_bytes(block) for block in model.blocks]
    sizes.insert(0, _n_bytes(model) - sum(sizes))
    rooms = [1] * len(chosen)
    may_spread = device in (None, "auto") and "LOCAL_RANK" not in os.environ
    if may_spread and torch.cuda.device_count() > 1:
        gpus = [torch.device("cuda", number) for number in range(torch.cuda.device_count())]
        if sum(sizes) > _LARGEST_SHARE_FOR_WEIGHTS * free_bytes(chosen[0]):
            chosen, rooms = gpus, list(map(free_bytes, gpus))
    return [chosen[number] for number in share_out(sizes, rooms)]


def share_out(sizes: Sequence[int], rooms: Sequence[int]) -> list[int]:
    """Each part's device, in runs that fill the same share of every device's room."""
    limits = [sum(sizes) * room / sum(rooms) for room in accumulate(rooms)]
    middles = [end - size / 2 for size, end in zip(sizes, accumulate(sizes), strict=True)]
    return [sum(middle > limit for limit in limits[:-1]) for middle in middles]


def _n_bytes(module: nn.Module) -> int:
    return sum(weight.nbytes for weight in module.parameters())
