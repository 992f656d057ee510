"""Sweeps, against one full rerun for each edit."""

import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx
from scipy import stats

import layerscope as ls
from layerscope.data.spacing import spaced
from layerscope.results.intervals import mean_of, ratio_interval
from layerscope.results.reproducing import command_for
from tiny import TASK, TEXTS, close


def log_probability(model, prompt, answer, edits=lambda length: ()):
    """Of the answer's tokens, in one plain run of the joined text."""
    short, joined = model.tokenizer.encode([prompt, prompt + answer])
    run = ls.run(model, torch.tensor(joined[:-1]), edits=edits(len(short)))
    scores = run.logits[0].log_softmax(-1)
    return sum(float(scores[at - 1, joined[at]]) for at in range(len(short), len(joined)))


def scores(model, edits=lambda length: ()):
    return np.array(
        [
            log_probability(model, prompt, " " + answer, edits)
            - log_probability(model, prompt, " " + foil, edits)
            for prompt, answer, foil in TASK.itertuples(index=False)
        ]
    )


@pytest.mark.parametrize("positions", ["all", "text", "last", "1,3"])
@pytest.mark.parametrize("mode", ["zero", "mean"])
def test_ablate_equals_plain_runs(tiny, mode, positions):
    names = ["L0H1", "L2H3", "L1N7", "L2N100", "L0ATTN", "L1MLP"]
    table = ls.ablate(tiny, names, TASK, mode=mode, positions=positions)
    assert table["baseline"][0] == approx(scores(tiny).mean(), abs=1e-4)
    for name, row in zip(names, table.itertuples(), strict=True):

        def edits(length, name=name):
            where = length - 1 if positions == "last" else positions
            if mode == "zero":
                return ls.zero(name, positions=where)
            return ls.mean(name, list(TASK["prompt"]), positions=where)

        expected = scores(tiny, edits) - scores(tiny)
        assert (row.component, row.mode) == (name, mode)
        close(row.per_prompt, expected)
        interval = stats.ttest_1samp(expected, 0).confidence_interval()
        close([row.effect, row.low, row.high], [expected.mean(), *interval], 1e-3)


def test_resampling_copies_the_corrupted_run_or_another_row(tiny):
    task = pd.DataFrame({"prompt": ["The cat sat on", "The dog sat on"], "answer": "the"})
    expected = []
    for prompt, other in zip(task["prompt"], task["prompt"][::-1], strict=True):
        donor = ls.run(tiny, other, record="z")["z", 0][:, :, 2]
        edited = log_probability(tiny, prompt, " the", lambda _, z=donor: ls.replace("L0H2", z))
        expected.append(edited - log_probability(tiny, prompt, " the"))
    for rows in (task, task.assign(corrupted=task["prompt"][::-1].values)):
        close(ls.ablate(tiny, "L0H2", rows, mode="resample")["per_prompt"][0], expected)
    with pytest.raises(ls.InputError, match="two different prompts"):
        ls.ablate(tiny, "L0H2", task[:1], mode="resample")


def test_a_joint_ablation_has_a_curve_and_random_sets(tiny):
    names = ["L2H0", "L0H1", "L1MLP"]
    (row,) = ls.ablate(tiny, names, TASK, together=True).to_dict("records")
    expected = [
        (scores(tiny, lambda _, n=n: map(ls.zero, names[:n])) - scores(tiny)).mean()
        for n in (1, 2, 3)
    ]
    close([point["effect"] for point in row["curve"]], expected)
    assert row["component"] == "L2H0+L0H1+L1MLP" and row["effect"] == approx(expected[-1], abs=1e-4)
    singles = ls.ablate(tiny, "heads", TASK)["effect"]
    assert np.isclose(singles, row["curve"][0]["random_max"], atol=1e-4).any()
    assert row["random_min"] < row["random_effect"] < row["random_max"]


def test_loss_kl_and_a_users_metric(tiny):
    texts, edit = TEXTS[:4], ls.zero("L1H2")
    clean, edited = ls.run(tiny, texts), ls.run(tiny, texts, edits=edit)
    loss = ls.ablate(tiny, "L1H2", corpus=pd.DataFrame({"text": texts})).iloc[0]
    close([loss["baseline"], loss["effect"]], [clean.loss, edited.loss - clean.loss])

    clean, edited = (
        torch.stack(
            [ls.run(tiny, prompt, edits=edits).logits[0, -1] for prompt in TASK["prompt"]]
        ).cpu()
        for edits in ([], edit)
    )
    divergence = stats.entropy(clean.softmax(-1), edited.softmax(-1), axis=1)
    close(ls.ablate(tiny, "L1H2", TASK, metric="kl")["per_prompt"][0], divergence)
    own = ls.ablate(tiny, "L1H2", TASK, metric=lambda logits, rows: logits[:, 5] * (rows + 1))
    close(own["per_prompt"][0], (edited - clean)[:, 5] * torch.arange(1, 4))


def test_the_mean_comes_from_a_stated_reference(tiny):
    Path("reference.txt").write_text("\n\n".join(TEXTS))
    table = ls.ablate(tiny, "L1MLP", TASK, mode="mean", reference="reference.txt")
    close(table["per_prompt"][0], scores(tiny, lambda _: ls.mean("L1MLP", TEXTS)) - scores(tiny))
    assert table.attrs["options"]["reference"] == ["reference.txt"]
    with pytest.raises(ls.InputError, match="larger reference"):
        ls.ablate(tiny, "L1MLP", pd.DataFrame({"prompt": ["a", "a"], "answer": "b"}), mode="mean")


def test_a_column_names_the_span_to_edit(tiny):
    task = TASK.assign(Subject=["cat sat", "John", "dog"])
    spans = [
        ls.ablate(tiny, "L0MLP", task[n : n + 1], positions=at)
        for n, at in enumerate(["2-3", "2", "2"])
    ]
    table = ls.ablate(tiny, "L0MLP", task, positions="subject")
    close(table["per_prompt"][0], [each["effect"][0] for each in spans])
    with pytest.raises(ls.InputError, match="row 2, the subject 'Tom' is not in the prompt"):
        ls.ablate(tiny, "L0MLP", task.replace("John", "Tom"), positions="subject")


def test_answers_of_several_tokens_are_cut_from_the_joined_text(gpt2, caplog):
    prompt = "The Statue of Liberty is in"
    expected = log_probability(gpt2, prompt, " New York") - log_probability(
        gpt2, prompt, " New Delhi"
    )
    for text, warns in ((prompt, False), (prompt + " ", True)):
        task = pd.DataFrame({"start": [text], "good": "New York", "bad": "New Delhi"})
        table = ls.ablate(gpt2, "L11H0", task, prompt="start", answer="good", foil="bad")
        assert table["baseline"][0] == approx(expected, abs=1e-3)
        assert ("end in a space" in caplog.text) == warns


@pytest.mark.parametrize(
    ("prompt", "answer", "expected"),
    [
        ("gave it to", "Mary", " Mary"),
        ("gave it to", " Mary", " Mary"),
        ("the end", ".", "."),
        ("John", "'s", "'s"),
        ("Two minus seven is", "-5", " -5"),
        ("pages 3", "-5", "-5"),
        ("Write to", "@bob", " @bob"),
        ("He said", '"yes"', ' "yes"'),
        ('He said "yes', '"', '"'),
        ("in the year", "1732", " 1732"),
        ("in the year 17", "32", "32"),
        ("沙发抓", "坏", "坏"),
        ('He said "', "Hello", "Hello"),
        ("a list:\n", "one", "one"),
    ],
)
def test_the_space_before_an_answer(prompt, answer, expected):
    assert spaced(prompt, answer) == expected


def test_exact_answers_get_no_space(tiny):
    task = pd.DataFrame({"prompt": ["The cat."], "answer": "The"})
    baseline = ls.ablate(tiny, "L0H0", task, exact_answers=True)["baseline"][0]
    assert baseline == approx(log_probability(tiny, "The cat.", "The"), abs=1e-4)


def test_a_foil_in_only_some_rows_is_refused(tiny):
    with pytest.raises(ls.InputError, match="row 2, has no foil"):
        ls.ablate(tiny, "L0H0", TASK.assign(foil=["door", "", "mat"]))


@pytest.mark.parametrize("n", [2, 3, 10, 1000])
def test_intervals_are_students_and_at_least_wilsons(n):
    values = np.random.default_rng(0).normal(size=n)
    _, low, high = ratio_interval(values, np.ones(n))
    assert (low, high) == approx(stats.ttest_1samp(values, 0).confidence_interval(), rel=1e-4)
    wilson = stats.binomtest(n, n).proportion_ci(method="wilson")
    assert mean_of(np.ones(n, bool))[1:] == approx(wilson, abs=1e-4)


def test_padded_answers_and_a_prompt_written_out_score_as_the_clean_table(tiny, command):
    row = TASK.iloc[0].to_dict()
    expected = ls.ablate(tiny, "heads", TASK[:1])["effect"].tolist()
    padded = TASK[:1].assign(answer=row["answer"] + " ")
    close(ls.ablate(tiny, "heads", padded)["effect"].tolist(), expected, 0)
    written = ls.ablate(tiny, "heads", **row)
    close(written["effect"].tolist(), expected, 0)
    again = command(*shlex.split(command_for(written.attrs))[1:], "--json")
    close([each["effect"] for each in json.loads(again.out)], expected)
