"""Streaming a data set's activations, at the tokens that its labels belong to."""

import logging
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from ..lens.batching import batches, watch
from ..lens.components import Layers
from ..lens.progress import progress
from ..lens.prompts import check_fits
from ..lens.recording import Records, SiteSpecs, choose_sites
from ..lens.tables import Table
from ..models.call import Activations
from ..models.decoder import Decoder
from ..models.errors import InputError
from ..models.sites import Site
from .labelled import Labelled, read_labelled

log = logging.getLogger(__name__)


class Placement:
    """Which tokens stand for each item: a word's last, since only it has seen the whole word, or
    all of a text's. The first position is the attention sink and stands for nothing."""

    def __init__(self, model: Decoder, data: Labelled, bos: bool | None) -> None:
        n_prefix = len(model.tokenizer.prefix(bos))
        encoded = model.tokenizer.encode_with_spans(data.texts, bos)
        step = model.config.context - n_prefix
        self.sequences: list[list[int]] = []
        first_window = []
        for place, (ids, _) in zip(data.places, encoded, strict=True):
            first_window.append(len(self.sequences))
            for start in range(n_prefix, len(ids), step):
                self.sequences.append(ids[:n_prefix] + ids[start : start + step])
                check_fits(model, self.sequences[-1], place)
        if n_long := sum(len(ids) > model.config.context for ids, _ in encoded):
            log.warning("%d texts are longer than the model's context and run in windows", n_long)

        # For each sequence: the item, its position there, and its position in the whole text.
        self.picks: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
        self.counts = [0] * len(data.items)
        for number, (text, span, _) in enumerate(data.items):
            ids, spans = encoded[text]
            tokens: Sequence[int] = range(n_prefix, len(ids))
            if span:
                last = bisect_left(spans, span[1], key=lambda token: token[0]) - 1
                tokens = [last] if last >= n_prefix and spans[last][1] > span[0] else []
            for token in tokens:
                window, offset = divmod(token - n_prefix, step)
                if position := n_prefix + offset:
                    self.picks[first_window[text] + window].append((number, position, token))
                    self.counts[number] += 1
        if n_lost := self.counts.count(0):
            log.warning(
                "%s: %d of %d labels are left out, since they fall on no token past the first",
                *(data.name, n_lost, len(data.items)),
            )

    def stream(
        self, model: Decoder, sites: Sequence[Site], batch_size: int | None = None
    ) -> Iterator[tuple[Int[Tensor, "4 token"], dict[Site, Activations]]]:
        """Each batch's picks (sequence, item, position, position in the text) and activations."""
        if any(site.position_axis != 1 for site in sites):
            raise InputError("Scores and patterns differ in shape by text. Use `ls.run` for them.")

        def keep(site: Site, tensor: Activations) -> None:
            picked[site] = tensor[rows, picks[2]]

        with progress("Recording", sum(map(len, self.sequences))) as advance:
            for batch in batches(model, self.sequences, batch_size):
                listed = [(n, row, *p) for n, row in enumerate(batch.rows) for p in self.picks[row]]
                if listed:
                    columns = torch.tensor(listed).T
                    rows, picks = columns[0], columns[1:]
                    picked: dict[Site, Activations] = {}
                    watch(model, batch, sites, keep)
                    yield picks, picked
                advance(int(batch.mask.sum()))


@dataclass
class Collected(Records):
    """One batch. Row i of `tokens` describes row i of every record."""

    model: Decoder
    tokens: pd.DataFrame
    records: dict[Site, Activations]


def collect(
    model: Decoder,
    data: Table | list[str],
    record: SiteSpecs = "resid_post",
    *,
    layers: Layers = None,
    text: str = "text",
    label: str | None = None,
    bos: bool | None = None,
    batch_size: int | None = None,
) -> Iterator[Collected]:
    """Stream the activations of a labelled data set, or of a list of texts, longest texts first.

    A labelled word gives its last token, and a text gives all of its tokens but the first position.
    """
    sites = choose_sites(model.config, record, layers)
    if isinstance(data, list):
        labelled = Labelled("The texts")
        for number, each in enumerate(data):
            labelled.add(each, f"Text {number}", 0, [(None, "")])
    else:
        labelled = read_labelled(data, text, label)
    placement = Placement(model, labelled, bos)

    def described(picks: Int[Tensor, "4 token"]) -> pd.DataFrame:
        vocabulary, sequences = model.tokenizer.vocabulary, placement.sequences
        labels = {n: vocabulary.labels(sequences[n]) for n in picks[0].unique().tolist()}
        items = labelled.items
        rows = [
            (items[item].text, in_text, labels[n][at], sequences[n][at], items[item].label)
            for n, item, at, in_text in picks.T.tolist()
        ]
        return pd.DataFrame(rows, columns=["row", "position", "token", "id", "label"])

    return (
        Collected(model, described(picks), records)
        for picks, records in placement.stream(model, sites, batch_size)
    )
