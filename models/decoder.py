"""The decoder: the one forward pass that recording, editing, sweeping and generating share."""

import hashlib
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from .attention import Attention
from .call import Call, Hook
from .config import MODIFIED, UNTRAINED, Config
from .errors import InputError
from .ffn import FFN, MixtureOfExperts
from .layers import Norm, norm_if, soft_cap
from .positions import sinusoids
from .products import linear
from .sites import Site
from .tokenizer import Tokenizer

INITIAL_STD = 0.02  # as GPT-2 has it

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

    def forward(self, residual: Residual, call: Call) -> Residual:
        layer = self.layer
        is_last = layer == self.config.n_layers - 1
        n_outputs = call.n_outputs if is_last and call.n_outputs else residual.shape[1]

        pre = call.visit("resid_pre", layer, residual)
        attn_out = self.attention(self.attn_norm(pre), call, n_outputs)
        attn_out = call.visit("attn_out", layer, self.attn_out_norm(attn_out))
        pre = pre[:, -n_outputs:]
        mid = call.visit("resid_mid", layer, self.mid_norm(self._add(pre, attn_out)))
        mlp_out = self.ffn(self.ffn_norm(pre if self.config.block == "parallel" else mid), call)
        mlp_out = call.visit("mlp_out", layer, self.ffn_out_norm(mlp_out))
        return call.visit("resid_post", layer, self.post_norm(self._add(mid, mlp_out)))

    def _add(self, stream: Residual, update: Residual) -> Residual:
        return stream + update if self.config.residual else update


class Decoder(nn.Module):
    """A decoder-only Transformer, with random weights drawn from `seed`.

    `seed=None` leaves the weights uninitialised, for a checkpoint to fill.
    """

    def __init__(
        self,
        config: Config,
        tokenizer: Tokenizer | None = None,
        *,
        seed: int | None = 0,
    ) -> None:
        super().__init__()
        self.config, self._tokenizer = config, tokenizer

        def table(rows: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(rows, config.width))

        self.embedding = table(config.vocab_size)
        self.position_embedding = table(config.context) if config.positions == "learned" else None
        self.blocks = cast(
            Sequence[Block], nn.ModuleList(Block(config, n) for n in range(config.n_layers))
        )
        self.final_norm = norm_if(config.block != "post", config, config.width)
        self.untied_unembedding = None if config.tied else table(config.vocab_size)
        if seed is not None:
            self._initialise(seed)
        self.set_origin("untrained")

    def set_origin(self, name: str, weights_stamp: Sequence[int] = ()) -> None:
        """Say where the present weights came from."""
        self._name, self.weights_stamp = name, list(weights_stamp)
        self._original_versions = self.weight_versions()
        self._original_sums = self._row_sums()

    def untrained(self, seed: int = 0) -> "Decoder":
        """The same architecture and tokenizer with random weights, as a control."""
        control = Decoder(self.config, self._tokenizer, seed=seed).to(self.device, self.dtype)
        control.set_origin(f"{self._name}{UNTRAINED}{seed})")
        return control.eval()

    def weight_versions(self) -> list[int]:
        """torch counts each tensor's in-place changes."""
        return [weight._version for weight in self.parameters()]

    @property
    def name(self) -> str:
        """Results of changed weights must not be filed under the checkpoint's name."""
        return self._name + MODIFIED * (self.weight_versions() != self._original_versions)

    @property
    def device(self) -> torch.device:
        return self.embedding.device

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
        regimes = positions.new_tensor([[self.config.rotary.regime(n)] for n in lengths])
        return Call(positions, regimes, hook, sites)

    def embed(self, ids: Int[Tensor, "batch position"], call: Call) -> Residual:
        embedded = F.embedding(ids.to(self.device), self.embedding)
        # Gemma's scale is rounded to the weights' type before it multiplies.
        embedded = embedded * embedded.new_tensor(self.config.embed_scale)
        if self.position_embedding is not None:
            embedded = embedded + F.embedding(call.positions, self.position_embedding)
        elif self.config.positions == "sinusoidal":
            embedded = embedded + sinusoids(call.positions, self.config.width).to(self.dtype)
        return call.visit("embed", 0, embedded)

    def run_layers(
        self, residual: Residual, call: Call, start: int = 0, stop: int | None = None
    ) -> Residual:
        totals = {}
        for layer in range(start, self.config.n_layers if stop is None else stop):
            residual = self.blocks[layer](residual, call)
            totals[layer] = residual.detach().sum(dtype=torch.float32)
        # Checked after the loop, so that a GPU is not made to wait at every layer.
        for layer, total in totals.items():
            if not total.isfinite():
                raise InputError(
                    f"Layer {layer} produced an infinite or NaN value in {self.dtype}. The cause "
                    "is an edit, a damaged weight, or an overflow that float32 would avoid."
                )
        return residual

    def unembed(
        self, residual: Float[Tensor, "*batch width"], tokens: Int[Tensor, "vocab"] | None = None
    ) -> Float[Tensor, "*batch vocab"]:
        """Logits for the given tokens, by default for all."""
        rows = self.unembedding if tokens is None else self.unembedding[tokens]
        return soft_cap(linear(self.final_norm(residual), rows), self.config.logit_cap)

    def identity(self) -> dict[str, str]:
        """What binds a stored result to this model. Unlike `name`, it sees writes to `.data`."""
        is_written = any(
            (now.device, now.dtype) == (then.device, then.dtype) and not torch.equal(now, then)
            for now, then in zip(self._row_sums(), self._original_sums, strict=False)
        )
        return {
            "model": self._name + MODIFIED if is_written else self.name,
            "fingerprint": self.fingerprint(),
            "architecture": self.config.digest(),
        }

    def _row_sums(self) -> list[Tensor]:
        held = (weight.detach() for weight in self.parameters() if not weight.is_meta)
        return [weight.reshape(len(weight), -1).sum(dim=1) for weight in held]

    def fingerprint(self) -> str:
        """A hash of every weight as it is now."""

        def digest(weight: Tensor) -> bytes:
            stored = weight.detach().cpu().contiguous().view(torch.uint8)
            return hashlib.sha256(stored.numpy().data).digest()

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return hashlib.sha256(b"".join(pool.map(digest, self.parameters()))).hexdigest()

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
