"""Translating the keys of config.json into the fields of `Config`."""

from collections.abc import Callable
from typing import Any

from layerscope.models.config import Experts, Rotary
from layerscope.models.errors import InputError, check_choice

from .rope import read_rotary

_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
    "linear": "identity",
}
# Each of these changes the computation when it is set.
_UNHONOURED = (
    "quantization_config",
    "add_cross_attention",
    "use_bidirectional_attention",
    "pruned_heads",
    "per_layer_config",
    "rope_interleaved",
    "clip_qkv",
)
_NO_BIASES = {"qkv_bias": False, "out_bias": False, "ffn_bias": False}


class Settings(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise InputError(f"config.json lacks {key!r}.")


def refuse_unhonoured(stored: Settings) -> None:
    unhonoured = [key for key in _UNHONOURED if stored.get(key)]
    if stored.get("is_causal") is False:
        unhonoured.append("is_causal")
    if unhonoured:
        raise InputError(f"config.json sets {unhonoured[0]!r}, which layerscope does not support.")


def _activation(name: str) -> str:
    check_choice("activation function", name, _ACTIVATIONS)
    return _ACTIVATIONS[name]


def gpt2(stored: Settings) -> dict[str, Any]:
    return {
        "vocab_size": stored["vocab_size"],
        "context": stored.get("max_position_embeddings") or stored["n_positions"],
        "width": stored.get("hidden_size") or stored["n_embd"],
        "n_layers": stored.get("num_hidden_layers") or stored["n_layer"],
        "n_heads": stored.get("num_attention_heads") or stored["n_head"],
        "ffn_width": stored.get("n_inner") or 0,
        "activation": _activation(stored["activation_function"]),
        "norm_eps": stored["layer_norm_epsilon"],
        "score_scale": None if stored["scale_attn_weights"] else 1.0,
        "scale_scores_by_layer": bool(stored.get("scale_attn_by_inverse_layer_idx")),
        "tied": stored["tie_word_embeddings"],
    }


def _rotary(stored: Settings, rope: dict[str, Any], theta: float, fraction: float = 1.0) -> Rotary:
    original = stored.get("original_max_position_embeddings")
    return read_rotary(rope, theta, fraction, stored["max_position_embeddings"], original)


def _rope_keys(stored: Settings) -> dict[str, Any]:
    return dict(stored.get("rope_scaling") or stored.get("rope_parameters") or {})


def _rotary_decoder(stored: Settings, rotary: Rotary) -> dict[str, Any]:
    context = stored["max_position_embeddings"]
    if rotary.scaling in ("dynamic", "yarn"):  # these exist to reach past the stated length
        context = max(context, int(rotary.original_context * rotary.factor))
    return {
        "vocab_size": stored["vocab_size"],
        "context": context,
        "width": stored["hidden_size"],
        "n_layers": stored["num_hidden_layers"],
        "n_heads": stored["num_attention_heads"],
        "ffn_width": stored["intermediate_size"],
        "positions": "rotary",
        "rotary": rotary,
        "activation": _activation(stored["hidden_act"]),
        "qkv_bias": bool(stored.get("attention_bias")),
        "out_bias": bool(stored.get("attention_bias")),
        "tied": bool(stored.get("tie_word_embeddings")),
    }


def _windows(stored: Settings, slides: Callable[[int], bool]) -> tuple[int | None, ...]:
    """`slides` says which layers have a window where `layer_types` does not."""
    sliding = list(map(slides, range(stored["num_hidden_layers"])))
    if kinds := stored.get("layer_types"):
        for kind in kinds:
            check_choice("layer type", kind, ("full_attention", "sliding_attention"))
        sliding = [kind == "sliding_attention" for kind in kinds]
    return tuple(stored.get("sliding_window") if each else None for each in sliding)


def neox(stored: Settings) -> dict[str, Any]:
    rotary = _rotary(stored, _rope_keys(stored), stored["rotary_emb_base"], stored["rotary_pct"])
    return _rotary_decoder(stored, rotary) | {
        "block": "parallel" if stored["use_parallel_residual"] else "pre",
        "norm_eps": stored["layer_norm_eps"],
    }


def llama(stored: Settings, rope: dict[str, Any] | None = None) -> dict[str, Any]:
    rope = _rope_keys(stored) if rope is None else rope
    rotary = _rotary(stored, rope, stored["rope_theta"], stored.get("partial_rotary_factor") or 1.0)
    if rotary.fraction != 1 and stored["model_type"] != "phi3":
        raise InputError("config.json sets 'partial_rotary_factor', which this family lacks.")
    return _rotary_decoder(stored, rotary) | {
        "n_kv_heads": stored.get("num_key_value_heads") or 0,
        "head_width": stored.get("head_dim") or 0,
        "norm": "rms",
        "norm_eps": stored["rms_norm_eps"],
        "gated": True,
        "ffn_bias": bool(stored.get("mlp_bias")),
    }


def mistral(stored: Settings) -> dict[str, Any]:
    return llama(stored) | _NO_BIASES | {"windows": _windows(stored, lambda _: True)}


def phi3(stored: Settings) -> dict[str, Any]:
    rope = _rope_keys(stored)
    if (rope.get("rope_type") or rope.get("type")) in ("su", "yarn"):
        rope["rope_type"] = "longrope"
    return llama(stored, rope) | _NO_BIASES | {"windows": _windows(stored, lambda _: True)}


def _qwen(stored: Settings, first_window: int) -> dict[str, Any]:
    windows = _windows(stored, lambda layer: layer >= first_window)
    return llama(stored) | {"windows": windows if stored.get("use_sliding_window") else ()}


def qwen2(stored: Settings) -> dict[str, Any]:
    return _qwen(stored, stored["max_window_layers"]) | _NO_BIASES | {"qkv_bias": True}


def qwen3(stored: Settings) -> dict[str, Any]:
    return _qwen(stored, stored["max_window_layers"]) | {"qk_norm": "each_head"}


def olmo2(stored: Settings) -> dict[str, Any]:
    return llama(stored) | {"block": "output", "qk_norm": "all_heads"}


def _gemma(stored: Settings, rope: dict[str, Any], full_every: int) -> dict[str, Any]:
    return llama(Settings(stored | {"hidden_act": stored["hidden_activation"]}), rope) | {
        "block": "sandwich",
        "norm": "rms_plus_one",
        "windows": _windows(stored, lambda layer: (layer + 1) % full_every > 0),
        "embed_scale": stored["hidden_size"] ** 0.5,
        "score_scale": stored["query_pre_attn_scalar"] ** -0.5,
        "logit_cap": stored.get("final_logit_softcapping"),
    }


def gemma2(stored: Settings) -> dict[str, Any]:
    return _gemma(stored, _rope_keys(stored), 2) | {"score_cap": stored["attn_logit_softcapping"]}


def gemma3(stored: Settings) -> dict[str, Any]:
    """`attn_logit_softcapping` is stored, but the reference implementation never applies it."""
    by_kind = stored.get("rope_parameters") or {}
    if by_kind.keys() - {"full_attention", "sliding_attention"}:
        raise InputError("config.json should nest 'rope_parameters' by the kind of attention.")
    full = (by_kind.get("full_attention") or {}) | (stored.get("rope_scaling") or {})
    local = _rotary(stored, by_kind.get("sliding_attention") or {}, stored["rope_local_base_freq"])
    fields = _gemma(stored, full, stored["sliding_window_pattern"])
    return fields | {"qk_norm": "each_head", "window_rotary": local}


def mixtral(stored: Settings) -> dict[str, Any]:
    count = stored.get("num_experts") or stored["num_local_experts"]
    experts = Experts(count, stored["num_experts_per_tok"], stored["intermediate_size"])
    return mistral(stored) | {"experts": experts}


def qwen3_moe(stored: Settings) -> dict[str, Any]:
    dense = tuple(
        layer
        for layer in range(stored["num_hidden_layers"])
        if layer in (stored.get("mlp_only_layers") or ())
        or (layer + 1) % stored["decoder_sparse_step"]
    )
    experts = Experts(
        count=stored.get("num_local_experts") or stored["num_experts"],
        active=stored["num_experts_per_tok"],
        width=stored["moe_intermediate_size"],
        renormalise=bool(stored.get("norm_topk_prob")),
        dense_layers=dense,
    )
    return _qwen(stored, 0) | {"qk_norm": "each_head", "experts": experts}
