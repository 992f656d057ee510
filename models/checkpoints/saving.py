"""A decoder of any configuration as the files of a folder that `load` reads."""

import json
from dataclasses import asdict

import safetensors.torch

from ..decoder import Decoder
from .families import OWN_FORMAT, OWN_TYPE


def checkpoint_files(model: Decoder) -> dict[str, bytes]:
    """config.json comes last, so a folder that has it is whole."""
    config = {"model_type": OWN_TYPE, "format": OWN_FORMAT, "config": asdict(model.config)}
    return {
        "model.safetensors": safetensors.torch.save(model.state_dict()),
        "tokenizer.json": model.tokenizer.backend.to_str().encode(),
        "config.json": json.dumps(config, indent=2).encode(),
    }
