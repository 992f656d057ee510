"""Zero ablation as written with each peer. Each returns the mean logit difference per edit."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import nnsight
import torch
import transformers
from torch import Tensor

Unit = tuple[int, int]  # a layer, and a head or neuron in it


@dataclass
class Job:
    """Heads are ablated at all positions, and neurons at the last of a single prompt."""

    kind: str
    prompts: list[list[int]]
    pairs: Tensor  # each prompt's answer and foil

    def batches(self, size: int) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Padded ids, last positions and pairs, sorted by length so that little is padding."""
        order = sorted(range(len(self.prompts)), key=lambda row: len(self.prompts[row]))
        batches = []
        for rows in torch.tensor(order).split(size):
            ids = [torch.tensor(self.prompts[row]) for row in rows]
            last = torch.tensor([len(each) - 1 for each in ids])
            batches.append((torch.nn.utils.rnn.pad_sequence(ids, True), last, self.pairs[rows]))
        return batches


def tutorial_loop(bridge, job: Job, units: list[Unit], size: int) -> Tensor:
    """TransformerLens: one `run_with_hooks` for each component."""

    def zero(activations, hook, number):
        activations[(slice(None), slice(None) if job.kind == "heads" else -1, number)] = 0
        return activations

    totals = torch.zeros(len(units))
    for ids, last, pairs in job.batches(size):
        for at, (layer, number) in enumerate(units):
            name = f"blocks.{layer}." + ("attn.hook_z" if job.kind == "heads" else "mlp.hook_post")
            logits = bridge.run_with_hooks(ids, fwd_hooks=[(name, partial(zero, number=number))])
            answer, foil = logits[torch.arange(len(ids)), last].gather(1, pairs).T
            totals[at] += (answer - foil).sum()
    return totals / len(job.prompts)


def expert(model, job: Job, units: list[Unit], size: int, traced: bool = False) -> Tensor:
    """Many edits to a batch, two logits for each prompt, and a cache before an edited last token.

    The edits are PyTorch hooks on `transformers` or, if `traced`, an nnsight trace.
    """
    body, device = model.base_model, model.device
    totals = torch.zeros(len(units), device=device)
    run = partial(_traced, nnsight.NNsight(body)) if traced else partial(_hooked, body)
    all_units = torch.tensor(units)
    for batch in job.batches(max(1, size // max(map(len, job.prompts)))):
        ids, last, pairs = (each.to(device) for each in batch)
        answers, foils = model.lm_head.weight[pairs.T].float()
        prefix = None
        if job.kind == "neurons":
            prefix, ids, last = body(ids[:, :-1]).past_key_values, ids[:, -1:], 0 * last
        for chosen in torch.arange(len(units)).split(max(1, size // ids.numel())):
            layers, numbers = all_units[chosen].T
            options = {"use_cache": False}
            if prefix is not None:
                options = {"past_key_values": _expanded(prefix, len(chosen))}
            edits = {}
            for layer in layers.unique().tolist():
                (rows,) = (layers == layer).nonzero().T
                places = torch.stack([rows, numbers[rows]]).to(device)
                edits[layer] = partial(_zero, job, body.config, len(ids), *places)
            final = run(job.kind, edits, ids.repeat(len(chosen), 1), options)
            final = final.unflatten(0, (len(chosen), -1))[:, torch.arange(len(ids)), last]
            totals[chosen] += (final * (answers - foils)).sum(dim=(1, 2))
    return totals / len(job.prompts)


def _expanded(prefix, n_rows: int):
    cache = transformers.DynamicCache()
    for number, layer in enumerate(prefix.layers):
        keys, values = (each.expand(n_rows, -1, -1, -1) for each in (layer.keys, layer.values))
        # Set directly, since `update` would copy what the model is about to copy again.
        cache.update(keys[:, :, :0], values[:, :, :0], number)
        cache.layers[number].keys, cache.layers[number].values = keys, values
    return cache


def _zero(job: Job, config, n_prompts: int, rows: Tensor, numbers: Tensor, inputs: Tensor):
    n_units = config.num_attention_heads if job.kind == "heads" else inputs.shape[-1]
    by_edit = inputs.unflatten(0, (-1, n_prompts)).unflatten(-1, (n_units, -1))
    by_edit[rows, :, :, numbers] = inputs.new_zeros(())


def _projection(body, kind: str, layer: int):
    if hasattr(body, "h"):
        return (body.h[layer].attn if kind == "heads" else body.h[layer].mlp).c_proj
    block = body.layers[layer]
    return block.self_attn.o_proj if kind == "heads" else block.mlp.down_proj


def _hooked(body, kind: str, edits: dict, ids: Tensor, options: dict) -> Tensor:
    with ExitStack() as hooks:
        for layer, edit in edits.items():
            hooks.enter_context(
                _projection(body, kind, layer).register_forward_pre_hook(
                    lambda _, inputs, edit=edit: edit(inputs[0])
                )
            )
        return body(ids, **options).last_hidden_state


def _traced(body, kind: str, edits: dict, ids: Tensor, options: dict) -> Tensor:
    with body.trace(ids, **options):
        for layer, edit in edits.items():
            edit(_projection(body, kind, layer).input)
        final = body.output.last_hidden_state.save()
    return final
