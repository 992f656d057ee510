"""The decoder: the one forward pass that recording, editing, sweeping and generating share."""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import cast

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from .attention import Attention
from .call import Call, Hook
from .config import Config
from .errors import InputError
from .ffn import FFN, MixtureOfExperts
from .layers import Norm, multiply, norm_if, soft_cap, widened, without_autocast
from .origin import Identity, Origin
from .positions import sinusoids
from .sites import Site
from .tokenizer import Tokenizer
from .watching import Weight, WeightWatch

INITIAL_STD = 0.02  # as GPT-2 has it

# The stream is float32 even where the weights have 16 bits, which would round small updates away.
# A hook may widen a batch of 1 to many edited copies, and the last layer may drop positions.
Residual = Float[Tensor, "_batch _position width"]


class Block(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        self.attention = Attention(config, layer)
        experts = config.experts_in(layer)
        self.ffn = (
            MixtureOfExperts(config, layer, experts)
            if experts
            else FFN(config, layer, config.ffn_width)
        )

        def norm_in(*blocks: str) -> Norm | nn.Identity:
            return norm_if(config.block in blocks, config, config.width)

        self.attn_norm = norm_in("pre", "sandwich", "parallel")
        self.ffn_norm = norm_in("pre", "sandwich", "parallel")
        self.attn_out_norm = norm_in("output", "sandwich")
        self.ffn_out_norm = norm_in("output", "sandwich")
        self.mid_norm = norm_in("post")
        self.post_norm = norm_in("post")

    @property
    def device(self) -> torch.device:
        return self.attention.out.weight.device

    def forward(self, residual: Residual, call: Call) -> Residual:
        layer = self.layer
        is_last = layer == self.config.n_layers - 1
        n_outputs = call.n_outputs if is_last and call.n_outputs else residual.shape[1]
        arithmetic = residual.dtype if call.in_float32 else self.attention.out.weight.dtype

        pre = call.visit("resid_pre", layer, residual.to(self.device))
        attn_out = self.attention(self.attn_norm(pre).to(arithmetic), call, n_outputs)
        attn_out = self._written("attn_out", self.attn_out_norm, attn_out, call)
        pre = pre[:, -n_outputs:]
        mid = call.visit("resid_mid", layer, self.mid_norm(self._add(pre, attn_out)))
        ffn_input = self.ffn_norm(pre if self.config.block == "parallel" else mid)
        mlp_out = self.ffn(ffn_input.to(arithmetic), call)
        mlp_out = self._written("mlp_out", self.ffn_out_norm, mlp_out, call)
        return call.visit("resid_post", layer, self.post_norm(self._add(mid, mlp_out)))

    def _written(self, site: str, norm: nn.Module, output: Residual, call: Call) -> Residual:
        if isinstance(norm, Norm) or call.watches(site, self.layer):
            return call.visit(site, self.layer, norm(widened(output)))
        return output  # adding it to the stream widens it at no cost

    def _add(self, stream: Residual, update: Residual) -> Residual:
        return stream + update if self.config.residual else widened(update)


class Decoder(nn.Module):
    """A decoder-only Transformer, with random weights drawn from `seed`.

    `seed=None` leaves the weights uninitialised, for a checkpoint to fill.
    """

    @torch.inference_mode(False)  # or no gradient could pass through the weights
    def __init__(
        self,
        config: Config,
        tokenizer: Tokenizer | None = None,
        *,
        seed: int | None = 0,
    ) -> None:
        super().__init__()
        self.config, self._tokenizer = config, tokenizer

        def table(rows: int) -> Weight:
            return Weight(torch.empty(rows, config.width))

        self.embedding = table(config.vocab_size)
        self.position_embedding = table(config.context) if config.positions == "learned" else None
        self.blocks = cast(
            Sequence[Block], nn.ModuleList(Block(config, n) for n in range(config.n_layers))
        )
        self.final_norm = norm_if(config.block != "post", config, config.width)
        self.untied_unembedding = None if config.tied else table(config.vocab_size)
        if seed is not None:
            self._initialise(int(seed))
        self.set_origin(Origin("untrained", state="in memory"))

    def set_origin(self, origin: Origin, unrounded: str | None = None) -> None:
        """Say where the present weights came from. If they were rounded on their way here,
        `unrounded` is their fingerprint as stored."""
        self._origin, self._watch = origin, WeightWatch(list(self.parameters()), unrounded)

    @property
    def origin(self) -> Origin:
        """Results of changed weights must not be filed under the checkpoint's name."""
        is_original = self._watch.is_original(list(self.parameters()))
        return (
            self._origin
            if is_original and not self.has_torch_hooks()
            else replace(self._origin, state="modified")
        )

    @property
    def name(self) -> str:
        return self.origin.name

    def identity(self) -> Identity:
        """What binds a stored result to this model. It goes by the weights as they are now."""
        weights = list(self.parameters())
        if any(weight.is_cpu for weight in weights):  # only these can be written to unseen
            self._watch.look_again(weights)
        return Identity(
            self.origin,
            self._watch.fingerprint(weights),
            self.config.digest(),
            lambda dtype: self._watch.fingerprint(weights, getattr(torch, dtype)),
            self.has_torch_hooks(),
        )

    def has_torch_hooks(self) -> bool:
        """torch's own hooks can change what the model computes, whatever its weights."""
        return any(each._forward_hooks or each._forward_pre_hooks for each in self.modules())

    def fingerprint(self) -> str:
        """A hash of the weights as stored, the same for every path, dtype and device."""
        return self.identity().fingerprint

    @torch.inference_mode(False)
    def untrained(self, seed: int = 0) -> "Decoder":
        """The same architecture and tokenizer with random weights, as a control."""
        control = Decoder(self.config, self._tokenizer, seed=int(seed))
        control.set_origin(replace(self._origin, random_seed=int(seed), files_stamp=""))
        control.to(self.dtype)
        for block, own in zip(control.blocks, self.blocks, strict=True):
            block.to(own.device)
        for module in (control.final_norm, control):
            module._apply(lambda weight: weight.to(self.device), recurse=False)
        return control.eval()

    @torch.inference_mode(False)
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Decoder":
        """`to`, `half` and the like all come here. Another dtype does not make another model."""
        is_alike = self.embedding.is_meta or fn(self.embedding.new_empty(0)).dtype == self.dtype
        with nullcontext() if is_alike else self._watch.converting(self):
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
            self.group_experts()
        return self

    def group_experts(self) -> None:
        for block in self.blocks:
            if isinstance(block.ffn, MixtureOfExperts):
                block.ffn.group()

    @property
    def device(self) -> torch.device:
        """That of the embeddings, where inputs, hooks and logits are."""
        return self.embedding.device

    @property
    def devices(self) -> list[torch.device]:
        return list(dict.fromkeys([self.device, *(block.device for block in self.blocks)]))

    @property
    def dtype(self) -> torch.dtype:
        return self.embedding.dtype

    @property
    def unembedding(self) -> Float[Tensor, "vocab width"]:
        return self.embedding if self.untied_unembedding is None else self.untied_unembedding

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise InputError(f"{self.name} has no tokenizer.json, so it takes only token ids.")
        return self._tokenizer

    def forward(
        self,
        ids: Int[Tensor, "batch position"],
        hook: Hook | None = None,
        sites: Collection[Site] | None = None,
    ) -> Float[Tensor, "batch position vocab"]:
        """Logits. `hook(site, tensor) -> tensor` sees the given sites, by default all."""
        self.check_ids(ids)
        call = self.plain_call([ids.shape[1]], hook, sites)
        return self.unembed(self.run_layers(self.embed(ids, call), call))

    def check_ids(self, ids: Int[Tensor, "batch position"]) -> None:
        config = self.config
        if not 0 < ids.shape[1] <= config.context:
            raise InputError(f"The model takes 1 to {config.context} tokens, not {ids.shape[1]}.")
        if ids.min() < 0 or ids.max() >= config.vocab_size:
            raise InputError(f"Token ids must lie in 0-{config.vocab_size - 1} for this model.")

    def plain_call(
        self,
        lengths: Sequence[int],
        hook: Hook | None = None,
        sites: Collection[Site] | None = None,
    ) -> Call:
        """A call for sequences padded on the right, where causal order already hides padding."""
        positions = torch.arange(max(lengths), device=self.device)[None]
        regimes = torch.tensor([[self.config.rotary.regime(n)] for n in lengths])
        return Call(positions, regimes, hook, sites)

    def embed(self, ids: Int[Tensor, "batch position"], call: Call) -> Residual:
        embedded = widened(F.embedding(ids.to(self.device), self.embedding))
        embedded = embedded * self.config.embed_scale
        if self.position_embedding is not None:
            embedded = embedded + F.embedding(call.positions, self.position_embedding)
        elif self.config.positions == "sinusoidal":
            embedded = embedded + sinusoids(call.positions, self.config.width)
        return call.visit("embed", 0, embedded)

    def run_layers(
        self, residual: Residual, call: Call, start: int = 0, stop: int | None = None
    ) -> Residual:
        for layer in range(start, self.config.n_layers if stop is None else stop):
            residual = self.blocks[layer](residual, call)
            call.totals.append((layer, residual.detach().sum(dtype=torch.float32).to(self.device)))
        if not call.defers_check:
            call.check_finite(self.dtype)
        return residual.to(self.device)

    def unembed(
        self, residual: Float[Tensor, "*batch width"], tokens: Int[Tensor, "vocab"] | None = None
    ) -> Float[Tensor, "*batch vocab"]:
        """Logits in float32 for the given tokens, by default for all."""
        logits = self.project(self.final_norm(widened(residual)), tokens)
        return soft_cap(logits, self.config.logit_cap)

    def project(
        self, vectors: Float[Tensor, "*batch width"], tokens: Int[Tensor, "vocab"] | None = None
    ) -> Float[Tensor, "*batch vocab"]:
        """The raw projection to the vocabulary, with no norm and no cap."""
        rows = self.unembedding if tokens is None else self.unembedding[tokens]
        with without_autocast(self.device):
            return multiply(widened(vectors), rows)

    @torch.no_grad()
    def _initialise(self, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        for module in self.modules():
            for name, parameter in module.named_parameters(recurse=False):
                if name == "bias":
                    parameter.zero_()
                elif isinstance(module, Norm):
                    parameter.fill_(0 if module.kind == "rms_plus_one" else 1)
                else:
                    parameter.normal_(std=INITIAL_STD, generator=generator)
