"""`attention`: where heads look in one prompt."""

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from layerscope.data.prompts import Prompts, spelling_of, text_of
from layerscope.lens.components import components_of, find_unit
from layerscope.lens.edits import Edit, edit_options, listed_edits
from layerscope.lens.entry import experiment
from layerscope.lens.recording import Run, check_rows, run
from layerscope.models.call import Call
from layerscope.models.decoder import Decoder
from layerscope.results.workspace import Location, describe, finish


@experiment
@torch.no_grad()
def attention(
    model: Decoder,
    prompt: Prompts,
    *,
    head: str | None = None,
    position: int | None = None,
    edits: Edit | list[Edit] | None = None,
    bos: bool | None = None,
    workspace: Location | None = None,
) -> pd.DataFrame:
    """Every head's attention from one token, by default the last, or one `head`'s from all."""
    config = model.config
    heads = components_of(config, ["head"], range(config.n_layers))
    if head is not None:
        heads = [find_unit(config, head, "head")]
    edits, layers = listed_edits(edits), {each.layer for each in heads}
    # A whole pattern grows with the square of the prompt, so only an edit of it calls for one.
    edited = (site for each in edits for site, _ in each.places(config))
    whole = {site.layer for site in edited if site.name in ("scores", "pattern")}
    sites = [(name, n) for n in layers for name in (["pattern"] if n in whole else ["q", "k"])]
    result = run(model, prompt, record=sites, edits=edits, bos=bos)
    only = result.only_position(-1 if position is None else position)
    ids = result.ids[0].tolist()
    queries = np.arange(len(ids)) if head is not None and position is None else np.array([only])
    check_rows(len(heads) * int((queries + 1).sum()), "Name a position, or shorten the prompt.")
    patterns = {
        n: result["pattern", n][0, :, queries] if n in whole else _rows(result, n, queries.tolist())
        for n in layers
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
    text = text_of(model, prompt, ids, bos)
    options = {
        "prompt": text,
        "head": head,
        "position": position,
        "bos": bos,
        **edit_options(edits),
    }
    manifest = describe("attention", model, "", ids, options)
    return finish(table, manifest | spelling_of(model, [text], [ids], bos), model, workspace)


def _rows(result: Run, layer: int, queries: list[int]) -> Float[Tensor, "head query key"]:
    """Some rows of a layer's pattern, from its recorded queries and keys."""
    keys = torch.arange(result.ids.shape[1], device=result.ids.device)[None]
    call = Call(keys[:, queries], regimes=0 * keys[:, :1], key_positions=keys)
    q, k = result["q", layer][:, queries], result["k", layer]
    attention = result.model.blocks[layer].attention
    return attention.pattern(q, [attention.centred(k)], call)[0]
