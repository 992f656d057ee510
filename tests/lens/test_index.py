"""The neuron index, against brute force."""

import copy
import json
import math
import os
import random
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx

import layerscope as ls
from layerscope.lens import batching, checkpointing
from layerscope.lens.index import scanning
from layerscope.lens.index.searching import Finder
from layerscope.results.reproducing import command_for
from tiny import END, TEXTS, close, save_checkpoint, torchrun

CONTEXT, TOP_K = 12, 5
NEURONS = [(0, 0), (0, 77), (1, 5), (1, 127), (2, 64), (2, 31)]


def corpus_of(texts):
    return pd.DataFrame({"text": texts})


def documents():
    """With copies, shared beginnings, and documents that need several windows."""
    words, choose = " ".join(TEXTS).split(), random.Random(0)
    drawn = [" ".join(choose.choices(words, k=choose.randint(1, 20))) for _ in range(30)]
    return TEXTS * 3 + drawn + [text + " and more" for text in drawn[:10]]


def windows_of(model, texts):
    return [
        [0, *ids[start : start + CONTEXT - 1]]
        for ids in model.tokenizer.encode(texts, bos=False)
        for start in range(0, len(ids), CONTEXT - 1)
    ]


@cache
def brute_force(model):
    """Each window with its activations as [layer, position, neuron], run alone."""
    return [
        (window, ls.run(model, torch.tensor(window), record="neurons")["neurons"][:, 0])
        for window in windows_of(model, documents())
    ]


@pytest.mark.parametrize("batch_size", [1, 7, None])
def test_the_index_equals_a_brute_force_search(tiny, batch_size, either_route):
    table = ls.index(
        tiny, corpus_of(documents()), top_k=TOP_K, context=CONTEXT, batch_size=batch_size
    )
    index, runs = ls.open_index(tiny), brute_force(tiny)
    for layer, neuron in NEURONS:
        name = f"L{layer}N{neuron}"
        for kind, sign in (("top", 1), ("negative", -1)):
            best = {}
            for window, activations in runs:
                value, at = (sign * activations[layer, 1:, neuron]).max(0)
                best[tuple(window[: at + 2])] = float(value)
            found = index.examples(name, kind)
            close(sign * found["activation"].to_numpy(), sorted(best.values())[::-1][:TOP_K], 1e-5)
            assert len(set(map(tuple, found["ids"]))) == TOP_K
            close([best[tuple(ids)] for ids in found["ids"]], sign * found["activation"].to_numpy())
        values = torch.cat([activations[layer, 1:, neuron] for _, activations in runs])
        row = table.set_index("component").loc[name]
        expected = [
            values.max(),
            values.min(),
            values.mean(),
            values.std(correction=0),
            (values > 0).float().mean(),
        ]
        close(row[["maximum", "minimum", "mean", "std", "firing_rate"]].tolist(), expected)
        histogram = index.histogram(name)
        counts, _ = np.histogram(values.cpu(), [*histogram["low"], np.inf])
        close(histogram["share"].tolist(), counts / len(values), 1e-6)


@pytest.mark.parametrize("kind", ["top", "negative", "sample"])
def test_a_listed_example_runs_again_to_its_values(tiny, kind, either_route):
    texts = documents()
    ls.index(tiny, corpus_of(texts), context=CONTEXT)
    examples = ls.neuron(tiny, "L1N5", examples=kind)
    assert len(examples) >= 8
    for row in examples.itertuples():
        values = ls.run(tiny, torch.tensor(row.ids), record="neurons")["neurons", 1][0, :, 5]
        assert row.activation == approx(float(values[-1]), abs=1e-4)
        before = row.strip_activations[: row.strip_position + 1]
        assert before == approx(values[-len(before) :].tolist(), rel=0.01, abs=1e-4)
        assert row.ids[0] == 0 and 0 not in row.ids[1:] and len(row.ids) > 1
        if (
            (row.context + row.next_token).isascii()
            and "\\" not in row.context
            and "[" not in row.next_token
        ):
            assert row.context + row.next_token in texts[row.document]


def test_the_sample_spans_the_range_and_depends_only_on_its_seed(tiny, either_route):
    def sample(**options):
        ls.index(tiny, corpus_of(documents()), context=CONTEXT, **options)
        return ls.neuron(tiny, "L1N5", examples="sample")

    first = sample()
    positive = first["activation"][first["activation"] > 0]
    assert positive.min() < positive.max() / 6
    assert sample(batch_size=3)["ids"].tolist() == first["ids"].tolist()
    assert sample(seed=1)["ids"].tolist() != first["ids"].tolist()


def test_end_of_text_marks_in_packed_text_separate_documents(tiny):
    ls.index(tiny, corpus_of([END + END.join(TEXTS[:3])]))
    for layer, neuron in NEURONS:
        examples = ls.neuron(tiny, f"L{layer}N{neuron}")
        assert all(any(text.startswith(c) for text in TEXTS[:3]) for c in examples["context"])
        assert END not in {*examples["token"], *examples["next_token"]}


def test_promoted_and_suppressed_tokens_are_the_raw_projection(tiny):
    ls.index(tiny, corpus_of(TEXTS))
    stored, value = ls.open_index(tiny).value_tokens("L2N9"), ls.value_vector(tiny, "L2N9")
    assert stored["promoted"].tolist() == ls.project(tiny, value, top_k=20)["token"].tolist()
    close(stored["suppressed_logit"].tolist(), (tiny.embedding @ value).sort().values[:20])


def test_an_index_serves_only_its_own_weights(tmp_path):
    folder = tmp_path / "model"
    save_checkpoint("gpt2", folder)
    model = ls.load(folder)
    ls.index(model, corpus_of(TEXTS[:1]))
    changed = copy.deepcopy(model)
    with torch.no_grad():
        changed.blocks[0].ffn.up.weight.neg_()
    with pytest.raises(ls.InputError, match="no index of the present weights"):
        ls.neuron(changed, "L0N0")
    ls.index(changed, corpus_of(TEXTS))
    assert len(ls.neuron(folder, "L0N0")) == 1
    save_checkpoint("gpt2", folder)  # the same weights, written again
    assert len(ls.neuron(folder, "L0N0")) == 1
    save_checkpoint("gpt2", folder, seed=1)
    with pytest.raises(ls.InputError, match="no index of the present weights"):
        ls.neuron(folder, "L0N0")


def test_the_newest_index_is_the_default_and_others_go_by_name(tiny):
    for name, texts in (("one.txt", TEXTS[:1]), ("two.txt", TEXTS[2:4])):
        Path(name).write_text("\n\n".join(texts))
        ls.index(tiny, name)
    assert len(ls.neuron(tiny, "L0N0")) == 2
    assert len(ls.neuron(tiny, "L0N0", index="index-one-txt")) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_peak_memory_is_flat_from_100_to_10000_documents(tiny_folder):
    def peak(n_documents):
        Path("corpus.txt").write_text("".join(f"{n} {TEXTS[2]}\n\n" for n in range(n_documents)))
        script = (
            "import sys, layerscope as ls;"
            "ls.index(ls.load(sys.argv[1]), 'corpus.txt');"
            "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
        )
        return int(subprocess.check_output([sys.executable, "-c", script, os.fspath(tiny_folder)]))

    assert peak(10_000) < 1.1 * peak(100)


def assert_same_index(first, second):
    pd.testing.assert_frame_equal(first.statistics, second.statistics, atol=1e-4)
    for layer, neuron in NEURONS:
        name = f"L{layer}N{neuron}"
        assert first.histogram(name).equals(second.histogram(name))
        for kind in ("top", "negative", "sample"):
            ours, theirs = (index.examples(name, kind) for index in (first, second))
            assert ours[["ids", "document"]].equals(theirs[["ids", "document"]])
            close(ours["activation"].tolist(), theirs["activation"].tolist())


def test_an_interrupted_run_resumes_to_the_same_index(tiny, monkeypatch):
    options = {"top_k": TOP_K, "context": CONTEXT, "batch_size": 16}
    batches_run, interrupted_at = [], [3, 6]

    def tally(*arguments):
        batches_run.append(1)
        batching.tally(*arguments)
        if len(batches_run) in interrupted_at:
            raise KeyboardInterrupt

    ls.index(tiny, corpus_of(documents()), workspace="whole", **options)
    monkeypatch.setattr(scanning, "tally", tally)
    monkeypatch.setattr(checkpointing, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(checkpointing, "_LARGEST_SHARE_SPENT_SAVING", 1e9)
    for _ in interrupted_at:
        with pytest.raises(KeyboardInterrupt):
            ls.index(tiny, corpus_of(documents()), **options)
    ls.index(tiny, corpus_of(documents()), **options)
    assert len(batches_run) == math.ceil(len(windows_of(tiny, documents())) / 16) + 2
    assert_same_index(ls.open_index(tiny), ls.open_index(tiny, workspace="whole"))
    assert not list(Path().glob("layerscope-results/.*"))


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_torchrun_processes_give_the_same_index(tiny, tiny_folder):
    corpus_of(documents()).to_csv("corpus.csv")
    ls.index(tiny, "corpus.csv", top_k=TOP_K, context=CONTEXT, workspace="alone")
    command = f"-m layerscope index corpus.csv --top-k {TOP_K} --context {CONTEXT} --json"
    printed = torchrun(*command.split(), "--model", tiny_folder)
    assert len(json.loads(printed)) == 384 and len(ls.Workspace().results()) == 1
    assert_same_index(ls.open_index(tiny), ls.open_index(tiny, workspace="alone"))


@pytest.mark.parametrize("query", ["cat", " CAT ", "mary", "猫", "the cat", "absent"])
def test_search_lists_every_neuron_whose_examples_end_in_the_query(tiny, query):
    names = ls.index(tiny, corpus_of(TEXTS), top_k=3, layers=1)["component"]
    index, wanted, expected = ls.open_index(tiny), query.strip().lower().encode(), {}
    for name in names:
        firing = index.examples(name).query("activation > 0")
        texts = [b"".join(map(index.vocabulary.bytes_of, ids)) for ids in firing["ids"]]
        if count := sum(text.lower().endswith(wanted) for text in texts):
            expected[name] = count
    found = ls.search(tiny, query).query("relation == 'fires on'")
    assert dict(zip(found["component"], found["examples"], strict=True)) == expected
    assert bool(expected) == (query != "absent")


def test_search_and_neuron_show_values_and_twins(tiny, command):
    model = copy.deepcopy(tiny)
    with torch.no_grad():
        ffn, (cat,) = model.blocks[1].ffn, model.tokenizer.encode([" cat"], bos=False)[0]
        ffn.down.weight[:, 7], ffn.down.weight[:, 8] = (
            9 * model.embedding[cat],
            -9 * model.embedding[cat],
        )
        ffn.up.weight[9], ffn.up.bias[9], ffn.down.weight[:, 9] = (
            ffn.up.weight[7],
            ffn.up.bias[7],
            ffn.down.weight[:, 7] / 2,
        )
    ls.index(model, corpus_of(TEXTS))
    firsts = ls.search(model, "Cat").groupby("relation")["component"].first()
    assert (firsts["promotes"], firsts["suppresses"]) == ("L1N7", "L1N8")
    assert " cat" not in ls.search(model, "Cat", exact=True)["token"].tolist()
    assert ls.similar(model, "L1N7").iloc[0].tolist() == ["L1N9", 1, 1, 1]
    printed = command("neuron", "L1N7", "--model", model.name).out
    assert all(part in printed for part in ("firing_rate", "% #", "' cat'", "L1N9"))
    assert "relation: promotes" in command("search", "cat", "--model", model.name).out


def test_an_index_belongs_to_its_settings_and_to_weights_never_written_to(tiny, tiny_folder):
    corpus, folder = pd.DataFrame({"text": TEXTS}), shutil.copytree(tiny_folder, "model")
    model = ls.load(folder)
    ls.index(model, corpus)
    original = ls.neuron(folder, "L0N0")["activation"][0]
    model.blocks[0].ffn.up.bias.data[0] = 9
    changed = ls.index(model, corpus)
    assert changed.attrs["model"].endswith("(modified)") and "No command" in command_for(
        changed.attrs
    )
    assert ls.neuron(folder, "L0N0")["activation"][0] == original
    assert ls.neuron(model, "L0N0")["activation"][0] > original + 1

    settings = Path("model/config.json")
    settings.write_text(
        json.dumps(json.loads(settings.read_text()) | {"activation_function": "relu"})
    )
    for named in (folder, ls.load(folder)):
        with pytest.raises(ls.InputError, match="has no index"):
            ls.neuron(named, "L0N0")


def test_search_reports_only_what_is_there(tiny):
    ls.index(tiny, ["The cat 猫", "Hi"], top_k=20)  # so few tokens that all are top examples
    finder = Finder(ls.open_index(tiny))
    first_byte = tiny.tokenizer.encode(["猫"], bos=False)[0][0]
    assert (finder.value_ids == first_byte).any()
    for query in ("猫", "狗", "Thermal"):
        assert not ls.search(tiny, query)["relation"].isin(["promotes", "suppresses"]).any()
    found = ls.search(tiny, " cat", exact=True).query("relation == 'fires on'")
    neurons = ls.run(tiny, "The cat 猫", record="neurons")["neurons"][:, 0, 1:]
    highest, places = neurons.max(dim=1)
    is_on_cat = places == len(tiny.tokenizer.encode(["The cat"], bos=False)[0]) - 1
    expected = (is_on_cat & (highest > 0)).nonzero().tolist()
    assert set(found["component"]) == {f"L{layer}N{n}" for layer, n in expected}
    assert (is_on_cat & (highest < 0)).any()
