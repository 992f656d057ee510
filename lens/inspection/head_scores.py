"""`heads`: which heads attend in the well-known ways, measured on repeated random tokens."""

import pandas as pd
import torch

from layerscope.lens.batching import batches, tally
from layerscope.lens.entry import experiment
from layerscope.lens.selecting import components_of
from layerscope.models.call import Activations
from layerscope.models.decoder import Decoder
from layerscope.models.errors import check_range
from layerscope.models.sites import Site, find_sites
from layerscope.options.declaring import with_options
from layerscope.options.inspecting import HeadsOptions
from layerscope.results.workspace import describe, finish

MAX_LENGTH = 1024  # whole patterns are computed
_FIRST_ID, _LAST_ID = 100, 20_000  # common tokens, past the special ones


@experiment
@with_options(HeadsOptions)
def heads(model: Decoder, options: HeadsOptions) -> pd.DataFrame:
    """Each head's mean attention in `samples` random sequences of `length` tokens, said twice.

    It goes to the `previous` token, to the token's earlier `duplicate`, to the one after that
    (`induction`), or to the first position (`sink`).
    """
    config, prefix = model.config, model.tokenizer.prefix(options.bos)
    longest = min(MAX_LENGTH, (config.context - len(prefix)) // 2)
    length = min(100, longest) if options.length is None else options.length
    check_range("The length", length, 3, longest)
    check_range("The number of samples", options.samples, 1, 10_000)
    ids = (min(_FIRST_ID, config.vocab_size // 4), min(_LAST_ID, config.vocab_size))
    drawn = torch.randint(
        *ids, (options.samples, length), generator=torch.Generator().manual_seed(options.seed)
    )
    distances = {"previous": 1, "duplicate": length, "induction": length - 1}
    totals = torch.zeros(config.n_layers, config.n_heads, len(distances) + 1, device=model.device)

    def add(site: Site, pattern: Activations) -> None:
        text = pattern[:, :, len(prefix) :, len(prefix) :]
        attended = [text.diagonal(-distance, 2, 3) for distance in distances.values()]
        means = [each.float().mean(dim=2).sum(dim=0) for each in (*attended, pattern[:, :, 1:, 0])]
        totals[site.layer] += torch.stack(means, dim=1)

    for batch in batches(model, [prefix + 2 * row for row in drawn.tolist()]):
        with batch.halved_if_short():
            tally(model, batch, find_sites(config, "pattern"), add)
    table = pd.DataFrame(
        (totals / options.samples).flatten(0, 1).cpu().numpy(), columns=[*distances, "sink"]
    )
    table.insert(0, "component", components_of(config, ["head"], range(config.n_layers)).names())
    manifest = describe("heads", model, "", drawn, options.recorded(length=length))
    return finish(table, manifest, model, options.workspace)
