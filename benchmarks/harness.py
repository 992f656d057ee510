"""Timing, checking that results agree, and printing rows of a Markdown table."""

import ctypes
import gc
import os
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

import layerscope as ls
from layerscope.data.labelled.passages import SAMPLES
from layerscope.models.layers import Linear
from layerscope.models.products import linear

GPT2 = "openai-community/gpt2"
# The public data of the docs' figures, if this names a folder that holds it.
DATA = Path(folder) if (folder := os.environ.get("LAYERSCOPE_DATA")) else None
CORPUS = DATA / "wikitext_raw/wiki.valid.raw" if DATA else SAMPLES / "corpus"


class Cost(NamedTuple):
    seconds: float
    gigabytes: float  # the peak, over what the process held before

    def times(self, factor: float) -> "Cost":
        return Cost(self.seconds * factor, self.gigabytes)

    def then(self, other: "Cost") -> "Cost":
        return Cost(self.seconds + other.seconds, max(self.gigabytes, other.gigabytes))


def _gigabytes(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024 / 1e9


def timed(work: Callable[[], object], repeats: int = 1) -> tuple[Cost, object]:
    """The fastest of several runs, and the result. Memory is read as Linux gives it."""
    gc.collect()
    if torch.cuda.is_initialized():
        return _timed_on_gpu(work, repeats)
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would hide a part of the peak
    Path("/proc/self/clear_refs").write_text("5")
    before, seconds = _gigabytes("VmRSS"), []
    for _ in range(repeats):
        started, result = time.perf_counter(), None
        result = work()
        seconds.append(time.perf_counter() - started)
    return Cost(min(seconds), _gigabytes("VmHWM") - before), result


def _timed_on_gpu(work: Callable[[], object], repeats: int) -> tuple[Cost, object]:
    torch.cuda.reset_peak_memory_stats()
    before, seconds = torch.cuda.memory_allocated(), []
    for _ in range(repeats):
        torch.cuda.synchronize()
        started, result = time.perf_counter(), None
        result = work()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return Cost(min(seconds), (torch.cuda.max_memory_allocated() - before) / 1e9), result


@cache
def matmul_rate(dtype: torch.dtype = torch.float32, device: str = "cpu") -> float:
    """Operations a second in a large product, through the faster of PyTorch's two libraries."""
    size = 2048 if device == "cpu" else 8192
    a, b = torch.randn(2, size, size, dtype=dtype, device=device)
    seconds = [timed(partial(f, a, b), repeats=8)[0].seconds for f in (torch.mm, linear)]
    return 2 * size**3 / min(seconds)


def check_agreement(peer: str, theirs: object, ours: object, tolerance: float = 2e-3) -> None:
    theirs, ours = (torch.as_tensor(each).cpu().double() for each in (theirs, ours))
    gap = (theirs - ours).abs().max()
    if not gap <= tolerance:
        raise SystemExit(f"{peer} and layerscope disagree by {gap:.2g}")


def timed_products(
    model: ls.Decoder, work: Callable[[], object], repeats: int = 1
) -> tuple[Cost, object, str]:
    """Also says how near the work is to the limit, counting only the blocks' weight matrices."""
    if model.config.experts:  # a hook on each expert would undo their grouping
        return *timed(work, repeats), ""
    operations = 0

    def count(module: Linear, _: object, outputs: torch.Tensor) -> None:
        nonlocal operations
        operations += 2 * outputs.numel() * module.weight.shape[1]

    hooks = [m.register_forward_hook(count) for m in model.modules() if isinstance(m, Linear)]
    cost, result = timed(work, repeats)
    for hook in hooks:
        hook.remove()
    share = operations / repeats / cost.seconds / matmul_rate(model.dtype, model.device.type)
    return cost, result, f" ({share:.0%} of the matmul rate)"


def report(job: str, ours: Cost, peer: str, theirs: Cost) -> None:
    first, second = (
        f"{c.seconds:,.{2 if c.seconds < 10 else 0}f} s, {c.gigabytes:.2f} GB"
        for c in (ours, theirs)
    )
    print(
        f"| {job} | {first} | {peer} | {second} | {theirs.seconds / ours.seconds:.1f}x |",
        flush=True,
    )


def load_peer(name: str | Path, **options: object) -> transformers.PreTrainedModel:
    options = {"dtype": torch.float32} | options
    return transformers.AutoModelForCausalLM.from_pretrained(name, **options).eval()


def save_llama(folder: Path, dtype: torch.dtype = torch.float32, **sizes: object) -> Path:
    """Random weights with GPT-2's tokenizer, by default in the shape of SmolLM2-135M."""
    shape = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    shape |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
    config = transformers.LlamaConfig(vocab_size=50257, **shape | sizes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.save_pretrained(folder, max_shard_size="500MB")
    transformers.AutoTokenizer.from_pretrained(GPT2).save_pretrained(folder)
    return folder
