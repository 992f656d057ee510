"""The options of the whole studies, and of `train` and `demo`."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from layerscope.defaults import DEFAULT_WORKSPACE, Location
from layerscope.models.config import Config

from . import shared
from .declaring import Flag, Options

if TYPE_CHECKING:
    from layerscope.data.corpus import Corpus
    from layerscope.data.tables import Table
    from layerscope.probes.claims.claim import Claim

_files_argument = partial(Flag, is_argument=True, names_files=True, is_recorded=False)
_DataSets = Annotated[str, Flag("samples, or public.", is_argument=True, is_recorded=False)]


@dataclass(frozen=True)
class RolesOptions(shared.ExperimentOptions, kind="roles"):
    data: _DataSets = "samples"
    _: KW_ONLY
    tasks: Annotated[
        str | Iterable[str] | None, Flag("Such as syntax,intent.", str | None, "all nine")
    ] = None
    sentiment: Annotated["Table | None", Flag("A table for the sentiment task.", str | None)] = None
    max_tokens: Annotated[int, Flag("Sampled for each task.")] = 30_000
    seed: shared.Seed = 0
    workspace: Location | None = DEFAULT_WORKSPACE


@dataclass(frozen=True)
class MemoryOptions(shared.CorpusOptions, kind="memory"):
    # The manifest names the index, which stands for the corpus and for how much of it was read.
    corpus: Annotated[
        "Corpus | None", _files_argument("The text of triggers.", shown="the newest index")
    ] = None
    _: KW_ONLY
    test: Annotated[
        "Corpus | None", Flag("Held-out text.", shown="the built-in samples", names_files=True)
    ] = None
    index: shared.IndexName = None
    layers: shared.Layers = None
    max_tokens: shared.MaxTokens = None
    test_tokens: Annotated[int, Flag("How much held-out text to sample.")] = 8192
    keys: Annotated[int, Flag("Neurons in each layer for the token-removal test.")] = 16
    seed: shared.Seed = 0
    workspace: Location = DEFAULT_WORKSPACE


@dataclass(frozen=True)
class ClaimsOptions(Options, kind="claims"):
    data: _DataSets = "samples"
    _: KW_ONLY
    only: Annotated[
        str | int | Iterable[int] | None, Flag("Such as 1-10 or 3,8.", str | None, "all")
    ] = None
    add: Annotated[
        "Claim | Location | Iterable[Claim | Location]",
        Flag("A Python file of your own claims, which is run.", list[Path] | None),
    ] = ()
    again: Annotated[bool, Flag("Do not reuse finished claims.", is_recorded=False)] = False
    seed: shared.Seed = 0
    workspace: Location = DEFAULT_WORKSPACE


@dataclass(frozen=True)
class TrainOptions(shared.CorpusOptions, kind="train"):
    data: Annotated[
        "Corpus", _files_argument("A corpus, or the synthetic task facts or order.", list[str])
    ]
    to: Annotated[Location, Flag("The new model's folder.", Path, is_recorded=False)] = (
        "trained-model"
    )
    _: KW_ONLY
    config: Config | Mapping[str, Any] | None = None
    steps: Annotated[int, Flag()] = 1000
    batch_size: Annotated[int | None, Flag("Sequences in a step.", shown="about 1,024 tokens")] = (
        None
    )
    learning_rate: Annotated[float, Flag()] = 3e-3
    size: Annotated[int | None, Flag("Rows of a synthetic task.", shown="1,024 facts")] = None
    max_tokens: shared.MaxTokens = None
    seed: shared.Seed = 0
    device: shared.Device = None
    dtype: Annotated[str, Flag("float32, or bfloat16 for mixed precision.")] = "float32"
    workspace: Location | None = None


@dataclass(frozen=True, kw_only=True)
class DemoOptions(Options):
    dashboard: Annotated[
        bool, Flag("Serve the results when they are ready.", is_negatable=True)
    ] = True
    port: shared.Port = None
    seed: shared.Seed = 0
    workspace: Location = DEFAULT_WORKSPACE
