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
from .tokenizer_files import read_tokenizer
from .weights import StoredWeights

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
AnyModel = nn.Module | str | os.PathLike[str]  # ours, one of `transformers`, a hub id or a folder


@torch.inference_mode(False)
def load(
    model: AnyModel = DEFAULT_MODEL,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype = "float32",
    revision: str | None = None,
    tokenizer: Any = None,
) -> Decoder:
    """Load a checkpoint with its weights as they are, by default onto the best device present.

    `device="meta"` gives the architecture and the tokenizer alone, and downloads no weights. A
    `transformers` model is copied, with its `tokenizer` or else that of its source.
    """
    dtype_name = str(dtype).removeprefix("torch.")
    check_choice("dtype", dtype_name, DTYPES)
    device = torch.device("meta") if str(device) == "meta" else pick_device(device)
    is_in_memory = isinstance(model, nn.Module)
    check_pairing("`tokenizer`", tokenizer is not None, "a `transformers` model", is_in_memory)
    check_pairing("A revision", revision, "a hub id", not is_in_memory)
    if isinstance(model, nn.Module):
        return _copy_of(model, tokenizer, device, DTYPES[dtype_name])
    files = CheckpointFiles(model, revision)
    return _read(files, read_tokenizer(files), device, DTYPES[dtype_name])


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
    device: torch.device,
    dtype: torch.dtype,
    origin: Origin | None = None,
) -> Decoder:
    with ExitStack() as stack:
        if device.type == "meta" and not files.has_weights():
            with device:
                config = read_family(files.read_json("config.json"))[1]
                decoder = Decoder(config, tokenizer, seed=None)
        else:
            decoder, weights = _opened(files, tokenizer, stack)
        origin = origin or files.origin()  # before the reading, in case the files change meanwhile
        decoder.to(dtype)
        unrounded = None if device.type == "meta" else weights.fill(decoder, device, dtype)
    decoder.set_origin(origin, unrounded)
    return decoder.eval()


def _copy_of(model: Any, tokenizer: Any, device: torch.device, dtype: torch.dtype) -> Decoder:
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


def pick_device(device: str | torch.device | None) -> torch.device:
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
