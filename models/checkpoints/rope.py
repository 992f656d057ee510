"""Reading rotary settings, in the old spelling and the new."""

import math
from collections.abc import Mapping
from typing import Any

from layerscope.models.config import Rotary
from layerscope.models.errors import InputError, check_choice

_SHARED_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
_SCALED_KEYS = {"factor", "original_max_position_embeddings"}
_KEYS = {
    "default": _SCALED_KEYS,
    "linear": _SCALED_KEYS,
    "dynamic": _SCALED_KEYS,
    "llama3": _SCALED_KEYS | {"low_freq_factor", "high_freq_factor"},
    "longrope": _SCALED_KEYS | {"short_factor", "long_factor", "attention_factor"},
    "yarn": _SCALED_KEYS
    | {"beta_fast", "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim"}
    | {"finetuned", "attn_factor"},  # some checkpoints carry these, and `transformers` ignores them
}


def read_rotary(
    given: Mapping[str, Any], theta: float, fraction: float, context: int, original: int | None
) -> Rotary:
    """`given` outranks `theta` and `fraction`, and `original` outranks its original context."""
    rope = {key: value for key, value in given.items() if value is not None}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    check_choice("rope type", kind, _KEYS)
    if unknown := rope.keys() - _SHARED_KEYS - _KEYS[kind]:
        raise InputError(f"config.json sets {min(unknown)!r} for rope, which is not supported.")
    original = original or rope.get("original_max_position_embeddings") or context
    fields: dict[str, Any] = {
        "scaling": kind,
        "theta": rope.get("rope_theta", theta),
        "fraction": rope.get("partial_rotary_factor", fraction),
    }
    if kind == "default":
        return Rotary(**fields)
    try:
        factor = (
            rope.get("factor", context / original)
            if kind in ("yarn", "longrope")
            else rope["factor"]
        )
        fields |= {"factor": factor, "original_context": context if kind == "dynamic" else original}
        if kind == "llama3":
            fields["turns"] = (rope["low_freq_factor"], rope["high_freq_factor"])
        elif kind == "longrope":
            fields["short_factors"] = tuple(rope["short_factor"])
            fields["long_factors"] = tuple(rope["long_factor"])
            amplitude = math.sqrt(1 + math.log(max(factor, 1), original))
            fields["amplitude"] = rope.get("attention_factor", amplitude)
        elif kind == "yarn":
            fields["turns"] = (rope.get("beta_slow") or 1, rope.get("beta_fast") or 32)
            fields["round_band"] = rope.get("truncate", True)
            scales = rope.get("mscale", 0), rope.get("mscale_all_dim", 0)
            over, under = (
                1 + 0.1 * s * math.log(max(factor, 1)) for s in (scales if all(scales) else (1, 0))
            )
            fields["amplitude"] = rope.get("attention_factor", over / under)
    except KeyError as error:
        raise InputError(f"config.json lacks {error} for its {kind} rope.") from None
    return Rotary(**fields)
