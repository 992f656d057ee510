"""`claims`: run each claim, keep it as it finishes, and write one report."""

import inspect
import json
import logging
import os
import runpy
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from layerscope.defaults import FROM_PYTHON, Location
from layerscope.lens.components import parse_numbers
from layerscope.lens.entry import experiment
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError, check_choice, check_range
from layerscope.options.declaring import with_options
from layerscope.options.studies import ClaimsOptions
from layerscope.results import report
from layerscope.results.protecting import check_not_output
from layerscope.results.verdicts import all_of
from layerscope.results.workspace import Workspace, describe, finish

from . import attention, design, ffn, stream
from .claim import Claim, Study, not_applicable
from .reporting import write_claims

log = logging.getLogger(__name__)

TEXTBOOK = [
    *(ffn.key_value_memories, ffn.sparse_activity, ffn.parameter_share, ffn.facts_in_ffns),
    *(stream.roles_rise, attention.pronouns, attention.specialised_heads),
    *(stream.embeddings, stream.refinement, stream.causality),
    *(design.word_order, design.non_linearity, design.deep_stacks, design.capacity),
]


@experiment
@with_options(ClaimsOptions)
def claims(model: Decoder, options: ClaimsOptions) -> pd.DataFrame:
    """Test claims 1-10 on the model, with `samples` or `public` data, and 11-14 on small new ones.

    `add` holds the user's own claims, or Python files that define some, numbered from 15. Finished
    claims are reused unless `again`.
    """
    check_choice("data", options.data, ("samples", "public"))
    add, only = options.add, options.only
    add = [add] if isinstance(add, Claim | str | os.PathLike) else list(add)
    known = TEXTBOOK + [each for given in add for each in _own_claims(given)]
    if isinstance(only, str):
        only = parse_numbers(only, "claims, such as 1-10 or 3,8")
    chosen = [only] if isinstance(only, int) else list(() if only is None else only)
    numbers = sorted({*map(int, chosen or range(1, len(known) + 1))})
    for number in numbers:
        check_range("A claim's number", number, 1, len(known))
    Workspace(options.workspace).check_writable()
    study, rows = (
        Study(model, options.data, options.seed, options.workspace, reuse=not options.again),
        [],
    )
    for number in numbers:
        log.info("Claim %d: %s", number, known[number - 1].statement)
        rows.append({"claim": number, **_tested(known[number - 1], number, study)})
    figures = {str(row["claim"]): row.pop("figure") for row in rows}
    table = pd.DataFrame(rows)
    files = [os.fspath(each) for each in add if not isinstance(each, Claim)]
    manifest = describe(
        "claims", model, options.data, rows, options.recorded(only=numbers, add=files)
    )
    if len(files) < len(add):
        manifest[FROM_PYTHON] = "a claim"
    finish(table, manifest, model, options.workspace, partial(write_claims, table, figures))
    log.info("The report is %s", Path(table.attrs["folder"], report.REPORT_FILE))
    return table


def _own_claims(given: Claim | Location) -> list[Claim]:
    if isinstance(given, Claim):
        return [given]
    check_not_output(given)
    found = [each for each in runpy.run_path(os.fspath(given)).values() if isinstance(each, Claim)]
    if not (found := [each for each in found if each not in TEXTBOOK]):
        raise InputError(f"{given} defines no claim. Mark a function with `@ls.claim(...)`.")
    return found


def _tested(claim: Claim, number: int, study: Study) -> dict[str, Any]:
    """Only the textbook's claims are reused: a user's own may rest on anything."""
    store, model = Workspace(study.workspace), study.model
    texts = {name: value for name, value in vars(claim).items() if name != "run"}

    def manifest() -> dict[str, Any]:
        index = study.index_name if claim is ffn.key_value_memories else None
        source = inspect.getsource(inspect.getmodule(claim.run) or claim.run)
        options = {"only": [number], "seed": study.seed}
        return describe("claim", model, study.data, [source, index], options)

    if number <= len(TEXTBOOK) and study.reuse:
        wanted = {k: v for k, v in manifest().items() if k not in ("model", "origin")}
        for result in store.results(of=study.identity, **wanted):
            log.info("Already done")
            return dict(json.loads(result.table()["outcome"][0]))
    is_kept = number <= len(TEXTBOOK)
    try:
        findings, figure, asides = claim.run(study)
    except InputError as error:  # such as too short a context, which should not cost the others
        log.warning("%s", error)
        (findings, figure, asides), is_kept = not_applicable(str(error)), False
    row = texts | {
        "verdict": all_of(*(finding.verdict for finding in findings)),
        "evidence": " ".join(f"{f.claim} [{f.verdict}] {f.evidence}" for f in (*findings, *asides)),
        "findings": [each._asdict() for each in findings],
        "asides": [each._asdict() for each in asides],
        "figure": None if figure is None else report.specification(figure),
    }
    if is_kept:
        table = pd.DataFrame({"outcome": [json.dumps(row)]})
        table.attrs.update(manifest() | study.identity.manifest_fields())
        store.save(table)
    return row
