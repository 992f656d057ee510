"""Reading a stored index, with neither the model nor torch."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from safetensors import SafetensorError, safe_open

from layerscope.defaults import DEFAULT_WORKSPACE, Location
from layerscope.lens.components import Component, Layers, find_layers
from layerscope.lens.units import Units, find_unit
from layerscope.models.config import Config
from layerscope.models.errors import InputError, check_choice
from layerscope.models.origin import Identity
from layerscope.models.vocabulary import Vocabulary
from layerscope.options.declaring import with_options
from layerscope.options.indexing import NeuronOptions
from layerscope.results.identifying import identify
from layerscope.results.workspace import Manifest, Result, Workspace

from . import layout

EXAMPLE_KINDS = (*layout.SIDES, "sample")
_EXAMPLE_COLUMNS = [
    *("rank", "activation", "token", "context", "next_token", "document"),
    *("ids", "strip_tokens", "strip_activations", "strip_position"),
]


def units_of(manifest: Manifest) -> str:
    """An index that does not say what it holds, holds neurons."""
    return str(manifest.get("units", "neurons"))


class NeuronIndex:
    def __init__(self, result: Result, identity: Identity | None = None) -> None:
        self.result, self.manifest, self._identity = result, result.manifest, identity
        self.layers: list[int] = self.manifest["options"]["layers"]
        self.config = Config.from_json(self.manifest["config"])

    def units(self, layer: int) -> Units:
        return Units(self.config, layer, units_of(self.manifest))

    @property
    def is_signed(self) -> bool:
        return self.units(self.layers[0]).is_signed

    @cached_property
    def vocabulary(self) -> Vocabulary:
        data, edges = self.read(layout.VOCABULARY_FILE, ["bytes", "edges"])
        return Vocabulary(lambda token: data[edges[token] : edges[token + 1]].tobytes())

    @cached_property
    def statistics(self) -> pd.DataFrame:
        """One row for each neuron, in the order of the layers' arrays."""
        table = self.result.table()
        return table[table["layer"].isin(self.layers)].reset_index(drop=True)

    def narrowed(self, layers: Layers) -> "NeuronIndex":
        narrow = NeuronIndex(self.result, self._identity)
        if layers is not None:
            narrow.layers = find_layers(self.config, layers)
            self._check_layers(narrow.layers)
        return narrow

    def _check_layers(self, layers: list[int]) -> None:
        if {*layers} - {*self.layers}:
            listed = ", ".join(map(str, self.layers))
            raise InputError(
                f"The index {self.result.name} holds only the layers {listed}. For others, run "
                "`layerscope index` again."
            )

    def describe(self, kind: str, data: str, options: Manifest) -> Manifest:
        """The manifest of a result that is read from this index."""
        keys = ("model", "origin", "dtype", "fingerprint", "architecture", "data_hash")
        kept = {key: self.manifest[key] for key in keys if key in self.manifest}
        if self._identity:  # the model may have moved since the index was built
            kept |= self._identity.manifest_fields()
        options = options | {"index": self.result.name}
        return kept | {"kind": kind, "data": data, "seed": None, "options": options}

    def holds(self, unit: Component) -> bool:
        return unit.layer in self.layers and unit.kind == self.units(unit.layer).kind

    def find(self, name: str) -> Component:
        neuron = find_unit(self.config, name)
        self._check_layers([neuron.layer])
        if not self.holds(neuron):
            raise InputError(f"The index {self.result.name} holds only {units_of(self.manifest)}.")
        return neuron

    def examples(self, name: str, kind: str = "top") -> pd.DataFrame:
        """`context` ends with the token that fired, and `ids` runs again to the same activation."""
        check_choice("kind of example", kind, EXAMPLE_KINDS)
        prefix = "sample" if kind == "sample" else "extreme"
        names = [f"{prefix}_{part}" for part in ("offsets", "values", "strips")]
        offsets, values, strips = self._read_neuron(layout.layer_file, name, names)
        found = offsets >= 0
        if kind in layout.SIDES:
            found[1 - layout.SIDES.index(kind)] = False
        offsets, values = offsets[found], values[found]
        strips = (strips[found].astype(np.int32) << 16).view(np.float32)  # from bfloat16's bits
        order = np.argsort(values if kind == "negative" else -values, kind="stable")
        with self._open(layout.CORPUS_FILE) as corpus:
            rows = [
                [rank, float(values[n]), *self._example(corpus, int(offsets[n]), strips[n])]
                for rank, n in enumerate(order, 1)
            ]
        return pd.DataFrame(rows, columns=_EXAMPLE_COLUMNS)

    def value_tokens(self, name: str) -> pd.DataFrame:
        """What the neuron's value promotes and suppresses, under the raw projection."""
        ids, logits = self._read_neuron(layout.values_file, name, ["ids", "logits"])
        columns: dict[str, Any] = {}
        for side, heading in enumerate(("promoted", "suppressed")):
            columns[heading] = [self.vocabulary.text([token]) for token in ids[side].tolist()]
            columns[f"{heading}_logit"] = logits[side]
        return pd.DataFrame(columns)

    def histogram(self, name: str) -> pd.DataFrame:
        """The share of tokens whose activation lies between `low` and `high`."""
        (counts,) = self._read_neuron(layout.layer_file, name, ["histogram"])
        powers = 2.0 ** np.arange(layout.LOWEST_POWER, layout.HIGHEST_POWER)
        side = np.append(np.outer(powers, [1, 1.5]), np.inf)
        edges = np.concatenate([-side[::-1], [0], side])
        return pd.DataFrame({"low": edges[:-1], "high": edges[1:], "share": counts / counts.sum()})

    @cached_property
    def ends(self) -> Any:
        """The offset at which each window of the corpus ends."""
        return self.read(layout.CORPUS_FILE, ["ends"])[0]

    def _example(self, corpus: Any, offset: int, strip: Any) -> list[object]:
        window = int(self.ends.searchsorted(np.int32(offset), side="right"))
        start = int(self.ends[window - 1]) if window else 0
        ids = corpus.get_slice("ids")[start : int(self.ends[window])].tolist()
        before, after, document = (
            corpus.get_slice(name)[window : window + 1][0]
            for name in ("before", "after", "documents")
        )
        at, first = offset - start, int(self.manifest["bos_id"] is not None)
        before, after = before[before >= 0].tolist(), after[after >= 0].tolist()
        known = before + ids[first:] + after
        # Both are then numbered as the window's positions are.
        labels, pieces = (
            [""] * first + spell(known)[len(before) :]
            for spell in (self.vocabulary.labels, self.vocabulary.pieces)
        )
        shown = range(max(first, at - layout.BEFORE), min(len(ids), at + layout.AFTER + 1))
        return [
            labels[at],
            "".join(pieces[: at + 1]),
            labels[at + 1] if at + 1 < len(labels) else "",
            int(document),
            ids[: at + 1],
            pieces[shown.start : shown.stop],
            [float(strip[position - at + layout.BEFORE]) for position in shown],
            at - shown.start,
        ]

    def _read_neuron(self, file_of: Any, name: str, arrays: Sequence[str]) -> list[Any]:
        neuron = self.find(name)
        row = self.units(neuron.layer).number(neuron)
        return [part[0] for part in self.read(file_of(neuron.layer), arrays, slice(row, row + 1))]

    def read(self, file: str, arrays: Sequence[str], rows: slice = slice(None)) -> list[Any]:
        with self._open(file) as stored:
            return [stored.get_slice(array)[rows] for array in arrays]

    def _open(self, file: str) -> safe_open:
        try:
            return safe_open(self.result.folder / file, "numpy")
        except (SafetensorError, OSError) as error:
            raise InputError(f"The index {self.result.folder} is damaged: {error}") from error


def open_indexes(model: object, index: str | None, workspace: Location) -> list[NeuronIndex]:
    """The model's indexes in the order in which they serve, or the one named."""
    store = Workspace(workspace)
    identity, stored = identify(model, store), store.results("index")
    own = [each for each in stored if index in (None, each.name) and identity.made(each.manifest)]
    if not own:
        held = ", ".join(f"{result.name} ({result.manifest['model']})" for result in stored)
        raise InputError(
            f"{store.folder} has no index{f' named {index!r}' if index else ''} of the present "
            f"weights of {identity.origin.name}. Build one with `layerscope index`."
            f"{f' It holds: {held}.' if held else ''}"
        )
    return [NeuronIndex(result, identity) for result in in_serving_order(own)]


def in_serving_order(indexes: list[Result]) -> list[Result]:
    """Newest first, but one that only repeats some layers of an older one stands behind that."""

    def is_part_of(part: Manifest, whole: Manifest) -> bool:
        return (
            all(part[key] == whole[key] for key in ("data_hash", "dtype", "seed"))
            and units_of(part) == units_of(whole)
            and part["options"]["top_k"] == whole["options"]["top_k"]
            and set(part["options"]["layers"]) < set(whole["options"]["layers"])
        )

    def widest_around(part: Result) -> Result:
        wider = [each for each in indexes if is_part_of(part.manifest, each.manifest)]
        return max(wider, key=lambda each: len(each.manifest["options"]["layers"]), default=part)

    by_name = {each.name: each for each in (*map(widest_around, indexes), *indexes)}
    return list(by_name.values())


def open_index(
    model: object,
    *,
    index: str | None = None,
    layers: Layers = None,
    workspace: Location = DEFAULT_WORKSPACE,
) -> NeuronIndex:
    """The model's newest index that holds the `layers`, or the one named.

    A model may be given by its name alone, and is then not loaded.
    """
    indexes = open_indexes(model, index, workspace)
    wanted = set() if layers is None else set(find_layers(indexes[0].config, layers))
    return next((each for each in indexes if wanted <= set(each.layers)), indexes[0])


def index_with(
    component: str, model: object, index: str | None, workspace: Location
) -> NeuronIndex:
    """The model's newest index that holds the neuron, or the one named."""
    indexes = open_indexes(model, index, workspace)
    unit = find_unit(indexes[0].config, component)
    return next((each for each in indexes if each.holds(unit)), indexes[0])


@with_options(NeuronOptions)
def neuron(model: object, options: NeuronOptions) -> pd.DataFrame:
    """One neuron's `top`, `negative` or across-the-range `sample` examples, from the index."""
    stored = index_with(options.component, model, options.index, options.workspace)
    table = stored.examples(options.component, options.examples)
    table.attrs = stored.describe("neuron", str(stored.find(options.component)), options.recorded())
    return table
