"""The options of `index`, and of the tools that read an index."""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated

from layerscope.defaults import DEFAULT_WORKSPACE, Location

from . import shared
from .declaring import Flag, Options

if TYPE_CHECKING:
    from layerscope.data.corpus import Corpus


@dataclass(frozen=True)
class IndexOptions(shared.CorpusOptions, kind="index"):
    corpus: Annotated[
        "Corpus",
        Flag(
            "Text files, folders of them, or tables.", list[str], is_argument=True, names_files=True
        ),
    ]
    _: KW_ONLY
    top_k: Annotated[int, Flag("Examples kept for each neuron.")] = 20
    context: shared.Context = None
    layers: shared.Layers = None
    max_tokens: shared.MaxTokens = None
    bos: shared.Bos = None
    batch_size: shared.BatchSize = None
    seed: shared.Seed = 0
    units: str = "neurons"
    reuse: bool = False
    distributed: bool = False
    workspace: Location = DEFAULT_WORKSPACE


@dataclass(frozen=True, kw_only=True)
class _IndexReading(Options):
    index: shared.IndexName = None
    workspace: Location = DEFAULT_WORKSPACE


@dataclass(frozen=True)
class NeuronOptions(_IndexReading, kind="neuron"):
    component: Annotated[str, Flag("Such as L10N2601.", is_argument=True, is_recorded=False)]
    _: KW_ONLY
    examples: Annotated[str, Flag("top, negative, or a sample of its range.")] = "top"


@dataclass(frozen=True)
class SearchOptions(_IndexReading, kind="search"):
    query: Annotated[str, Flag("A token or a word, such as coffee.", is_argument=True)]
    _: KW_ONLY
    exact: Annotated[bool, Flag("Heed letter case and spaces.")] = False
