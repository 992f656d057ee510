"""`patch`: copying activations between the runs of a clean prompt and a corrupted one."""

import logging
from dataclasses import replace

import pandas as pd

from layerscope.lens.entry import experiment
from layerscope.lens.selecting import Components, find_components
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError, check_choice
from layerscope.options.causal import PatchOptions
from layerscope.options.declaring import with_options
from layerscope.results.progress import progress

from .effects import EffectScale, component_effects
from .sweep.engine import Sweep
from .sweep.forest import Example
from .sweep.paths import Paths, find_receiver
from .sweeping import describe_sweep, finish_sweep, start_sweep
from .tasks.task import Task, read_task, show_tokens

log = logging.getLogger(__name__)

_SMALLEST_GAP = 1e-3  # relative to the rows' typical score


@experiment
@with_options(PatchOptions)
def patch(model: Decoder, options: PatchOptions) -> pd.DataFrame:
    """Patch each component in turn. `effect` is 0 at the corrupted run's score and 1 at the clean.

    `restore` copies clean activations into the corrupted run, and `corrupt` does the reverse.
    `to` patches only the path from each head to `"logits"` or to a head's input (`"L8H6.v"`).
    """
    to = options.to
    check_choice("direction", options.direction, ("restore", "corrupt"))
    if not callable(options.metric):
        check_choice("metric", options.metric or "task", ["task"])
    if sum([options.by_position, to is not None, options.top is not None]) > 1:
        raise InputError("Choose one of `by_position`, `to` and `top`.")
    chosen = find_components(model.config, options.component_names, options.layers)
    receiver = None if to is None else find_receiver(model.config, to, chosen)
    task = read_task(model, options.task, options, options.positions)
    _check_pairs(task)
    show_tokens(model, task)

    spare = task.spare if options.top and not callable(options.metric) else []
    manifest = describe_sweep("patch", model, task, options)
    clean = start_sweep(model, task, task.examples + spare, options, manifest)
    swapped = [replace(each, prompt=each.donor or [], donor=each.prompt) for each in clean.examples]
    corrupted = replace(clean, examples=swapped)
    high, low = clean.base_scores(), corrupted.base_scores()
    own = list(range(len(task.examples)))
    ends = {"clean": float(high[own].mean()), "corrupted": float(low[own].mean())}
    if abs(ends["clean"] - ends["corrupted"]) <= _SMALLEST_GAP * float(high[own].abs().mean()):
        raise InputError(
            f"The clean and corrupted runs score alike ({ends['clean']:.4f} and "
            f"{ends['corrupted']:.4f}), so no share of their difference can be measured."
        )

    sweep = corrupted if options.direction == "restore" else clean
    scale = EffectScale(high - low, low)
    if options.by_position:
        table = _by_position(sweep, task.examples, chosen, scale)
    elif to is not None:
        n_layers = model.config.n_layers
        end = receiver.layer if receiver else n_layers
        senders = Components.of(head for head in chosen if head.layer < end)
        scores = sweep.run(Paths(senders, receiver, n_layers), "Patching paths")
        table = scale.table(senders.names(), scores, own).assign(to=to)
    else:
        table = component_effects(sweep, chosen, scale, options.top, len(spare), options.seed)
    positions, metric_name = manifest["options"]["positions"], manifest["options"]["metric"]
    table = table.drop(columns="baseline").assign(
        direction=options.direction, positions=positions, metric=metric_name, **ends
    )
    return finish_sweep(table, sweep, options, manifest)


def _check_pairs(task: Task) -> None:
    task.check_corrupted()
    rows = zip(task.places, task.examples, strict=True)
    lengths = [(place, len(each.prompt), len(each.donor or [])) for place, each in rows]
    if unequal := [row for row in lengths if row[1] != row[2]]:
        place, clean, corrupted = unequal[0]
        raise InputError(
            f"In {place}, the prompt has {clean} tokens and the corrupted one {corrupted}. "
            f"Patching needs them equal, and {len(unequal)} of {len(lengths)} rows are not; see "
            "`layerscope tokens`. `ablate --mode resample` takes such pairs."
        )


def _by_position(
    sweep: Sweep, clean: list[Example], components: Components, scale: EffectScale
) -> pd.DataFrame:
    """Prompts of different lengths are aligned at their ends, where positions are negative."""
    lengths = [len(example.prompt) for example in clean]
    span = range(lengths[0]) if len(set(lengths)) == 1 else range(-min(lengths), 0)
    labels = sweep.model.tokenizer.vocabulary.labels(clean[0].prompt)
    parts = []
    with progress("Patching by position", len(span)) as advance:
        for position in span:
            examples = [
                replace(example, edited=example.edited & {position % len(example.prompt)})
                for example in sweep.examples
            ]
            if any(example.edited for example in examples):
                part = component_effects(replace(sweep, examples=examples), components, scale)
                part.insert(1, "position", position)
                part.insert(2, "token", labels[position])
                parts.append(part)
            advance(1)
    if not parts:
        raise InputError("The chosen positions lie before the start of the shortest prompt.")
    return pd.concat(parts, ignore_index=True)
