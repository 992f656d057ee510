"""`erase`: whether the model uses what a probe reads, by the loss when it is erased."""

from functools import partial

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from layerscope.data.corpus import Corpus, CorpusReader
from layerscope.defaults import DEFAULT_CONTEXT, DEFAULT_WORKSPACE
from layerscope.lens.batching import batches
from layerscope.lens.edits import Edit, Editor
from layerscope.lens.entry import experiment
from layerscope.lens.recording import token_losses
from layerscope.models.decoder import Decoder
from layerscope.models.errors import check_range
from layerscope.results.intervals import mean_of
from layerscope.results.progress import progress
from layerscope.results.workspace import Location, describe, finish

from .fitting.closed_form import Eraser
from .saved import open_probe

_RANDOM_DRAWS = 5


@experiment
@torch.no_grad()
def erase(
    model: Decoder,
    probe: str | None = None,
    *,
    layer: str | int | None = None,
    corpus: Corpus | None = None,
    documents: str = "auto",
    text: str = "text",
    max_tokens: int = 2048,
    seed: int = 0,
    workspace: Location = DEFAULT_WORKSPACE,
) -> pd.DataFrame:
    """The rise in next-token loss under LEACE, beside projecting out as many random directions.

    The text is a `corpus`, by default the probe's own test texts. `excess` is the rise less the
    random ones' mean.
    """
    check_range("max_tokens", max_tokens, 2, 10_000_000)
    opened = open_probe(model, probe, layer=layer, workspace=workspace)
    if corpus is None:
        texts = opened.result.table("predictions")[["text"]].drop_duplicates()
        reader = CorpusReader(
            texts.sample(frac=1, random_state=seed % 2**32), max_tokens=max_tokens
        )
    else:
        reader = CorpusReader(corpus, documents, text, max_tokens)
    context = min(DEFAULT_CONTEXT, model.config.context)
    windows = [
        w.ids for w in reader.windows(model, context, opened.options["bos"]) if len(w.ids) > 1
    ]
    mean, rank = opened.eraser.mean, opened.eraser.rank
    edits, generator = [[], [opened.erase()]], torch.Generator().manual_seed(seed)
    for _ in range(_RANDOM_DRAWS):
        axes = torch.linalg.qr(torch.randn(len(mean), rank, generator=generator)).Q.T
        edits.append([opened.edit("erase at random", Eraser(mean, axes, axes).remove)])
    (clean, erased, *random), units = _losses(model, windows, edits, opened.site.layer)
    rises = torch.stack(random) - clean
    row = {"probe": opened.result.name, "layer": opened.place, "directions": rank}
    row["baseline"] = float(clean.mean())
    row |= zip(("effect", "low", "high"), mean_of((erased - clean).numpy(), units), strict=True)
    for name, summary in (("effect", torch.mean), ("min", torch.min), ("max", torch.max)):
        row[f"random_{name}"] = float(summary(rises.mean(dim=1)))
    excess = mean_of((erased - clean - rises.mean(dim=0)).numpy(), units)
    row |= zip(("excess", "excess_low", "excess_high"), excess, strict=True)
    options = {"probe": opened.result.name, "layer": opened.place, "max_tokens": max_tokens}
    options |= {"corpus": None if corpus is None else reader.names, "seed": seed}
    options |= {"documents": documents, "text": text}
    manifest = describe("erase", model, opened.result.manifest["data"], windows, options)
    return finish(pd.DataFrame([row]), manifest, model, workspace)


def _losses(
    model: Decoder, windows: list[list[int]], edits: list[list[Edit]], layer: int
) -> tuple[Float[Tensor, "edit token"], list[int]]:
    """Each token's loss under each list of edits, and its window. Earlier layers run once."""
    losses, units = [], []
    with progress("Erasing", sum(map(len, windows))) as advance:
        for batch in batches(model, windows):
            sequences, by_edit = [windows[row] for row in batch.rows], []
            call = model.plain_call(list(map(len, sequences)))
            entering = model.run_layers(model.embed(batch.ids, call), call, stop=layer)
            for some in edits:
                editor = Editor(model, some, sequences)
                call.hook, call.sites = (
                    partial(editor.apply, positions=call.positions),
                    editor.by_site,
                )
                start = entering if layer else model.embed(batch.ids, call)
                final = model.run_layers(start, call, start=layer)
                by_edit.append(token_losses(model, final, batch.ids, batch.mask).cpu())
            losses.append(torch.stack(by_edit))
            units += [row for row in batch.rows for _ in windows[row][1:]]
            advance(int(batch.mask.sum()))
    return torch.cat(losses, dim=1), units
