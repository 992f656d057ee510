"""`ablate`: how much a task's score changes when components are removed."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from itertools import chain
from random import Random

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from layerscope.data.corpus import Corpus, CorpusReader
from layerscope.data.tables import Table
from layerscope.defaults import DEFAULT_CONFIRMED, DEFAULT_CONTEXT
from layerscope.lens.components import Component, Layers, find_components
from layerscope.lens.entry import experiment
from layerscope.lens.means import has_mean, read_reference
from layerscope.lens.positions import Positions, positions_name
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError, check_choice, check_pairing, check_range
from layerscope.results.reproducing import FROM_PYTHON
from layerscope.results.workspace import Location, describe, finish

from .confirming import with_confirmation
from .effects import EffectScale, component_effects
from .joint_ablation import joint_effect, random_orders
from .mean_ablation import with_means
from .sweep.component_sets import ComponentSets
from .sweep.engine import Sweep
from .sweep.metrics import MetricFunction
from .sweep.tree import Example
from .tasks.task import Columns, Task, corpus_task, one_row, read_task, show_tokens

log = logging.getLogger(__name__)


@experiment
def ablate(
    model: Decoder,
    components: str | Iterable[str],
    task: Table | None = None,
    *,
    corpus: Corpus | None = None,
    mode: str = "zero",
    positions: Positions = "all",
    layers: Layers = None,
    top: int | None = None,
    together: bool = False,
    confirm: int = DEFAULT_CONFIRMED,
    metric: str | MetricFunction = "task",
    reference: Corpus | None = None,
    donor: str | None = None,
    prompt: str = "prompt",
    answer: str = "answer",
    foil: str | None = None,
    corrupted: str | None = None,
    exact_answers: bool = False,
    rows: int | None = None,
    context: int | None = None,
    documents: str = "auto",
    text: str = "text",
    bos: bool | None = None,
    seed: int = 0,
    memory_gb: float | None = None,
    workspace: Location | None = None,
) -> pd.DataFrame:
    """Ablate each component in turn, or all `together`. `effect` is ablated minus baseline.

    `components` holds names such as `"L9H9"` and groups such as `"heads"`. The score is a `task`'s
    metric or the loss on a `corpus`, unless `metric` is `"kl"` or a function. The mode `mean`
    averages a `reference` corpus, by default the prompts; `resample` copies from a `donor`,
    `"corrupted"` or `"other"`. `prompt`, `answer`, `foil` and `corrupted` name a table's columns,
    or with no task and no corpus are the texts themselves.

    The `confirm` strongest zero ablations, or the `top` ones, are measured again with the mean, in
    `mean_effect`. They are `confirmed` if at least a quarter of their effect remains.
    """
    check_choice("mode", mode, ("zero", "mean", "resample"))
    check_range("`confirm`", confirm, 0)
    if not callable(metric):
        check_choice("metric", metric, ("task", "kl", "loss"))
    is_written = task is None and corpus is None and prompt != "prompt" and answer != "answer"
    if (task is None) == (corpus is None) and not is_written:
        raise InputError("Give one thing to score: a task, a corpus, or a prompt and its answer.")
    reads_text = corpus is not None or reference is not None
    has_text_options = (context, documents, text) != (None, "auto", "text")
    has_columns = (prompt, answer, foil, corrupted) != ("prompt", "answer", None, None)
    check_pairing("The metric `loss`", metric == "loss", "a corpus", corpus is not None)
    check_pairing("A reference", reference is not None, "the mode `mean`", mode == "mean")
    is_confirmable = mode == "zero" and not together
    check_pairing(
        "`confirm`", confirm not in (0, DEFAULT_CONFIRMED), "single zero ablations", is_confirmable
    )
    check_pairing("A donor", donor, "the mode `resample`", mode == "resample")
    check_pairing("`top`", top is not None, "single components, not `together`", not together)
    check_pairing("`context`, `documents` or `text`", has_text_options, "a corpus", reads_text)
    check_pairing("A column's name", has_columns, "a task", corpus is None)
    names = [components] if isinstance(components, str) else list(components)
    chosen = find_components(model.config, names, layers)
    columns = Columns(prompt=prompt, answer=answer, foil=foil, corrupted=corrupted)
    context = min(DEFAULT_CONTEXT, model.config.context) if context is None else context
    corpus_names = None
    if corpus is None:
        source, named = (one_row(columns), Columns()) if task is None else (task, columns)
        scored = read_task(
            model, source, named, positions, rows, exact_answers=exact_answers, bos=bos, seed=seed
        )
        show_tokens(model, scored)
    else:
        reader = CorpusReader(corpus, documents, text)
        scored = corpus_task(model, reader, positions, rows, context=context, bos=bos)
        corpus_names = reader.names

    spare = scored.spare if top and not callable(metric) else []
    examples = _prepared(scored, spare, mode, donor, seed)
    sweep = Sweep(model, examples, scored.metric, memory_gb=memory_gb)
    metric_name = scored.metric_name
    if metric not in ("task", "loss"):
        sweep = replace(sweep, metric=metric)
        metric_name = "KL" if metric == "kl" else getattr(metric, "__name__", "function")
    orders = random_orders(model, chosen, seed) if together else []
    reference_names = None
    if mode == "mean":
        sequences = [example.prompt for example in scored.examples]
        if reference is not None:
            reader = CorpusReader(reference, documents, text)
            sequences = read_reference(model, reader, context, bos)
            reference_names = reader.names
        sweep = with_means(
            sweep,
            chain(chosen, *orders),
            sequences,
            by_position=corpus is None,
            is_own=reference is None,
        )
        log.info(
            "The mean is over %s: %d tokens. It goes by position in %d of %d rows, which follow "
            "its templates.",
            ", ".join(reference_names or ["the prompts"]),
            sum(len(sequence) - 1 for sequence in sequences),
            sum(any(example.mean_rows) for example in sweep.examples[: len(scored.examples)]),
            len(scored.examples),
        )

    scale = EffectScale(torch.tensor([float(example.n_read) for example in examples]))
    if together:
        table = joint_effect(sweep, chosen, orders, scale)
    else:
        table = component_effects(sweep, chosen, scale, top=top, n_spare=len(spare), seed=seed)
    if is_confirmable and confirm:
        table = _confirmed(table, sweep, scored, top or confirm, has_templates=corpus is None)
    if "difference" in metric_name and table["baseline"].iloc[0] < 0:
        log.warning("The model prefers the foils, so a negative effect strengthens a wrong answer")
    table = table.assign(mode=mode, positions=positions_name(positions), metric=metric_name)
    options = {
        "components": names,
        "mode": mode,
        "positions": positions_name(positions),
        "layers": layers,
        "top": top,
        "together": together,
        "metric": metric_name,
        "reference": reference_names,
        "donor": donor,
        "exact_answers": exact_answers,
        "rows": len(scored.examples),
        "context": context if reads_text else None,
        "documents": documents,
        "text": text,
        "corpus": corpus_names,
        "confirm": confirm,
        "bos": bos,
        "seed": seed,
        **asdict(columns),
    }
    manifest = describe(
        "ablate", model, "" if is_written else scored.name, scored.content(), options
    )
    if callable(metric):
        manifest[FROM_PYTHON] = "a metric"
    manifest["prompts"] = scored.prompts(model)
    return finish(table, manifest | table.attrs, model, workspace)


def _prepared(
    task: Task, spare: list[Example], mode: str, donor: str | None, seed: int
) -> list[Example]:
    """The examples with the donors that the mode reads, and only the positions that it edits."""
    examples = task.examples + spare
    if mode != "zero":
        examples = _past_the_first_position(examples)
        if not any(example.edited for example in examples):
            raise InputError(f"The mode `{mode}` leaves the first position alone. Choose others.")
    if mode != "resample":
        return [replace(example, donor=None) for example in examples]
    donor = donor or ("corrupted" if any(example.donor for example in examples) else "other")
    check_choice("donor", donor, ("corrupted", "other"))
    if donor == "corrupted":
        task.check_corrupted()
        log.info("Resampling from each row's corrupted prompt")
        return examples
    prompts = list(dict.fromkeys(tuple(example.prompt) for example in task.examples))
    if len(prompts) < 2:
        raise InputError("Resampling needs a `corrupted` column or at least two different prompts.")
    log.info("Resampling from another row, drawn with seed %d", seed)
    random = Random(seed)

    def other_than(own: list[int]) -> list[int]:
        return next(list(drawn) for drawn in random.sample(prompts, 2) if list(drawn) != own)

    return [replace(example, donor=other_than(example.prompt)) for example in examples]


def _past_the_first_position(examples: Sequence[Example]) -> list[Example]:
    return [replace(example, edited=example.edited - {0}) for example in examples]


def _confirmed(
    table: pd.DataFrame, sweep: Sweep, task: Task, count: int, has_templates: bool
) -> pd.DataFrame:
    examples = _past_the_first_position(sweep.examples[: len(task.examples)])
    prompts = [example.prompt for example in examples]
    if not (has_mean(prompts) and any(example.edited for example in examples)):
        log.info("Nothing is confirmed with the mean, which needs more tokens past the first")
        return table
    scale = EffectScale(torch.tensor([float(example.n_read) for example in examples]))

    def mean_effects(rows: list[int]) -> Float[np.ndarray, "row"]:
        chosen = [Component.parse(name) for name in table["component"][rows]]
        averaging = with_means(
            replace(sweep, examples=examples),
            chosen,
            prompts,
            by_position=has_templates,
            is_own=True,
        )
        scores = averaging.run(ComponentSets.singly(chosen), "Confirming", len(chosen))
        return scale.table(chosen, scores, list(range(len(examples))))["effect"].to_numpy()

    return with_confirmation(table, mean_effects, count)
