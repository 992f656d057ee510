"""16-bit weights and products, against the same weights in float32."""

import json

import pandas as pd
import pytest
import torch

import layerscope as ls
from layerscope.lens.causal.sweep.rounding import Scores, with_exact_leaders
from tiny import TASK, TEXTS, close, save_checkpoint

EIFFEL = {"prompt": "The Eiffel Tower is in the city of", "answer": "Paris", "foil": "Rome"}


@pytest.fixture(scope="module")
def offset_folder(tmp_path_factory):
    """As in real models, all logits share a large offset, beside which 16 bits resolve little."""
    folder = tmp_path_factory.mktemp("offset")
    reference = save_checkpoint("gpt2", folder)
    with torch.no_grad():
        reference.transformer.wte.weight[:, 0] = 2
        reference.transformer.ln_f.weight[0], reference.transformer.ln_f.bias[0] = 0, 64
    # Rounded to what both 16-bit types hold, so that only the arithmetic differs.
    reference.bfloat16().half().float().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=["bfloat16", "float16"])
def pair(request, offset_folder):
    return ls.load(offset_folder, dtype=request.param), ls.load(offset_folder)


PATCHED = TASK.assign(
    corrupted=["The dog sat on the", "When Mary and John went to the", "The cat sat on the"]
)
READERS = {
    "logits": lambda model: ls.run(model, TEXTS[0]).logits.log_softmax(-1).mean(dim=1),
    "forward": lambda model: model(torch.arange(9)[None]).log_softmax(-1).mean(dim=1),
    "loss": lambda model: ls.run(model, TEXTS).loss,
    "lens": lambda model: (
        ls.logit_lens(model, TEXTS[0], top_k=5)["probability"].map(float).transform("log")
    ),
    "ablate": lambda model: ls.ablate(model, "heads", TASK)["effect"],
    "kl": lambda model: ls.ablate(model, "layers", TASK, metric="kl")["effect"],
    "corpus": lambda model: ls.ablate(model, "layers", corpus=TEXTS)["effect"],
    "patch": lambda model: ls.patch(model, "heads", PATCHED)["effect"],
    "attribute": lambda model: ls.attribute(model, "heads", TASK)["effect"],
}


@pytest.mark.parametrize("reader", READERS)
def test_no_reader_of_logits_rounds_them(pair, reader):
    """Logits near 128 have steps of 1 in bfloat16, and of 0.125 in float16."""
    half, single = (READERS[reader](model).tolist() for model in pair)
    close(half, single, 0.03 if pair[0].dtype == torch.bfloat16 else 0.005)


def test_generation_chooses_among_unrounded_logits(pair):
    half, single = (ls.generate(model, TEXTS[:3], max_new_tokens=3) for model in pair)
    assert half["text"].tolist() == single["text"].tolist()


def test_the_leaders_are_exact_and_the_other_intervals_hold_the_rounding(pair):
    half, single = (ls.ablate(model, "neurons", TASK[:1], confirm=0) for model in pair)
    leaders = single["effect"].abs().nlargest(20).index
    assert half["effect"].abs().nlargest(20).index.tolist() == leaders.tolist()
    close(half["effect"][leaders].tolist(), single["effect"][leaders].tolist(), 1e-4)
    rough = half["rounding"] > 0
    assert rough.sum() > 200
    assert single["effect"].between(half["low"], half["high"])[rough].mean() > 0.9


def test_a_leader_that_rounding_hides_is_found():
    true = torch.linspace(0, 1, 1000)[:, None]
    rough = true + 0.05 * torch.randn(1000, 1)
    asked = []

    def measure(numbers, in_float32):
        asked.extend(numbers if in_float32 else [])
        return Scores(torch.zeros(1), (true if in_float32 else rough)[numbers])

    assert set(rough[:, 0].topk(20).indices.tolist()) != set(range(980, 1000))
    scores = with_exact_leaders(measure, 1000, 20)
    assert set(scores.edited[:, 0].topk(20).indices.tolist()) == set(range(980, 1000))
    assert len(set(asked)) == len(asked) < 400


def test_no_float32_copy_of_the_weights_stays(pair):
    half = pair[0]
    ls.ablate(half, "heads", TASK)
    held = [*half.parameters(), *half.buffers()]
    held += [v for module in half.modules() for v in vars(module).values() if torch.is_tensor(v)]
    assert {tensor.dtype for tensor in held} == {half.dtype}


def test_the_command_measures_the_same_effects(command, offset_folder):
    TASK.to_csv("task.csv", index=False)
    arguments = ["ablate", "heads", "--task", "task.csv", "--model", offset_folder, "--json"]
    half, single = (
        pd.DataFrame(json.loads(command(*arguments, "--dtype", dtype).out))
        for dtype in ("bfloat16", "float32")
    )
    close(half["effect"].tolist(), single["effect"].tolist(), 1e-3)
    dtypes = [result.manifest["dtype"] for result in ls.Workspace().results()]
    assert dtypes == ["float32", "bfloat16"]


def test_gpt2s_strongest_neurons_in_bfloat16(gpt2):
    half, single = (
        ls.ablate(model, "neurons", layers=11, top=20, confirm=0, **EIFFEL).set_index("component")
        for model in (ls.load(dtype="bfloat16"), gpt2)
    )
    assert half.index[:4].tolist() == single.index[:4].tolist()
    assert len(half.index.intersection(single.index)) >= 18
    assert (half["effect"] - single["effect"]).abs().max() < 0.02
