"""What a claim is, and what its experiment is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any, NamedTuple, TypeVar, cast

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from layerscope.data.corpus import Corpus, CorpusReader
from layerscope.data.labelled.passages import SAMPLES
from layerscope.data.public import fetch
from layerscope.defaults import Location
from layerscope.models.decoder import Decoder
from layerscope.models.origin import Identity
from layerscope.options.studies import MemoryOptions, RolesOptions
from layerscope.probes.memory.study import memory
from layerscope.probes.roles.study import roles
from layerscope.results import charts
from layerscope.results.intervals import Estimate, mean_of
from layerscope.results.report import Figure
from layerscope.results.verdicts import NOT_APPLICABLE, Finding
from layerscope.results.workspace import Workspace, dtype_name

T = TypeVar("T")


class Outcome(NamedTuple):
    """The verdict rests on all of the `findings`. The `asides` are only shown."""

    findings: Sequence[Finding]
    figure: Figure | None = None
    asides: Sequence[Finding] = ()


def not_applicable(reason: str) -> Outcome:
    return Outcome([Finding("The experiment does not apply.", NOT_APPLICABLE, reason)])


def bars(estimates: Mapping[str, Estimate], axis: str, spec: str = ".2f") -> Figure:
    rows = pd.DataFrame(
        [(name, *each) for name, each in estimates.items()], columns=["case", *Estimate._fields]
    )
    return charts.bars(rows, "case", "value", title=axis, spec=spec)


def by_layer(
    own: Float[Tensor, "layer passage"],
    untrained: Float[Tensor, "layer passage"],
    axis: str,
    spec: str,
) -> Figure:
    points = [
        (layer, name, *mean_of(row), values is untrained)
        for name, values in (("this model", own), ("random weights", untrained))
        for layer, row in enumerate(values.numpy())
    ]
    frame = pd.DataFrame(points, columns=["layer", "series", *Estimate._fields, "control"])
    return charts.lines(frame, axis, spec=spec)


@dataclass(frozen=True)
class Study:
    """The model under test, and the longer experiments that claims share."""

    model: Decoder
    data: str  # samples or public
    seed: int
    workspace: Location
    reuse: bool = True
    _shared: dict[object, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def is_public(self) -> bool:
        return self.data == "public"

    @cached_property
    def identity(self) -> Identity:
        return self.model.identity()

    @cached_property
    def corpus(self) -> Corpus:
        return fetch("ud-english")[1] if self.is_public else SAMPLES / "corpus"

    def shared(self, experiment: Callable[["Study"], T]) -> T:
        """The result of an experiment that runs once, however many claims ask for it."""
        if experiment not in self._shared:
            self._shared[experiment] = experiment(self)
        return cast(T, self._shared[experiment])

    def windows(self, n_tokens: int, length: int = 32) -> list[list[int]]:
        """Random passages of equal length, the BOS included."""
        length = min(length, self.model.config.context)
        whole = [
            w.ids
            for w in CorpusReader(self.corpus).windows(self.model, length)
            if len(w.ids) == length
        ]
        return Random(self.seed).sample(whole, min(len(whole), n_tokens // length))

    @property
    def index_name(self) -> str | None:
        indexes = Workspace(self.workspace).results("index", self.identity)
        for result in indexes:
            is_whole = len(result.manifest["options"]["layers"]) == self.model.config.n_layers
            is_sample = Path(result.manifest["data"]).parts[-2:] == ("samples", "corpus")
            if is_whole and not (self.is_public and is_sample):
                return result.name
        return None

    @cached_property
    def memory(self) -> pd.DataFrame:
        """On the model's newest index of all layers, or else on a new one."""
        index, test = self.index_name, self.corpus if self.is_public else None
        names = None if test is None else CorpusReader(test).names
        stored = self._stored(
            "memory", index=index, layers=None, test=names, test_tokens=MemoryOptions.test_tokens
        )
        if stored is not None:
            return stored
        corpus = fetch("ud-english")[0] if self.is_public else SAMPLES / "corpus"
        return memory(
            self.model,
            None if index else corpus,
            index=index,
            test=test,
            seed=self.seed,
            workspace=self.workspace,
        )

    def roles(self, tasks: list[str]) -> pd.DataFrame:
        stored = self._stored(
            "roles", data=self.data, sentiment=None, bos=None, max_tokens=RolesOptions.max_tokens
        )
        if stored is not None and {*tasks} <= {*stored["task"]}:
            return stored[stored["task"].isin(tasks)]
        return roles(self.model, self.data, tasks=tasks, seed=self.seed, workspace=self.workspace)

    def _stored(self, kind: str, **wanted: object) -> pd.DataFrame | None:
        store, dtype = Workspace(self.workspace), dtype_name(self.model)
        for result in store.results(kind, self.identity, seed=self.seed, dtype=dtype):
            options = result.manifest["options"] | {"data": result.manifest["data"]}
            if self.reuse and all(options.get(name) == value for name, value in wanted.items()):
                return result.table()
        return None


@dataclass(frozen=True)
class Claim:
    run: Callable[..., Outcome]
    statement: str
    experiment: str
    criterion: str
    control: str


def claim(
    statement: str, *, experiment: str, criterion: str, control: str
) -> Callable[[Callable[..., Outcome]], Claim]:
    """Make a claim of a function from a `Study` to an `Outcome`."""
    return lambda run: Claim(run, statement, experiment, criterion, control)
