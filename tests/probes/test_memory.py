"""The key-value memory tests, against brute force and on a model with planted memories."""

import itertools
import json
import random

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx

import layerscope as ls
from layerscope.lens.units import Units
from layerscope.probes.memory import findings, held_out
from layerscope.probes.memory.causal import log_probability_drops
from layerscope.probes.memory.measures import pooled
from tiny import TEXTS, close

WORDS = " ".join(TEXTS[:3]).replace(",", "").replace(".", "").split()


def prose(n_texts, seed):
    choose = random.Random(seed)
    return pd.DataFrame({"text": [" ".join(choose.choices(WORDS, k=9)) for _ in range(n_texts)]})


def by_layer(table, measure, layer):
    return table.query("measure == @measure and layer == @layer").iloc[0]


@pytest.fixture(scope="module")
def study(tiny, tmp_path_factory):
    """Every held-out position is a prefix here, so that brute force can follow."""
    workspace = tmp_path_factory.mktemp("memory")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(held_out, "_ONE_PREFIX_IN", 1)
        table = ls.memory(tiny, prose(80, 0), test=prose(12, 1), keys=128, workspace=workspace)
    return table, ls.open_index(tiny, workspace=workspace), ls.Workspace(workspace).results()[0]


def test_keys_and_values_equal_brute_force(tiny, study):
    table, index, result = study
    neurons = result.table("neurons").set_index("component")
    shares, changes, ranks = [], [], []
    for number in range(128):
        examples = index.examples(name := f"L1N{number}")
        triggers = examples["ids"].tolist()
        if (examples["activation"] > 0).sum() > 1:
            shares.append(np.mean([a[-1] == b[-1] for a, b in itertools.combinations(triggers, 2)]))
            usable = examples[(examples["activation"] > 0) & (examples["ids"].map(len) > 3)]
            for ids, value in usable[["ids", "activation"]][:2].to_numpy():
                shorter = torch.tensor([ids[:1] + ids[2:], ids[:-1]])
                after = ls.run(tiny, shorter, record=("neurons", 1))["neurons", 1][:, -1, number]
                changes.append(after / value - 1)
        following = examples["next_token"][0]
        assert (name in neurons.index) == (following != "" and examples["activation"][0] > 0)
        if name in neurons.index:
            projected = ls.project(tiny, ls.value_vector(tiny, name), top_k=400)
            ranks.append(1 + projected["token"].tolist().index(following))
            row, confidence = neurons.loc[name], torch.tensor(projected["logit"]).softmax(0)[0]
            assert (row["next_token_rank"], row["agreement"]) == (ranks[-1], ranks[-1] == 1)
            assert row["confidence"] == approx(float(confidence), rel=1e-3)
    assert by_layer(table, "same_last_token", 1)["value"] == approx(np.mean(shares))
    assert by_layer(table, "next_token_rank", 1)["value"] == np.median(ranks)
    found = [by_layer(table, f"remove_{which}", 1)["value"] for which in ("first", "last")]
    close(found, torch.stack(changes).mean(0), 0.01)


def test_composition_equals_brute_force(tiny, study):
    sites = ["resid_mid", "resid_post", "mlp_out", "neurons"]
    run = ls.run(tiny, prose(12, 1)["text"], record=sites)
    r, o, y, m = (run[site][:, :, 1:-1][:, run.mask[:, 2:]] for site in sites)
    r, o, y = tiny.unembed(r), tiny.unembed(o), (y @ tiny.embedding.T).argmax(-1)
    before, after, final = r.argmax(-1), o.argmax(-1), o[-1].argmax(-1)
    tokens = (tiny.blocks[1].ffn.values @ tiny.embedding.T).argmax(-1)
    sizes = m[1].abs() * tiny.blocks[1].ffn.values.norm(dim=1)
    saturates = (before[1] != final) & (after[1] == final) & (before[2] == final)
    falls = (o > o.gather(2, before[..., None])).sum(-1)
    expected = {
        "active": (m[1] > 0).float(),
        "refinement": before[1] == final,
        "final_probability": r[1].softmax(-1).gather(1, final[:, None]),
        "breakdown_residual": (after[1] == before[1]) & (after[1] != y[1]),
        "breakdown_ffn": (after[1] != before[1]) & (after[1] == y[1]),
        "zero_agreement": ~((tokens == y[1][:, None]) & (m[1] > 0)).any(1),
        "dominance": sizes.topk(10).values.sum(1) / sizes.sum(1),
        "saturation": saturates,
        "elimination": (falls.argmax(0) == 1) & (falls[1] > 0),
    }
    scores = m[1] * (tiny.embedding[final] @ tiny.blocks[1].ffn.values.T)
    expected["saturation_max"] = scores.gather(1, sizes.topk(10).indices).amax(1)[saturates]
    for measure, cases in expected.items():
        row, mean = by_layer(study[0], measure, 1), float(cases.detach().float().mean())
        assert row["low"] < row["value"] == approx(mean, abs=1e-4) and mean > 0, measure


def test_the_report_stands_alone(study):
    table, _, result = study
    page = (result.folder / "report.html").read_text()
    assert page.count("<svg") == len(list(result.folder.glob("*.svg"))) == 14
    assert "<script" not in page and "src=" not in page
    assert all(finding["claim"].split("'")[0] in page for finding in table.attrs["findings"])
    assert 1 / 1.15 < pooled(table, "size_ratio").value < 1.15


def test_single_position_ablations_equal_reruns_and_sub_updates_add_up(family):
    model, (ids,) = family.model, family.model.tokenizer.encode(TEXTS[:1])
    ablations = torch.tensor([[3, 0, 5], [9, 1, 20], [3, 2, 7], [9, 1, 37], [len(ids) - 2, 1, 3]])
    clean, expected = ls.run(model, torch.tensor(ids)).logits[0].log_softmax(-1), []
    for position, layer, neuron in ablations.tolist():
        name = Units(model.config, layer).name(neuron)
        edited = ls.run(model, torch.tensor(ids), edits=ls.zero(name, positions=position)).logits
        expected.append((clean - edited[0].log_softmax(-1))[position, ids[position + 1]])
    close(log_probability_drops(model, ids, ablations), expected)

    if family.name in ("mistral", "mixtral"):  # with no bias and no norm after the FFN
        run = ls.run(model, TEXTS[0], record="mlp_out")
        direct = run["mlp_out", 1][0, -1] @ model.unembedding[run.logits[0, -1].argmax()]
        close(ls.sub_updates(model, TEXTS[0], top=1000, layers=1)["logit"].sum(), direct)


@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe"], indirect=True)
def test_the_command_on_gated_and_expert_layers(family, command):
    prose(40, 0).to_csv("corpus.csv")
    prose(20, 1).to_csv("test.csv")
    arguments = [
        "memory",
        "corpus.csv",
        "--test-tokens",
        300,
        "--keys",
        2,
        "--test",
        "test.csv",
        "--model",
        family.folder,
    ]
    printed = command(*arguments).out.splitlines()
    for finding in ls.Workspace().results("memory")[0].manifest["findings"]:
        start = f"{finding['verdict'].upper()}: {finding['claim']}"
        assert any(line.startswith(start) for line in printed)
    again = command(*arguments, "--json", "--layers", "0-2")
    assert "Using the index" in again.err
    assert {row["layer"] for row in json.loads(again.out)} == {0, 1, 2, None}


def test_planted_memories_are_found_and_random_weights_have_none(tiny):
    """Each word has one successor, and half of the last layer's neurons know it."""
    words = [f" {word}" for word in dict.fromkeys(WORDS)]
    ids = [each[0] for each in tiny.tokenizer.encode(words, bos=False) if len(each) == 1]
    choose, spell = random.Random(0), tiny.tokenizer.vocabulary.text

    def chains(n_texts):
        starts = [choose.choices(range(len(ids)), k=3) for _ in range(n_texts)]
        rows = [[ids[(at + n) % len(ids)] for at in some for n in range(6)] for some in starts]
        return pd.DataFrame({"text": list(map(spell, rows))})

    model = tiny.untrained()
    with torch.no_grad():
        model.embedding.normal_()
        ffn = model.blocks[2].ffn
        ffn.up.weight.normal_(std=0.3), ffn.down.weight.normal_(std=0.02)
        for neuron in range(64):
            key, value = (model.embedding[ids[(neuron + n) % len(ids)]] for n in (0, 1))
            ffn.up.weight[neuron], ffn.up.bias[neuron] = key / key.norm(), -3
            ffn.down.weight[:, neuron] = value * 0.02
    claims = (findings.VALUES, findings.RISE, findings.CAUSAL)
    for each, is_planted in ((model, True), (tiny.untrained(), False)):
        table = ls.memory(each, chains(200), test=chains(200), keys=2, test_tokens=3000)
        verdicts = {row["claim"]: row["verdict"] for row in table.attrs["findings"]}
        assert [verdicts[claim] == "supported" for claim in claims] == [is_planted] * 3


def test_held_out_text_must_be_new(tiny):
    with pytest.raises(ls.InputError, match="not in the index"):
        ls.memory(tiny, prose(20, 0), test=prose(20, 0))
