"""The logit lens: what the model would predict if it stopped after each layer."""

import pandas as pd
import torch

from layerscope.data.prompts import Prompts, spelling_of, text_of
from layerscope.lens.components import Layers, find_layers
from layerscope.lens.edits import Edit, edit_options
from layerscope.lens.entry import experiment
from layerscope.lens.recording import check_rows, run
from layerscope.models.decoder import Decoder
from layerscope.models.errors import check_range
from layerscope.results.workspace import Location, describe, finish

from .weights import largest

_ROWS_AT_ONCE = 128


@experiment
@torch.no_grad()
def logit_lens(
    model: Decoder,
    prompt: Prompts,
    *,
    position: int | None = -1,
    top_k: int = 1,
    layers: Layers = None,
    edits: Edit | list[Edit] | None = None,
    bos: bool | None = None,
    workspace: Location | None = None,
) -> pd.DataFrame:
    """The likeliest tokens after each layer, read through the final norm and the unembedding.

    `final_rank` and `final_probability` follow the token that the whole model predicts.
    `position=None` reads every position.
    """
    check_range("top_k", top_k, 1, model.config.vocab_size)
    chosen, last = find_layers(model.config, layers), ("resid_post", model.config.n_layers - 1)
    result = run(
        model, prompt, record=["resid_post", last], layers=chosen, edits=edits or (), bos=bos
    )
    only, sequence = result.only_position(position or 0), result.ids[0].tolist()
    positions = torch.arange(len(sequence)) if position is None else torch.tensor([only])
    check_rows(len(positions) * len(chosen) * top_k, "Ask for fewer tokens, layers or positions.")
    states = torch.stack([result["resid_post", layer][0] for layer in (*chosen, last[1])], dim=1)
    parts = []
    for some in positions.split(max(1, _ROWS_AT_ONCE // len(chosen))):
        # The last layer stands at the end either way.
        read = states[some.tolist(), : len(chosen) + (last[1] not in chosen)]
        probabilities = model.unembed(read).softmax(dim=-1)
        top, ids = (
            t.unflatten(0, read.shape[:2]) for t in largest(probabilities.flatten(0, 1), top_k)
        )
        final = probabilities.take_along_dim(ids[:, -1:, :1], dim=2)
        columns = {
            "layer": torch.tensor([*chosen, -1][: read.shape[1]])[:, None],
            "position": some[:, None, None],
            "rank": torch.arange(1, top_k + 1),
            "id": ids,
            "probability": top,
            "final_rank": probabilities.gt_(final).sum(dim=2, keepdim=True).long() + 1,
            "final_probability": final,
        }
        arrays = {
            n: c.expand_as(top)[:, : len(chosen)].flatten().cpu().numpy()
            for n, c in columns.items()
        }
        parts.append(pd.DataFrame(arrays))
    table, vocabulary = pd.concat(parts, ignore_index=True), model.tokenizer.vocabulary
    table.insert(3, "token", [vocabulary.text([token]) for token in table["id"].tolist()])
    text = text_of(model, prompt, sequence, bos)
    options = {"prompt": text, "position": position, "all_positions": position is None}
    settings = {"top_k": top_k, "layers": layers, "bos": bos, **edit_options(edits)}
    manifest = describe("lens", model, "", sequence, options | settings)
    return finish(table, manifest | spelling_of(model, [text], [sequence], bos), model, workspace)
