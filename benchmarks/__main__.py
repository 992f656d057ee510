import argparse
from functools import partial

import torch
import transformers

from . import harness, indexing, probing, recording, running, shaped_jobs, shapes, sweeps

JOBS = {
    job.__name__: job
    for job in (
        *(recording.recording, running.generation, running.startup),
        *(sweeps.heads, sweeps.neurons, sweeps.ragged, sweeps.llama, sweeps.top),
        indexing.index,
        probing.probes,
        running.loading,
    )
}

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument(
    "jobs",
    nargs="*",
    help=f"by default all: {', '.join(JOBS)}; or with --shape: {', '.join(shaped_jobs.JOBS)}",
)
parser.add_argument("--shape", choices=shapes.SHAPES, help="random weights, with no download")
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="with --shape")
parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="bfloat16 on a GPU")
given = parser.parse_args()
if not given.shape and (given.device != "cpu" or given.dtype):
    parser.error("--device and --dtype need --shape")
jobs = shaped_jobs.JOBS if given.shape else JOBS
if unknown := set(given.jobs) - set(jobs):
    parser.error(f"no such job: {min(unknown)}")

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
dtype = getattr(torch, given.dtype or ("float32" if given.device == "cpu" else "bfloat16"))
if given.shape:
    models = shapes.twins(given.shape, given.device, dtype)
    jobs = {name: partial(job, models) for name, job in jobs.items()}
print(f"Large products run at {harness.matmul_rate(dtype, given.device) / 1e9:,.0f} GFLOP/s.\n")
print("| job | layerscope | peer | its cost | ratio |\n| --- | --- | --- | --- | --- |")
with torch.no_grad():
    for name in given.jobs or jobs:
        jobs[name]()
