"""`ablate`: how much a task's score changes when components are removed."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from random import Random

import numpy as np
import pandas as pd
from jaxtyping import Float

from layerscope.data.corpus import CorpusReader, window_length
from layerscope.lens.components import Component
from layerscope.lens.entry import experiment
from layerscope.lens.means import has_mean
from layerscope.lens.positions import positions_name
from layerscope.lens.references import read_reference
from layerscope.lens.selecting import Components, find_components
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError, check_choice, check_pairing, check_range
from layerscope.options.causal import AblateOptions
from layerscope.options.declaring import with_options

from .confirming import with_confirmation
from .effects import EffectScale, component_effects
from .joint_ablation import joint_effect, random_orders
from .mean_ablation import with_means
from .sweep.component_sets import ComponentSets
from .sweep.engine import Sweep
from .sweep.forest import Example
from .sweeping import describe_sweep, finish_sweep, start_sweep
from .tasks.task import Task, corpus_task, read_task, show_tokens, written_task

log = logging.getLogger(__name__)


@experiment
@with_options(AblateOptions)
def ablate(model: Decoder, options: AblateOptions) -> pd.DataFrame:
    """Ablate each component in turn, or all `together`. `effect` is ablated minus baseline.

    `components` holds names such as `"L9H9"` and groups such as `"heads"`. The score is a `task`'s
    metric or the loss on a `corpus`, unless `metric` is `"kl"` or a function. The mode `mean`
    averages a `reference` corpus, by default the prompts; `resample` copies from a `donor`,
    `"corrupted"` or `"other"`. `prompt`, `answer`, `foil` and `corrupted` name a table's columns,
    or with no task and no corpus are the texts themselves.

    The `confirm` strongest zero ablations, or the `top` ones, are measured again with the mean, in
    `mean_effect`. They are `confirmed` if at least a quarter of their effect remains.
    """
    _check(options)
    is_corpus, mode = options.corpus is not None, options.mode
    chosen = find_components(model.config, options.component_names, options.layers)
    context = window_length(model, options.context)
    corpus, reference = (
        None if source is None else CorpusReader(source, options.documents, options.text)
        for source in (options.corpus, options.reference)
    )
    task = _read(model, options, corpus, context)
    spare = task.spare if options.top and not callable(options.metric) else []
    examples = _prepared(task, spare, mode, options.donor, options.seed)
    sequences = [example.prompt for example in task.examples]
    if reference:
        sequences = read_reference(model, reference, context, options.bos)
    manifest = describe_sweep(
        "ablate",
        model,
        task,
        options,
        corpus=corpus and corpus.names,
        reference=reference and reference.names,
        context=context if corpus or reference else None,
    )
    sweep = start_sweep(model, task, examples, options, manifest, sequences)

    orders = random_orders(model, list(chosen), options.seed) if options.together else []
    if mode == "mean":
        sites = chosen.sites() | {each.site for order in orders for each in order}
        sweep = with_means(sweep, sites, sequences, by_position=not is_corpus, is_own=not reference)
        log.info(
            "The mean is over %s: %d tokens. It goes by position in %d of %d rows, which follow "
            "its templates.",
            ", ".join(reference.names) if reference else "the prompts",
            sum(len(sequence) - 1 for sequence in sequences),
            sum(any(example.mean_rows) for example in sweep.examples[: len(task.examples)]),
            len(task.examples),
        )

    scale = EffectScale.per_prediction(examples)
    if options.together:
        table = joint_effect(sweep, list(chosen), orders, scale)
    else:
        table = component_effects(sweep, chosen, scale, options.top, len(spare), options.seed)
    if mode == "zero" and options.confirm and not options.together:
        table = _confirmed(table, sweep, task, options.top or options.confirm, not is_corpus)
    _, metric_name = task.scored_by(options.metric)
    if "difference" in metric_name and table["baseline"].iloc[0] < 0:
        log.warning("The model prefers the foils, so a negative effect strengthens a wrong answer")
    table = table.assign(mode=mode, positions=positions_name(options.positions), metric=metric_name)
    return finish_sweep(table, sweep, options, manifest)


def _check(options: AblateOptions) -> None:
    mode, metric, has_corpus = options.mode, options.metric, options.corpus is not None
    check_choice("mode", mode, ("zero", "mean", "resample"))
    check_range("`confirm`", options.confirm, 0)
    if not callable(metric):
        check_choice("metric", metric, ("task", "kl", "loss"))
    n_sources = (options.task is not None) + has_corpus
    is_written = options.any_given("prompt") and options.any_given("answer")
    if n_sources == 2 or (n_sources == 0 and not is_written):
        raise InputError("Give one thing to score: a task, a corpus, or a prompt and its answer.")
    has_reference, is_single = options.reference is not None, not options.together
    confirms = options.confirm and options.any_given("confirm")
    has_text_options = options.any_given("context", "documents", "text")
    reads_text = has_corpus or has_reference
    check_pairing("The metric `loss`", metric == "loss", "a corpus", has_corpus)
    check_pairing("A reference", has_reference, "the mode `mean`", mode == "mean")
    check_pairing("`confirm`", confirms, "single zero ablations", mode == "zero" and is_single)
    check_pairing("A donor", options.donor, "the mode `resample`", mode == "resample")
    check_pairing("`top`", options.top is not None, "single components, not `together`", is_single)
    check_pairing("`context`, `documents` or `text`", has_text_options, "a corpus", reads_text)
    check_pairing("A column's name", options.names_columns(), "a task", not has_corpus)


def _read(
    model: Decoder, options: AblateOptions, corpus: CorpusReader | None, context: int
) -> Task:
    if corpus:
        return corpus_task(model, corpus, context, options, options.positions)
    if options.task is None:
        task = written_task(model, options, options.positions)
    else:
        task = read_task(model, options.task, options, options.positions)
    show_tokens(model, task)
    return task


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
    scale = EffectScale.per_prediction(examples)

    def mean_effects(rows: list[int]) -> Float[np.ndarray, "row"]:
        chosen = Components.of(map(Component.parse, table["component"][rows]))
        averaging = with_means(
            replace(sweep, examples=examples),
            chosen.sites(),
            prompts,
            by_position=has_templates,
            is_own=True,
        )
        scores = averaging.run(ComponentSets.singly(chosen), "Confirming", len(chosen))
        return scale.table(chosen.names(), scores, list(range(len(examples))))["effect"].to_numpy()

    return with_confirmation(table, mean_effects, count)
