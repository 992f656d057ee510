"""Values: whether a memory promotes the token that follows its triggers."""

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int

from layerscope.lens.index.all_neurons import AllNeurons
from layerscope.lens.inspection.weights import value_logits
from layerscope.models.decoder import Decoder
from layerscope.results.progress import progress

from .measures import Measures

N_CONFIDENT = 100
N_DECILES = 10
_SHUFFLES = 20


def measure_values(
    model: Decoder, all_neurons: AllNeurons, measures: Measures, random: np.random.Generator
) -> pd.DataFrame:
    """Returns a row for each neuron. Nulls pair a value with another key of its layer."""
    parts = []
    with progress("Projecting values", len(all_neurons.index.layers)) as advance:
        for layer in all_neurons.index.layers:
            rows = np.flatnonzero(all_neurons.neurons["layer"] == layer)
            parts.append(_layer_cases(model, all_neurons, layer, rows, random))
            advance(1)
    cases = pd.concat(parts)
    measures.add("agreement", cases)
    measures.add("next_token_rank", cases, median=True)

    by_confidence = cases.sort_values("confidence", ascending=False)
    deciles = N_DECILES - np.arange(len(cases)) * N_DECILES // len(cases)
    cases["decile"] = pd.Series(deciles, by_confidence.index)
    for decile in range(1, N_DECILES + 1):
        some = by_confidence[deciles == decile]
        measures.add_group("agreement_by_confidence", f"decile {decile}", some, "agreement")
    measures.add(
        "confident_precision", by_confidence.groupby("layer").head(N_CONFIDENT), "precision"
    )
    for name in ("precision", "any_match"):
        best = by_confidence.head(N_CONFIDENT)
        measures.add_group(f"confident_{name}", "most confident of all", best, name)
    leaders = by_confidence.head(N_CONFIDENT).index
    measures.add("among_most_confident", cases.assign(leads=cases.index.isin(leaders)), "leads")

    spell = all_neurons.index.vocabulary.text
    for name in ("token", "next_token", "promoted"):
        cases[name] = cases[name].map({n: spell([n]) for n in cases[name].unique().tolist()})
    return cases[[name for name in cases if not str(name).endswith("_null")]]


@torch.no_grad()
def _layer_cases(
    model: Decoder,
    all_neurons: AllNeurons,
    layer: int,
    rows: Int[np.ndarray, "neuron"],
    random: np.random.Generator,
) -> pd.DataFrame:
    following, predicted = all_neurons.next_tokens[rows], all_neurons.predicted[rows]
    # A neuron that never fired has no trigger, and at a document's end nothing comes next.
    (known,) = ((following[:, 0] >= 0) & (all_neurons.levels[rows, 0] > 0)).nonzero()
    partners = np.tile(np.arange(len(rows)), (_SHUFFLES + 1, 1))
    partners[1:, known] = random.permuted(partners[1:, known], axis=1)
    matches = following[partners] == predicted[:, None]  # [pairing, neuron, trigger]
    precision = matches.sum(axis=2) / (following[partners] >= 0).sum(axis=2).clip(min=1)

    targets = torch.from_numpy(following[partners[:2], 0].T.clip(min=0)).to(model.device).long()
    signs = torch.from_numpy(1 - 2.0 * all_neurons.is_negative[rows]).float().to(model.device)
    ranks, confidence = torch.empty(len(rows), 2), torch.empty(len(rows))
    for part, logits in value_logits(model, layer):
        logits = logits.float().mul_(signs[part, None])
        scratch = torch.empty_like(logits)
        for pairing, own in enumerate(logits.gather(1, targets[part]).T):
            ranks[part, pairing] = 1 + torch.gt(logits, own[:, None], out=scratch).sum(dim=1).cpu()
        confidence[part] = 1 / logits.sub_(logits.amax(dim=1, keepdim=True)).exp_().sum(1).cpu()

    columns = {
        "component": all_neurons.neurons["component"].to_numpy()[rows],
        "layer": layer,
        "token": all_neurons.own_side(all_neurons.tokens)[rows, 0],
        "next_token": following[:, 0],
        "promoted": predicted,
        "confidence": confidence.numpy(),
        "next_token_rank": ranks[:, 0].numpy(),
        "next_token_rank_null": ranks[:, 1].numpy(),
    }
    paired = {"agreement": matches[..., 0], "precision": precision, "any_match": precision > 0}
    for name, values in paired.items():
        columns |= {name: values[0], f"{name}_null": values[1:].mean(axis=0)}
    return pd.DataFrame(columns, rows).take(known)
