"""`attention`: where heads look in one prompt."""

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from layerscope.lens.components import find_head
from layerscope.lens.edits import listed_edits
from layerscope.lens.entry import experiment
from layerscope.lens.recording import Run, check_rows, run
from layerscope.lens.selecting import components_of
from layerscope.models.call import visible_keys
from layerscope.models.decoder import Decoder
from layerscope.options.declaring import with_options
from layerscope.options.inspecting import AttentionOptions

from .filing import finish_reading


@experiment
@with_options(AttentionOptions)
@torch.no_grad()
def attention(model: Decoder, options: AttentionOptions) -> pd.DataFrame:
    """Every head's attention from one token, by default the last, or one `head`'s from all."""
    config = model.config
    heads = list(components_of(config, ["head"], range(config.n_layers)))
    if options.head is not None:
        heads = [find_head(config, options.head)]
    edits, layers = listed_edits(options.edits), {each.layer for each in heads}
    # A whole pattern grows with the square of the prompt, so only an edit of it calls for one.
    edited = (site for each in edits for site, _ in each.places(config))
    whole = {site.layer for site in edited if site.name in ("scores", "pattern")}
    sites = [(name, n) for n in layers for name in (["pattern"] if n in whole else ["q", "k"])]
    result = run(model, options.prompt, record=sites, edits=edits, bos=options.bos)
    only = result.only_position(-1 if options.position is None else options.position)
    ids = result.ids[0].tolist()
    queries = (
        np.arange(len(ids))
        if options.head is not None and options.position is None
        else np.array([only])
    )
    check_rows(len(heads) * int((queries + 1).sum()), "Name a position, or shorten the prompt.")
    rows = queries.tolist()
    patterns = {
        layer: result["pattern", layer][0, :, rows]
        if layer in whole
        else _rows(result, layer, rows)
        for layer in layers
    }
    weights = torch.stack([patterns[layer][unit] for layer, _, unit in heads])
    which, row, key = np.indices(weights.shape).reshape(3, -1)
    labels = np.array(model.tokenizer.vocabulary.labels(ids), object)
    columns = {
        "component": np.array(list(map(str, heads)))[which],
        "position": queries[row],
        "token": labels[queries[row]],
        "key": key,
        "key_token": labels[key],
        "weight": weights.flatten().float().cpu().numpy(),
    }
    table = pd.DataFrame(columns)[key <= queries[row]].reset_index(drop=True)
    return finish_reading("attention", table, result, options)


def _rows(result: Run, layer: int, queries: list[int]) -> Float[Tensor, "head query key"]:
    """Some rows of a layer's pattern, from its recorded queries and keys."""
    block = result.model.blocks[layer]
    q, k = result["q", layer][:, queries].to(block.device), result["k", layer].to(block.device)
    keys = torch.arange(k.shape[1], device=block.device)[None]
    mask = visible_keys(keys[:, queries], keys, block.attention.window)
    return block.attention.pattern(q, block.attention.centred(k), mask)[0].to(result.model.device)
