"""Causal self-attention, with grouped queries, windows, QK-norm and soft caps as options."""

from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from einops import einsum, rearrange, repeat
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import devices
from .call import Call, Heads, Mask, visible_keys
from .config import Config
from .layers import Linear, multiply, norm_if, soft_cap, widened
from .positions import rotate

# cuDNN's is left out. It plans each new shape for 40 ms, and hardly two batches have one shape.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Attention(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.config, self.layer, self.window = config, layer, config.windows[layer]
        self.head_counts = [config.n_heads, config.n_kv_heads, config.n_kv_heads]
        self.qkv = Linear(config.width, sum(self.head_counts) * config.head_width, config.qkv_bias)
        self.out = Linear(config.n_heads * config.head_width, config.width, config.out_bias)
        self.q_norm, self.k_norm = (
            norm_if(
                config.qk_norm != "none",
                config,
                *([heads] if config.qk_norm == "all_heads" else []),
                config.head_width,
            )
            for heads in self.head_counts[:2]
        )
        self.scale = config.score_scale or config.head_width**-0.5
        if config.scale_scores_by_layer:
            self.scale /= layer + 1
        # Pythia and Qwen2 have huge key biases, which lift all of a query's scores alike. The
        # softmax ignores that, but rounding does not, so attention runs on keys less their bias.
        has_raw_scores = config.qk_norm == "none" and not config.score_cap
        self.centres_keys = config.qkv_bias and config.positions == "rotary" and has_raw_scores

    @property
    def output_weights(self) -> Float[Tensor, "head head_width width"]:
        return rearrange(
            self.out.weight, "width (head d) -> head d width", d=self.config.head_width
        )

    def forward(
        self, inputs: Float[Tensor, "_batch position width"], call: Call, n_queries: int
    ) -> Float[Tensor, "_batch query width"]:
        """Attend from the last `n_queries` positions."""
        config, layer = self.config, self.layer
        projected = call.each_token(self._project, inputs)
        q, k, v = projected.unflatten(-1, (-1, config.head_width)).split(self.head_counts, 2)
        q, k = self.q_norm(q), self.k_norm(k)
        if config.positions == "rotary":
            table = call.rotation(config.rotary_in(layer), config.head_width)
            q, k = rotate(q, table), rotate(k, table)
        q = call.visit("q", layer, q[:, -n_queries:])
        k, v = call.visit("k", layer, k), call.visit("v", layer, v)
        q, k, v = (heads.to(inputs.dtype) for heads in (q, self.centred(k), v))

        attend = partial(self._attend, call)
        if call.context:
            z = call.context.attend(layer, q, k, v, attend)
        else:
            z = attend(q, k, v, call.mask(self.window))
        z = call.visit("z", layer, z)

        if not call.watches("head_out", layer):
            return call.each_token(self.out, z.flatten(2))
        weights = self.output_weights.to(z.dtype)
        by_head = einsum(z, weights, "b q head d, head d width -> b q head width")
        output = call.visit("head_out", layer, by_head).sum(dim=2)
        return output if self.out.bias is None else output + self.out.bias

    def _project(self, inputs: Float[Tensor, "*token width"]) -> Float[Tensor, "*token qkv"]:
        if self.centres_keys and self.qkv.bias is not None and inputs.itemsize < 4:
            return multiply(inputs, self.qkv.weight).float() + self.qkv.bias
        projected: Tensor = self.qkv(inputs)
        return projected

    def _key_bias(self) -> Float[Tensor, "1 1 kv_head head_width"]:
        assert self.qkv.bias is not None
        by_head = self.qkv.bias.view(1, 1, -1, self.config.head_width)
        return torch.split(by_head, self.head_counts, dim=2)[1]

    def centred(self, k: Heads) -> Heads:
        return k - self._key_bias() if self.centres_keys else k

    def _attend(self, call: Call, q: Heads, k: Heads, v: Heads, mask: Mask | None) -> Heads:
        wants_pattern = call.watches("scores", self.layer) or call.watches("pattern", self.layer)
        is_fused = not (wants_pattern or self.config.score_cap)
        if mask is None:
            if is_fused and q.shape[1] == k.shape[1]:
                return _fused_attention(q, k, v, None, self.scale)
            positions = torch.arange(k.shape[1], device=k.device)[None]
            mask = visible_keys(positions, positions, None)
        mask = mask[:, -q.shape[1] :].to(q.device)
        if is_fused:
            return _fused_attention(q, k, v, mask, self.scale)
        pattern = self.pattern(q, k, mask, call).to(q.dtype)
        by_kv_head = pattern.unflatten(1, (self.config.n_kv_heads, -1))
        return einsum(by_kv_head, v, "b kv g q key, b key kv d -> b q kv g d").flatten(2, 3)

    def pattern(
        self, q: Heads, k: Heads, mask: Mask, call: Call | None = None
    ) -> Float[Tensor, "batch head query key"]:
        """Where the queries attend, among centred keys."""
        grouped = (widened(q) * self.scale).unflatten(2, (self.config.n_kv_heads, -1))

        def scores_of(keys: Heads) -> Float[Tensor, "batch head query _key"]:
            pairs = einsum(grouped, widened(keys), "b q kv g d, b key kv d -> b kv g q key")
            return pairs.flatten(1, 2)

        scores = soft_cap(scores_of(k), self.config.score_cap)
        if call and call.watches("scores", self.layer):
            if self.centres_keys:
                scores = scores + scores_of(self._key_bias())
            scores = call.visit("scores", self.layer, scores).clone()
        # Real scores can fall below any finite stand-in for minus infinity.
        hidden = ~mask[:, None]
        pattern = scores.masked_fill_(hidden, -torch.inf).softmax(dim=-1)
        if call and call.watches("pattern", self.layer):
            # An edited pattern must not open a view of later tokens or of padding.
            pattern = call.visit("pattern", self.layer, pattern).masked_fill(hidden, 0)
        return pattern


def _fused_attention(q: Heads, k: Heads, v: Heads, mask: Mask | None, scale: float) -> Heads:
    group = q.shape[2] // k.shape[2]
    if mask is not None and group > 1 and devices.is_accelerator(q.device):
        # The kernel that takes a mask knows no groups. Instead of copying keys and values for each
        # head, a group's heads stand as so many more queries.
        folded = rearrange(q, "b q (kv g) d -> b (q g) kv d", g=group)
        z = _fused_attention(folded, k, v, repeat(mask, "b q key -> b (q g) key", g=group), scale)
        return rearrange(z, "b (q g) kv d -> b q (kv g) d", g=group)
    with sdpa_kernel(_KERNELS) if q.is_cuda else nullcontext():
        return F.scaled_dot_product_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            attn_mask=None if mask is None else mask[:, None],
            is_causal=mask is None,
            scale=scale,
            enable_gqa=group > 1,
        ).transpose(1, 2)
