"""What makes work fast on a GPU, as far as it can be counted, and what lets it grow past one."""

import json
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch.overrides import TorchFunctionMode

import layerscope as ls
from layerscope.lens import batching, checkpointing
from layerscope.lens.causal.sweep import screening
from layerscope.lens.causal.sweep.jobs import Job
from layerscope.models import devices
from layerscope.models.tokenizer import Tokenizer
from tiny import DEVICE, NUMBERED_PETS, TASK, TEXTS, close, make_tokenizer, torchrun

JOBS = {
    "run": lambda model: ls.run(model, TEXTS, record="z", edits=ls.scale("neurons", 2)).logits,
    "generate": lambda model: ls.generate(model, "Hi", max_new_tokens=9, edits=ls.add("z", 1)),
    "heads": lambda model: ls.ablate(model, "L0H0 L1H1", TASK, edits=ls.scale("mlp_out", 2)),
    "last": lambda model: ls.ablate(model, "L0N0 L0N1", TASK, positions="last", confirm=0),
    "means": lambda model: ls.run(model, TEXTS, edits=ls.mean("z")).logits,
    "paths": lambda model: ls.patch(model, "L0H0", "ioi", rows=2, to="logits"),
    "collect": lambda model: next(ls.collect(model, TEXTS)).tokens,
    "head scores": ls.heads,
}


def llama(n_layers):
    sizes = {"vocab_size": 400, "context": 128, "width": 32, "n_heads": 4, "n_kv_heads": 2}
    config = ls.Config(**sizes, n_layers=n_layers, positions="rotary", norm="rms", gated=True)
    return ls.Decoder(config, Tokenizer(make_tokenizer(), 0, adds_bos=True)).to(DEVICE)


class Waits(TorchFunctionMode):
    """Calls whose result, or its shape, the host cannot have before the device has done."""

    NAMES = "item tolist cpu numpy nonzero unique bincount __bool__ __int__ __float__".split()
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        index = args[1] if name in ("__getitem__", "__setitem__") else ()
        parts = index if isinstance(index, tuple) else [index]
        is_masking = any(getattr(part, "dtype", None) == torch.bool for part in parts)
        self.count += name in self.NAMES or is_masking
        return function(*args, **kwargs or {})


def waits_in_layers(model, job):
    """From the start of each pass's first layer to that of its last, since a pass may end there."""
    waits, marks, counted = Waits(), {}, []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")

        def enter(block, _):
            now = len(caught) if DEVICE.type == "cuda" else waits.count
            if block.layer > 1 and block.layer - 1 in marks:
                counted.append(now - marks[block.layer - 1])
            marks[block.layer] = now

        for block in model.blocks:
            block.register_forward_pre_hook(enter)
        with waits, reporting_waits():
            job(model)
    return counted


@contextmanager
def reporting_waits():
    if DEVICE.type == "cuda":
        torch.cuda.set_sync_debug_mode("warn")
    yield
    if DEVICE.type == "cuda":
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("job", [*JOBS, "index"])
def test_the_host_waits_for_nothing_between_layers(job, monkeypatch):
    monkeypatch.setattr(devices, "is_accelerator", lambda _: True)
    counted = waits_in_layers(llama(6), JOBS.get(job, lambda model: ls.index(model, TEXTS)))
    assert len(counted) >= 4 and not any(counted)


def test_a_wait_between_layers_would_be_seen():
    waiting = ls.edit("z", lambda values: values * float(values.max()))
    assert all(waits_in_layers(llama(6), lambda model: ls.run(model, "Hi", edits=waiting)))


@contextmanager
def passes_of(model, layer=1):
    """The number of tokens in each pass through a layer."""
    sizes = []

    def note(_, inputs):
        sizes.append(inputs[0][..., 0].numel())

    with model.blocks[layer].register_forward_pre_hook(note):
        yield sizes


@pytest.mark.parametrize(("components", "n_rows"), [("L0H0", 600), ("L0H0 L0H1 L0H2 L0MLP", 100)])
def test_a_sweeps_passes_are_as_large_as_the_budget(tiny, monkeypatch, components, n_rows):
    monkeypatch.setattr(devices, "is_accelerator", lambda _: True)
    monkeypatch.setattr(batching, "_USEFUL_TOKENS_ON_A_GPU", 4096)
    with passes_of(tiny) as sizes:
        ls.ablate(tiny, components, "ioi", rows=n_rows, confirm=0)
    assert 2 < len(sizes) <= 2 * sum(sizes) / 4096 and max(sizes) < 1.1 * 4096


def test_attention_behind_a_cached_prefix_is_fused_and_copies_no_heads(monkeypatch):
    monkeypatch.setattr(devices, "is_accelerator", lambda _: True)
    calls, fused = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        "torch.nn.functional.scaled_dot_product_attention",
        lambda q, k, v, **options: calls.append(k.shape) or fused(q, k, v, **options),
    )
    monkeypatch.setattr("layerscope.models.attention.Attention.pattern", pytest.fail)
    task = pd.DataFrame({"prompt": [" ".join(TEXTS[:3])], "answer": " the"})
    ls.ablate(llama(3), "neurons", task, layers=0, positions="last", confirm=0)
    n_tiles, n_heads, n_keys, _ = calls[-1]
    # The prefix of about 40 tokens is not copied for each of the 128 edits.
    assert n_heads == 2 and n_tiles * n_keys < 3 * 128


@pytest.mark.parametrize(
    "tool",
    [
        lambda model: ls.ablate(model, "heads", "ioi", rows=6).drop(columns="per_prompt"),
        lambda model: ls.index(model, TEXTS * 9, top_k=3),
        lambda model: ls.attribute(model, "heads", "ioi").drop(columns="per_prompt"),
        lambda model: ls.probe(model, NUMBERED_PETS.assign(text=lambda t: t["text"] * 3)),
        lambda model: ls.heads(model, length=20, samples=20),
    ],
    ids=["sweep", "index", "attribute", "probe", "head scores"],
)
def test_out_of_memory_a_batch_is_halved_and_nothing_is_lost(tiny, tool):
    expected, refused = tool(tiny), []

    def run_out(_, inputs):
        if inputs[0][..., 0].numel() > 200:
            refused.append(1)
            raise torch.OutOfMemoryError

    with tiny.blocks[1].register_forward_pre_hook(run_out):
        found = tool(tiny)
    assert refused
    pd.testing.assert_frame_equal(found, expected, atol=1e-4, rtol=1e-3)


def test_what_never_fits_ends_in_the_error(tiny):
    def run_out(*_):
        raise torch.OutOfMemoryError

    with tiny.blocks[1].register_forward_pre_hook(run_out):
        for tool in (lambda: ls.ablate(tiny, "heads", TASK), lambda: ls.index(tiny, TEXTS)):
            with pytest.raises(torch.OutOfMemoryError):
                tool()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_killed_sweep_resumes(tiny_folder, monkeypatch, dtype):
    model, batches, kill_at, save = ls.load(tiny_folder, dtype=dtype), [], [], Job.save_if_due

    def sweep(model=model, **options):
        batches.clear()
        return ls.ablate(model, "neurons", TASK, memory_gb=0.003, workspace="results", **options)

    def save_and_die(job):
        save(job)
        batches.append(1)
        if len(batches) in kill_at:
            raise KeyboardInterrupt

    monkeypatch.setattr(Job, "save_if_due", save_and_die)
    monkeypatch.setattr(checkpointing, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(checkpointing, "_LARGEST_SHARE_SPENT_SAVING", 1e9)
    expected, n_batches = sweep(), len(batches)
    kill_at.append(n_batches // 2)
    with pytest.raises(KeyboardInterrupt):
        sweep()
    kill_at.clear()
    assert not sweep(edits=ls.zero("L0H0"))["effect"].equals(expected["effect"])
    close(sweep()["effect"].tolist(), expected["effect"].tolist(), 1e-6)
    assert len(batches) == n_batches - n_batches // 2 and not list(Path("results").glob(".*"))


def test_a_checkpoint_serves_only_the_weights_that_made_it(tiny, tmp_path):
    checkpointing.Checkpoint(tmp_path / "saved", tiny).save({"scores": torch.ones(1)}, 7)
    assert checkpointing.Checkpoint(tmp_path / "saved", tiny).load(lambda *_: None) == 7
    assert checkpointing.Checkpoint(tmp_path / "saved", tiny.untrained()).load(pytest.fail) is None


SHARED_WORK = """
import os, sys, torch, layerscope as ls
from layerscope.cli.main import main
from layerscope.lens.causal.sweep import screening
screening._SMALLEST_ROUND = 10
model, shared = ls.load(folder), {"distributed": True}
tables = [
    ls.ablate(model, "heads", "ioi", rows=20, **shared),
    ls.ablate(model, "neurons", "ioi", rows=2, top=3, **shared),
    ls.patch(model, "heads", "ioi", rows=2, to="logits", **shared),
]
effects, rows = [table.get("effect", table).values.tolist() for table in tables], {}
for part in ls.collect(model, [f"cat {n}" for n in range(9)], layers=1, **shared):
    rows.update(zip(zip(part.tokens["row"], part.tokens["position"]), part["resid_post", 1]))
if "RANK" in os.environ:
    torch.save([effects, rows], os.environ["RANK"])
    sys.argv[1:] = [*"ablate heads --task ioi --rows 20 --json --model".split(), folder]
    main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_torchrun_processes_give_the_one_process_tables(tiny_folder, monkeypatch):
    monkeypatch.setattr(screening, "_SMALLEST_ROUND", 10)
    script, alone = f"folder = {str(tiny_folder)!r}{SHARED_WORK}", {}
    exec(script, alone)
    Path("work.py").write_text(script)
    printed = torchrun("work.py")
    (first, own), (second, others) = torch.load("0"), torch.load("1")
    for found, expected in zip(first, alone["effects"], strict=True):
        close(found, expected)
    assert not any(second) and own and others and len(own) + len(others) == len(alone["rows"])
    for key, expected in alone["rows"].items():
        close((own | others)[key], expected)
    close([row["effect"] for row in json.loads(printed)], alone["effects"][0])
    assert len(ls.Workspace().results()) == 1


def test_a_checkpoint_that_cannot_be_written_does_not_end_a_sweep(tiny, monkeypatch, caplog):
    def no_room(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(checkpointing, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(checkpointing, "save_file", no_room)
    assert len(ls.ablate(tiny, "heads", TASK, workspace="results")) == 12
    assert "could not resume" in caplog.text
