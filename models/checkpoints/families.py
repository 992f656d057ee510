"""Checkpoint families as data: what their config keys mean and what their weights are called."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..config import Config
from ..errors import InputError
from . import settings
from .settings import Settings


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    defaults: Mapping[str, Any]  # for keys that config.json leaves out
    configure: Callable[[Settings], dict[str, Any]]  # config.json to the fields of `Config`
    # Our module's name to the stored one's; several stored names are stacked by rows.
    names: Mapping[str, str]
    prefix: str = r"model\."  # a pattern that stored names may start with
    unused: str = ""  # a pattern for stored weights that are no part of the text decoder
    transposed: bool = False  # the blocks' matrices are stored as [in, out]
    qkv_by_head: bool = False  # q, k and v rows alternate head by head
    adds_bos: bool | None = None  # None follows the tokenizer


def _blocks(stored_block: str, **modules: str) -> dict[str, str]:
    """Name the modules of every block. In a keyword, `__` stands for a dot."""
    return {
        "blocks.{}." + ours.replace("__", "."): " ".join(
            f"{stored_block}.{{0}}.{part}" for part in stored.split()
        )
        for ours, stored in modules.items()
    }


_GPT2 = Family(
    name="GPT-2",
    defaults={
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "tie_word_embeddings": True,
    },
    configure=settings.gpt2,
    names={"embedding": "wte.weight", "position_embedding": "wpe.weight", "final_norm": "ln_f"}
    | _blocks(
        "h",
        attn_norm="ln_1",
        attention__qkv="attn.c_attn",
        attention__out="attn.c_proj",
        ffn_norm="ln_2",
        ffn__up="mlp.c_fc",
        ffn__down="mlp.c_proj",
    ),
    prefix=r"transformer\.",
    transposed=True,
    adds_bos=True,
)

FAMILIES = {"gpt2": _GPT2}


def read_family(stored: dict[str, Any]) -> tuple[Family, Config]:
    """Interpret config.json, or refuse it by the name of what we cannot honour."""
    kind = stored.get("model_type")
    if kind not in FAMILIES:
        raise InputError(f"Model type {kind!r} is not supported. These are: {', '.join(FAMILIES)}.")
    family = FAMILIES[kind]
    values = Settings({**family.defaults, **stored})
    settings.refuse_unhonoured(values)
    try:
        return family, Config(**family.configure(values))
    except (TypeError, ZeroDivisionError) as error:
        raise InputError(f"config.json holds a value of the wrong kind: {error}") from error
