"""The logit lens: what the model would predict if it stopped after each layer."""

import pandas as pd
import torch

from ..models.decoder import Decoder
from ..models.errors import check_range
from .edits import Edit
from .prompts import Prompts
from .recording import run
from .workspace import Location, describe, finish


@torch.no_grad()
def logit_lens(
    model: Decoder,
    prompt: Prompts,
    *,
    position: int = -1,
    top_k: int = 1,
    edits: Edit | list[Edit] | None = None,
    bos: bool | None = None,
    workspace: Location | None = None,
) -> pd.DataFrame:
    """The likeliest tokens after each layer, read through the final norm and the unembedding.

    `final_rank` and `final_probability` follow the token that the whole model predicts.
    """
    check_range("top_k", top_k, 1, model.config.vocab_size)
    result = run(model, prompt, record="resid_post", edits=edits or (), bos=bos)
    result.only_position(position)
    residuals = torch.stack([record[0, position] for record in result.records.values()])
    probabilities = model.unembed(residuals).float().softmax(dim=-1).cpu()
    top, ids = probabilities.topk(top_k)
    final = probabilities[:, ids[-1, 0], None]
    columns = {
        "layer": torch.arange(len(top))[:, None],
        "rank": torch.arange(1, top_k + 1),
        "id": ids,
        "probability": top,
        "final_rank": (probabilities > final).sum(dim=1, keepdim=True) + 1,
        "final_probability": final,
    }
    table = pd.DataFrame({name: c.expand_as(top).flatten().numpy() for name, c in columns.items()})
    vocabulary = model.tokenizer.vocabulary
    table.insert(2, "token", [vocabulary.text([token]) for token in table["id"]])
    sequence = result.ids[0].tolist()
    text = prompt if isinstance(prompt, str) else vocabulary.text(sequence)
    options = {"prompt": text, "position": position, "top_k": top_k, "bos": bos}
    options |= {"edits": edits} if edits else {}
    return finish(table, describe("lens", model, "", sequence, options), model, workspace)
