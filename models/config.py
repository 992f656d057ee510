"""The design space of the decoder. A checkpoint family is one way of filling in `Config`."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from .errors import InputError, check_choice, check_range

DEFAULT_MODEL = "openai-community/gpt2"

# `off` silences every neuron, which leaves a model of attention alone.
Activation = Literal["relu", "gelu", "gelu_tanh", "silu", "identity", "off"]


def _check_literals(settings: object) -> None:
    for name, hint in get_type_hints(type(settings)).items():
        if get_origin(hint) is Literal:
            check_choice(name, getattr(settings, name), get_args(hint))


@dataclass(frozen=True)
class Rotary:
    """Rotary positions, and how they are stretched past the context that they were trained on."""

    theta: float = 10_000.0
    fraction: float = 1.0  # the leading share of each head that rotates
    scaling: Literal["default", "linear", "dynamic", "yarn", "longrope", "llama3"] = "default"
    factor: float = 1.0
    original_context: int = 0
    amplitude: float = 1.0  # multiplies cos and sin
    # llama3 and yarn: a frequency that turns fewer times than the first number over the original
    # context is slowed by `factor`; one that turns more often than the second is left alone.
    turns: tuple[float, float] = (1.0, 32.0)
    round_band: bool = True  # yarn: widen that band to whole dimensions
    short_factors: tuple[float, ...] = ()  # longrope: a divisor for each frequency
    long_factors: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        _check_literals(self)

    def regime(self, length: int) -> int:
        """Sequences whose lengths have the same regime rotate alike, so they can share keys."""
        if length <= self.original_context:
            return 0
        return {"dynamic": length, "longrope": self.original_context + 1}.get(self.scaling, 0)


@dataclass(frozen=True)
class Experts:
    """A mixture-of-experts FFN, in every layer but `dense_layers`."""

    count: int
    active: int
    width: int
    renormalise: bool = True  # the chosen experts' weights sum to 1
    dense_layers: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Config:
    """A decoder's architecture. The defaults describe a GPT-2."""

    vocab_size: int
    context: int
    width: int
    n_layers: int
    n_heads: int
    n_kv_heads: int = 0  # 0: as many as query heads
    head_width: int = 0  # 0: width / n_heads
    ffn_width: int = 0  # 0: 4 * width

    positions: Literal["learned", "sinusoidal", "rotary", "none"] = "learned"
    rotary: Rotary = field(default_factory=Rotary)
    window_rotary: Rotary | None = None  # for layers with a window, where it differs

    # Where the norms stand: before each sublayer (pre), after each residual addition (post), on
    # each sublayer's output (output), on its input and output (sandwich), or before two
    # sublayers that read the same residual (parallel).
    block: Literal["pre", "post", "output", "sandwich", "parallel"] = "pre"
    residual: bool = True  # False: each sublayer's output replaces the stream
    norm: Literal["layer", "rms", "rms_plus_one", "none"] = "layer"
    norm_eps: float = 1e-5

    activation: Activation = "gelu_tanh"
    gated: bool = False
    experts: Experts | None = None

    windows: tuple[int | None, ...] = ()  # per layer: keys in view, the token's own included
    qk_norm: Literal["none", "each_head", "all_heads"] = "none"
    score_scale: float | None = None  # None: 1 / sqrt(head_width)
    scale_scores_by_layer: bool = False
    score_cap: float | None = None
    logit_cap: float | None = None

    qkv_bias: bool = True
    out_bias: bool = True
    ffn_bias: bool = True
    embed_scale: float = 1.0
    tied: bool = True

    def __post_init__(self) -> None:
        _check_literals(self)
        for size in ("vocab_size", "context", "width", "n_layers", "n_heads"):
            check_range(size, getattr(self, size), 1)
        derived = {
            "n_kv_heads": self.n_heads,
            "head_width": self.width // self.n_heads,
            "ffn_width": 4 * self.width,
            "windows": (None,) * self.n_layers,
        }
        for name, default in derived.items():
            object.__setattr__(self, name, getattr(self, name) or default)
        for size in ("n_kv_heads", "head_width", "ffn_width"):
            check_range(size, getattr(self, size), 1)
        if self.experts:
            check_range("The number of active experts", self.experts.active, 1, self.experts.count)
        if self.n_heads % self.n_kv_heads:
            raise InputError(f"{self.n_heads} heads cannot share {self.n_kv_heads} KV heads.")
        if len(self.windows) != self.n_layers:
            raise InputError(f"{len(self.windows)} windows given for {self.n_layers} layers.")

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Config":
        """The inverse of `asdict`, after JSON has turned its tuples into lists."""
        parts = {"rotary": Rotary, "window_rotary": Rotary, "experts": Experts}
        groups: list[tuple[Any, object]] = [
            (kind, values.get(name)) for name, kind in parts.items()
        ]
        for kind, given in [(cls, values), *groups]:  # msgspec would pass over a misspelt name
            for name in given if isinstance(given, Mapping) else ():
                check_choice("setting", name, [each.name for each in fields(kind)])
        try:
            return msgspec.convert(values, cls)
        except msgspec.ValidationError as error:
            raise InputError(f"The architecture's settings do not fit: {error}") from error

    def digest(self) -> str:
        """A hash of the settings that are not defaults, so that a new field changes none."""

        def chosen(part: Any) -> object:
            if not is_dataclass(part):
                return part
            values = ((each, getattr(part, each.name)) for each in fields(part))
            return {each.name: chosen(value) for each, value in values if value != each.default}

        return hashlib.sha256(json.dumps(chosen(self), sort_keys=True).encode()).hexdigest()

    @property
    def n_cached_per_token(self) -> int:
        """The numbers in a token's keys and values, over all layers."""
        return 2 * self.n_layers * self.n_kv_heads * self.head_width

    def experts_in(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer not in self.experts.dense_layers else None

    def neuron_shape(self, layer: int) -> tuple[int, ...]:
        experts = self.experts_in(layer)
        return (experts.count, experts.width) if experts else (self.ffn_width,)

    def rotary_in(self, layer: int) -> Rotary:
        return (self.windows[layer] and self.window_rotary) or self.rotary
