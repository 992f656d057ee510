"""`probe`: how well a linear map reads a label from each layer, beside its controls."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from layerscope.data.labelled.reading import Reading, sampled
from layerscope.data.tables import source_name
from layerscope.defaults import Location
from layerscope.lens.entry import experiment
from layerscope.lens.units import Units
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError, check_pairing
from layerscope.options.declaring import with_options
from layerscope.options.probing import ProbeOptions
from layerscope.results.intervals import Estimate, mean_of
from layerscope.results.workspace import Workspace, describe, finish

from .collecting import Placement
from .layerwise import Fit, Method, fit_layers
from .saved import save_probes
from .scores import Bootstrap, percentiles
from .splits import Problem

log = logging.getLogger(__name__)


@experiment
@with_options(ProbeOptions)
def probe(model: Decoder, options: ProbeOptions) -> pd.DataFrame:
    """Fit a probe on the embeddings and at a site of each layer, by default `resid_post`.

    `data` is a file, a DataFrame, or the name of a sample or a public set. It is scored on `test`,
    or else on a fifth that is held out. `kind` is `logistic`, `ridge`, `means`, or `sparse` with
    `k` neurons. `untrained` adds the score on random weights. With a `workspace`, the probes are
    saved too, for `ls.open_probe`.
    """
    is_sparse, is_ridge = options.kind == "sparse", options.kind == "ridge"
    site = options.site or ("neurons" if is_sparse else "resid_post")
    check_pairing("`k`", options.k is not None, "the kind `sparse`", is_sparse)
    k = Method.k if options.k is None else options.k
    is_saved = options.workspace is not None
    method = Method(options.kind, site, k, with_control=options.control, with_eraser=is_saved)
    method.sites(model, options.layers)
    spans = [options.span] if isinstance(options.span, str) else list(options.span)
    reading = Reading(options.text, options.label, spans, options.group, options.format)
    labelled = reading.labelled(options.data, options.test)
    if is_sparse and (site != "neurons" or labelled.n_spans == 2):
        raise InputError("A sparse probe names neurons, so it takes no other site and no pairs.")
    labelled = sampled(labelled, model.tokenizer, options.max_tokens, options.seed)
    placement = Placement(model, [labelled], options.bos)
    problem = Problem(labelled, placement, is_ridge, options.seed)
    log.info("Fitting on %d items and testing on %d", len(problem.train), len(problem.test))

    scratch = scratch_in(options.workspace)
    run = partial(fit_layers, layers=options.layers, batch_size=options.batch_size, scratch=scratch)
    (fits,) = run(model, placement, [problem], method)
    table = score_table(model, problem, fits, options.seed)
    score = "r2" if is_ridge else "accuracy"
    table["embedding"] = table[score][0]
    if options.untrained:
        bare = replace(method, with_control=False, with_eraser=False)
        (random,) = run(model.untrained(options.seed), placement, [problem], bare)
        table["untrained"] = score_table(model, problem, random, options.seed)[score]

    test_name = None if options.test is None else source_name(options.test)
    recorded = options.recorded(test=test_name, span=spans, site=site)
    content = [placement.sequences, labelled.items]
    manifest = describe("probe", model, labelled.name, content, recorded)
    manifest |= {"labels": problem.labels, "spans": labelled.n_spans}
    return finish(table, manifest, model, options.workspace, partial(save_probes, problem, fits))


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
            commonest = np.full_like(truth, np.bincount(trained_on.astype(int)).argmax())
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
            row["neurons"] = " ".join(map(Units(model.config, layer).name, chosen))
        rows.append(row)
    return pd.DataFrame(rows).assign(n_train=len(problem.train), n_test=len(problem.test))
