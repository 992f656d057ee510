"""`index`: one pass over a corpus that keeps examples and statistics for every neuron."""

import logging
import math
import shutil
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import safetensors.numpy
import safetensors.torch
import torch

from ...models.call import Activations
from ...models.decoder import Decoder
from ...models.errors import InputError, check_range
from ...models.layers import linear
from ...models.sites import Site
from ..batching import batches, watch
from ..components import GROUPS, Layers, components_of, find_layers
from ..corpus import Corpus, CorpusReader
from ..defaults import DEFAULT_CONTEXT, DEFAULT_TOP_K, DEFAULT_WORKSPACE
from ..progress import progress
from ..weights import largest
from ..workspace import Location, Result, Workspace, describe
from . import layout
from .examples import SAMPLE_BINS, Windows
from .statistics import LayerStatistics
from .tokens import CorpusTokens

log = logging.getLogger(__name__)

MAX_EXAMPLES = 200_000_000  # over all neurons; each takes 60 bytes of memory
_HISTOGRAM_TOKENS, _LARGEST_HISTOGRAM_STEP = 8192, 16
_LOGITS_AT_ONCE = 25_000_000


def index(
    model: Decoder,
    corpus: Corpus,
    *,
    top_k: int = DEFAULT_TOP_K,
    context: int | None = None,
    layers: Layers = None,
    documents: str = "paragraphs",
    text: str = "text",
    bos: bool | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    workspace: Location = DEFAULT_WORKSPACE,
) -> pd.DataFrame:
    """Build the neuron index in the workspace, and return one row of statistics per neuron.

    `corpus` is files, folders or DataFrames. `context` counts the BOS, and is by default 128 or
    the model's own if that is less. `text` names the column of a table.
    """
    config, store = model.config, Workspace(workspace)
    chosen = find_layers(config, layers)
    check_range("top_k", top_k, 1, 1000)
    n_neurons = sum(math.prod(config.neuron_shape(layer)) for layer in chosen)
    if 2 * n_neurons * (top_k + SAMPLE_BINS) > MAX_EXAMPLES:
        raise InputError(
            f"{n_neurons:,} neurons with top_k={top_k} exceed the limit of {MAX_EXAMPLES:,} "
            "examples. Index fewer layers at a time."
        )
    context = min(DEFAULT_CONTEXT, config.context) if context is None else context
    reader = CorpusReader(corpus, documents, text)
    with store.draft() as draft, TemporaryDirectory(dir=store.folder, prefix=".draft-") as scratch:
        # Tokenising comes first, so that a bad file is found before the long part begins.
        windows = (w for w in reader.windows(model, context, bos) if len(w.ids) > 1)
        tokens = CorpusTokens(windows, Path(scratch))
        options = {"top_k": top_k, "context": context, "layers": chosen, "documents": documents}
        options |= {"text": text, "bos": bos, "seed": seed}
        manifest = describe("index", model, ", ".join(reader.names), tokens.digest, options)
        manifest |= {
            "fingerprint": model.fingerprint(),
            "weights_stamp": model.weights_stamp,
            "config": asdict(config),
            "tokens": tokens.n_tokens,
            "bos_id": next(iter(model.tokenizer.prefix(bos)), None),
        }
        log.info("Indexing %d tokens in %d windows", tokens.n_tokens, len(tokens.windows))
        statistics = _read_corpus(model, tokens, chosen, top_k, batch_size, seed)
        summaries = []
        for layer in chosen:
            finished = statistics.pop(layer)
            safetensors.torch.save_file(finished.arrays(), draft / layout.layer_file(layer))
            names = components_of(config, GROUPS["neurons"], [layer])
            columns = {name: values.numpy() for name, values in finished.summary().items()}
            summaries.append(
                pd.DataFrame({"component": map(str, names), "layer": layer, **columns})
            )
        tokens.save(draft / layout.CORPUS_FILE)
        _save_vocabulary(model, draft)
        _save_values(
            model, chosen, draft, store.results("index", fingerprint=manifest["fingerprint"])
        )
        table = pd.concat(summaries, ignore_index=True)
        table.attrs = manifest
        store.publish(draft, table)
    return table


def _read_corpus(
    model: Decoder,
    tokens: CorpusTokens,
    layers: list[int],
    top_k: int,
    batch_size: int | None,
    seed: int,
) -> dict[int, LayerStatistics]:
    step = min(max(1, tokens.n_tokens // _HISTOGRAM_TOKENS), _LARGEST_HISTOGRAM_STEP)
    sizes = {layer: math.prod(model.config.neuron_shape(layer)) for layer in layers}
    statistics = {n: LayerStatistics(n, sizes[n], top_k, step, model.device) for n in layers}

    def update(site: Site, activations: Activations) -> None:
        statistics[site.layer].update(activations.flatten(2), windows)

    with progress("Indexing", tokens.n_tokens) as advance:
        for starts, sequences in tokens.parts():
            for batch in batches(model, sequences, batch_size):
                batch_starts = torch.from_numpy(starts[batch.rows]).to(model.device)
                windows = Windows.of(batch.ids, batch.mask, batch_starts, seed)
                watch(model, batch, [Site("neurons", layer) for layer in layers], update)
                advance(int(batch.mask.sum()))
    return statistics


def _save_vocabulary(model: Decoder, folder: Path) -> None:
    """The bytes of every token, so that the index can be read without the model."""
    tokens = list(map(model.tokenizer.vocabulary.bytes_of, range(model.config.vocab_size)))
    arrays = {
        "bytes": np.frombuffer(b"".join(tokens), np.uint8),
        "edges": np.cumsum([0, *map(len, tokens)]),
    }
    safetensors.numpy.save_file(arrays, folder / layout.VOCABULARY_FILE)


@torch.no_grad()
def _save_values(model: Decoder, layers: list[int], folder: Path, earlier: list[Result]) -> None:
    """The tokens that each value promotes and suppresses, which depend on the weights alone."""
    n_tokens = min(layout.N_VALUE_TOKENS, model.config.vocab_size)
    with progress("Projecting values to the vocabulary", len(layers)) as advance:
        for layer in layers:
            name = layout.values_file(layer)
            if stored := [r.folder / name for r in earlier if (r.folder / name).exists()]:
                shutil.copyfile(stored[0], folder / name)
                continue
            values = model.blocks[layer].ffn.values.flatten(0, -2)
            ids, scores = [], []
            for part in values.split(max(1, _LOGITS_AT_ONCE // model.config.vocab_size)):
                logits = linear(part.contiguous(), model.unembedding)
                high, promoted = largest(logits, n_tokens)
                low, suppressed = largest(logits.neg_(), n_tokens)
                ids.append(torch.stack([promoted, suppressed], dim=1).int().cpu())
                scores.append(torch.stack([high, -low], dim=1).float().cpu())
            arrays = {"ids": torch.cat(ids), "logits": torch.cat(scores)}
            safetensors.torch.save_file(arrays, folder / name)
            advance(1)
