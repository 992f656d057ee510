"""Held-out text: choosing it, and one pass over it that feeds every test that needs one."""

from itertools import pairwise

import numpy as np
import torch

from layerscope.data.corpus import CorpusReader
from layerscope.lens.batching import batches, watch
from layerscope.lens.index.all_neurons import AllNeurons
from layerscope.lens.inspection.sub_updates import coefficients
from layerscope.lens.recording import choose_sites
from layerscope.models.call import Activations
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError
from layerscope.models.sites import Site
from layerscope.results.progress import progress

from .causal import CausalTest
from .composition import Composition
from .measures import Measures
from .middle import MiddleRange

_FEWEST_WINDOWS = 5
_ONE_PREFIX_IN = 8  # a prefix costs three projections to the vocabulary in every layer


def choose_windows(
    model: Decoder,
    all_neurons: AllNeurons,
    reader: CorpusReader,
    n_tokens: int,
    random: np.random.Generator,
) -> list[list[int]]:
    """A random sample of the windows that the index has not seen."""
    options = all_neurons.index.manifest["options"]
    unseen = {
        np.array(window.ids, np.int32).tobytes(): window.ids
        for window in reader.windows(model, options["context"], options["bos"])
        if len(window.ids) > 2
    }
    for start, end in pairwise([0, *all_neurons.index.ends.tolist()]):
        unseen.pop(all_neurons.ids[start:end].tobytes(), None)
    if len(unseen) < _FEWEST_WINDOWS:
        raise InputError(
            f"{', '.join(reader.names)} has fewer than {_FEWEST_WINDOWS} passages that are not in "
            "the index. Give other text with `--test`."
        )
    windows = list(unseen.values())
    windows = [windows[n] for n in random.permutation(len(windows))]
    totals = np.cumsum([len(window) for window in windows])
    return windows[: max(_FEWEST_WINDOWS, int(totals.searchsorted(n_tokens, side="right")))]


@torch.no_grad()
def measure_held_out(
    model: Decoder,
    all_neurons: AllNeurons,
    windows: list[list[int]],
    measures: Measures,
    random: np.random.Generator,
) -> None:
    config, n_tokens = model.config, sum(map(len, windows))
    names = ["router"] * bool(config.experts) + ["neuron_pre", "neurons", "mlp_out"]
    sites = choose_sites(config, names, all_neurons.index.layers)
    sites += choose_sites(config, ["resid_mid", "resid_post"])
    composition = Composition(model, all_neurons, random)
    causal, middle = (
        CausalTest(model, all_neurons, windows, random),
        MiddleRange(model, all_neurons, random),
    )

    def read(site: Site, tensor: Activations) -> None:
        values = tensor[rows, positions].flatten(1)
        if site.name == "router":
            routers[site.layer] = values
        if site.name == "neurons":
            weights = coefficients(model, site.layer, values, routers.get(site.layer))
            causal.watch(site.layer, values, weights, numbers, positions)
            middle.watch(site.layer, values, batch.ids[rows, positions])
            values = weights
        at_prefixes[site] = values[prefixes]

    with progress("Reading held-out text", n_tokens) as advance:
        for batch in batches(model, windows):
            # Past the sink, and where the next token is known.
            rows, positions = batch.mask[:, 2:].nonzero(as_tuple=True)
            positions, numbers = positions + 1, rows.new_tensor(batch.rows)[rows]
            prefixes = random.permutation(len(rows))[::_ONE_PREFIX_IN].tolist()
            routers: dict[int, Activations] = {}
            at_prefixes: dict[Site, Activations] = {}
            watch(model, batch, sites, read)
            composition.watch(
                at_prefixes, numbers[prefixes], batch.ids[rows, positions + 1][prefixes]
            )
            advance(int(batch.mask.sum()))
    for test in (composition, causal, middle):
        test.measure(measures)
