"""The options of `probe`, and of the tools that use a saved probe."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated

from layerscope.defaults import DEFAULT_WORKSPACE, Location

from . import shared
from .declaring import Flag, Options

if TYPE_CHECKING:
    from layerscope.data.corpus import Corpus
    from layerscope.data.prompts import Prompts
    from layerscope.data.tables import Table

_of_data = partial(Flag, panel="Data")
_of_probe = partial(Flag, panel="Probe")
_DATA_HELP = (
    "A .conllu, .conll or .iob file, or a table. Samples: pos, syntax, entities, coreference, "
    "sentiment, intent, sarcasm. Public: ud-english, ud-chinese, uner, blimp, gap, clinc150, "
    "isarcasm, relations, uci-sentiment."
)
_SITE_HELP = "resid_post, resid_mid, resid_pre, attn_out, mlp_out, neurons or heads."


@dataclass(frozen=True)
class ProbeOptions(shared.ExperimentOptions, kind="probe"):
    data: Annotated["Table", Flag(_DATA_HELP, str, is_argument=True, is_recorded=False)]
    _: KW_ONLY
    test: Annotated["Table | None", _of_data("Test data.", str | None, "a held-out fifth")] = None
    text: Annotated[str | None, _of_data("A column's name or number.", shown="text")] = None
    label: Annotated[
        str | None, _of_data("A column, a CoNLL-U feature, arc or arc-label.", shown="label; upos")
    ] = None
    span: Annotated[
        str | Sequence[str],
        _of_data("A column of words, or start,end. Twice for a pair.", list[str] | None),
    ] = ()
    group: Annotated[str | None, _of_data("A column whose values stay on one side.")] = None
    format: Annotated[str | None, _of_data("table, conllu or conll.", shown="by content")] = None
    max_tokens: Annotated[int | None, _of_data("Take a random sample.", shown="all")] = None
    kind: Annotated[str, _of_probe("logistic, ridge, means or sparse.")] = "logistic"
    site: Annotated[str | None, _of_probe(_SITE_HELP, shown="resid_post")] = None
    k: Annotated[int | None, _of_probe("Neurons in a sparse probe.", shown="16")] = None
    control: Annotated[
        bool, _of_probe("Fit a control task for word labels.", is_negatable=True)
    ] = True
    untrained: Annotated[bool, _of_probe("Also probe random weights.", is_negatable=True)] = False
    layers: shared.Layers = None
    batch_size: shared.BatchSize = None
    seed: shared.Seed = 0


@dataclass(frozen=True)
class ApplyOptions(Options, kind="apply"):
    text: Annotated["Prompts", Flag(typed=str, is_argument=True)]
    _: KW_ONLY
    probe: shared.ProbeName = None
    layer: shared.ProbeLayer = None
    workspace: Location = DEFAULT_WORKSPACE


@dataclass(frozen=True)
class EraseOptions(shared.CorpusOptions, kind="erase"):
    probe: shared.ProbeName = None
    _: KW_ONLY
    layer: shared.ProbeLayer = None
    corpus: Annotated[
        "Corpus | None", Flag("Text to score.", shown="the probe's test texts", names_files=True)
    ] = None
    max_tokens: Annotated[int, Flag("How much text to score.")] = 2048
    seed: shared.Seed = 0
    workspace: Location = DEFAULT_WORKSPACE
