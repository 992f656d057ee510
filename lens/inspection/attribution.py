"""`attribute`: each component's direct share of a logit, with the norms' scales frozen."""

from collections import defaultdict
from dataclasses import replace

import pandas as pd
import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor, nn

from layerscope.lens.batching import Batch, batches, watch
from layerscope.lens.causal.effects import EffectScale
from layerscope.lens.causal.sweep.engine import MAX_SCORES
from layerscope.lens.causal.sweep.forest import Branch, Example
from layerscope.lens.causal.sweep.rounding import Scores
from layerscope.lens.causal.tasks.task import Task, read_task, show_tokens
from layerscope.lens.components import kinds_in
from layerscope.lens.entry import experiment
from layerscope.lens.selecting import components_of
from layerscope.models.call import Activations
from layerscope.models.decoder import Block, Decoder
from layerscope.models.errors import InputError, check_choice
from layerscope.models.ffn import MixtureOfExperts
from layerscope.models.layers import Norm
from layerscope.models.sites import Site, find_sites
from layerscope.options.declaring import with_options
from layerscope.options.inspecting import AttributeOptions
from layerscope.results.progress import progress
from layerscope.results.workspace import describe, finish

Vectors = Float[Tensor, "row width"]
Shares = Float[Tensor, "row _part"]
_KINDS = {
    "layers": kinds_in("layers"),
    "heads": ("head", "mlp"),
    "neurons": ("attention", *kinds_in("neurons")),
}


@experiment
@with_options(AttributeOptions)
@torch.no_grad()
def attribute(model: Decoder, options: AttributeOptions) -> pd.DataFrame:
    """Split the answer's logit, less the foil's, among `"layers"`, `"heads"` or `"neurons"`.

    The rows, with `embed` and `bias`, add up to `total`, the logit before any soft cap. With no
    foil, each of the answer's tokens counts, against the vocabulary's mean logit. With one, the
    first tokens that differ do.
    """
    check_choice("level of attribution", options.by, _KINDS)
    config = model.config
    if config.block == "post" or not config.residual:
        raise InputError(
            "Post-norm blocks, and blocks without residual connections, do not add to the stream "
            "alone, so it is no sum of parts to attribute."
        )
    scored = read_task(model, options.task, options)
    owners, prompts, directions = _targets(model, scored)
    n_rows = len(scored.examples)
    names = [
        "embed",
        *components_of(config, _KINDS[options.by], range(config.n_layers)).names(),
        "bias",
    ]
    if len(names) * n_rows > MAX_SCORES:
        raise InputError(f"That is over the limit of {MAX_SCORES:,} shares. Use fewer rows.")
    wanted = ["embed", "z", "attn_out", "neurons", "mlp_out"] + ["router"] * bool(config.experts)
    sites = [site for name in wanted for site in find_sites(config, name)]
    sites.append(Site("resid_post", config.n_layers - 1))
    shares, totals = torch.zeros(n_rows, len(names)), torch.zeros(n_rows)
    with progress("Attributing", len(prompts)) as advance:
        for batch in batches(model, prompts):
            with batch.halved_if_short():
                parts, logits = _shares(model, batch, sites, directions[batch.rows], options.by)
                shares.index_add_(0, owners[batch.rows], parts)
                totals.index_add_(0, owners[batch.rows], logits)
                advance(len(batch.rows))
    scale = EffectScale(torch.ones(n_rows), origins=torch.zeros(n_rows))
    table = scale.table(names, Scores(totals, shares.T), list(range(n_rows)))
    table = table.rename(columns={"baseline": "total"})
    manifest = describe(
        "attribute", model, scored.name, scored.content(), options.recorded(rows=n_rows)
    )
    return finish(table, manifest, model, options.workspace)


def _shares(
    model: Decoder, batch: Batch, sites: list[Site], target: Vectors, by: str
) -> tuple[Shares, Float[Tensor, "row"]]:
    """Each part's share of the logit after each prompt, and that logit."""
    last: dict[int, dict[str, Activations]] = defaultdict(dict)
    ends = (torch.arange(len(batch.rows), device=model.device), batch.mask.sum(dim=1) - 1)

    def keep(site: Site, tensor: Activations) -> None:
        last[site.layer][site.name] = tensor[ends].float()

    watch(model, batch, sites, keep)
    final = last[model.config.n_layers - 1]["resid_post"]
    direction, bias = _through(model.final_norm, final, target)
    parts = [_dot(last[0]["embed"], direction)]
    for block in model.blocks:
        own = {name: tensor.to(block.device) for name, tensor in last[block.layer].items()}
        block_parts, block_bias = _split_block(block, own, direction.to(block.device), by)
        parts += [part.to(model.device) for part in block_parts]
        bias = bias + block_bias.to(model.device)
    logits = _dot(model.final_norm(final), target)[:, 0]
    return torch.cat([*parts, bias], dim=1).cpu(), logits.cpu()


def _targets(
    model: Decoder, task: Task
) -> tuple[Int[Tensor, "logit"], list[list[int]], Float[Tensor, "logit width"]]:
    """For each logit that is split: its row of the task, the tokens before it, its direction."""
    examples = [_as_read(*row) for row in zip(task.places, task.examples, strict=True)]
    show_tokens(model, replace(task, examples=examples))
    # Most of a raw logit is a shift that all tokens share, and that changes no probability.
    parts = model.unembedding.split(1024)
    typical = torch.stack([part.float().sum(dim=0) for part in parts]).sum(dim=0)
    typical /= model.config.vocab_size
    owners, prompts, directions = [], [], []
    for row, example in enumerate(examples):
        # Where many answers are right, as in greater-than, each side counts as its mean.
        weights = torch.tensor([branch.weight for branch in example.branches], device=model.device)
        weights /= (weights[:, None] == weights).sum(dim=1)
        answers = [branch.ids for branch in example.branches]
        for at, tokens in enumerate(zip(*answers, strict=True)):
            owners.append(row)
            prompts.append(example.prompt + answers[0][:at])
            directions.append(weights @ (model.unembedding[list(tokens)] - typical))
    return torch.tensor(owners), prompts, torch.stack(directions)


def _as_read(place: str, example: Example) -> Example:
    """Past the token where they part, an answer and a foil follow different text."""
    if len(example.branches) == 1:
        return example
    columns = enumerate(zip(*(branch.ids for branch in example.branches), strict=False))
    at = next((n for n, ids in columns if len(set(ids)) > 1), None)
    if at is None:
        raise InputError(f"In {place}, the answer and the foil have no token that differs.")
    parted = [Branch(ids[at : at + 1], weight) for ids, weight in example.branches]
    return replace(example, prompt=example.prompt + example.branches[0].ids[:at], branches=parted)


def _dot(vectors: Float[Tensor, "*row width"] | None, direction: Vectors) -> Float[Tensor, "row 1"]:
    return (direction * (0 if vectors is None else vectors)).sum(dim=-1, keepdim=True)


def _through(
    norm: nn.Module, inputs: Vectors, direction: Vectors
) -> tuple[Vectors, Float[Tensor, "row 1"]]:
    """The direction as it looks from before a norm whose scale is frozen, and its bias's share."""
    if not isinstance(norm, Norm):
        return direction, _dot(None, direction)
    inputs, earlier = inputs.float(), direction * norm.gain
    if norm.kind == "layer":
        inputs, earlier = (each - each.mean(dim=-1, keepdim=True) for each in (inputs, earlier))
    scale = (inputs.square().mean(dim=-1, keepdim=True) + norm.eps).rsqrt()
    return earlier * scale, _dot(norm.bias, direction)


def _split_block(
    block: Block, last: dict[str, Activations], direction: Vectors, by: str
) -> tuple[list[Shares], Float[Tensor, "row 1"]]:
    """The shares of the block's attention and FFN, whole or split, and that of their biases."""
    attention, ffn = _dot(last["attn_out"], direction), _dot(last["mlp_out"], direction)
    bias = _dot(None, direction)
    if by == "heads":
        z, out = last["z"], block.attention.out
        direction, bias = _through(block.attn_out_norm, out(z.flatten(1)), direction)
        weights = block.attention.output_weights.float()
        attention = (z * einsum(direction, weights, "row w, head d w -> row head d")).sum(dim=-1)
        bias = bias + _dot(out.bias, direction)
    elif by == "neurons":
        members = block.ffn.members if isinstance(block.ffn, MixtureOfExperts) else [block.ffn]
        neurons = last["neurons"].view(len(direction), len(members), -1).unbind(1)
        gates = direction.new_ones(len(direction), 1)
        if isinstance(block.ffn, MixtureOfExperts):
            gates = block.ffn.gates(last["router"]).float()
        each = list(zip(members, neurons, gates.T[..., None], strict=True))
        output = torch.stack([gate * member.down(active) for member, active, gate in each]).sum(0)
        direction, bias = _through(block.ffn_out_norm, output, direction)
        ffn = torch.cat(
            [
                gate * active * (direction @ member.values.float().T)
                for member, active, gate in each
            ],
            dim=1,
        )
        bias = sum((gate * _dot(member.down.bias, direction) for member, _, gate in each), bias)
    return [attention, ffn], bias
