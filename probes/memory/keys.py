"""Keys: what a memory's triggers have in common, and which of their tokens matter."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from layerscope.lens.batching import batches, watch
from layerscope.lens.index.all_neurons import AllNeurons
from layerscope.lens.index.layout import SIDES
from layerscope.models.call import Activations
from layerscope.models.decoder import Decoder
from layerscope.models.sites import Site
from layerscope.results.progress import progress

from .measures import Measures

_KEYS_COMPARED, _TRIGGERS_COMPARED = 200, 25
_TOPIC_TOKENS = 32  # before the trigger's last
_TOPIC_QUANTILE = 0.95  # of unrelated pairs' similarity
_TRIGGERS_SHORTENED = 2
_REMOVALS = ("first", "last", "random")


def sample_keys(
    all_neurons: AllNeurons, layer: int, count: int, random: np.random.Generator
) -> Int[np.ndarray, "key"]:
    """Rows of `all_neurons`, among the layer's neurons that fired in at least two places."""
    fired = (all_neurons.levels > 0).sum(axis=1) > 1
    return random.permutation(np.flatnonzero((all_neurons.neurons["layer"] == layer) & fired))[
        :count
    ]


def measure_patterns(
    all_neurons: AllNeurons, measures: Measures, random: np.random.Generator
) -> None:
    """The null deals the layer's triggers out to its keys at random."""
    counts = np.bincount(all_neurons.ids, minlength=all_neurons.index.config.vocab_size)
    rarity = np.log(len(all_neurons.index.ends) / np.maximum(counts, 1)).clip(min=0)
    cases = []
    for layer in all_neurons.index.layers:
        keys = sample_keys(all_neurons, layer, _KEYS_COMPARED, random)
        triggers = all_neurons.triggers[keys, :_TRIGGERS_COMPARED]
        dealt, is_filled = triggers.copy(), triggers >= 0
        shuffled: np.ndarray = random.permutation(triggers[is_filled])
        dealt[is_filled] = shuffled
        real, null = (
            [_pairs(all_neurons, row[row >= 0], rarity) for row in rows]
            for rows in (triggers, dealt)
        )
        if real:
            bar = np.quantile(np.concatenate([pairs[2] for pairs in null]), _TOPIC_QUANTILE)
            cases += [
                [layer, key, *_shares(own, bar), *_shares(other, bar)]
                for key, own, other in zip(keys, real, null, strict=True)
            ]
    names = ["same_last_token", "same_last_bigram", "same_topic_only", "same_token_or_topic"]
    frame = pd.DataFrame(cases, columns=["layer", "neuron", *names, *(f"{n}_null" for n in names)])
    for name in names:
        measures.add(name, frame)


def _pairs(
    all_neurons: AllNeurons,
    triggers: Int[np.ndarray, "trigger"],
    rarity: Float[np.ndarray, "vocab"],
) -> Float[np.ndarray, "3 pair"]:
    """For each pair of triggers: the same last token, the same last two, and the cosine of the
    earlier tokens, each weighted by its rarity."""
    starts = all_neurons.starts_of(triggers)[:, None]
    offsets = np.maximum(triggers[:, None] - np.arange(_TOPIC_TOKENS + 1), starts)
    tokens = all_neurons.ids[offsets]
    distinct, columns = np.unique(tokens[:, 1:], return_inverse=True)
    bags = np.zeros((len(triggers), len(distinct)))
    weights: np.ndarray = rarity[tokens[:, 1:]]
    np.put_along_axis(bags, columns.reshape(len(triggers), -1), weights, axis=1)
    bags /= np.linalg.norm(bags, axis=1, keepdims=True).clip(min=1e-9)
    a, b = np.triu_indices(len(triggers), 1)
    same = tokens[a, :2] == tokens[b, :2]
    return np.stack([same[:, 0], same.all(axis=1), (bags @ bags.T)[a, b]])


def _shares(pairs: Float[np.ndarray, "3 pair"], bar: float) -> list[float]:
    token, bigram, cosine = pairs
    topic = (cosine > bar) * (1 - token)
    return [token.mean(), bigram.mean(), topic.mean(), (token + topic).mean()]


def measure_removal(
    model: Decoder,
    all_neurons: AllNeurons,
    n_keys: int,
    measures: Measures,
    random: np.random.Generator,
) -> None:
    """The relative change of a trigger's activation when one of its tokens is deleted."""
    cases: list[list[float]] = []
    layers = all_neurons.index.layers
    with progress("Removing tokens from triggers", sum(layers) + len(layers)) as advance:
        for layer in layers:
            cases += _removals(
                model, all_neurons, layer, sample_keys(all_neurons, layer, n_keys, random), random
            )
            advance(layer + 1)
    names = [f"remove_{which}" for which in _REMOVALS]
    frame = pd.DataFrame(cases, columns=["layer", "unit", *names])
    frame["neuron"] = frame["unit"]
    for name in names:
        measures.add(name, frame)
    measures.add(
        "last_minus_first", frame.assign(last_minus_first=frame[names[1]] - frame[names[0]])
    )


def _removals(
    model: Decoder,
    all_neurons: AllNeurons,
    layer: int,
    keys: Int[np.ndarray, "key"],
    random: np.random.Generator,
) -> Iterator[list[float]]:
    first = int(all_neurons.index.manifest["bos_id"] is not None)
    first_row = int(all_neurons.neurons["layer"].searchsorted(layer))
    triggers, sequences = [], []
    for key in keys.tolist():
        name, side = all_neurons.neurons["component"][key], SIDES[int(all_neurons.is_negative[key])]
        examples = all_neurons.index.examples(name, side)[
            all_neurons.levels[key][all_neurons.triggers[key] >= 0] > 0
        ]
        long_enough = [e for e in examples.to_dict("records") if len(e["ids"]) >= first + 3]
        for example in long_enough[:_TRIGGERS_SHORTENED]:
            ids = example["ids"]
            triggers.append((key, example))
            for at in (first, random.integers(first + 1, len(ids) - 1)):
                sequences.append(ids[:at] + ids[at + 1 :])
    found = [0.0] * len(sequences)

    def read(_: Site, neurons: Activations) -> None:
        ends = [length - 1 for length in batch.lengths]
        columns = [int(triggers[row // 2][0] - first_row) for row in batch.rows]
        values = neurons.flatten(2)[list(range(len(ends))), ends, columns].tolist()
        for row, value in zip(batch.rows, values, strict=True):
            found[row] = value

    for batch in batches(model, sequences):
        with batch.halved_if_short():
            watch(model, batch, [Site("neurons", layer)], read)
    for number, (key, example) in enumerate(triggers):
        # Without its last token a trigger ends one position sooner, where the index has a value.
        last = example["strip_activations"][example["strip_position"] - 1]
        changed = (found[2 * number], last, found[2 * number + 1])
        yield [layer, key, *(value / example["activation"] - 1 for value in changed)]
