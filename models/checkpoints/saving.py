"""A decoder of any configuration as the files of a folder that `load` reads."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import safetensors.torch

from layerscope.models.decoder import Decoder

from .families import OWN_FORMAT, OWN_TYPE


def checkpoint_writers(model: Decoder) -> dict[str, Callable[[Path], object]]:
    """For each file, a function that writes it. With config.json, the last, a folder is whole."""
    config = {"model_type": OWN_TYPE, "format": OWN_FORMAT, "config": asdict(model.config)}
    return {
        "model.safetensors": lambda path: safetensors.torch.save_file(model.state_dict(), path),
        "tokenizer.json": lambda path: path.write_bytes(model.tokenizer.backend.to_str().encode()),
        "config.json": lambda path: path.write_text(json.dumps(config, indent=2)),
    }
