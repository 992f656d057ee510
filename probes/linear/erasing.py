"""`erase`: whether the model uses what a probe reads, by the loss when it is erased."""

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from layerscope.data.corpus import CorpusReader, window_length
from layerscope.lens.batching import batches
from layerscope.lens.editing import Editor
from layerscope.lens.edits import Edit
from layerscope.lens.entry import experiment
from layerscope.lens.recording import token_losses
from layerscope.models.decoder import Decoder
from layerscope.models.errors import check_range
from layerscope.options.declaring import with_options
from layerscope.options.probing import EraseOptions
from layerscope.results.intervals import mean_of
from layerscope.results.progress import progress
from layerscope.results.workspace import describe, finish

from .fitting.closed_form import Eraser
from .saved import open_probe

_RANDOM_DRAWS = 5


@experiment
@with_options(EraseOptions)
@torch.no_grad()
def erase(model: Decoder, options: EraseOptions) -> pd.DataFrame:
    """The rise in next-token loss under LEACE, beside projecting out as many random directions.

    The text is a `corpus`, by default the probe's own test texts. `excess` is the rise less the
    random ones' mean.
    """
    check_range("max_tokens", options.max_tokens, 2, 10_000_000)
    opened = open_probe(model, options.probe, layer=options.layer, workspace=options.workspace)
    if options.corpus is None:
        texts = opened.result.table("predictions")[["text"]].drop_duplicates()
        reader = CorpusReader(
            texts.sample(frac=1, random_state=options.seed % 2**32), max_tokens=options.max_tokens
        )
    else:
        reader = CorpusReader(options.corpus, options.documents, options.text, options.max_tokens)
    context = window_length(model)
    windows = [
        w.ids for w in reader.windows(model, context, opened.options["bos"]) if len(w.ids) > 1
    ]
    mean, rank = opened.eraser.mean, opened.eraser.rank
    edits, generator = [[], [opened.erase()]], torch.Generator().manual_seed(options.seed)
    for _ in range(_RANDOM_DRAWS):
        axes = torch.linalg.qr(torch.randn(len(mean), rank, generator=generator)).Q.T.to(mean)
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
    corpus_names = None if options.corpus is None else reader.names
    recorded = options.recorded(probe=opened.result.name, layer=opened.place, corpus=corpus_names)
    manifest = describe("erase", model, opened.result.manifest["data"], windows, recorded)
    return finish(pd.DataFrame([row]), manifest, model, options.workspace)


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
                call.hook, call.sites = editor.hook(call.positions), editor.sites
                start = entering if layer else model.embed(batch.ids, call)
                final = model.run_layers(start, call, start=layer)
                by_edit.append(token_losses(model, final, batch.ids, batch.mask).cpu())
            losses.append(torch.stack(by_edit))
            units += [row for row in batch.rows for _ in windows[row][1:]]
            advance(int(batch.mask.sum()))
    return torch.cat(losses, dim=1), units
