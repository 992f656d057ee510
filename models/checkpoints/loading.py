"""`load`: from a hub id or a folder to a decoder. Nothing is unpickled and no remote code runs."""

import os
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from layerscope.models.config import DEFAULT_MODEL
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError, check_choice, check_pairing
from layerscope.models.origin import Identity, Origin
from layerscope.models.tokenizer import Tokenizer

from .families import read_family
from .files import CheckpointFiles
from .placing import DeviceChoice, layer_devices, pick_devices
from .tokenizer_files import read_tokenizer
from .weights import StoredWeights

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
AnyModel = nn.Module | str | os.PathLike[str]  # ours, one of `transformers`, a hub id or a folder


@torch.inference_mode(False)
def load(
    model: AnyModel = DEFAULT_MODEL,
    *,
    device: DeviceChoice = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    tokenizer: Any = None,
) -> Decoder:
    """Load a checkpoint with its weights as they are, by default onto the best device present.

    A model too large for one GPU is spread over all, and `"cuda:0,cuda:1"` spreads it over those.
    The default `dtype` is the checkpoint's own on CUDA, and float32 elsewhere.

    `device="meta"` gives the architecture and the tokenizer alone, and downloads no weights. A
    `transformers` model is copied, with its `tokenizer` or else that of its source.
    """
    if dtype is not None:
        dtype_name = str(dtype).removeprefix("torch.")
        check_choice("dtype", dtype_name, DTYPES)
        dtype = DTYPES[dtype_name]
    pick_devices(device)  # one that is absent is refused before any download
    is_in_memory = isinstance(model, nn.Module)
    check_pairing("`tokenizer`", tokenizer is not None, "a `transformers` model", is_in_memory)
    check_pairing("A revision", revision, "a hub id", not is_in_memory)
    if isinstance(model, nn.Module):
        return _copy_of(model, tokenizer, device, dtype)
    files = CheckpointFiles(model, revision)
    return _read(files, read_tokenizer(files), device, dtype)


def as_decoder(model: object, needs_weights: bool = True) -> Decoder:
    """Whatever a user gave as a model. One in memory keeps its device and its dtype."""
    if isinstance(model, Decoder):
        return model
    if isinstance(model, str | os.PathLike):
        return load(model, device=None if needs_weights else "meta")
    if not isinstance(model, nn.Module):
        raise InputError(
            "The model comes first: the result of `ls.load`, a hub id, a folder or a "
            f"`transformers` model, and not a {type(model).__name__}."
        )
    weight = next(model.parameters(), torch.empty(0))
    dtype = weight.dtype if weight.dtype in DTYPES.values() else torch.float32
    return load(model, device=weight.device, dtype=dtype)


def stored_identity(folder: Path, origin: Origin) -> Identity:
    """What the checkpoint's model would have, found without holding its weights."""
    files = CheckpointFiles(folder)

    @cache
    def hashes(dtype: str) -> tuple[str, str]:
        with ExitStack() as stack:
            decoder, weights = _opened(files, None, stack)
            return weights.fingerprint(decoder, DTYPES[dtype]), decoder.config.digest()

    return Identity(origin, *hashes("float32"), lambda dtype: hashes(dtype)[0])


def _opened(
    files: CheckpointFiles, tokenizer: Tokenizer | None, stack: ExitStack
) -> tuple[Decoder, StoredWeights]:
    """A decoder with no weights yet, and those that are stored for it."""
    family, config = read_family(files.read_json("config.json"))
    weights = StoredWeights(files.name, files.weights(), family, stack)
    config = replace(config, tied=weights.settle_tying(config.tied))
    with torch.device("meta"):
        return Decoder(config, tokenizer, seed=None), weights


def _read(
    files: CheckpointFiles,
    tokenizer: Tokenizer | None,
    device: DeviceChoice,
    dtype: torch.dtype | None,
    origin: Origin | None = None,
) -> Decoder:
    first, unrounded = pick_devices(device)[0], None
    with ExitStack() as stack:
        if first.type == "meta" and not files.has_weights():
            with first:
                config = read_family(files.read_json("config.json"))[1]
                decoder = Decoder(config, tokenizer, seed=None)
        else:
            decoder, weights = _opened(files, tokenizer, stack)
            dtype = dtype or default_dtype(first, weights.main_dtype)
        origin = origin or files.origin()  # before the reading, in case the files change meanwhile
        decoder.to(dtype or torch.float32)
        if first.type != "meta":
            unrounded = weights.fill(decoder, layer_devices(decoder, device))
    decoder.group_experts()
    decoder.set_origin(origin, unrounded)
    return decoder.eval()


def default_dtype(device: torch.device, stored: torch.dtype) -> torch.dtype:
    if device.type != "cuda" or stored not in DTYPES.values():
        return torch.float32
    is_emulated = stored == torch.bfloat16 and torch.cuda.get_device_capability(device) < (8, 0)
    return torch.float32 if is_emulated else stored


def _copy_of(
    model: Any, tokenizer: Any, device: DeviceChoice, dtype: torch.dtype | None
) -> Decoder:
    """Through files, since `transformers` alone knows how its layout in memory maps to them."""
    if isinstance(model, Decoder):
        raise InputError("This model is loaded already. `model.to(...)` moves or converts it.")
    if not hasattr(model, "save_pretrained"):
        raise InputError(f"A {type(model).__name__} is not a `transformers` model.")
    if getattr(model, "peft_config", None):
        raise InputError(
            "This model has a PEFT adapter, which layerscope does not apply. Pass the result of "
            "its `merge_and_unload()`."
        )
    source = model.config.name_or_path
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        files = CheckpointFiles(folder)
        text_files = CheckpointFiles(source) if tokenizer is None and source else files
        origin = Origin(source or type(model).__name__, state="in memory")
        files.name = f"This {type(model).__name__}"  # for messages
        return _read(files, read_tokenizer(text_files), device, dtype, origin)
