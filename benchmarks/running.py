"""Generating, starting up and loading."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import layerscope as ls

from .harness import GPT2, Cost, check_agreement, load_peer, report, save_llama, timed

_PROMPT = "The history of the city begins in"
_OURS = f"""
import layerscope as ls
run = ls.run(ls.load(device="cpu"), {_PROMPT!r}, record="resid_post")
print(float(run["resid_post", 5][0, -1, 0]))
"""
_OFFLINE = (
    'import os; os.environ["HF_HUB_OFFLINE"] = "1"\nimport torch; torch.set_grad_enabled(False)'
)
_THEIRS = {
    "TransformerLens": f"""
from transformer_lens.model_bridge import TransformerBridge
model = TransformerBridge.boot_transformers({GPT2!r}, device="cpu")
_, cache = model.run_with_cache(
    {_PROMPT!r}, names_filter=lambda name: name.endswith("resid_post"), return_type=None
)
print(float(cache["blocks.5.hook_resid_post"][0, -1, 0]))
""",
    "nnsight": f"""
import nnsight
model = nnsight.TransformersModel({GPT2!r}, task="text-generation", device="cpu", dispatch=True)
with model.trace(model.tokenizer.bos_token + {_PROMPT!r}):
    states = nnsight.save([model.transformer.h[n].output for n in range(12)])
print(float(states[5][0, -1, 0]))
""",
    "transformers": f"""
from transformers import AutoModel, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained({GPT2!r}), AutoModel.from_pretrained({GPT2!r})
ids = tokenizer(tokenizer.bos_token + {_PROMPT!r}, return_tensors="pt")
print(float(model(**ids, output_hidden_states=True).hidden_states[6][0, -1, 0]))
""",
}
_PEAK = 'print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024 / 1e9)'
_MEMORY = """
import sys, layerscope as ls
def peak(): return 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
load, before = ls.load, peak()
model = load(sys.argv[1], device="cpu", dtype=sys.argv[2])
print(before, peak(), sum(weight.nbytes for weight in model.parameters()))
"""


def _python(script: str, *arguments: object) -> list[float]:
    """From a file, since nnsight reads its caller's source."""
    with TemporaryDirectory() as folder:
        Path(folder, "script.py").write_text(script)
        command = [sys.executable, Path(folder, "script.py"), *map(str, arguments)]
        printed = subprocess.run(command, capture_output=True, check=True).stdout
    return list(map(float, printed.split()))


def generation() -> None:
    import nnsight
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers(GPT2, device="cpu")
    traced = nnsight.TransformersModel(GPT2, task="text-generation", device="cpu", dispatch=True)
    model, plain = ls.load(GPT2, device="cpu"), load_peer(GPT2)
    options = {"max_new_tokens": 100, "do_sample": False}

    def trace(ids: torch.Tensor) -> torch.Tensor:
        with traced.generate(ids, **options) as tracer:
            generated = tracer.result.save()
        return generated

    peers = {
        "TransformerLens": partial(bridge.generate, **options, verbose=False),
        "nnsight": trace,
        "transformers": lambda ids: plain.generate(ids, attention_mask=1 + 0 * ids, **options),
    }
    for n_prompts in (1, 8):
        words = "city game war church club band law town".split()[:n_prompts]
        ids = ls.run(model, [_PROMPT.replace("city", word) for word in words]).ids
        ours, table = timed(partial(ls.generate, model, ids, max_new_tokens=100), repeats=3)
        for peer, generate in peers.items():
            theirs, expected = timed(partial(generate, ids), repeats=3)
            check_agreement(peer, expected[:, ids.shape[1] :], table["ids"].tolist(), 0)
            report(f"100 greedy tokens, batch of {n_prompts}", ours, peer, theirs)


def startup() -> None:
    def process(script: str) -> tuple[Cost, list[float]]:
        cost, (*printed, peak) = timed(partial(_python, f"{script}\n{_PEAK}"), repeats=5)
        return cost._replace(gigabytes=peak), printed

    job, (ours, found) = "A new process to its first recorded prompt", process(_OURS)
    for peer, script in _THEIRS.items():
        theirs, expected = process(_OFFLINE + script)
        check_agreement(peer, expected, found)
        report(job, ours, f"{peer}, offline", theirs)
    report(job, ours, "`import torch` alone", process("import torch")[0])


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
