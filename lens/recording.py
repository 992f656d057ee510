"""`run`: one batch through the model, with edits, keeping the activations that were asked for."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from numbers import Integral
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from layerscope.data.prompts import Prompts, Sequences, encode_prompts, pad
from layerscope.models.call import Activations
from layerscope.models.config import Config
from layerscope.models.decoder import Decoder, Residual
from layerscope.models.errors import InputError, check_range
from layerscope.models.sites import AXES, Site, SiteSpec, find_sites, n_features
from layerscope.models.watching import write_marks

from .components import Layers, find_layers
from .editing import Editor
from .edits import Edits
from .entry import takes_any_model

MAX_RUN_GB = 16
MAX_TABLE_ROWS = 10_000_000
_MOSTLY_REAL = 0.8  # in a batch with more padding, the products skip it
_MOST_LOGITS_SAVED_UNREAD = 2**24
_LOGIT_ROWS = 512  # the loss unembeds this many tokens at a time
SiteSpecs = SiteSpec | Iterable[SiteSpec]


def choose_sites(config: Config, specs: SiteSpecs, layers: Layers = None) -> list[Site]:
    """`layers` narrows the sites that are given by name alone."""
    chosen = find_layers(config, layers)
    is_pair = isinstance(specs, tuple) and len(specs) == 2 and isinstance(specs[1], Integral)
    listed: list[SiteSpec] = [specs] if isinstance(specs, str) or is_pair else list(specs)  # type: ignore[list-item, arg-type]
    sites = [
        site
        for spec in listed
        for site in find_sites(config, spec)
        if site.layer in chosen or spec == "embed" or not isinstance(spec, str)
    ]
    return list(dict.fromkeys(sites))


class Records:
    """Activations by site. `torch.save` keeps them without the model."""

    config: Config
    records: dict[Site, Activations]

    def __getstate__(self) -> dict[str, Any]:
        """Only tensors and plain values, which `torch.load` reads without unpickling code."""
        records = {tuple(site): record.detach() for site, record in self.records.items()}
        return {"config": asdict(self.config), "records": records}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.config = Config.from_json(state["config"])
        self.records = {Site(*site): record for site, record in state["records"].items()}

    def __getitem__(self, spec: SiteSpec) -> Activations:
        """`run["neurons", 5]` is one layer's record; `run["neurons"]` stacks the recorded ones."""
        found = [self.records[s] for s in find_sites(self.config, spec) if s in self.records]
        if not found:
            raise InputError(f"{spec!r} was not recorded. Name it in `record=`.")
        if spec == "embed" or not isinstance(spec, str):
            return found[0]
        if len({record.shape for record in found}) > 1:
            raise InputError(f"{spec!r} differs in shape between layers. Name a layer.")
        return torch.stack(found)


class Run(Records):
    """The result of `run`. Prompts are padded on the right, and records are zero at padding."""

    def __init__(
        self, model: Decoder, prompts: Sequences, sites: list[Site], editor: Editor, grad: bool
    ) -> None:
        self.model, self.config, self._prompts, self._grad = model, model.config, prompts, grad
        self.ids, self.mask = pad(prompts, model.device)
        self.records = {}
        records, mask, wanted = self.records, self.mask, set(sites)
        apply_edits = editor.hook(torch.arange(mask.shape[1], device=model.device)[None])

        def hook(site: Site, tensor: Activations) -> Activations:
            tensor = apply_edits(site, tensor)
            if site not in wanted:
                return tensor
            records[site] = _without_padding(site, tensor, mask)
            if not grad:
                return tensor
            # The pass goes on from the record, so that a gradient can be taken with respect to it.
            records[site].requires_grad_().retain_grad()
            return records[site]

        watched = wanted | editor.sites
        lengths = [len(prompt) for prompt in prompts]
        self._call = model.plain_call(lengths, hook, watched)
        if sum(lengths) < _MOSTLY_REAL * mask.numel():
            self._call.real = mask.flatten().nonzero()[:, 0]
        self._stop = 1 + max(site.layer for site in watched) if sites else model.config.n_layers
        self._weights = list(model.parameters())  # held, so that no other takes one's id
        self._marks = write_marks(self._weights)
        with torch.set_grad_enabled(grad):
            embedded = model.embed(self.ids, self._call)
            self._residual = model.run_layers(embedded, self._call, stop=self._stop)

    @cached_property
    def tokens(self) -> list[list[str]]:
        """Each prompt's tokens as text, without padding."""
        return [self.model.tokenizer.vocabulary.pieces(prompt) for prompt in self._prompts]

    @cached_property
    def logits(self) -> Float[Tensor, "batch position vocab"]:
        check_size("logits", 4 * self.ids.numel() * self.config.vocab_size)
        with torch.set_grad_enabled(self._grad):
            final = self._finish()
            return self._call.each_token(self.model.unembed, final)

    @cached_property
    def loss(self) -> Float[Tensor, ""]:
        """The mean next-token loss over real tokens."""
        if not self.mask[:, 1:].any():
            raise InputError("A loss needs a prompt of at least two tokens.")
        with torch.set_grad_enabled(self._grad):
            final = self._finish()
            return token_losses(self.model, final, self.ids, self.mask).mean()

    def __getstate__(self) -> dict[str, Any]:
        is_small = self.ids.numel() * self.config.vocab_size <= _MOST_LOGITS_SAVED_UNREAD
        state = super().__getstate__() | {"ids": self.ids, "mask": self.mask}
        for name in ("tokens", "logits", "loss"):
            if name in vars(self) or name == "tokens" or is_small:
                with suppress(InputError):  # such as the loss of one token
                    value = getattr(self, name)
                    state[name] = value.detach() if isinstance(value, Tensor) else value
        return state

    def only_position(self, position: int) -> int:
        """Check that this is a run of one prompt, which has the position. Count it from 0."""
        n_prompts, length = self.ids.shape
        if n_prompts > 1:
            raise InputError(f"This reads one prompt, not {n_prompts}.")
        check_range("The position", position, -length, length - 1)
        return position % length

    def _finish(self) -> Residual:
        if "model" not in vars(self):
            raise InputError("This run was saved without its logits. Read them before saving it.")
        if write_marks(list(self.model.parameters())) != self._marks:
            raise InputError("The model's weights changed after this run. Run it again.")
        self._residual = self.model.run_layers(self._residual, self._call, start=self._stop)
        self._stop = self.model.config.n_layers
        return self._residual


torch.serialization.add_safe_globals([Run])


@takes_any_model
def run(
    model: Decoder,
    prompts: Prompts,
    *,
    record: SiteSpecs = (),
    layers: Layers = None,
    edits: Edits = None,
    bos: bool | None = None,
    grad: bool = False,
) -> Run:
    """Run a string, several strings, token ids or a tokenizer's output as one batch.

    `record` takes site names and `(name, layer)` pairs; a record is taken after the edits at its
    site. Layers past the last record or edit run only when the logits or the loss are read.
    With `grad=True`, `backward()` fills each record's `.grad`.
    """
    sites = choose_sites(model.config, record, layers)
    sequences = encode_prompts(model, prompts, bos)
    longest = max(map(len, sequences))
    per_token = sum(
        n_features(model.config, site) * (longest if "key" in AXES[site.name] else 1)
        for site in sites
    )
    working = 3 * model.config.ffn_width
    itemsize = 4 if any("neuron" not in site.name for site in sites) else model.dtype.itemsize
    check_size("activations", len(sequences) * longest * (per_token + working) * itemsize)
    return Run(model, sequences, sites, Editor(model, edits, sequences, bos), grad)


def token_losses(
    model: Decoder,
    final: Residual,
    ids: Int[Tensor, "batch position"],
    mask: Bool[Tensor, "batch position"],
) -> Float[Tensor, "token"]:
    """The loss on each real token but the first, row after row."""
    predicted = mask[:, 1:]
    residuals, targets = final[:, :-1][predicted], ids[:, 1:][predicted]
    losses = [
        F.cross_entropy(model.unembed(residual), target, reduction="none")
        for residual, target in zip(
            residuals.split(_LOGIT_ROWS), targets.split(_LOGIT_ROWS), strict=True
        )
    ]
    return torch.cat(losses)


def check_size(what: str, n_bytes: int) -> None:
    if (gigabytes := n_bytes / 1e9) > MAX_RUN_GB:
        raise InputError(
            f"This run's {what} would take {gigabytes:,.0f} GB, and the limit is {MAX_RUN_GB}. "
            "Run fewer prompts at once, or stream them with `ls.collect`."
        )


def check_rows(n_rows: int, advice: str) -> None:
    if n_rows > MAX_TABLE_ROWS:
        raise InputError(
            f"The table would have {n_rows:,} rows, and the limit is {MAX_TABLE_ROWS:,}. {advice}"
        )


def _without_padding(site: Site, tensor: Activations, mask: Tensor) -> Activations:
    """Always a copy, so that later in-place work cannot reach a record."""
    real = mask[:, None] if site.position_axis == 2 else mask
    return torch.where(real.reshape(*real.shape, *[1] * (tensor.ndim - real.ndim)), tensor, 0)
