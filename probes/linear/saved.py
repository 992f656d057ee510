"""Fitted probes in the workspace, and their uses: reading new text, steering and erasing."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from layerscope.data.prompts import Prompts, encode_prompts
from layerscope.defaults import DEFAULT_WORKSPACE, FROM_PYTHON, Location
from layerscope.lens.edits import Change, Edit
from layerscope.lens.entry import experiment
from layerscope.lens.positions import Positions
from layerscope.lens.recording import run
from layerscope.models.call import Activations
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError, check_choice
from layerscope.models.sites import Site
from layerscope.options.declaring import with_options
from layerscope.options.probing import ApplyOptions
from layerscope.results.workspace import Result, Workspace, describe, finish

from .fitting.basis import Affine
from .fitting.closed_form import Eraser
from .layerwise import Fit
from .places import best_row, places_of
from .splits import Problem

_FILE = "probes.safetensors"


def save_probes(problem: Problem, fits: list[Fit], folder: Path) -> None:
    """`predictions` has a row for each test item, and a column for each probe."""
    data = problem.data
    items = [data.items[n] for n in problem.test]
    columns: dict[str, object] = {
        "text": pd.Categorical([data.passages[item.passage].text for item in items]),
        "span": [" | ".join(data.words(item)) for item in items],
        "label": [item.label for item in items],
    }
    tensors: dict[str, Tensor] = {}
    for fit in fits:
        named = (
            fit.predicted
            if problem.is_numeric
            else pd.Categorical.from_codes(fit.predicted, pd.Index(problem.labels))
        )
        columns[str(fit.place)] = named
        if fit.eraser:
            parts = fit.probe._asdict() | fit.eraser._asdict()
            tensors |= {
                f"{fit.place}.{name}": t.cpu().contiguous().clone() for name, t in parts.items()
            }
    pd.DataFrame(columns).to_parquet(folder / "predictions.parquet", index=False)
    if tensors:
        save_file(tensors, folder / _FILE)


class Probe:
    """One saved probe. `place` is `embed`, a layer's number or a head, by default the best one."""

    def __init__(self, model: Decoder, result: Result, place: str | int | None = None) -> None:
        if not (result.folder / _FILE).exists():
            raise InputError(
                f"{result.name} holds no weights to use. Probes on pairs of spans keep none; "
                "for others, run `layerscope probe` again."
            )
        self.model, self.result, table = model, result, result.table()
        self.labels: list[str] = result.manifest["labels"]
        self.options = result.manifest["options"]
        places = places_of(table)
        wanted = places[best_row(table)] if place is None else str(place)
        self.place: str = wanted if wanted == "embed" else wanted.upper()
        check_choice("layer or head", self.place, places)
        layer, name = table["layer"][places.index(self.place)], self.options["site"]
        self.head = int(self.place.partition("H")[2]) if "H" in self.place else None
        self.site = (
            Site("embed", 0)
            if layer == "embed"
            else Site("z" if name == "heads" else name, int(layer))
        )
        try:
            with safe_open(result.folder / _FILE, "pt") as file:
                stored = [
                    file.get_tensor(f"{self.place}.{n}") for n in Affine._fields + Eraser._fields
                ]
        except SafetensorError as error:
            raise InputError(f"The result {result.folder} is damaged: {error}") from error
        stored = [each.to(model.device) for each in stored]  # where the activations are
        self.linear, self.eraser = Affine(*stored[:2]), Eraser(*stored[2:])

    @torch.no_grad()
    def apply(self, text: Prompts) -> pd.DataFrame:
        """A row for each token. A probe of whole texts reads the mean of the tokens so far.

        Several texts are numbered in the column `row`.
        """
        sequences = encode_prompts(self.model, text, self.options["bos"])
        tables = [self._read(ids) for ids in sequences]
        if isinstance(text, str):
            return tables[0]
        return (
            pd.concat(tables, keys=range(len(tables)), names=["row", None])
            .reset_index(0)
            .reset_index(drop=True)
        )

    def _read(self, ids: list[int]) -> pd.DataFrame:
        result = run(self.model, ids, record=[self.site])
        record = result.records[self.site][0, 1:].float()
        if not len(record):
            raise InputError("The text has no token past the first position.")
        features = record.flatten(1) if self.head is None else record[:, self.head]
        if self.result.manifest["spans"] == 0:
            counts = torch.arange(1, len(features) + 1, device=features.device)
            features = features.cumsum(dim=0) / counts[:, None]
        outputs = self.linear(features.contiguous()).cpu()
        tokens = self.model.tokenizer.vocabulary.labels(result.ids[0].tolist())[1:]
        table = pd.DataFrame({"position": range(1, len(tokens) + 1), "token": tokens})
        if self.options["kind"] == "ridge":
            return table.assign(value=outputs[:, 0].numpy())
        table["label"] = np.array(self.labels, object)[outputs.argmax(dim=1).numpy()]
        if self.options["kind"] == "means":  # distances to means are no probabilities
            return table
        probabilities = outputs.softmax(dim=1)
        return table.assign(
            probability=probabilities.amax(dim=1).numpy(),
            probabilities=pd.Series(probabilities.tolist()),
        )

    @property
    def weights(self) -> Float[Tensor, "label feature"]:
        """`activations @ weights.T + bias` gives a score for each of `labels`."""
        return self.linear.weight.clone()

    @property
    def bias(self) -> Float[Tensor, "label"]:
        return self.linear.bias.clone()

    def direction(self, label: object = "value") -> Float[Tensor, "feature"]:
        """What the probe reads: the label's weights, less the mean of all labels' weights."""
        weights = self.weights
        return (weights - weights.mean(dim=0) if len(weights) > 1 else weights)[self._number(label)]

    def mean_difference(self, label: object = "value") -> Float[Tensor, "feature"]:
        """From the mean activation to the label's mean. For numbers, the change for each unit."""
        return self.eraser.directions[self._number(label)].clone()

    def _number(self, label: object) -> int:
        spellings = (str(label), f"{label}.0", str(label).removesuffix(".0"))  # 1 and 1.0 are one
        name = next((each for each in spellings if each in self.labels), str(label))
        check_choice("label", name, self.labels)
        return self.labels.index(name)

    def steer(
        self, label: object = "value", strength: float = 1.0, positions: Positions = "text"
    ) -> Edit:
        """An edit that adds the label's `mean_difference`, `strength` times.

        That moves a state as the label itself does. A probe's weights lean to directions that
        hardly vary, and have no natural length.
        """
        vector = strength * self.mean_difference(label)
        edit = self.edit(f"steer to {label} by {strength}", lambda x: x + vector.to(x), positions)
        chosen = {"probe": self.result.name, "layer": self.place}
        return replace(
            edit, flag=("steer", f"{label}={strength}"), other_flags=chosen, is_tokenwise=True
        )

    def erase(self, positions: Positions = "text") -> Edit:
        """An edit after which no linear map tells the labels apart in the training data."""
        return replace(self.edit("erase", self.eraser.remove, positions), is_tokenwise=True)

    def edit(self, name: str, change: Change, positions: Positions = "text") -> Edit:
        """An edit that changes the features that this probe reads."""
        target = self.site if self.head is None else self.place

        def flatly(values: Activations) -> Activations:
            return change(values.flatten(2)).view_as(values)

        return Edit(f"{name} ({self.result.name})", target, flatly, positions)


@experiment
def open_probe(
    model: Decoder,
    probe: str | None = None,
    *,
    layer: str | int | None = None,
    workspace: Location = DEFAULT_WORKSPACE,
) -> Probe:
    """The model's newest probe result or the one named, at a layer or head, by default its best."""
    own = Workspace(workspace).results("probe", model.identity())
    if named := [result for result in own if probe in (None, result.name)]:
        # A later fit of fewer layers must not hide the others.
        refits = (result for result in named if _is_refit(result, named[0]))
        wanted = str(layer).upper()
        holding = (r for r in refits if wanted in map(str.upper, places_of(r.table())))
        return Probe(model, named[0] if layer is None else next(holding, named[0]), layer)
    held = (
        f"It holds: {', '.join(r.name for r in own)}."
        if own
        else "Fit one with `layerscope probe`."
    )
    which = f" named {probe!r}" if probe else ""
    raise InputError(f"{workspace} has no probe{which} of these weights. {held}")


def _is_refit(first: Result, second: Result) -> bool:
    """Whether two results differ in no more than their layers."""
    jobs = [
        (each.manifest["data_hash"], each.manifest["options"] | {"layers": None})
        for each in (first, second)
    ]
    return jobs[0] == jobs[1]


@experiment
@with_options(ApplyOptions)
def apply(model: Decoder, options: ApplyOptions) -> pd.DataFrame:
    """Read a text token by token with a saved probe. `probabilities` follows `attrs["labels"]`."""
    opened = open_probe(model, options.probe, layer=options.layer, workspace=options.workspace)
    table = opened.apply(options.text).assign(probe=opened.result.name, at=opened.place)
    written = options.text if isinstance(options.text, str) else None
    recorded = options.recorded(text=written, probe=opened.result.name, layer=opened.place)
    manifest = describe("apply", model, "", table["token"], recorded) | {"labels": opened.labels}
    if not isinstance(options.text, str):
        manifest[FROM_PYTHON] = "the texts"
    return finish(table, manifest, model, None)
