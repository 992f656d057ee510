"""Timing, checking that results agree, and printing rows of a Markdown table."""

import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers

from layerscope.models.layers import linear
from layerscope.probes.data.labelled import SAMPLES

GPT2 = "openai-community/gpt2"
# The public data of the docs' figures, if this names a folder that holds it.
DATA = Path(folder) if (folder := os.environ.get("LAYERSCOPE_DATA")) else None
CORPUS = DATA / "wikitext_raw/wiki.valid.raw" if DATA else SAMPLES / "corpus"


def timed(work: Callable[[], object], repeats: int = 1) -> tuple[float, object]:
    """The fastest of several runs, and the result."""
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - started)
    return min(seconds), result


def matmul_rate(dtype: torch.dtype = torch.float32) -> float:
    """Operations a second in a large product, through the faster of PyTorch's two libraries."""
    a, b = torch.randn(2, 2048, 2048, dtype=dtype)
    seconds = [timed(partial(f, a, b), repeats=8)[0] for f in (torch.mm, linear)]
    return 2 * 2048**3 / min(seconds)


def check_agreement(peer: str, theirs: object, ours: object, tolerance: float = 2e-3) -> None:
    gap = (torch.as_tensor(theirs).double() - torch.as_tensor(ours).double()).abs().max()
    if not gap <= tolerance:
        raise SystemExit(f"{peer} and layerscope disagree by {gap:.2g}")


def report(job: str, ours: float, peer: str, theirs: float) -> None:
    print(f"| {job} | {ours:.2f} s | {peer} | {theirs:.2f} s | {theirs / ours:.1f}x |", flush=True)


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
