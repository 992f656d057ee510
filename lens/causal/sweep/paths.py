"""Path patching (Wang et al. 2022): a head's effect through one receiver, with other heads frozen.

FFNs on the way are recomputed, so they count as part of the path.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch

from layerscope.lens.components import Component, find_component
from layerscope.models.call import Activations
from layerscope.models.config import Config
from layerscope.models.decoder import Residual
from layerscope.models.errors import InputError, excerpt
from layerscope.models.sites import Site
from layerscope.results.progress import progress

from .base_run import BaseRun, Replacements, replacements_for
from .edit_batch import EditBatch
from .engine import Sweep
from .metrics import scorer
from .rounding import Scores
from .tree import pack


class Receiver(NamedTuple):
    layer: int
    head: int
    input: str  # q, k or v


def find_receiver(config: Config, text: str, senders: Sequence[Component]) -> Receiver | None:
    """None stands for the logits."""
    if any(sender.kind != "head" for sender in senders):
        raise InputError("Path patching starts from heads only.")
    if text.lower() == "logits":
        return None
    name, _, part = text.lower().partition(".")
    if part not in ("q", "k", "v") or (head := find_component(config, name)).kind != "head":
        raise InputError(
            f"A path ends at `logits` or a head's input such as L8H6.v, not {excerpt(text)}."
        )
    if all(sender.layer >= head.layer for sender in senders):
        raise InputError(f"None of the chosen heads comes before {head}.")
    return Receiver(head.layer, head.unit[0], part)


def patch_paths(sweep: Sweep, senders: Sequence[Component], receiver: Receiver | None) -> Scores:
    def measure(numbers: list[int], in_float32: bool) -> Scores:
        return _path_scores(sweep, [senders[n] for n in numbers], receiver, in_float32)

    return sweep.measured(measure, len(senders))


@torch.no_grad()
def _path_scores(
    sweep: Sweep, senders: Sequence[Component], receiver: Receiver | None, in_float32: bool
) -> Scores:
    model, n_rows = sweep.model, len(sweep.examples)
    frozen = {Site("z", layer) for layer in range(model.config.n_layers)}
    if receiver:
        frozen |= {Site(name, receiver.layer) for name in "qkv" if name != receiver.input}
    sent_at = {head.site for head in senders}
    scores = Scores(torch.empty(n_rows), torch.empty(len(senders), n_rows))
    with progress("Patching paths", n_rows * len(senders)) as advance:
        for tree in pack(model, sweep.examples):
            base = BaseRun(model, tree, in_float32, frozen)
            rows, done = torch.tensor(tree.rows), 0
            score = scorer(model, tree, sweep.metric, base.final)
            scores.base[rows] = score(base.final)[0].float().cpu()
            replacements = replacements_for(model, tree, sent_at, {}, in_float32)
            size = sweep.batch_size(tree)
            for _, group in groupby(senders, lambda head: head.layer):
                heads = list(group)
                for batch in (heads[at : at + size] for at in range(0, len(heads), size)):
                    final = _run_paths(base, batch, replacements, frozen, receiver)
                    scores.edited[done : done + len(batch), rows] = score(final).float().cpu()
                    done += len(batch)
                    advance(len(batch) * len(rows))
    return scores


def _run_paths(
    base: BaseRun,
    senders: list[Component],
    replacements: Replacements,
    frozen: set[Site],
    receiver: Receiver | None,
) -> Residual:
    edits = EditBatch(base, [[head] for head in senders], replacements)
    send, sent_at = edits.hook(0, len(senders))
    received_at = receiver and Site("z", receiver.layer)
    received = []

    def freeze(site: Site, tensor: Activations) -> Activations:
        if site in sent_at:
            return send(site, tensor)
        if site == received_at:
            received.append(tensor)
        return base.kept[site].expand_as(tensor)

    final = base.rerun(senders[0].layer, receiver and receiver.layer + 1, freeze, frozen | sent_at)
    if receiver is None:
        return final

    # Passing on only the receiver's output spares the heads that share its keys and values.
    def receive(_: Site, tensor: Activations) -> Activations:
        tensor = tensor.repeat(len(senders), 1, 1, 1)
        tensor[:, :, receiver.head] = received[0][:, :, receiver.head]
        return tensor

    return base.rerun(receiver.layer, None, receive, {Site("z", receiver.layer)})
