"""On a GPU, on several devices, and by a GPU's routes, every tool gives the processor's table."""

import numpy as np
import pandas as pd
import pytest
import torch

import layerscope as ls
from layerscope.models import continuing, devices, layers
from layerscope.models.checkpoints import placing
from layerscope.models.checkpoints.loading import default_dtype
from pretend_devices import pretending, run_and_record
from tiny import DEVICE, NUMBERED_PETS, TASK, TEXTS, close, ioi_task, save_checkpoint

on_cuda = pytest.mark.skipif(DEVICE.type != "cuda", reason="no CUDA device is present")

_TOOLS = {
    "heads": lambda model: ls.ablate(model, "heads", TASK, edits=ls.zero("L0MLP")),
    "neurons": lambda model: ls.ablate(model, "neurons", TASK, confirm=0, metric="kl"),
    "means": lambda model: ls.ablate(model, "layers", "ioi", rows=4, mode="mean"),
    "corpus": lambda model: ls.ablate(model, "layers", corpus=TEXTS[:3], confirm=0),
    "donors": lambda model: ls.ablate(model, "heads", ioi_task(), mode="resample"),
    "paths": lambda model: ls.patch(model, "heads", "ioi", rows=4, to="L2H0.v"),
    "trace": lambda model: ls.trace(model, "The cat sat on", subject="cat", answer="the"),
    "attribute": lambda model: ls.attribute(model, "neurons", TASK),
    "lens": lambda model: ls.logit_lens(model, TEXTS[0], position=None),
    "attention": lambda model: ls.attention(model, TEXTS[0], edits=ls.zero("L0H1")),
    "head scores": ls.heads,
    "sub-updates": lambda model: ls.sub_updates(model, TEXTS[0], top=3),
    "generate": lambda model: ls.generate(
        model, TEXTS, max_new_tokens=12, edits=ls.scale("L1MLP", 3, positions="text")
    ),
    "sample": lambda model: ls.generate(model, TEXTS[0], max_new_tokens=12, top_p=0.9),
    "index": lambda model: ls.index(model, TEXTS),
    "probe": lambda model: ls.probe(model, NUMBERED_PETS, kind="means"),
}


def assert_same_table(found, expected):
    exact = [name for name in expected if name != "per_prompt"]
    pd.testing.assert_frame_equal(found[exact], expected[exact], atol=1e-3, rtol=1e-3)
    if "per_prompt" in expected:
        np.testing.assert_allclose([*found["per_prompt"]], [*expected["per_prompt"]], 1e-3, 1e-3)


@on_cuda
@pytest.mark.parametrize("tool", _TOOLS)
def test_a_gpu_and_two_devices_give_the_processors_table(family, tool):
    expected = _TOOLS[tool](ls.load(family.folder, device="cpu"))
    assert_same_table(_TOOLS[tool](family.model), expected)
    if family.name in ("gpt2", "qwen2", "mixtral", "gemma2"):
        second = "cuda:1" if torch.cuda.device_count() > 1 else "cpu"
        spread = ls.load(family.folder, device=f"cuda:0,{second}")
        assert len(spread.devices) == 2 and spread.untrained().devices == spread.devices
        assert_same_table(_TOOLS[tool](spread), expected)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"], indirect=True)
@pytest.mark.parametrize("tool", _TOOLS)
def test_two_pretended_devices_give_the_processors_table(family, tool):
    """This takes the routes that are written for a GPU, and finds any tensor in the wrong place."""
    expected = _TOOLS[tool](ls.load(family.folder, device="cpu"))
    with pretending():
        spread = ls.load(family.folder, device="xpu:0,xpu:1")
        assert len(spread.devices) == 2 and spread.untrained().devices == spread.devices
        assert_same_table(_TOOLS[tool](spread), expected)


def test_a_tensor_in_the_wrong_place_would_be_found(tiny_folder):
    with pretending():
        model = ls.load(tiny_folder)
        for function in (
            lambda x: x + torch.ones(32),
            lambda x: x.numpy(),
            lambda x: x + x.to("xpu:1"),
        ):
            with pytest.raises(RuntimeError, match="was given tensors on"):
                ls.run(model, "Hi", edits=ls.edit("L0MLP", function))


def test_experts_run_as_grouped_products(tmp_path, monkeypatch):
    save_checkpoint("mixtral", tmp_path)
    monkeypatch.setattr(devices, "is_accelerator", lambda _: True)
    model, calls, grouped_mm = (
        ls.load(tmp_path, dtype="bfloat16"),
        [],
        torch.nn.functional.grouped_mm,
    )
    monkeypatch.setattr(
        "torch.nn.functional.grouped_mm", lambda *a, **k: calls.append(1) or grouped_mm(*a, **k)
    )
    grouped = ls.run(model, TEXTS, record="mlp_out")["mlp_out", 0]
    assert len(calls) == 6 and model.origin.state == "stored"
    close(grouped, ls.run(model, TEXTS, record="mlp_out", grad=True)["mlp_out", 0], 0.1)

    expert = model.blocks[0].ffn.members[1]
    expert.down.weight = torch.nn.Parameter(torch.zeros_like(expert.down.weight))
    replaced = ls.run(model, TEXTS, record="mlp_out")["mlp_out", 0]
    close(replaced, ls.run(model, TEXTS, record="mlp_out", edits=ls.zero("L0E1"))["mlp_out", 0], 0)
    assert (replaced - grouped).abs().max() > 0.5


def test_two_bfloat16_terms_multiply_like_float32(monkeypatch):
    if DEVICE.type != "cuda":  # only CUDA has this product, whose meaning is plain
        monkeypatch.setattr(torch, "mm", lambda a, b, out_dtype: a.to(out_dtype) @ b.to(out_dtype))
        monkeypatch.setattr(layers, "_splits_inputs", lambda *_: True)
    inputs = torch.randn(3, 50, 512, device=DEVICE)
    weight, bias = torch.randn(96, 512).to(DEVICE, torch.bfloat16), torch.randn(96).bfloat16()
    with torch.no_grad():
        found = layers.multiply(inputs, weight, bias.to(DEVICE), "relu")
    exact = (inputs.cpu().double() @ weight.cpu().double().T + bias).relu()
    assert (found.cpu() - exact).norm() < 1e-5 * exact.norm()


@on_cuda
@pytest.mark.parametrize("family_name", ["llama", "mixtral", "gemma2"])
def test_generation_replays_a_graph_unless_an_edit_runs_python(family_name, tmp_path, monkeypatch):
    save_checkpoint(family_name, tmp_path)
    model, recordings, record = ls.load(tmp_path, dtype="bfloat16"), [], continuing._run_and_record
    monkeypatch.setattr(
        continuing, "_run_and_record", lambda *a: recordings.append(1) or record(*a)
    )
    monkeypatch.setattr(model.tokenizer, "end_ids", ())
    options = {"max_new_tokens": 12, "compare": False}
    replayed = ls.generate(model, TEXTS[:2], edits=ls.scale("L1MLP", 4), **options)
    assert len(recordings) == 1
    plain = ls.generate(model, TEXTS[:2], edits=ls.edit("L1MLP", lambda x: 4 * x), **options)
    assert len(recordings) == 1 and replayed["ids"].tolist() == plain["ids"].tolist()


@pytest.mark.parametrize("family", ["gpt2", "mistral", "gemma2"], indirect=True)
def test_a_step_of_generation_can_be_replayed_without_python(family, monkeypatch):
    model = ls.load(family.folder, device="cpu")
    edits = [ls.scale("L1MLP", 3, positions="text"), ls.add("L2RESID", 1, positions=[4])]
    options = {"max_new_tokens": 12, "edits": edits, "compare": False, "top_k": 3}
    expected = ls.generate(model, ["Hi", *TEXTS[:2]], **options)
    monkeypatch.setattr(continuing.Continuation, "_can_be_graphed", lambda *_: True)
    monkeypatch.setattr(continuing, "_run_and_record", run_and_record)
    assert ls.generate(model, ["Hi", *TEXTS[:2]], **options).equals(expected)


def test_a_model_that_does_not_fit_is_spread_by_free_memory(tiny_folder, monkeypatch):
    model = ls.load(tiny_folder, device="meta")
    size = sum(weight.nbytes for weight in model.parameters())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)

    def placed(*free, device=None):
        monkeypatch.setattr(placing, "free_bytes", lambda gpu: int(free[gpu.index or 0] * size))
        return [each.index for each in placing.layer_devices(model, device)]

    assert placed(2, 2) == [None] * 4
    assert placed(0.7, 0.7) == placed(0.7, 0.7, device="auto") == [0, 0, 1, 1]
    assert placed(0.4, 0.9) == [0, 1, 1, 1]
    assert placed(0.7, 0.7, device="cuda:1") == [1] * 4
    assert placed(2, 2, device="cuda:1, cuda:0") == [1, 1, 0, 0]


def test_the_default_dtype_on_cuda_is_the_checkpoints(tmp_path, monkeypatch):
    save_checkpoint("llama", tmp_path).bfloat16().save_pretrained(tmp_path)
    assert ls.load(tmp_path, device="cpu").dtype == torch.float32
    if DEVICE.type == "cuda":
        assert ls.load(tmp_path).dtype == torch.bfloat16
        assert ls.load(tmp_path, dtype="float32").dtype == torch.float32
    for capability, expected in (((9, 0), torch.bfloat16), ((7, 5), torch.float32)):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, own=capability: own)
        assert default_dtype(torch.device("cuda"), torch.bfloat16) == expected


def test_a_saved_probe_lies_where_the_activations_do(tiny_folder):
    with pretending():
        model = ls.load(tiny_folder)
        ls.probe(model, NUMBERED_PETS, layers=1, workspace="layerscope-results")
        probe, states = ls.open_probe(model, layer=1), ls.run(model, "cat 3", record="resid_post")
        scores = states["resid_post", 1][0, 1:].mean(dim=0) @ probe.weights.T + probe.bias
        close(scores.softmax(dim=0), probe.apply("cat 3")["probabilities"].iloc[-1])
        assert ls.erase(model, layer=1)["directions"][0] == 1
