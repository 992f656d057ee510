"""The options of the tools that read a model, and of `generate`."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated

from . import shared
from .declaring import Flag

if TYPE_CHECKING:
    from layerscope.data.prompts import Prompts
    from layerscope.data.tables import Table


@dataclass(frozen=True)
class OnePromptOptions(shared.EditedOptions):
    prompt: Annotated["Prompts", Flag(typed=str, is_argument=True)]


@dataclass(frozen=True)
class LensOptions(OnePromptOptions, kind="lens"):
    _: KW_ONLY
    position: Annotated[int | None, Flag("The token to predict from.", int)] = -1
    top_k: Annotated[int, Flag("Tokens shown for each layer.")] = 1
    layers: shared.Layers = None


@dataclass(frozen=True)
class AttentionOptions(OnePromptOptions, kind="attention"):
    _: KW_ONLY
    head: Annotated[str | None, Flag("Such as L9H9.", shown="all")] = None
    position: Annotated[
        int | None, Flag("The token that looks.", shown="last; all for one head")
    ] = None


@dataclass(frozen=True)
class SubUpdatesOptions(OnePromptOptions, kind="sub-updates"):
    prompt: Annotated["Prompts", Flag("Only list this prompt's dominant sub-updates.", str | None)]
    _: KW_ONLY
    position: Annotated[int, Flag("With --prompt: the token to read.")] = -1
    top: Annotated[int, Flag("With --prompt: sub-updates in each layer.")] = 10
    layers: shared.Layers = None


@dataclass(frozen=True)
class GenerateOptions(shared.EditedOptions, kind="generate"):
    prompts: Annotated["Prompts", Flag("One or more.", list[str], is_argument=True)]
    _: KW_ONLY
    max_new_tokens: Annotated[int, Flag()] = 40
    temperature: Annotated[
        float | None, Flag("0 is greedy.", shown="0, or 1 with --top-k or --top-p")
    ] = None
    top_k: Annotated[int | None, Flag("Sample among this many tokens.")] = None
    top_p: Annotated[float | None, Flag("Sample within this much probability.")] = None
    seed: shared.Seed = 0
    compare: bool = True
    on_text: Callable[[int, str], object] | None = None


@dataclass(frozen=True)
class TokensOptions(shared.ExperimentOptions, kind="tokens"):
    text: Annotated[str, Flag(is_argument=True)]


@dataclass(frozen=True)
class AttributeOptions(shared.TaskOptions, kind="attribute"):
    by: Annotated[str, Flag("layers, heads or neurons.", is_argument=True)]
    task: Annotated[
        "Table", Flag(shared.TASK_HELP, str, panel=shared.TASK_PANEL, is_recorded=False)
    ]


@dataclass(frozen=True, kw_only=True)
class HeadsOptions(shared.ExperimentOptions, kind="heads"):
    length: Annotated[int | None, Flag("Random tokens before the repeat.", shown="100")] = None
    samples: Annotated[int, Flag("Random sequences.")] = 2
    seed: shared.Seed = 0
