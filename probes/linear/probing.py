"""`probe`: how well a linear map reads a label from each layer, beside its controls."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from layerscope.data.labelled.reading import Reading, sampled
from layerscope.data.tables import Table, source_name
from layerscope.lens.components import Layers, neuron_at
from layerscope.lens.entry import experiment
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError, check_pairing
from layerscope.results.intervals import Estimate, mean_of
from layerscope.results.workspace import Location, Workspace, describe, finish

from .collecting import Placement
from .layerwise import Fit, Method, fit_layers
from .saved import save_probes
from .scores import Bootstrap, percentiles
from .splits import Problem

log = logging.getLogger(__name__)


@experiment
def probe(
    model: Decoder,
    data: Table,
    *,
    test: Table | None = None,
    text: str | None = None,
    label: str | None = None,
    span: str | Sequence[str] = (),
    group: str | None = None,
    format: str | None = None,
    max_tokens: int | None = None,
    kind: str = "logistic",
    site: str | None = None,
    k: int | None = None,
    layers: Layers = None,
    control: bool = True,
    untrained: bool = False,
    bos: bool | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    workspace: Location | None = None,
) -> pd.DataFrame:
    """Fit a probe on the embeddings and at a site of each layer, by default `resid_post`.

    `data` is a file, a DataFrame, or the name of a sample or a public set. It is scored on `test`,
    or else on a fifth that is held out. `kind` is `logistic`, `ridge`, `means`, or `sparse` with
    `k` neurons. `untrained` adds the score on random weights. With a `workspace`, the probes are
    saved too, for `ls.open_probe`.
    """
    site = site or ("neurons" if kind == "sparse" else "resid_post")
    check_pairing("`k`", k is not None, "the kind `sparse`", kind == "sparse")
    method = Method(
        kind, site, Method.k if k is None else k, control, with_eraser=workspace is not None
    )
    method.sites(model, layers)
    spans = [span] if isinstance(span, str) else list(span)
    labelled = Reading(text, label, spans, group, format).labelled(data, test)
    if kind == "sparse" and (site != "neurons" or labelled.n_spans == 2):
        raise InputError("A sparse probe names neurons, so it takes no other site and no pairs.")
    labelled = sampled(labelled, model.tokenizer, max_tokens, seed)
    placement = Placement(model, [labelled], bos)
    problem = Problem(labelled, placement, kind == "ridge", seed)
    log.info("Fitting on %d items and testing on %d", len(problem.train), len(problem.test))

    run = partial(fit_layers, layers=layers, batch_size=batch_size, scratch=scratch_in(workspace))
    (fits,) = run(model, placement, [problem], method)
    table, score = score_table(model, problem, fits, seed), "r2" if kind == "ridge" else "accuracy"
    table["embedding"] = table[score][0]
    if untrained:
        bare = replace(method, with_control=False, with_eraser=False)
        (random,) = run(model.untrained(seed), placement, [problem], bare)
        table["untrained"] = score_table(model, problem, random, seed)[score]

    options = {"test": None if test is None else source_name(test), "text": text, "label": label}
    settings: dict[str, object] = {
        "span": spans,
        "group": group,
        "format": format,
        "max_tokens": max_tokens,
    }
    settings |= {"kind": kind, "site": site, "k": k, "layers": layers, "control": control}
    settings |= {"untrained": untrained, "bos": bos, "seed": seed}
    content = [placement.sequences, labelled.items]
    manifest = describe("probe", model, labelled.name, content, options | settings)
    manifest |= {"labels": problem.labels, "spans": labelled.n_spans}
    return finish(table, manifest, model, workspace, partial(save_probes, problem, fits))


def scratch_in(workspace: Location | None) -> Path | None:
    """The system's temporary folder is often memory, so large features go beside the results."""
    if workspace is None:
        return None
    store = Workspace(workspace)
    store.check_writable()
    return store.nearest_existing()


def score_table(model: Decoder, problem: Problem, fits: list[Fit], seed: int) -> pd.DataFrame:
    bootstrap, truth = Bootstrap(problem.truth, problem.clusters, seed), problem.truth
    trained_on = problem.targets[problem.train]

    def columns(name: str, estimate: Estimate, prefix: str = "") -> dict[str, float]:
        return dict(zip((name, f"{prefix}low", f"{prefix}high"), estimate, strict=True))

    rows = []
    for fit in fits:
        row: dict[str, object] = {"layer": fit.place.layer}
        if any(each.place.head is not None for each in fits):
            row["component"] = str(fit.place)
        if problem.is_numeric:
            row |= columns("r2", percentiles(bootstrap.r2(fit.predicted).clip(max=1)))
            row |= {"mae": np.abs(fit.predicted - truth).mean(), "alpha": fit.penalty}
            row["mean_mae"] = np.abs(trained_on.mean() - truth).mean()
        else:
            hits = fit.predicted == truth
            row |= columns("accuracy", mean_of(hits, problem.clusters))
            row |= columns("f1", percentiles(bootstrap.macro_f1(fit.predicted).clip(0, 1)), "f1_")
            commonest = np.full_like(truth, np.bincount(trained_on).argmax())
            row |= {"majority": (truth == commonest).mean(), "c": fit.penalty}
            row["majority_f1"] = bootstrap.macro_f1(commonest)[0]
        if fit.control is not None and problem.control is not None:
            control_hits = fit.control == problem.control[problem.test]
            selectivity = mean_of(hits * 1.0 - control_hits, problem.clusters)
            row |= {
                "control": control_hits.mean(),
                **columns("selectivity", selectivity, "selectivity_"),
            }
        if fit.chosen:
            layer, chosen = fit.place.site.layer, fit.chosen if fit.place.layer != "embed" else []
            row["neurons"] = " ".join(str(neuron_at(model.config, layer, n)) for n in chosen)
        rows.append(row)
    return pd.DataFrame(rows).assign(n_train=len(problem.train), n_test=len(problem.test))
