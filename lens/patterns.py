"""`attention`: where heads look in one prompt."""

import numpy as np
import pandas as pd
import torch

from ..models.decoder import Decoder
from ..models.errors import InputError
from .components import components_of, find_component
from .edits import Edit, edit_options
from .inputs.prompts import Prompts
from .recording import run
from .results.workspace import Location, describe, finish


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
        heads = [find_component(config, head)]
        if heads[0].kind != "head":
            raise InputError(f"{heads[0]} is not a head. Heads are written like L9H9.")
    layers = {each.layer for each in heads}
    result = run(model, prompt, record="pattern", layers=layers, edits=edits or (), bos=bos)
    only = result.only_position(-1 if position is None else position)
    ids = result.ids[0].tolist()
    queries = np.arange(len(ids)) if head is not None and position is None else np.array([only])
    weights = torch.stack(
        [result["pattern", n][0, unit[0], queries.tolist()] for n, _, unit in heads]
    )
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
    text = prompt if isinstance(prompt, str) else model.tokenizer.vocabulary.text(ids)
    options = {
        "prompt": text,
        "head": head,
        "position": position,
        "bos": bos,
        **edit_options(edits),
    }
    return finish(table, describe("attention", model, "", ids, options), model, workspace)
