"""Each claim's criterion, on a case where it must fail. GPT-2 shows that some can pass."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
import pandas as pd
import pytest

import layerscope as ls
from layerscope.data.labelled.passages import SAMPLES
from layerscope.lens.causal.tasks.generators import GENERATORS
from layerscope.models.call import Call
from layerscope.models.continuing import Continuation
from layerscope.probes.claims import design, ffn, running, stream
from layerscope.probes.claims.claim import Study
from layerscope.results.verdicts import all_of


def verdicts(claim, model, **options):
    findings = claim.run(Study(model, "samples", 0, "results"), **options).findings
    return [finding.verdict for finding in findings]


@pytest.fixture(scope="module")
def random_weights(gpt2):
    """GPT-2's tokens, so that no claim is spared for want of English words."""
    config = ls.Config(vocab_size=50257, context=128, width=16, n_layers=3, n_heads=4, ffn_width=16)
    return ls.Decoder(config, gpt2.tokenizer)


@pytest.mark.parametrize("number", [2, 3, 6, 7, 8, 9])
def test_random_weights_and_a_narrow_ffn_refute_a_claim(random_weights, number):
    assert all_of(*verdicts(running.TEXTBOOK[number - 1], random_weights)) == "not supported"


@pytest.mark.parametrize("number", [3, 8, 10])
def test_gpt2_bears_out_the_published_values(gpt2, number):
    (row,) = ls.claims(gpt2, only=[number]).to_dict("records")
    expected = {3: "66.6%", 8: "Queen has rank 1 ", 10: "Earlier logits move by 0;"}
    assert row["verdict"] == "supported" and expected[number] in row["evidence"]


def test_random_weights_have_no_memories_facts_or_rising_roles(tiny, monkeypatch):
    """With enough neurons to rule out an agreement of half a point."""
    model = ls.Decoder(replace(tiny.config, n_layers=2, windows=(), ffn_width=3000), tiny.tokenizer)
    ls.index(model, SAMPLES / "sentiment.csv", max_tokens=3000, top_k=5)
    monkeypatch.setattr(
        "layerscope.probes.claims.claim.memory", partial(ls.memory, test_tokens=300, keys=2)
    )
    monkeypatch.setattr("layerscope.probes.claims.claim.roles", partial(ls.roles, max_tokens=2500))
    table = ls.claims(model, only="1,4,5")
    assert table["verdict"][:2].tolist() == ["not supported", "not applicable"]
    assert table["verdict"][2] != "supported"


def test_facts_cannot_live_in_ffns_that_are_off(tmp_path):
    """A model of attention alone learns the built-in facts by heart."""
    rows = [row for row, _ in zip(GENERATORS["facts"](Random(0)), range(1500), strict=False)]
    corpus = pd.DataFrame({"text": [f"{row['prompt']} {row['answer']}" for row in rows]})
    config = {"activation": "off", "width": 48, "context": 16, "positions": "rotary"}
    ls.train(corpus, "own", config=config, steps=300, batch_size=32, learning_rate=0.01)
    assert verdicts(ffn.facts_in_ffns, ls.load("own"))[0] == "not supported"


def test_roles_in_the_wrong_order_are_refuted():
    table = pd.DataFrame({"task": [*"abcd"], "emerges": [1, 5, 2, None]})
    table = table.assign(emerges_low=table["emerges"] - 1, emerges_high=table["emerges"] + 1)
    found = [finding.verdict for finding in stream.ordering(table, [*"abcd"])]
    assert found == ["supported", "not supported", "inconclusive"]


def test_attention_without_its_mask_and_a_wrong_cache_are_caught(tiny, monkeypatch):
    assert verdicts(stream.causality, tiny) == ["supported"] * 2
    with monkeypatch.context() as patch:
        patch.setattr(Call, "mask", lambda call, _: call.positions[..., None] + call.positions >= 0)
        assert verdicts(stream.causality, tiny)[0] == "not supported"
    attend = Continuation.attend
    monkeypatch.setattr(Continuation, "attend", lambda *a: attend(*a[:4], -a[4], a[5]))
    assert verdicts(stream.causality, tiny) == ["supported", "not supported"]


@pytest.mark.parametrize("number", [11, 12, 13, 14])
def test_models_that_learn_nothing_refute_a_claim_about_training(tiny, number):
    plan = design.TrainingPlan("facts", steps=1, batch_size=2, size=400)
    assert all_of(*verdicts(running.TEXTBOOK[number - 1], tiny, plan=plan)) == "not supported"


@pytest.mark.parametrize(
    ("number", "accuracy"),
    [
        (11, lambda config: 0.95 if config.positions == "learned" else 0.25),
        (12, lambda config: {"relu": 0.9, "identity": 0.35, "off": 0.3}[config.activation]),
        (13, lambda c: 0.9 if (c.block, c.norm, c.residual) == ("pre", "layer", True) else 0.3),
        (14, lambda config: {4: 0.2, 32: 0.5, 256: 0.9}[config.ffn_width]),
    ],
)
def test_a_claim_about_training_knows_its_arms_apart(tiny, monkeypatch, number, accuracy):
    """Planted accuracies bear the claim out, and their mirror image refutes it."""
    spread = np.array([-0.01, 0, 0, 0.01])
    for planted, verdict in ((accuracy, "supported"), (lambda c: 1 - accuracy(c), "not supported")):
        monkeypatch.setattr(design, "_accuracies", lambda _, c, __, f=planted: f(c) + spread * f(c))
        assert set(verdicts(running.TEXTBOOK[number - 1], tiny)) == {verdict}


def test_only_divergence_counts_as_an_accuracy_of_zero(monkeypatch):
    exploding = {"norm": "none", "embed_scale": 1e38}
    assert not design.TrainingPlan("order", 3, 2).accuracies(0, **exploding).any()

    def refuse(*_):
        raise ls.InputError("Some other fault")

    monkeypatch.setattr(design.Trainer, "step", refuse)
    with pytest.raises(ls.InputError, match="other fault"):
        design.TrainingPlan("order", 3, 2).accuracies(0)


def test_a_wider_ffn_really_learns_more_facts():
    plan = design.TrainingPlan("facts", 120, 128, size=512)
    narrow, wide = (plan.accuracies(0, ffn_width=width).mean() for width in (4, 256))
    assert wide > narrow + 0.1


def test_one_layer_learns_order_only_with_positions():
    plan = design.TrainingPlan("order", 100, 64)
    placed, bare = (plan.accuracies(0, positions=each).mean() for each in ("learned", "none"))
    assert placed > 0.9 and bare < 0.3


OWN_CLAIM = """
import layerscope as ls

@ls.claim("<script>Layers</script> are few.", experiment="Count.", criterion="Under 5.", control="")
def few(study):
    spare = ls.mean_of([5 - study.model.config.n_layers] * 2)
    return ls.Outcome([ls.judged("Few.", "Spare", spare, 0, ".0f")])
"""


def test_finished_claims_survive_and_users_add_their_own(command, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    Path("mine.py").write_text(OWN_CLAIM)
    arguments = ["claims", "--only", "2,3,10,15", "--add", "mine.py"]
    with monkeypatch.context() as patch:
        patch.setattr(running, "TEXTBOOK", [*running.TEXTBOOK])
        running.TEXTBOOK[9] = replace(stream.causality, run=interrupt)
        assert command(*arguments).status == 130
    again = command(*arguments, "--json")
    assert again.err.count("Already done") == 2
    assert [row["verdict"] for row in json.loads(again.out)][2:] == ["supported"] * 2
    page = (ls.Workspace().results("claims")[0].folder / "report.html").read_text()
    assert page.count("<svg") == 3 and "<script" not in page and "&lt;script&gt;Layers" in page


def test_unchosen_experts_do_not_count_as_sparsity_and_a_short_context_costs_no_claim(tiny):
    sizes = {"vocab_size": 400, "context": 8, "width": 16, "n_layers": 1, "n_heads": 2}
    model = ls.Decoder(ls.Config(**sizes, experts=ls.Experts(8, 2, 8)), tiny.tokenizer)
    assert ls.claims(model, only="2,4,10")["verdict"].tolist() == [
        "not supported",
        "not applicable",
        "supported",
    ]
