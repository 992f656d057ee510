"""Translating the keys of config.json into the fields of `Config`."""

from typing import Any

from ..errors import InputError, check_choice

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
)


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
