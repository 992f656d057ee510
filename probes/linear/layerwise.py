"""Fitting one kind of probe to several problems, at every layer, from one recording."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from layerscope.lens.components import Layers
from layerscope.lens.recording import choose_sites
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError, check_choice, check_range
from layerscope.models.sites import Site, n_features
from layerscope.results.progress import progress

from .collecting import Placement
from .features import Features
from .fitting import closed_form
from .fitting.basis import Affine, Basis, Scaling
from .fitting.logistic import LogisticFitter
from .splits import Problem

KINDS = ("logistic", "ridge", "means", "sparse")
SITES = ("resid_post", "resid_mid", "resid_pre", "attn_out", "mlp_out", "neurons", "heads")
MAX_VALUES = 2_000_000_000  # in one layer's features: 8 GB
MAX_SCORES = 300_000_000  # labels times items; a fit holds about six such arrays


class Place(NamedTuple):
    """What one probe reads."""

    site: Site
    head: int | None = None

    @property
    def layer(self) -> str:
        return "embed" if self.site.name == "embed" else str(self.site.layer)

    def __str__(self) -> str:
        return self.layer if self.head is None else f"L{self.layer}H{self.head}"


class Fit(NamedTuple):
    place: Place
    probe: Affine
    penalty: float
    chosen: list[int] | None  # by a sparse probe
    predicted: np.ndarray  # on the test items
    control: np.ndarray | None  # likewise, for the control task
    eraser: closed_form.Eraser | None


@dataclass(frozen=True)
class Method:
    kind: str = "logistic"
    site: str = "resid_post"
    k: int = 16
    with_control: bool = True
    with_eraser: bool = True

    def __post_init__(self) -> None:
        check_choice("kind of probe", self.kind, KINDS)
        check_choice("site", self.site, SITES)
        check_range("k", self.k, 1)

    def sites(self, model: Decoder, layers: Layers) -> list[Site]:
        return choose_sites(
            model.config, ["embed", "z" if self.site == "heads" else self.site], layers
        )


@torch.no_grad()
def fit_layers(
    model: Decoder,
    placement: Placement,
    problems: Sequence[Problem],
    method: Method,
    layers: Layers = None,
    batch_size: int | None = None,
    scratch: Path | None = None,
) -> list[list[Fit]]:
    """For each problem, its fits from the embeddings up."""
    sites = method.sites(model, layers)
    width = max(n_features(model.config, site) for site in sites)
    if (size := width * max(p.slots.size for p in problems)) > MAX_VALUES:
        raise InputError(
            f"One layer's features would take {size * 4 / 1e9:,.0f} GB, and the limit is "
            f"{MAX_VALUES * 4 // 10**9}. Take a sample with `--max-tokens`."
        )
    if (size := max(len(p.labels) * len(p.slots) for p in problems)) > MAX_SCORES:
        raise InputError(
            f"Labels times items come to {size:,}, and the limit is {MAX_SCORES:,}. Take a sample "
            "with `--max-tokens`."
        )
    fits: list[list[Fit]] = [[] for _ in problems]
    with ExitStack() as stack:
        features = Features(model, placement, sites, stack, batch_size, scratch)
        advance = stack.enter_context(progress("Fitting probes", len(sites)))
        for site in sites:
            for place, values in _places(model, site, features[site].to(model.device)):
                for problem, own in zip(problems, fits, strict=True):
                    own.append(_fit(place, values, problem, method))
            advance(1)
    return fits


def _places(
    model: Decoder, site: Site, values: Float[Tensor, "slot feature"]
) -> Iterator[tuple[Place, Float[Tensor, "slot _"]]]:
    if site.name != "z":
        yield Place(site), values
        return
    for head, own in enumerate(values.chunk(model.config.n_heads, dim=1)):
        yield Place(site, head), own


def _fit(
    place: Place, values: Float[Tensor, "slot feature"], problem: Problem, method: Method
) -> Fit:
    train, test = (
        [values[slots] for slots in torch.from_numpy(problem.slots[items].T)]
        for items in (problem.train, problem.test)
    )
    if len(train) == 2:  # a linear map of two spans side by side could not say that they match
        scalings = list(map(Scaling, train))
        for spans in (train, test):
            spans.append(scalings[0](spans[0]) * scalings[1](spans[1]))
    features, scored = (torch.cat(s, dim=1) if len(s) > 1 else s[0] for s in (train, test))
    n_labels = len(problem.labels)
    is_erasable = method.with_eraser and len(train) == 1
    basis = Basis(features) if is_erasable or method.kind in ("logistic", "ridge") else None

    def solve(
        targets: Shaped[Tensor, "item"], c: float | None
    ) -> tuple[Affine, float, list[int] | None]:
        if method.kind == "means":
            return closed_form.nearest_mean(features, targets, n_labels), math.nan, None
        own, chosen = basis, None
        if method.kind == "sparse":
            chosen = closed_form.strongest_features(features, targets, n_labels, method.k)
            own = Basis(features[:, chosen])
        assert own is not None
        if method.kind == "ridge":
            return *closed_form.ridge(own, targets, problem.n_fit), None
        fitter = LogisticFitter(own, targets, n_labels)
        c = c or fitter.choose_c(problem.n_fit)
        weight, bias = own.on_raw(fitter.fit(c))
        if chosen:
            weight = features.new_zeros(n_labels, features.shape[1]).index_copy(
                1, targets.new_tensor(chosen), weight
            )
        return Affine(weight, bias), c, chosen

    def of_training(targets: np.ndarray) -> Shaped[Tensor, "item"]:
        return torch.from_numpy(targets[problem.train]).to(values.device)

    def predict(probe: Affine) -> np.ndarray:
        outputs = probe(scored)
        return (outputs[:, 0] if problem.is_numeric else outputs.argmax(dim=1)).cpu().numpy()

    targets, control, eraser = of_training(problem.targets), None, None
    probe, penalty, chosen = solve(targets, None)
    if method.with_control and problem.control is not None:
        control = predict(solve(of_training(problem.control), penalty)[0])
    if basis and is_erasable:
        eraser = closed_form.leace(basis, closed_form.deviations(features, targets, n_labels))
    return Fit(place, probe, penalty, chosen, predict(probe), control, eraser)
