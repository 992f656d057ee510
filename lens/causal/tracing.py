"""`trace`: causal tracing of a fact (Meng et al. 2022)."""

import logging
from dataclasses import replace

import pandas as pd
import torch

from layerscope.lens.components import Component
from layerscope.lens.entry import experiment
from layerscope.models.decoder import Decoder
from layerscope.models.errors import check_range
from layerscope.options.causal import TraceOptions
from layerscope.options.declaring import with_options
from layerscope.options.shared import TaskOptions
from layerscope.results.progress import progress
from layerscope.results.workspace import describe, finish

from .effects import EffectScale
from .sweep.component_sets import ComponentSets
from .sweep.engine import Sweep
from .tasks.task import read_task, show_tokens

log = logging.getLogger(__name__)


@experiment
@with_options(TraceOptions)
def trace(model: Decoder, options: TraceOptions) -> pd.DataFrame:
    """Blur the subject's embeddings with noise, then restore one clean state at a time.

    `effect` is the probability that the answer regains. `noise` is in standard deviations of the
    token embeddings. Attention and FFN outputs are restored in a `window` of layers around the
    one named, by default about a fifth of the depth.
    """
    n_layers = model.config.n_layers
    window = n_layers // 5 | 1 if options.window is None else options.window
    check_range("The window", window, 1, n_layers)
    check_range("The noise", options.noise, 0.001, 1000)
    check_range("The number of samples", options.samples, 1, 1000)
    cells = {"prompt": options.prompt, "answer": options.answer, "subject": options.subject}
    fact = pd.DataFrame([cells])
    fact.attrs["name"] = "the fact"
    reading = TaskOptions(exact_answers=options.exact_answers, bos=options.bos)
    task = read_task(model, fact, reading, "subject")
    show_tokens(model, task)
    (clean,) = task.examples
    spread = options.noise * float(model.embedding.detach().std()) * model.config.embed_scale
    generator = torch.Generator().manual_seed(options.seed)
    seeds = torch.randint(2**31, (options.samples, clean.length), generator=generator)
    noisy = [
        replace(
            clean,
            donor=clean.prompt,
            noise={at: row[at] for at in clean.edited},
            noise_scale=spread,
        )
        for row in seeds.tolist()
    ]
    sweep = Sweep(model, [clean], "probability", memory_gb=options.memory_gb)
    clean_probability = float(sweep.base_scores())

    named = [Component(n, kind) for kind in ("resid", "attention", "mlp") for n in range(n_layers)]
    groups = [[each] if each.kind == "resid" else _around(each, window, n_layers) for each in named]
    names, scale = list(map(str, named)), EffectScale.per_prediction(noisy)
    labels, parts = model.tokenizer.vocabulary.labels(clean.prompt), []
    with progress("Tracing", len(labels)) as advance:
        for position, label in enumerate(labels):
            restored = [replace(each, edited=frozenset([position])) for each in noisy]
            scores = replace(sweep, examples=restored).run(ComponentSets.of(groups))
            part = scale.table(names, scores, list(range(options.samples)))
            part.insert(1, "position", position)
            part.insert(2, "token", label)
            parts.append(part.assign(in_subject=position in clean.edited))
            advance(1)
    table = pd.concat(parts, ignore_index=True).rename(columns={"baseline": "corrupted"})
    table = table.assign(
        corrupted=table["corrupted"][0], clean=clean_probability, metric="probability"
    )
    if table["corrupted"][0] >= clean_probability:
        log.warning(
            "Noise on the subject does not lower the answer's probability: no fact is recalled"
        )
    manifest = describe("trace", model, "", task.content(), options.recorded(window=window))
    return finish(table, manifest, model, options.workspace)


def _around(centre: Component, window: int, n_layers: int) -> list[Component]:
    first = centre.layer - window // 2
    return [centre._replace(layer=n) for n in range(max(first, 0), min(first + window, n_layers))]
