"""The options of `ablate`, `patch` and `trace`."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated

from . import shared
from .declaring import Flag
from .shared import TASK_HELP, TASK_PANEL

if TYPE_CHECKING:
    from layerscope.data.corpus import Corpus
    from layerscope.data.tables import Table
    from layerscope.lens.causal.sweep.metrics import MetricFunction
    from layerscope.lens.positions import Positions

_ComponentNames = Annotated[
    str | Iterable[str],
    Flag(
        "heads, neurons, experts, layers, attention, mlps, resid, or names such as L9H9.",
        list[str],
        is_argument=True,
    ),
]
_MemoryBudget = Annotated[
    float | None,
    Flag(
        "Working memory for batches.", shown="1, or half of a GPU's free memory", is_recorded=False
    ),
]


@dataclass(frozen=True)
class SweepOptions(shared.TaskOptions, shared.EditedOptions):
    components: _ComponentNames
    _: KW_ONLY
    positions: Annotated[
        "Positions",
        Flag(
            "all, text, last, numbers such as 2,5-7, -2 or -3:, or a task column with a span.", str
        ),
    ] = "all"
    layers: shared.Layers = None
    top: Annotated[int | None, Flag("Find only this many, the strongest.")] = None
    corrupted: Annotated[
        str | None, Flag("The column of corrupted prompts.", shown="corrupted", panel=TASK_PANEL)
    ] = None
    memory_gb: _MemoryBudget = None
    distributed: bool = False

    @cached_property
    def component_names(self) -> list[str]:
        return [self.components] if isinstance(self.components, str) else list(self.components)

    def columns(self) -> dict[str, str | None]:
        return super().columns() | {"corrupted": self.corrupted}


@dataclass(frozen=True)
class AblateOptions(SweepOptions, shared.CorpusOptions, kind="ablate"):
    task: Annotated[
        "Table | None", Flag(TASK_HELP, str | None, panel=TASK_PANEL, is_recorded=False)
    ] = None
    _: KW_ONLY
    corpus: Annotated[
        "Corpus | None",
        Flag("Score the loss on this corpus instead.", panel=TASK_PANEL, names_files=True),
    ] = None
    mode: Annotated[str, Flag("zero, mean or resample.")] = "zero"
    together: Annotated[bool, Flag("Ablate them all at once, beside random sets.")] = False
    confirm: Annotated[
        int, Flag("Measure so many of the strongest zero ablations again with the mean.")
    ] = 10
    metric: Annotated["str | MetricFunction", Flag("task, kl, or loss (with --corpus).", str)] = (
        "task"
    )
    reference: Annotated[
        "Corpus | None", Flag("A corpus for the mean.", shown="the prompts", names_files=True)
    ] = None
    donor: Annotated[
        str | None, Flag("Resample from: corrupted or other.", shown="corrupted, if given")
    ] = None
    context: shared.Context = None


@dataclass(frozen=True)
class PatchOptions(SweepOptions, kind="patch"):
    task: Annotated["Table", Flag(TASK_HELP, str, panel=TASK_PANEL, is_recorded=False)]
    _: KW_ONLY
    direction: Annotated[
        str, Flag("restore: clean into corrupted. corrupt: corrupted into clean.")
    ] = "restore"
    by_position: Annotated[bool, Flag("One position at a time.")] = False
    to: Annotated[
        str | None, Flag("Patch only the path to logits, or to an input such as L8H6.v.")
    ] = None
    metric: "str | MetricFunction | None" = None


@dataclass(frozen=True)
class TraceOptions(shared.ExperimentOptions, kind="trace"):
    prompt: Annotated[str, Flag(is_argument=True)]
    _: KW_ONLY
    subject: Annotated[str, Flag("The words of the prompt that get noise.")]
    answer: Annotated[str, Flag("What should follow the prompt.")]
    noise: Annotated[float, Flag("In standard deviations of the embeddings.")] = 3.0
    samples: Annotated[int, Flag("Draws of noise.")] = 10
    window: Annotated[
        int | None, Flag("Attention or FFN layers restored at once.", shown="a fifth of all")
    ] = None
    exact_answers: shared.ExactAnswers = False
    seed: shared.Seed = 0
    memory_gb: _MemoryBudget = None
