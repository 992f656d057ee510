"""What `ablate` and `patch` do before their sweeps, and after them."""

from collections.abc import Sequence

import pandas as pd

from layerscope.data.prompts import Sequences
from layerscope.defaults import FROM_PYTHON
from layerscope.lens.edits import edit_options
from layerscope.lens.positions import positions_name
from layerscope.lens.processes import joined_processes
from layerscope.models.decoder import Decoder
from layerscope.options.causal import AblateOptions, PatchOptions
from layerscope.results.workspace import Manifest, Workspace, describe, finish

from .sweep.engine import Sweep
from .sweep.forest import Example
from .sweep.jobs import Job
from .tasks.task import Task


def describe_sweep(
    kind: str, model: Decoder, task: Task, options: AblateOptions | PatchOptions, **settled: object
) -> Manifest:
    recorded = options.recorded(
        components=options.component_names,
        positions=positions_name(options.positions),
        metric=task.scored_by(options.metric)[1],
        rows=len(task.examples),
        **edit_options(options.edits),
        **settled,
    )
    manifest = describe(kind, model, task.name, task.content(), recorded)
    if callable(options.metric):
        manifest[FROM_PYTHON] = "a metric"
    return manifest | {"prompts": task.prompts(model)}


def start_sweep(
    model: Decoder,
    task: Task,
    examples: Sequence[Example],
    options: AblateOptions | PatchOptions,
    manifest: Manifest,
    reference: Sequences = (),
) -> Sweep:
    """With a workspace it can resume, unless a function or a tensor decides its scores."""
    job = Job(joined_processes(options.distributed))
    if job.processes.size > 1:
        deciding = {name: manifest["options"].get(name) for name in ("zero", "edits", "metric")}
        job.check_same([model.fingerprint(), manifest["dtype"], deciding, reference])
    is_told_whole = FROM_PYTHON not in manifest and "edits" not in manifest["options"]
    if options.workspace is not None and is_told_whole and not model.has_torch_hooks():
        store = Workspace(options.workspace)
        store.check_writable()
        job.resume(model, store.folder, [manifest, reference])
    metric, _ = task.scored_by(options.metric)
    sweep = Sweep(model, examples, metric, memory_gb=options.memory_gb, job=job)
    return sweep.under(options.edits, options.bos)


def finish_sweep(
    table: pd.DataFrame, sweep: Sweep, options: AblateOptions | PatchOptions, manifest: Manifest
) -> pd.DataFrame:
    """Under `torchrun`, all but the first process return an empty table."""
    if sweep.job.processes.rank == 0:
        table = finish(table, manifest | table.attrs, sweep.model, options.workspace)
    sweep.job.close()
    return table if sweep.job.processes.rank == 0 else pd.DataFrame()
