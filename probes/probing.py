"""`probe`: how well a linear map reads a label from each layer."""

import logging
from collections import Counter
from contextlib import ExitStack
from itertools import compress

import numpy as np
import pandas as pd
import torch

from ..lens.components import Layers
from ..lens.intervals import mean_of
from ..lens.progress import progress
from ..lens.recording import choose_sites
from ..lens.tables import Table
from ..lens.workspace import Location, describe, finish
from ..models.decoder import Decoder
from ..models.errors import InputError, excerpt
from .collecting import Placement
from .features import Features
from .labelled import Labelled, read_labelled
from .logistic import LogisticFitter
from .splits import groups_of, hold_out, plain

log = logging.getLogger(__name__)

MAX_LABELS = 2000
_FEWEST_GROUPS = 5


@torch.no_grad()
def probe(
    model: Decoder,
    data: Table,
    *,
    test: Table | None = None,
    text: str = "text",
    label: str | None = None,
    layers: Layers = None,
    bos: bool | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    workspace: Location | None = None,
) -> pd.DataFrame:
    """Fit a logistic probe on the embeddings and on each layer's `resid_post`.

    `data` is a CoNLL-U file, a table, or the sample `"pos"` or `"sentiment"`. Accuracy is measured
    on `test`, or else on a fifth of the data that is held out.
    """
    sites = choose_sites(model.config, ["embed", "resid_post"], layers)
    labelled = read_labelled(data, text, label)
    n_given, groups = len(labelled.items), groups_of(labelled)
    test_name = None
    if test is not None:
        added = read_labelled(test, text, label)
        test_name, groups = added.name, groups + groups_of(added)
        labelled.extend(added)
    labels = [item.label for item in labelled.items]
    is_test = [number >= n_given for number in range(len(labels))]
    placement = Placement(model, labelled, bos)
    train, scored = _sides(
        labelled, placement, is_test if test_name else hold_out(groups, labels, seed)
    )
    if test is None:
        scored = _without_copies(labelled, train, scored)
    if len({groups[n] for n in train}) < _FEWEST_GROUPS or not scored:
        raise InputError(f"{labelled.name} has too few different texts to fit and test a probe.")
    numbers = _number_labels(labelled, train, scored)
    targets = torch.tensor([numbers.get(each, -1) for each in labels], device=model.device)
    validation = hold_out([groups[n] for n in train], [labels[n] for n in train], seed)
    clusters = np.unique([groups[n] for n in scored], return_inverse=True)[1]
    log.info(
        "%d labels; fitting on %d items and testing on %d", len(numbers), len(train), len(scored)
    )

    rows = []
    with ExitStack() as stack:
        features = Features(model, placement, sites, stack, batch_size)
        advance = stack.enter_context(progress("Fitting probes", len(sites)))
        for site in sites:
            values = features[site].to(model.device)
            fitter = LogisticFitter(values[train], targets[train], len(numbers))
            fitted = fitter.fit(fitter.choose_c(torch.tensor(validation, device=model.device)))
            hits = (fitted.logits(values[scored]).argmax(dim=1) == targets[scored]).cpu().numpy()
            interval = mean_of(hits, clusters)
            rows.append(("embed" if site.name == "embed" else str(site.layer), *interval, fitted.c))
            del values, fitter
            advance(1)
    table = pd.DataFrame(rows, columns=["layer", "accuracy", "low", "high", "c"])
    commonest = Counter(labels[n] for n in train).most_common(1)[0][0]
    table.insert(4, "majority", sum(labels[n] == commonest for n in scored) / len(scored))
    table = table.assign(n_train=len(train), n_test=len(scored))
    options = {"test": test_name, "text": text, "label": label, "layers": layers, "bos": bos}
    content = [placement.sequences, labelled.items]
    manifest = describe("probe", model, labelled.name, content, options | {"seed": seed})
    return finish(table, manifest, model, workspace)


def _sides(
    data: Labelled, placement: Placement, is_test: list[bool]
) -> tuple[list[int], list[int]]:
    placed = list(compress(range(len(data.items)), placement.counts))
    return [n for n in placed if not is_test[n]], [n for n in placed if is_test[n]]


def _without_copies(data: Labelled, train: list[int], scored: list[int]) -> list[int]:
    """Different documents can hold the same sentence, and the probe must not be tested on it."""
    texts = [plain(text) for text in data.texts]
    seen = {texts[data.items[n].text] for n in train}
    kept = [n for n in scored if texts[data.items[n].text] not in seen]
    if len(kept) < len(scored):
        log.info(
            "%d held-out items repeat a training text and are not scored", len(scored) - len(kept)
        )
    return kept


def _number_labels(data: Labelled, train: list[int], scored: list[int]) -> dict[str, int]:
    items = data.items
    known = sorted({items[n].label for n in train})
    if len(known) < 2:
        raise InputError(f"{data.name} has only one label to train on, {excerpt(known[0])}.")
    is_unique = len(known) == len(train)
    if len(known) > MAX_LABELS or is_unique:
        raise InputError(
            f"{data.name} has {len(known):,} different labels for {len(train):,} training items. "
            f"A probe takes up to {MAX_LABELS:,}, and they must recur. Is this the right column?"
        )
    spellings: dict[str, str] = {}
    for text, span, label in items:
        if span is None and (first := spellings.setdefault(label.casefold(), label)) != label:
            raise InputError(
                f"{data.places[text]}, has the label {excerpt(label)}, and an earlier row has "
                f"{excerpt(first)}. Spell them alike, or rename one if they differ."
            )
    numbers = {label: number for number, label in enumerate(known)}
    if unseen := [items[n] for n in scored if items[n].label not in numbers]:
        first_unseen = f"{excerpt(unseen[0].label)} in {data.places[unseen[0].text]}"
        if len(unseen) == len(scored):
            raise InputError(f"No test label occurs in training. The first is {first_unseen}.")
        log.warning(
            "%d test items have labels that training lacks, and count as wrong. The first is %s.",
            *(len(unseen), first_unseen),
        )
    return numbers
