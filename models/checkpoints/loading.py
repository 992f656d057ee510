"""`load`: from a hub id or a folder to a decoder. Nothing is unpickled and no remote code runs."""

import os
from contextlib import ExitStack
from dataclasses import replace

import tokenizers
import torch

from ..config import DEFAULT_MODEL
from ..decoder import Decoder
from ..errors import InputError, check_choice
from ..tokenizer import Tokenizer
from .families import Family, read_family
from .files import CheckpointFiles, weights_stamp
from .weights import StoredWeights

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@torch.inference_mode(False)  # or torch would not count changes to the weights
def load(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype = "float32",
    revision: str | None = None,
) -> Decoder:
    """Load a checkpoint with its weights as they are, by default onto the best device present.

    `device="meta"` gives the architecture and the tokenizer alone, and downloads no weights.
    """
    dtype_name = str(dtype).removeprefix("torch.")
    check_choice("dtype", dtype_name, DTYPES)
    device = torch.device("meta") if str(device) == "meta" else pick_device(device)
    files = CheckpointFiles(model, revision)
    family, config = read_family(files.read_json("config.json"))
    tokenizer = read_tokenizer(files, family)
    with ExitStack() as stack:
        if device.type != "meta" or files.has_weights():
            weights = StoredWeights(files.weights(), family, stack)
            config = replace(config, tied=weights.settle_tying(config.tied))
        with torch.device("meta"):
            decoder = Decoder(config, tokenizer, seed=None).to(DTYPES[dtype_name])
        stamp = weights_stamp(files.folder)
        if device.type != "meta":
            weights.fill(decoder, files.name, device, DTYPES[dtype_name])
    decoder.set_origin(files.name, stamp)
    return decoder.eval()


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


def read_tokenizer(files: CheckpointFiles, family: Family) -> Tokenizer | None:
    whole, vocab, merges = (
        files.folder / n for n in ("tokenizer.json", "vocab.json", "merges.txt")
    )
    try:
        if whole.exists():
            backend = tokenizers.Tokenizer.from_file(str(whole))
        elif family.name == "GPT-2" and vocab.exists() and merges.exists():
            backend = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(vocab), str(merges)))
            backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
            backend.decoder = tokenizers.decoders.ByteLevel()
            backend.add_special_tokens(["<|endoftext|>"])
            for token, _ in sorted(
                files.read_json("added_tokens.json").items(), key=lambda t: t[1]
            ):
                backend.add_tokens([token])
        else:
            return None
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise InputError(f"The tokenizer of {files.name} cannot be read: {error}") from error

    def special_ids(role: str) -> list[int]:
        """The tokenizer's own word comes first: configs often keep their family's default id."""
        token = files.read_json("tokenizer_config.json").get(role)
        token = token.get("content") if isinstance(token, dict) else token
        ids = [backend.token_to_id(token)] if token else []
        for name in ("generation_config.json", "config.json"):
            stated = files.read_json(name).get(f"{role}_id")
            ids += stated if isinstance(stated, list) else [stated]
        if family.adds_bos:
            ids.append(backend.token_to_id("<|endoftext|>"))
        reserved = backend.get_added_tokens_decoder()
        return list(dict.fromkeys(each for each in ids if each in reserved))

    bos_id = next(iter(special_ids("bos_token")), None)
    return Tokenizer(backend, bos_id, special_ids("eos_token"), family.adds_bos)
