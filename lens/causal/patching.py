"""`patch`: copying activations between the runs of a clean prompt and a corrupted one."""

import logging
from collections.abc import Iterable
from dataclasses import asdict, replace

import pandas as pd

from layerscope.data.tables import Table
from layerscope.lens.components import Component, Layers, find_components
from layerscope.lens.entry import experiment
from layerscope.lens.positions import Positions, positions_name
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError, check_choice
from layerscope.results.progress import progress
from layerscope.results.reproducing import FROM_PYTHON
from layerscope.results.workspace import Location, describe, finish

from .effects import EffectScale, component_effects
from .sweep.engine import Sweep
from .sweep.metrics import MetricFunction
from .sweep.paths import Paths, find_receiver
from .sweep.tree import Example
from .tasks.task import Columns, Task, read_task, show_tokens

log = logging.getLogger(__name__)

_SMALLEST_GAP = 1e-3  # relative to the rows' typical score


@experiment
def patch(
    model: Decoder,
    components: str | Iterable[str],
    task: Table,
    *,
    direction: str = "restore",
    positions: Positions = "all",
    by_position: bool = False,
    to: str | None = None,
    layers: Layers = None,
    top: int | None = None,
    metric: str | MetricFunction | None = None,
    prompt: str = "prompt",
    answer: str = "answer",
    foil: str | None = None,
    corrupted: str | None = None,
    exact_answers: bool = False,
    rows: int | None = None,
    bos: bool | None = None,
    seed: int = 0,
    memory_gb: float | None = None,
    workspace: Location | None = None,
) -> pd.DataFrame:
    """Patch each component in turn. `effect` is 0 at the corrupted run's score and 1 at the clean.

    `restore` copies clean activations into the corrupted run, and `corrupt` does the reverse.
    `to` patches only the path from each head to `"logits"` or to a head's input (`"L8H6.v"`).
    """
    check_choice("direction", direction, ("restore", "corrupt"))
    if not callable(metric):
        check_choice("metric", metric or "task", ["task"])
        metric = None
    if sum([by_position, to is not None, top is not None]) > 1:
        raise InputError("Choose one of `by_position`, `to` and `top`.")
    names = [components] if isinstance(components, str) else list(components)
    chosen = find_components(model.config, names, layers)
    receiver = None if to is None else find_receiver(model.config, to, chosen)
    columns = Columns(prompt=prompt, answer=answer, foil=foil, corrupted=corrupted)
    scored = read_task(
        model, task, columns, positions, rows, exact_answers=exact_answers, bos=bos, seed=seed
    )
    _check_pairs(scored)
    show_tokens(model, scored)

    spare = scored.spare if top and metric is None else []
    clean = scored.examples + spare
    swapped = [replace(each, prompt=each.donor or [], donor=each.prompt) for each in clean]
    sweep = Sweep(
        model,
        swapped if direction == "restore" else clean,
        metric or scored.metric,
        memory_gb=memory_gb,
    )
    high, low = (replace(sweep, examples=side).base_scores() for side in (clean, swapped))
    own = list(range(len(scored.examples)))
    ends = {"clean": float(high[own].mean()), "corrupted": float(low[own].mean())}
    if abs(ends["clean"] - ends["corrupted"]) <= _SMALLEST_GAP * float(high[own].abs().mean()):
        raise InputError(
            f"The clean and corrupted runs score alike ({ends['clean']:.4f} and "
            f"{ends['corrupted']:.4f}), so no share of their difference can be measured."
        )
    scale = EffectScale(high - low, low)
    if by_position:
        table = _by_position(sweep, scored.examples, chosen, scale)
    elif to is not None:
        senders = [head for head in chosen if receiver is None or head.layer < receiver.layer]
        scores = sweep.run(Paths(senders, receiver, model.config.n_layers), "Patching paths")
        table = scale.table(senders, scores, own).assign(to=to)
    else:
        table = component_effects(sweep, chosen, scale, top=top, n_spare=len(spare), seed=seed)
    metric_name = getattr(metric, "__name__", "function") if metric else scored.metric_name
    table = table.drop(columns="baseline").assign(
        direction=direction, positions=positions_name(positions), metric=metric_name, **ends
    )
    options = {
        "components": names,
        "direction": direction,
        "positions": positions_name(positions),
        "to": to,
        "by_position": by_position,
        "layers": layers,
        "top": top,
        "metric": metric_name,
        "exact_answers": exact_answers,
        "rows": len(own),
        "bos": bos,
        "seed": seed,
        **asdict(columns),
    }
    manifest = describe("patch", model, scored.name, scored.content(), options)
    if metric:
        manifest[FROM_PYTHON] = "a metric"
    manifest["prompts"] = scored.prompts(model)
    return finish(table, manifest | table.attrs, model, workspace)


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
    sweep: Sweep, clean: list[Example], components: list[Component], scale: EffectScale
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
