"""Path patching (Wang et al. 2022): a head's effect through one receiver, with other heads frozen.

FFNs on the way are recomputed, so they count as part of the path.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from layerscope.lens.components import find_component
from layerscope.lens.selecting import Components, Numbers
from layerscope.models.call import Activations
from layerscope.models.config import Config
from layerscope.models.decoder import Residual
from layerscope.models.errors import InputError, excerpt
from layerscope.models.sites import Site

from .base_run import BaseRun, Replacements, entering
from .component_sets import ComponentSets, EditBatch


class Receiver(NamedTuple):
    layer: int
    head: int
    input: str  # q, k or v


def find_receiver(config: Config, text: str, senders: Components) -> Receiver | None:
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


@dataclass(frozen=True)
class Paths:
    """From each of the senders to the receiver."""

    senders: Components
    receiver: Receiver | None
    n_layers: int

    @property
    def first_layers(self) -> Numbers:
        return self.senders.layers

    def replaced_sites(self, numbers: Numbers) -> set[Site]:
        return self.senders.take(numbers).sites()

    def kept_sites(self) -> set[Site]:
        return self._frozen() | ({entering(self.receiver.layer)} if self.receiver else set())

    def _frozen(self) -> set[Site]:
        frozen = {Site("z", layer) for layer in range(self.n_layers)}
        if receiver := self.receiver:
            frozen |= {Site(name, receiver.layer) for name in "qkv" if name != receiver.input}
        return frozen

    def run(self, numbers: Numbers, base: BaseRun, replacements: Replacements) -> Residual:
        senders, frozen = self.senders.take(numbers), self._frozen()
        by_layer = (senders.take(alike.numbers) for alike in senders.by_layer_and_kind())
        return torch.cat(
            [_run_paths(base, heads, replacements, frozen, self.receiver) for heads in by_layer]
        )


def _run_paths(
    base: BaseRun,
    senders: Components,
    replacements: Replacements,
    frozen: set[Site],
    receiver: Receiver | None,
) -> Residual:
    edits = EditBatch(base, ComponentSets.singly(senders), replacements)
    send, sent_at = edits.hook(0, len(senders))
    received_at = receiver and Site("z", receiver.layer)
    received = []

    def freeze(site: Site, tensor: Activations) -> Activations:
        if site in sent_at:
            return send(site, tensor)
        if site == received_at:
            received.append(tensor)
        return base.kept[site].expand_as(tensor)

    first = int(senders.layers[0])
    final = base.rerun(first, receiver and receiver.layer + 1, freeze, frozen | sent_at)
    if receiver is None:
        return final

    # Passing on only the receiver's output spares the heads that share its keys and values.
    def receive(_: Site, tensor: Activations) -> Activations:
        tensor = tensor.repeat(len(senders), 1, 1, 1)
        tensor[:, :, receiver.head] = received[0][:, :, receiver.head]
        return tensor

    return base.rerun(receiver.layer, None, receive, {Site("z", receiver.layer)})
