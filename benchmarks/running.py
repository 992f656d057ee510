"""Generating, starting up and loading."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import layerscope as ls

from .harness import GPT2, check_agreement, load_peer, report, save_llama, timed

_PROMPT = "The history of the city begins in"
_OURS = f"""
import layerscope as ls
run = ls.run(ls.load(device="cpu"), {_PROMPT!r}, record="resid_post")
print(float(run["resid_post", 5][0, -1, 0]))
"""
_THEIRS = f"""
import os; os.environ["HF_HUB_OFFLINE"] = "1"
import torch
from transformers import AutoModel, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained({GPT2!r}), AutoModel.from_pretrained({GPT2!r})
with torch.no_grad():
    ids = tokenizer(tokenizer.bos_token + {_PROMPT!r}, return_tensors="pt")
    print(float(model(**ids, output_hidden_states=True).hidden_states[6][0, -1, 0]))
"""
_PEAK = 'print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024 / 1e9)'
_MEMORY = """
import sys, layerscope as ls
def peak(): return 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
load, before = ls.load, peak()
model = load(sys.argv[1], device="cpu", dtype=sys.argv[2])
print(before, peak(), sum(weight.nbytes for weight in model.parameters()))
"""


def _python(script: str, *arguments: object) -> list[float]:
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return list(map(float, subprocess.run(command, capture_output=True, check=True).stdout.split()))


def generation() -> None:
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers(GPT2, device="cpu")
    model, peer = ls.load(GPT2, device="cpu"), load_peer(GPT2)
    for n_prompts in (1, 8):
        ids = ls.run(
            model,
            [
                _PROMPT.replace("city", word)
                for word in "city game war church club band law town".split()[:n_prompts]
            ],
        ).ids
        ours, table = timed(partial(ls.generate, model, ids, max_new_tokens=100), repeats=3)
        options = {
            "attention_mask": torch.ones_like(ids),
            "max_new_tokens": 100,
            "do_sample": False,
        }
        theirs, expected = timed(partial(peer.generate, ids, **options), repeats=3)
        check_agreement("transformers", expected[:, ids.shape[1] :], table["ids"].tolist(), 0)
        report(f"100 greedy tokens, batch of {n_prompts}", ours, "transformers", theirs)
        theirs, expected = timed(
            partial(bridge.generate, ids, max_new_tokens=100, do_sample=False, verbose=False)
        )
        check_agreement("TransformerLens", expected[:, ids.shape[1] :], table["ids"].tolist(), 0)
        report(f"100 greedy tokens, batch of {n_prompts}", ours, "TransformerLens", theirs)


def startup() -> None:
    (ours, found), (theirs, expected) = (
        timed(partial(_python, s + _PEAK), repeats=5) for s in (_OURS, _THEIRS)
    )
    check_agreement("transformers", expected[0], found[0])
    ours, theirs = ours._replace(gigabytes=found[1]), theirs._replace(gigabytes=expected[1])
    report("A new process to its first recorded prompt", ours, "transformers, offline", theirs)


def loading() -> None:
    """Peak memory, on Linux, for a sharded bfloat16 checkpoint in the shape of Llama 3.2 1B."""
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    with TemporaryDirectory() as folder:
        save_llama(
            Path(folder), torch.bfloat16, **shape, num_attention_heads=32, num_key_value_heads=8
        )
        for dtype in ("float32", "bfloat16"):
            before, peak, weights = _python(_MEMORY, folder, dtype)
            print(
                f"Loading {weights / 1e9:.2f} GB of weights as {dtype} peaks at "
                f"{(peak - before) / weights:.2f}x that, over Python's own {before / 1e9:.2f} GB."
            )
