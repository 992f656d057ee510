"""`trace`: causal tracing of a fact (Meng et al. 2022)."""

import logging
from dataclasses import replace

import pandas as pd
import torch

from layerscope.lens.components import Component
from layerscope.lens.entry import experiment
from layerscope.models.decoder import Decoder
from layerscope.models.errors import check_range
from layerscope.results.progress import progress
from layerscope.results.workspace import Location, describe, finish

from .effects import EffectScale
from .sweep.component_sets import ComponentSets
from .sweep.engine import Sweep
from .tasks.task import Columns, read_task, show_tokens

log = logging.getLogger(__name__)


@experiment
def trace(
    model: Decoder,
    prompt: str,
    *,
    subject: str,
    answer: str,
    noise: float = 3.0,
    samples: int = 10,
    window: int | None = None,
    exact_answers: bool = False,
    bos: bool | None = None,
    seed: int = 0,
    memory_gb: float | None = None,
    workspace: Location | None = None,
) -> pd.DataFrame:
    """Blur the subject's embeddings with noise, then restore one clean state at a time.

    `effect` is the probability that the answer regains. `noise` is in standard deviations of the
    token embeddings. Attention and FFN outputs are restored in a `window` of layers around the
    one named, by default about a fifth of the depth.
    """
    n_layers = model.config.n_layers
    window = n_layers // 5 | 1 if window is None else window
    check_range("The window", window, 1, n_layers)
    check_range("The noise", noise, 0.001, 1000)
    check_range("The number of samples", samples, 1, 1000)
    fact = pd.DataFrame([{"prompt": prompt, "answer": answer, "subject": subject}])
    fact.attrs["name"] = "the fact"
    task = read_task(model, fact, Columns(), "subject", exact_answers=exact_answers, bos=bos)
    show_tokens(model, task)
    (clean,) = task.examples
    spread = noise * float(model.embedding.detach().std()) * model.config.embed_scale
    seeds = torch.randint(
        2**31, (samples, clean.length), generator=torch.Generator().manual_seed(seed)
    )
    noisy = [
        replace(
            clean,
            donor=clean.prompt,
            noise={at: row[at] for at in clean.edited},
            noise_scale=spread,
        )
        for row in seeds.tolist()
    ]
    sweep = Sweep(model, [clean], "probability", memory_gb=memory_gb)
    clean_probability = float(sweep.base_scores())

    named = [Component(n, kind) for kind in ("resid", "attention", "mlp") for n in range(n_layers)]
    groups = [[each] if each.kind == "resid" else _around(each, window, n_layers) for each in named]
    labels, parts = model.tokenizer.vocabulary.labels(clean.prompt), []
    with progress("Tracing", len(labels)) as advance:
        for position, label in enumerate(labels):
            restored = [replace(each, edited=frozenset([position])) for each in noisy]
            scores = replace(sweep, examples=restored).run(ComponentSets(groups))
            part = EffectScale(torch.ones(samples)).table(named, scores, list(range(samples)))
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
    options = {"prompt": prompt, "subject": subject, "answer": answer, "noise": noise, "seed": seed}
    options |= {"samples": samples, "window": window, "exact_answers": exact_answers, "bos": bos}
    return finish(table, describe("trace", model, "", task.content(), options), model, workspace)


def _around(centre: Component, window: int, n_layers: int) -> list[Component]:
    first = centre.layer - window // 2
    return [centre._replace(layer=n) for n in range(max(first, 0), min(first + window, n_layers))]
