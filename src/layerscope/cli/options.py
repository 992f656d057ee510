"""Options that several commands share."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import layerscope as ls
from layerscope.defaults import DEFAULT_WORKSPACE
from layerscope.models.checkpoints.files import model_name
from layerscope.models.config import DEFAULT_MODEL

if TYPE_CHECKING:
    from .output import Output

MODEL, WORKSPACE = DEFAULT_MODEL, Path(DEFAULT_WORKSPACE)
_MODEL, _RESULTS, _TASK = "Model", "Results", "Task"

Model = Annotated[str, Option(help="A hub id or a folder.", rich_help_panel=_MODEL)]
Revision = Annotated[
    str | None,
    Option(help="A hub branch, tag or commit, such as step1000.", rich_help_panel=_MODEL),
]
Device = Annotated[
    str | None,
    Option(help="cpu, cuda, cuda:N or mps.", show_default="best present", rich_help_panel=_MODEL),
]
Dtype = Annotated[str, Option(help="float32, bfloat16 or float16.", rich_help_panel=_MODEL)]
Bos = Annotated[
    bool | None,
    Option(
        "--bos/--no-bos",
        help="Put the BOS token in front.",
        show_default="the model's custom",
        rich_help_panel=_MODEL,
    ),
]

Workspace = Annotated[Path, Option(help="The folder of results.", rich_help_panel=_RESULTS)]
Out = Annotated[
    Path | None,
    Option(
        help="Also write the table to a .csv, .json or .parquet file.", rich_help_panel=_RESULTS
    ),
]
Json = Annotated[bool, Option("--json", help="Print all rows as JSON.", rich_help_panel=_RESULTS)]

Seed = Annotated[int, Option(help="For every random choice.")]
Layers = Annotated[str | None, Option(help="Such as 8-11 or 0,3.", show_default="all")]
TextColumn = Annotated[str, Option(help="A table's column of text.")]
Documents = Annotated[
    str,
    Option(
        help="A text file's documents: auto (paragraphs, with wrapped prose joined), paragraphs "
        "(as written), unwrapped (all joined), lines or files."
    ),
]
MaxTokens = Annotated[
    int | None, Option(help="Read only this much of the corpus.", show_default="all")
]
Index = Annotated[str | None, Option(help="An index's name.", show_default="newest")]
Probe = Annotated[str | None, Option(help="A probe result's name.", show_default="newest")]
ProbeLayer = Annotated[
    str | None, Option("--layer", help="The probe's layer or head.", show_default="its best")
]
Zero = Annotated[list[str] | None, Option(help="Switch a component off. May be repeated.")]
Untrained = Annotated[
    bool,
    Option("--untrained", help="Use random weights, as a control.", rich_help_panel=_MODEL),
]
BatchSize = Annotated[int | None, Option(help="Texts at once.", show_default="what fits")]
Context = Annotated[
    int | None, Option(help="Tokens in a window of a corpus, with the BOS.", show_default="128")
]
Port = Annotated[int | None, Option(help="On 127.0.0.1.", show_default="first free from 8501")]

Positions = Annotated[
    str,
    Option(help="all, text, last, numbers such as 2,5-7, -2 or -3:, or a task column with a span."),
]
Top = Annotated[int | None, Option(help="Find only this many, the strongest.")]
Memory = Annotated[
    float | None,
    Option(help="Working memory for batches.", show_default="1, or half of a GPU's free memory"),
]
TASK_HELP = (
    "ioi, induction, greater-than, agreement, facts, the public blimp or relations, or a table of "
    "prompt and answer."
)
Task = Annotated[str, Option(help=TASK_HELP, rich_help_panel=_TASK)]
PromptColumn = Annotated[str, Option(help="The column of prompts.", rich_help_panel=_TASK)]
AnswerColumn = Annotated[str, Option(help="The column of answers.", rich_help_panel=_TASK)]
FoilColumn = Annotated[
    str | None,
    Option(help="The column of wrong answers.", show_default="foil", rich_help_panel=_TASK),
]
CorruptedColumn = Annotated[
    str | None,
    Option(
        help="The column of corrupted prompts.", show_default="corrupted", rich_help_panel=_TASK
    ),
]
ExactAnswers = Annotated[
    bool, Option("--exact-answers", help="Add no space before answers.", rich_help_panel=_TASK)
]
Rows = Annotated[
    int | None,
    Option(
        help="Use the first N rows.",
        show_default="all; 32 if built in; 100 if public",
        rich_help_panel=_TASK,
    ),
]


@dataclass
class ModelName:
    model: Model = MODEL
    revision: Revision = None

    @property
    def name(self) -> str:
        return model_name(self.model, self.revision)


@dataclass
class Loading(ModelName):
    device: Device = None
    dtype: Dtype = "float32"

    def load(self) -> "ls.Decoder":
        return ls.load(**vars(self))

    def load_without_weights(self) -> "ls.Decoder":
        from layerscope.models.checkpoints.loading import pick_device

        pick_device(self.device)  # one that is absent is refused, as by every other command
        return replace(self, device="meta").load()


@dataclass
class Results:
    workspace: Workspace = WORKSPACE
    out: Out = None
    json: Json = False

    def output(self, only_reads: bool = False) -> "Output":
        from .output import Output  # it imports pandas, which `--help` should not wait for

        return Output(**vars(self), only_reads=only_reads)


@dataclass
class TaskReading:
    prompt: PromptColumn = "prompt"
    answer: AnswerColumn = "answer"
    foil: FoilColumn = None
    exact_answers: ExactAnswers = False
    rows: Rows = None


@dataclass
class PairedTaskReading(TaskReading):
    corrupted: CorruptedColumn = None


@dataclass
class CorpusReading:
    documents: Documents = "auto"
    text: TextColumn = "text"


def file_names(arguments: list[str] | None) -> list[Any] | None:
    """In Python a list of strings may be the texts themselves. Here it never is."""
    from layerscope.data.sources import FileName

    return list(map(FileName, arguments)) if arguments else None
