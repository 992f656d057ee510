"""Options that several experiments have, singly and in groups."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from layerscope.defaults import Location

from .declaring import Flag, Options

if TYPE_CHECKING:
    from layerscope.lens import components
    from layerscope.lens.edits import Edits

MODEL_PANEL, TASK_PANEL = "Model", "Task"
TASK_HELP = (
    "ioi, induction, greater-than, agreement, facts, the public blimp or relations, or a table of "
    "prompt and answer."
)

Seed = Annotated[int, Flag("For every random choice.")]
Layers = Annotated["components.Layers", Flag("Such as 8-11 or 0,3.", str | None, "all")]
Bos = Annotated[
    bool | None,
    Flag(
        "Put the BOS token in front.",
        shown="the model's custom",
        panel=MODEL_PANEL,
        is_negatable=True,
    ),
]
Device = Annotated[
    str | None,
    Flag(
        "cpu, cuda, cuda:N, mps, or several with commas.", shown="best present", panel=MODEL_PANEL
    ),
]
Context = Annotated[int | None, Flag("Tokens in a window of a corpus, with the BOS.", shown="128")]
MaxTokens = Annotated[int | None, Flag("Read only this much of the corpus.", shown="all")]
BatchSize = Annotated[int | None, Flag("Texts at once.", shown="what fits", is_recorded=False)]
IndexName = Annotated[str | None, Flag("An index's name.", shown="newest")]
ProbeName = Annotated[str | None, Flag("A probe result's name.", shown="newest")]
ProbeLayer = Annotated[str | int | None, Flag("The probe's layer or head.", str | None, "its best")]
ExactAnswers = Annotated[bool, Flag("Add no space before answers.", panel=TASK_PANEL)]
Port = Annotated[int | None, Flag("On 127.0.0.1.", shown="first free from 8501")]


@dataclass(frozen=True, kw_only=True)
class ExperimentOptions(Options):
    """Of an experiment that tokenises text, and saves its table if it is given a workspace."""

    bos: Bos = None
    workspace: Location | None = None


@dataclass(frozen=True, kw_only=True)
class EditedOptions(ExperimentOptions):
    edits: "Edits" = None

    def __post_init__(self) -> None:
        if isinstance(self.edits, Iterator):  # they are read again for the manifest
            object.__setattr__(self, "edits", list(self.edits))


@dataclass(frozen=True, kw_only=True)
class CorpusOptions(Options):
    documents: Annotated[
        str,
        Flag(
            "A text file's documents: auto (paragraphs, with wrapped prose joined), paragraphs "
            "(as written), unwrapped (all joined), lines or files."
        ),
    ] = "auto"
    text: Annotated[str, Flag("A table's column of text.")] = "text"


@dataclass(frozen=True, kw_only=True)
class TaskOptions(ExperimentOptions):
    prompt: Annotated[str, Flag("The column of prompts.", panel=TASK_PANEL)] = "prompt"
    answer: Annotated[str, Flag("The column of answers.", panel=TASK_PANEL)] = "answer"
    foil: Annotated[
        str | None, Flag("The column of wrong answers.", shown="foil", panel=TASK_PANEL)
    ] = None
    exact_answers: ExactAnswers = False
    rows: Annotated[
        int | None,
        Flag("Use the first N rows.", shown="all; 32 if built in; 100 if public", panel=TASK_PANEL),
    ] = None
    seed: Seed = 0

    def columns(self) -> dict[str, str | None]:
        """A table's own names for a task's columns."""
        return {"prompt": self.prompt, "answer": self.answer, "foil": self.foil}

    def names_columns(self) -> bool:
        return self.any_given(*self.columns())
