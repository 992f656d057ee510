"""A sweep under standing edits equals `ls.run` with those edits and one more."""

import pandas as pd
import pytest
import torch

import layerscope as ls
from layerscope.lens.causal.sweep import screening
from layerscope.models.sites import AXES
from tiny import NUMBERED_PETS, close

# The first prompt starts the second, so its last token is shared unless the edits part them.
TASK = pd.DataFrame(
    {
        "prompt": ["The cat sat on", "The cat sat on the", "The dog sat on the"],
        "corrupted": ["The dog sat on", "The cat sat by the", "The cat sat on the"],
        "answer": [" mat", " roof", " mat"],
    }
)
EDITS = {
    "a head": [ls.zero("L1H1")],
    "at the last token": [ls.scale("L0MLP", 3, positions="last")],
    "the stream": [ls.add("L1RESID", torch.linspace(-1, 1, 32)), ls.add("embed", 0.3)],
    "outputs": [ls.zero("L1ATTN", positions=[2]), ls.scale(("resid_post", 1), 2)],
    "a value": [ls.replace("L2H0", 1.5, site="v"), ls.zero("L1H2", site="head_out")],
    "a mean": [ls.mean("L0ATTN", ["The cat sat on the mat", "Prices rose by then"])],
}


def score(model, prompt, answer, edits):
    """`last` is the prompt's own last token, whatever follows."""
    ids, n_prompt = ls.run(model, prompt + answer).ids, ls.run(model, prompt).ids.shape[1]
    edits = [
        ls.Edit(**vars(each) | {"positions": [n_prompt - 1]}) if each.positions == "last" else each
        for each in edits
    ]
    scores = ls.run(model, ids[:, :-1], edits=edits).logits[0].log_softmax(dim=1)
    return float(scores.gather(1, ids[0, 1:, None])[n_prompt - 1 :].sum())


@pytest.mark.parametrize("edits", EDITS.values(), ids=EDITS)
def test_ablating_under_edits(tiny, edits):
    table = ls.ablate(
        tiny, "L0H0 L1H1 L1H2 L2H0 L1ATTN L0MLP L1N3 L1RESID", TASK, edits=iter(edits), confirm=0
    )
    rows = list(zip(TASK["prompt"], TASK["answer"], strict=True))
    base = torch.tensor([score(tiny, *row, edits) for row in rows])
    close(table["baseline"][0], base.mean())
    for name, effects in zip(table["component"], table["per_prompt"], strict=True):
        ablated = torch.tensor([score(tiny, *row, [*edits, ls.zero(name)]) for row in rows])
        close(effects.copy(), ablated - base)


def test_patching_copies_from_a_donor_that_is_edited_too(tiny):
    edits, task = [ls.zero("L0H1"), ls.scale("L0MLP", 2)], TASK[1:2].assign(answer=" the")
    clean, corrupted, answer = task.iloc[0][["prompt", "corrupted", "answer"]]
    task["corrupted"] = corrupted = clean.replace("cat", "mat")
    table = ls.patch(tiny, "L1H2", task, edits=edits)
    donated = ls.replace("L1H2", ls.run(tiny, clean, record=[("z", 1)], edits=edits)["z", 1])
    high, low = (score(tiny, each, answer, edits) for each in (clean, corrupted))
    patched = score(tiny, corrupted, answer, [*edits, donated])
    close(table["effect"][0], (patched - low) / (high - low), 1e-3)


def test_a_head_that_is_off_has_no_effect_and_no_path(tiny, monkeypatch):
    monkeypatch.setattr(screening, "_SMALLEST_ROUND", 10)
    paths = ls.patch(tiny, "heads", "ioi", rows=4, to="logits", edits=ls.zero("L1H1"))
    effects = paths.set_index("component")["effect"].abs()
    assert effects["L1H1"] < 1e-4 < effects["L1H0"]
    winners = ls.ablate(tiny, "neurons", TASK, top=3, edits=ls.zero("L2MLP"))
    assert winners["screened"].all() and not winners["component"].str.startswith("L2").any()


def test_a_probes_edits_may_stand(tiny):
    ls.probe(tiny, NUMBERED_PETS, layers=1, workspace="results")
    probe = ls.open_probe(tiny, layer=1, workspace="results")
    for edit in (probe.erase(), probe.steer(1, 5)):
        table = ls.ablate(tiny, "L2H0", TASK[:1], edits=edit)
        close(table["baseline"][0], score(tiny, "The cat sat on", " mat", [edit]))


@pytest.mark.parametrize(
    "edit",
    [
        ls.edit("L0H0", lambda values: values.flip(1)),
        ls.replace("L0MLP", torch.ones(4, 32)),
        ls.zero("L0H0", site="pattern"),
        ls.zero("L0H0", positions=torch.ones(3, 6, dtype=torch.bool)),
    ],
    ids=range(4),
)
def test_an_edit_that_needs_whole_prompts_is_refused(tiny, edit):
    with pytest.raises(ls.InputError, match="sweep"):
        ls.ablate(tiny, "heads", TASK, edits=edit)


def test_every_site_that_may_stand_does_so_in_half_precision(tiny, tiny_folder):
    edits = [ls.scale(name, 0.9) for name in AXES if name not in ("scores", "pattern", "router")]
    half, single = (
        ls.ablate(model, "heads", TASK, edits=edits, confirm=0, memory_gb=float("inf"))["effect"]
        for model in (ls.load(tiny_folder, dtype="bfloat16"), tiny)
    )
    close(half.tolist(), single.tolist(), 0.03)
