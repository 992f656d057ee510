"""Streaming a data set's activations, at the tokens that its labels belong to."""

import logging
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from layerscope.data.cells import scalar_text
from layerscope.data.formats.in_memory import is_texts
from layerscope.data.labelled.passages import Item, Label, Labelled, Passage, Span
from layerscope.data.labelled.reading import Reading
from layerscope.data.prompts import check_fits
from layerscope.data.tables import Table
from layerscope.lens.batching import batches, watch
from layerscope.lens.components import Layers
from layerscope.lens.entry import experiment
from layerscope.lens.processes import joined_processes
from layerscope.lens.recording import Records, SiteSpecs, choose_sites
from layerscope.models.call import Activations
from layerscope.models.config import Config
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError
from layerscope.models.sites import Site
from layerscope.results.progress import progress

log = logging.getLogger(__name__)


class Placement:
    """Which tokens stand for each span: its last, since only that has seen the whole of it, or all
    of a text's. The first position is the attention sink and stands for nothing.

    Data sets that label the same span of the same text share its slot, and a text runs once.
    """

    def __init__(self, model: Decoder, sets: Sequence[Labelled], bos: bool | None) -> None:
        n_prefix = len(model.tokenizer.prefix(bos))
        places = {each.text: each.place for data in sets for each in data.passages if each.labels}
        encoded = dict(
            zip(places, model.tokenizer.encode_with_spans(list(places), bos), strict=True)
        )
        step = model.config.context - n_prefix
        self.sequences: list[list[int]] = []
        first_window = {}
        for text, (ids, _) in encoded.items():
            first_window[text] = len(self.sequences)
            for start in range(n_prefix, len(ids), step):
                self.sequences.append(ids[:n_prefix] + ids[start : start + step])
                check_fits(model, self.sequences[-1], places[text])
        if n_long := sum(len(ids) > model.config.context for ids, _ in encoded.values()):
            log.warning("%d texts are longer than the model's context and run in windows", n_long)

        keys = (key for data in sets for item in data.items for key in _keys(data, item))
        self._slots = {key: slot for slot, key in enumerate(dict.fromkeys(keys))}
        # For each sequence: the slot, its position there, and its position in the whole text.
        self.picks: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
        self.counts = np.zeros(len(self._slots), int)
        for (text, span), slot in self._slots.items():
            ids, spans = encoded[text]
            tokens: Sequence[int] = range(n_prefix, len(ids))
            if span:
                last = bisect_left(spans, span[1], key=lambda token: token[0]) - 1
                tokens = [last] if last >= n_prefix and spans[last][1] > span[0] else []
            for token in tokens:
                window, offset = divmod(token - n_prefix, step)
                if position := n_prefix + offset:
                    self.picks[first_window[text] + window].append((slot, position, token))
                    self.counts[slot] += 1

    def locate(
        self, data: Labelled
    ) -> tuple[Int[np.ndarray, "item span"], Bool[np.ndarray, "item"]]:
        """Each item's slots, and whether all of them have a token."""
        slots = np.array([[self._slots[key] for key in _keys(data, item)] for item in data.items])
        is_placed = np.asarray((self.counts[slots] > 0).all(axis=1))
        if n_lost := int((~is_placed).sum()):
            first = data.passages[data.items[is_placed.argmin()].passage].place
            log.warning(
                "%d of %d labels are left out, since they fall on no token past the first. The "
                "first is in %s.",
                *(n_lost, len(slots), first),
            )
        return slots, is_placed

    def stream(
        self, model: Decoder, sites: Sequence[Site], batch_size: int | None = None
    ) -> Iterator[tuple[Int[Tensor, "4 token"], dict[Site, Activations]]]:
        """Each batch's picks (sequence, slot, position, position in the text) and activations."""
        if any(site.position_axis != 1 for site in sites):
            raise InputError("Scores and patterns differ in shape by text. Use `ls.run` for them.")

        def keep(site: Site, tensor: Activations) -> None:
            picked[site] = tensor[rows, positions]

        numbers = sorted(self.picks)
        sequences = [self.sequences[number] for number in numbers]
        with progress("Recording", sum(map(len, sequences)), covers_inner=False) as advance:
            for batch in batches(model, sequences, batch_size):
                listed = [
                    (at, numbers[row], *pick)
                    for at, row in enumerate(batch.rows)
                    for pick in self.picks[numbers[row]]
                ]
                columns = torch.tensor(listed).T
                rows, positions = columns[[0, 3]].to(model.device)
                picked: dict[Site, Activations] = {}
                with batch.halved_if_short():
                    watch(model, batch, sites, keep)
                if batch.ran_out:
                    continue
                yield columns[1:], picked
                advance(sum(batch.lengths))


def _keys(data: Labelled, item: Item) -> list[tuple[str, Span | None]]:
    return [(data.passages[item.passage].text, span) for span in item.spans or [None]]


@dataclass
class Collected(Records):
    """One batch. Row i of `tokens` describes row i of every record."""

    config: Config
    tokens: pd.DataFrame
    records: dict[Site, Activations]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"tokens": self.tokens.to_dict("list")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"tokens": pd.DataFrame(state["tokens"])})


torch.serialization.add_safe_globals([Collected])


@experiment
def collect(
    model: Decoder,
    data: Table,
    record: SiteSpecs = "resid_post",
    *,
    layers: Layers = None,
    text: str | None = None,
    label: str | None = None,
    span: str | Sequence[str] = (),
    bos: bool | None = None,
    batch_size: int | None = None,
    distributed: bool = False,
) -> Iterator[Collected]:
    """Stream the activations of a labelled data set, or of a list of texts, longest texts first.

    A labelled word gives its last token, and a text gives all of its tokens but the first position.
    With `distributed`, each of the processes of `torchrun` gets its own share of the texts.
    """
    sites = choose_sites(model.config, record, layers)
    data = list(data) if isinstance(data, Iterator) else data
    if isinstance(data, pd.DataFrame) and len(data.columns) == 1:  # it has no labels
        data = data.iloc[:, 0]
    if is_texts(data):
        texts = enumerate(map(scalar_text, data))  # type: ignore[arg-type]
        passages = (Passage(each, f"Text {n}", [Label((), "")]) for n, each in texts)
        labelled = Labelled.of("The texts", passages)
    else:
        labelled = Reading(text, label, [span] if isinstance(span, str) else span).labelled(data)
    placement, items_at = Placement(model, [labelled], bos), defaultdict(list)
    for item, slots in zip(labelled.items, placement.locate(labelled)[0].tolist(), strict=True):
        for slot in slots:
            items_at[slot].append(item)

    processes = joined_processes(distributed)
    for number in range(len(placement.sequences)):
        if number % processes.size != processes.rank:
            placement.picks.pop(number, None)

    def described(picks: Int[Tensor, "4 token"], records: dict[Site, Activations]) -> Collected:
        vocabulary, sequences = model.tokenizer.vocabulary, placement.sequences
        labels = {n: vocabulary.labels(sequences[n]) for n in picks[0].unique().tolist()}
        rows = sorted(
            (item.passage, in_text, labels[n][at], sequences[n][at], item.label, pick)
            for pick, (n, slot, at, in_text) in enumerate(picks.T.tolist())
            for item in items_at[slot]
        )
        tokens = pd.DataFrame(rows, columns=["row", "position", "token", "id", "label", "pick"])
        order = tokens.pop("pick").tolist()
        ordered = {site: record[order] for site, record in records.items()}
        return Collected(model.config, tokens, ordered)

    return starmap(described, placement.stream(model, sites, batch_size))
