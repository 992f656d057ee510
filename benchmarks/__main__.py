import argparse

import torch
import transformers

from . import harness, indexing, probing, recording, running, sweeps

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
parser.add_argument("jobs", nargs="*", help=f"by default all: {', '.join(JOBS)}")
names = parser.parse_args().jobs or list(JOBS)
if unknown := set(names) - set(JOBS):
    parser.error(f"no such job: {min(unknown)}")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
print(f"Large float32 products run at {harness.matmul_rate() / 1e9:.0f} GFLOP/s here.\n")
print("| job | layerscope | peer | its cost | ratio |\n| --- | --- | --- | --- | --- |")
with torch.no_grad():
    for name in names:
        JOBS[name]()
