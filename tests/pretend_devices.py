"""Devices that exist in name only, for a machine with no GPU.

Their tensors are computed on the processor, but report the device that they were sent to. As on
CUDA, tensors of two devices cannot meet in one operation, and none of them becomes a NumPy array.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
_MAY_MIX = {"copy_", "expand_as", "view_as", "__set__", "_has_compatible_shallow_copy_type"}
_MAY_MIX |= {"new_tensor", "backward", "__deepcopy__"}


def _device_of(tensor):
    return getattr(tensor.untyped_storage(), "pretended", tensor.device)


def _placed(result, device):
    for tensor in tree_leaves(result):
        if isinstance(tensor, Tensor) and tensor.is_cpu and device.type == "xpu":
            tensor.untyped_storage().pretended = device
    return result


def _moved(tensor, device, dtype=None, copy=False):
    is_moving = device != _device_of(tensor)
    real = device if device.type == "meta" else CPU
    return _placed(tensor.to(real, dtype, copy=copy or is_moving), device)


def _meeting_place(name, args, kwargs):
    tensors = [each for each in tree_leaves([args, kwargs]) if isinstance(each, Tensor)]
    if not tensors or name in _MAY_MIX:
        return _device_of(tensors[0]) if tensors else CPU
    if name in ("__getitem__", "__setitem__"):  # indices and assigned values may come from the host
        tensors = tensors[:1] + [each for each in tensors[1:] if _device_of(each) != CPU]
    places = {_device_of(each) for each in tensors if each.ndim or _device_of(each) != CPU}
    if len(places) > 1 or (places - {CPU} and name in ("numpy", "__array__")):
        raise RuntimeError(f"{name} was given tensors on {places}")
    return next(iter(places), CPU)


class _Pretending(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "__get__" and function.__self__.__name__ in ("device", "is_cpu"):
            device = _device_of(args[0])
            return device if function.__self__.__name__ == "device" else device == CPU
        if name == "cpu":
            return _moved(args[0], CPU)
        if name == "to":
            copy = kwargs.pop("copy", False)
            device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **kwargs)
            device = _device_of(args[1]) if args[1:] and torch.is_tensor(args[1]) else device
            return _moved(args[0], device or _device_of(args[0]), dtype, copy)
        if name == "grad":
            return tuple(map(_placed, function(*args, **kwargs), map(_device_of, args[1])))
        if kwargs.get("device") is not None and name != "_parse_to":
            device = torch.device(kwargs.pop("device"))
            return _moved(function(*args, **kwargs), device)
        return _placed(function(*args, **kwargs), _meeting_place(name, args, kwargs))


@contextmanager
def pretending():
    """`xpu:0` and `xpu:1` are present, and the first is the default."""

    def pick_device(name):
        return torch.device("xpu:0" if name in (None, "auto") else name)

    with pytest.MonkeyPatch.context() as patch, _Pretending():
        patch.setattr("layerscope.models.checkpoints.placing.pick_device", pick_device)
        # Other threads would not see the pretence.
        in_this_thread = nullcontext(SimpleNamespace(map=map))
        patch.setattr(
            "layerscope.models.checkpoints.weights.ThreadPoolExecutor", lambda _: in_this_thread
        )
        yield


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.operations.append((operation, args, kwargs or {}, result))
        return result


def run_and_record(step, _):
    """Like a CUDA graph, a replay repeats operations on the same memory, and runs no Python."""
    first, replays = step(), []

    def replay():
        if not replays:  # recording has to run them, so it waits for the first replay
            with _Recording() as recording:
                replays.extend([step(), recording.operations])
            return replays[0]
        for operation, args, kwargs, result in replays[1]:
            again = operation(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return replays[0]

    return first, replay
