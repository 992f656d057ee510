"""Training, its folders, and a ground truth for the whole workbench."""

import json
import random
from pathlib import Path

import pandas as pd
import pytest
import torch
from pytest import approx

import layerscope as ls
from layerscope.data.labelled.passages import SAMPLES
from layerscope.models.training import Trainer
from tiny import TEXTS

SMALL = {"width": 16, "context": 16, "vocab_size": 400}
CHINESE = SAMPLES / "corpus/chinese.txt"


def test_an_interrupted_run_resumes_to_the_same_weights(monkeypatch):
    options = {"config": SMALL, "steps": 40, "batch_size": 4}
    whole, step, taken = ls.train(CHINESE, "whole", **options), Trainer.step, []

    def interrupted(self, data):
        taken.append(self.n_steps)
        if len(taken) == 19:
            raise KeyboardInterrupt
        return step(self, data)

    monkeypatch.setattr(Trainer, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ls.train(CHINESE, "resumed", **options)
    ls.load("resumed")
    pd.testing.assert_frame_equal(ls.train(CHINESE, "resumed", **options), whole)
    assert taken[19] == 16 and ls.load("resumed").fingerprint() == ls.load("whole").fingerprint()
    assert whole["validation_loss"].is_monotonic_decreasing
    assert "的" in ls.tokens(ls.load("whole"), "我的猫")["token"].tolist()


@pytest.mark.parametrize(
    "settings",
    [
        ["block=post", "positions=sinusoidal", "activation=off", "tied=false"],
        ["residual=false", "norm=none", "positions=none"],
        [
            "positions=rotary",
            "gated=true",
            "qk_norm=all_heads",
            "windows=[4,null]",
            'experts={"count":3,"active":2,"width":8}',
        ],
    ],
    ids=range(3),
)
def test_any_configuration_trains_and_every_command_takes_it(command, settings):
    flags = [word for each in ["width=16", "vocab_size=500", *settings] for word in ("--set", each)]
    trained = command(
        "train",
        SAMPLES / "corpus/news.txt",
        "--to",
        "own",
        "--steps",
        10,
        *flags,
        *["--dtype", "bfloat16"] * (len(settings) == 5),
        "--json",
    )
    assert len(json.loads(trained.out)) == 10
    Path("corpus.txt").write_text("\n\n".join(TEXTS))
    for line in (
        "index corpus.txt",
        "neuron",
        "probe intent",
        "ablate heads --task ioi --rows 2",
        "lens Hi",
        "generate Hi",
        "heads",
        "info",
    ):
        neuron = ["L1E0N1" if "experts" in settings[-1] else "L1N1"] * (line == "neuron")
        result = command(*line.split(), *neuron, "--model", "own")
        assert result.status == 0, result.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config": {"widht": 8}}, "Unknown setting 'widht'"),
        ({"config": {"width": "wide"}}, "Expected `int`.*width"),
        ({"config": {"rotary": {"thetaa": 5}}}, "Unknown setting 'thetaa'"),
        ({"config": {"experts": {"count": 2, "active": 1, "width": 0}}}, "experts' width"),
        ({"config": {"windows": [-1, 4]}}, "windows must be at least 1"),
        ({"config": {"norm_eps": -1}}, "norm_eps"),
        ({"config": {"positions": "rotary", "width": 60}}, "no whole pairs"),
        ({"config": {"positions": "rotary", "rotary": {"scaling": "yarn"}}}, "original_context"),
        ({"config": {"width": 100_000}}, "the limit is"),
        ({"to": "."}, "already holds other files"),
        ({"to": "first", "seed": 1}, "other settings"),
    ],
)
def test_what_cannot_be_trained_is_named_and_overwrites_nothing(options, message):
    ls.train("facts", "first", steps=1)
    before = ls.load("first").fingerprint()
    with pytest.raises(ls.InputError, match=message):
        ls.train("facts", steps=1, **options)
    assert ls.load("first").fingerprint() == before


def test_the_neurons_named_for_a_fact_are_the_ones_that_hold_it():
    config = {"width": 32, "n_layers": 1, "ffn_width": 512, "activation": "relu"}
    losses = ls.train(
        "facts", "own", config=config, size=256, steps=400, batch_size=128, learning_rate=0.01
    )
    model, facts = ls.load("own"), pd.read_csv("own/task.csv")
    answers = torch.tensor(model.tokenizer.encode(list(" " + facts["answer"]), bos=False))

    def recall(neurons):
        logits = ls.run(model, facts["prompt"], edits=[ls.zero(name) for name in neurons]).logits
        return logits[:, -1].cpu().softmax(-1).gather(1, answers)[:, 0]

    clean, choose, losses_by_kind = recall([]), random.Random(0), []
    assert losses["accuracy"].iloc[-1] == approx(1) and clean.min() > 0.9
    for row in range(8):
        shares = ls.attribute(model, "neurons", facts[row : row + 1]).query(
            "component.str.contains('L0N')"
        )
        by_attribution = shares.nlargest(32, "effect")["component"]
        by_ablation = ls.ablate(model, "neurons", facts[row : row + 1], top=100).nsmallest(
            32, "effect"
        )["component"]
        drawn = [f"L0N{n}" for n in choose.sample(range(512), 32)]
        drops = [clean - recall(neurons) for neurons in (by_attribution, by_ablation, drawn)]
        losses_by_kind.append([[drop[row], (drop.sum() - drop[row]) / 255] for drop in drops])
    *named, (at_random, _) = torch.tensor(losses_by_kind).mean(0).tolist()
    for own, others in named:
        assert own > 0.5 and own > 10 * others and own > 10 * at_random
