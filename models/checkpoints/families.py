"""Checkpoint families as data: what their config keys mean and what their weights are called."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from layerscope.models.config import Config
from layerscope.models.errors import InputError

from . import settings
from .settings import Settings


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    defaults: Mapping[str, Any]  # for keys that config.json leaves out
    configure: Callable[[Settings], dict[str, Any]]  # config.json to the fields of `Config`
    # Our module's name to the stored one's; several stored names are stacked by rows.
    names: Mapping[str, str]  # empty where the checkpoint has our own names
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

_NEOX = Family(
    name="GPT-NeoX",
    defaults={
        "max_position_embeddings": 2048,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-5,
        "rotary_emb_base": 10_000.0,
        "rotary_pct": 0.25,
        "use_parallel_residual": True,
        "attention_bias": True,
    },
    configure=settings.neox,
    names={"embedding": "embed_in.weight", "final_norm": "final_layer_norm"}
    | _blocks(
        "layers",
        attn_norm="input_layernorm",
        attention__qkv="attention.query_key_value",
        attention__out="attention.dense",
        ffn_norm="post_attention_layernorm",
        ffn__up="mlp.dense_h_to_4h",
        ffn__down="mlp.dense_4h_to_h",
    ),
    prefix=r"gpt_neox\.",
    qkv_by_head=True,
    adds_bos=False,
)

_LLAMA = Family(
    name="Llama",
    defaults={
        "max_position_embeddings": 2048,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
    },
    configure=settings.llama,
    names={"embedding": "embed_tokens.weight", "final_norm": "norm"}
    | _blocks(
        "layers",
        attn_norm="input_layernorm",
        attention__qkv="self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        attention__q_norm="self_attn.q_norm",
        attention__k_norm="self_attn.k_norm",
        attention__out="self_attn.o_proj",
        ffn_norm="post_attention_layernorm",
        ffn__up="mlp.gate_proj mlp.up_proj",
        ffn__down="mlp.down_proj",
    ),
)


def _like(
    base: Family,
    name: str,
    configure: Callable[[Settings], dict[str, Any]],
    names: Mapping[str, str] | None = None,
    **defaults: object,
) -> Family:
    """A family that differs from `base` in some weights' names and some defaults."""
    names = {**base.names, **_blocks("layers", **names or {})}
    return replace(
        base, name=name, configure=configure, names=names, defaults={**base.defaults, **defaults}
    )


def _experts(ffn: str, gate: str, up: str, down: str) -> dict[str, str]:
    expert = f"{ffn}.experts.{{1}}"
    return {
        "ffn.router": f"{ffn}.gate",
        "ffn.experts.{}.up": f"{expert}.{gate} {expert}.{up}",
        "ffn.experts.{}.down": f"{expert}.{down}",
    }


_OUTPUT_NORMS = {
    "attn_out_norm": "post_attention_layernorm",
    "ffn_out_norm": "post_feedforward_layernorm",
}
_MISTRAL = _like(
    _LLAMA,
    "Mistral",
    settings.mistral,
    max_position_embeddings=131072,
    num_key_value_heads=8,
    sliding_window=4096,
)
_QWEN2 = _like(
    _LLAMA,
    "Qwen2",
    settings.qwen2,
    max_position_embeddings=32768,
    num_key_value_heads=32,
    sliding_window=4096,
    max_window_layers=28,
)
_GEMMA2 = _like(
    _LLAMA,
    "Gemma 2",
    settings.gemma2,
    _OUTPUT_NORMS | {"ffn_norm": "pre_feedforward_layernorm"},
    max_position_embeddings=8192,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=256,
    hidden_activation="gelu_pytorch_tanh",
    query_pre_attn_scalar=256,
    sliding_window=4096,
    attn_logit_softcapping=50.0,
    final_logit_softcapping=30.0,
    tie_word_embeddings=True,
)
_GEMMA3 = _like(
    _GEMMA2,
    "Gemma 3",
    settings.gemma3,
    vocab_size=262208,
    max_position_embeddings=131072,
    sliding_window_pattern=6,
    rope_theta=1e6,
    rope_local_base_freq=1e4,
    final_logit_softcapping=None,
)

FAMILIES = {
    "gpt2": _GPT2,
    "gpt_neox": _NEOX,
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "qwen2": _QWEN2,
    "qwen3": _like(_QWEN2, "Qwen3", settings.qwen3, head_dim=128),
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3,
    # The text decoder of a multimodal checkpoint.
    "gemma3": replace(
        _GEMMA3,
        prefix=r"language_model\.(model\.)?|model\.language_model\.",
        unused=r"vision_tower\.|multi_modal_projector\.",
    ),
    "phi3": _like(
        _LLAMA,
        "Phi-3",
        settings.phi3,
        {"attention.qkv": "self_attn.qkv_proj", "ffn.up": "mlp.gate_up_proj"},
        max_position_embeddings=4096,
        original_max_position_embeddings=4096,
        rms_norm_eps=1e-5,
    ),
    "olmo2": _like(_LLAMA, "OLMo 2", settings.olmo2, _OUTPUT_NORMS, rms_norm_eps=1e-5),
    "mixtral": _like(
        _MISTRAL,
        "Mixtral",
        settings.mixtral,
        _experts("block_sparse_moe", gate="w1", up="w3", down="w2"),
        rope_theta=1e6,
        rms_norm_eps=1e-5,
        sliding_window=None,
        num_local_experts=8,
        num_experts_per_tok=2,
    ),
    "qwen3_moe": _like(
        _QWEN2,
        "Qwen3-MoE",
        settings.qwen3_moe,
        _experts("mlp", gate="gate_proj", up="up_proj", down="down_proj"),
        num_key_value_heads=4,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        decoder_sparse_step=1,
    ),
}


# What `layerscope train` writes.
OWN_TYPE, OWN_FORMAT = "layerscope", 1
_OWN = Family(name=OWN_TYPE, defaults={}, configure=dict, names={}, prefix="", adds_bos=True)


def read_family(stored: dict[str, Any]) -> tuple[Family, Config]:
    """Interpret config.json, or refuse it by the name of what we cannot honour."""
    kind = stored.get("model_type")
    if kind == OWN_TYPE:
        if stored.get("format") != OWN_FORMAT:
            raise InputError("This model was saved by a newer layerscope.")
        return _OWN, Config.from_json(Settings(stored)["config"])
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise InputError(f"Model type {kind!r} is not supported. These are: {', '.join(FAMILIES)}.")
    if kind == "gemma3":
        # The multimodal model applies no final cap, whatever its text settings say.
        stored = {**stored, **(stored.get("text_config") or {}), "final_logit_softcapping": None}
    family = FAMILIES[kind]
    values = Settings({**family.defaults, **stored})
    settings.refuse_unhonoured(values)
    try:
        return family, Config(**family.configure(values))
    except (AttributeError, TypeError, ZeroDivisionError) as error:
        raise InputError(f"config.json holds a value of the wrong kind: {error}") from error
