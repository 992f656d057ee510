"""The logit lens: what the model would predict if it stopped after each layer."""

import pandas as pd
import torch

from layerscope.lens.components import find_layers
from layerscope.lens.entry import experiment
from layerscope.lens.recording import check_rows, run
from layerscope.models.decoder import Decoder
from layerscope.models.errors import check_range
from layerscope.options.declaring import with_options
from layerscope.options.inspecting import LensOptions

from .filing import finish_reading
from .weights import largest

_ROWS_AT_ONCE = 128


@experiment
@with_options(LensOptions)
@torch.no_grad()
def logit_lens(model: Decoder, options: LensOptions) -> pd.DataFrame:
    """The likeliest tokens after each layer, read through the final norm and the unembedding.

    `final_rank` and `final_probability` follow the token that the whole model predicts.
    `position=None` reads every position.
    """
    check_range("top_k", options.top_k, 1, model.config.vocab_size)
    chosen, last = (
        find_layers(model.config, options.layers),
        ("resid_post", model.config.n_layers - 1),
    )
    result = run(
        model,
        options.prompt,
        record=["resid_post", last],
        layers=chosen,
        edits=options.edits,
        bos=options.bos,
    )
    only, sequence = result.only_position(options.position or 0), result.ids[0].tolist()
    positions = torch.arange(len(sequence)) if options.position is None else torch.tensor([only])
    check_rows(
        len(positions) * len(chosen) * options.top_k, "Ask for fewer tokens, layers or positions."
    )
    states = torch.stack([result["resid_post", layer][0] for layer in (*chosen, last[1])], dim=1)
    parts = []
    for some in positions.split(max(1, _ROWS_AT_ONCE // len(chosen))):
        # The last layer stands at the end either way.
        read = states[some.tolist(), : len(chosen) + (last[1] not in chosen)]
        probabilities = model.unembed(read).softmax(dim=-1)
        top, ids = (
            t.unflatten(0, read.shape[:2])
            for t in largest(probabilities.flatten(0, 1), options.top_k)
        )
        final = probabilities.take_along_dim(ids[:, -1:, :1], dim=2)
        columns = {
            "layer": torch.tensor([*chosen, -1][: read.shape[1]])[:, None],
            "position": some[:, None, None],
            "rank": torch.arange(1, options.top_k + 1),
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
    return finish_reading("lens", table, result, options, all_positions=options.position is None)
