"""Probes, their data and their splits."""

import random
from pathlib import Path

import pandas as pd
import pytest
import torch
from pytest import approx
from sklearn.metrics import f1_score, r2_score

import layerscope as ls
from layerscope.data.labelled.passages import SAMPLES
from layerscope.data.labelled.reading import Reading
from layerscope.probes.linear.splits import groups_of, hold_out
from tiny import TEXTS, close

read_labelled = Reading().labelled


def conllu(*sentences):
    def line(row):
        if row.startswith("#"):
            return row
        number, form, upos, *misc = row.split()
        return "\t".join([number, form, "_", upos, *"_____", *(misc or "_")])

    Path("data.conllu").write_text("".join("\n".join(map(line, s)) + "\n\n" for s in sentences))
    return "data.conllu"


def animals(n_rows=100):
    choose, words = random.Random(0), " ".join(TEXTS[2:4]).split()
    labels = [choose.choice(["cat", "dog"]) for _ in range(n_rows)]
    texts = [
        " ".join([*choose.choices(words, k=2), *[label] * 3, choose.choice(words)])
        for label in labels
    ]
    return pd.DataFrame({"text": texts, "label": labels})


def test_a_label_in_the_text_is_found_and_a_shuffled_one_is_not(tiny):
    data = animals(400)
    table = ls.probe(tiny, data)
    assert table["layer"].tolist() == ["embed", "0", "1", "2"]
    assert table["accuracy"][0] > 0.95
    assert (table["low"] < table["accuracy"]).all() and table["majority"][0] == approx(0.5, abs=0.1)
    shuffled = ls.probe(
        tiny, data.assign(label=data["label"].sample(frac=1, random_state=0).values)
    )
    assert shuffled["accuracy"].max() < 0.65


def test_the_majority_label_comes_from_training(tiny):
    data = animals()
    train = pd.concat([data[data["label"] == "cat"], data[data["label"] == "dog"][:10]])
    test = pd.DataFrame({"text": ["a", "b", "c", "d"], "label": ["cat", "dog", "dog", "fox"]})
    assert ls.probe(tiny, train, test=test, layers=0)["majority"].tolist() == [0.25, 0.25]


def test_batch_size_changes_nothing(tiny):
    sentences = (SAMPLES / "pos.conllu").read_text().split("\n\n")
    Path("part.conllu").write_text("\n\n".join(sentences[:40]))
    n_tokens = len(tiny.tokenizer.encode([read_labelled("part.conllu").passages[0].text])[0])
    first, *others = (
        ls.probe(tiny, "part.conllu", layers=2, batch_size=size) for size in (1, 2, 7, n_tokens)
    )
    for table in others:
        pd.testing.assert_frame_equal(table, first)


def test_words_are_aligned_to_the_natural_text(gpt2):
    path = conllu(
        [
            *("1 I PRON", "2-3 don't _", "2 do AUX", "3 n't PART", "4 tag VERB", "4.1 ghost X"),
            *(
                "5 # SYM SpaceAfter=No",
                "6 tag NOUN",
                "7 unbelievability NOUN SpaceAfter=No",
                "8 . PUNCT",
            ),
        ],
        [
            "# text = Il parle du chat",
            "1 Il PRON",
            "2 parle VERB",
            "3-4 du _",
            "3 de ADP",
            "4 le DET",
            "5 chat NOUN",
        ],
    )
    assert [passage.text for passage in read_labelled(path).passages] == [
        "I don't tag #tag unbelievability.",
        "Il parle du chat",
    ]
    (batch,) = ls.collect(gpt2, path, ("resid_post", 0))
    assert list(zip(batch.tokens["token"], batch.tokens["label"], strict=True)) == [
        *[("I", "PRON"), (" don", "AUX"), ("'t", "PART"), (" tag", "VERB"), (" #", "SYM")],
        *[("tag", "NOUN"), ("ability", "NOUN"), (".", "PUNCT")],
        *[("Il", "PRON"), ("le", "VERB"), (" du", "ADP"), (" du", "DET"), (" chat", "NOUN")],
    ]


def test_collect_streams_each_token_with_its_row_and_label(tiny):
    data = pd.DataFrame({"text": TEXTS, "label": list("abcdef")})
    expected, n_tokens = ls.run(tiny, TEXTS, record="neurons"), 0
    for batch in ls.collect(tiny, data, "neurons", layers=[1], batch_size=4):
        rows, positions = batch.tokens["row"].tolist(), batch.tokens["position"].tolist()
        close(batch["neurons", 1], expected["neurons", 1][rows, positions])
        assert batch.tokens["label"].tolist() == data["label"][rows].tolist()
        assert batch.tokens["id"].tolist() == expected.ids[rows, positions].tolist()
        n_tokens += len(rows)
    assert n_tokens == expected.mask[:, 1:].sum()


def test_a_text_longer_than_the_context_loses_no_token(tiny, caplog):
    text = TEXTS[0] * 20
    ids = [
        i for batch in ls.collect(tiny, [text]) for i in batch.tokens.sort_values("position")["id"]
    ]
    assert ids == tiny.tokenizer.encode([text], bos=False)[0]
    assert "run in windows" in caplog.text


def test_copies_and_documents_stay_on_one_side():
    copies = read_labelled(pd.concat([animals(30), animals(30).map(str.upper)]))
    held_out = hold_out(groups_of(copies), [item.label for item in copies.items], seed=0)
    assert held_out[:30] == held_out[30:] and sum(held_out) == 12
    sentences = [[*["# newdoc"] * (n % 2 == 0), f"1 w{n} X"] for n in range(40)]
    held_out = hold_out(groups_of(read_labelled(conllu(*sentences))), ["X"] * 40, seed=0)
    assert held_out[::2] == held_out[1::2] and sum(held_out) == 8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.assign(label="cat"), "only one label"),
        (lambda data: data.assign(label=range(100)), "right column"),
        (lambda data: data[:3], "too few"),
        (lambda data: data.assign(label=["1", "1,0"] * (len(data) // 2)), "Spell them alike"),
        (
            lambda data: data.assign(label=[*data["label"][1:], "Cat"]),
            "row 100, has the label 'Cat'",
        ),
        (lambda data: data.rename(columns={"label": "kind"}), "no column 'label'.*'kind'"),
    ],
)
def test_unusable_data_is_named(tiny, change, message):
    with pytest.raises(ls.InputError, match=message):
        ls.probe(tiny, change(animals()))


def planted(tiny):
    """` cat` and ` dog` have opposite embeddings, so no linear map sets them against the other
    words until L1N7 and L1N8 take the absolute value."""
    model, (ids,) = tiny.untrained(), tiny.tokenizer.encode([" cat dog mat door"], bos=False)
    axes = torch.eye(32)[:4:2] - torch.eye(32)[1:4:2]
    with torch.no_grad():
        for block in model.blocks:
            block.attention.out.weight.zero_(), block.ffn.down.weight.zero_()
        model.position_embedding.zero_()
        model.embedding[ids] = torch.stack([axes[0], -axes[0], axes[1], -axes[1]])
        ffn = model.blocks[1].ffn
        ffn.up.weight[7], ffn.up.weight[8], ffn.down.weight[9, 7:9] = axes[0], -axes[0], 1
    words = ["cat", "dog", "mat", "door"]
    rows = [
        (f"{n} {words[n % 4]}", words[n % 4], "pet" if n % 4 < 2 else "thing") for n in range(400)
    ]
    return model, pd.DataFrame(rows, columns=["text", "word", "label"])


def test_a_feature_planted_at_one_layer_is_found_there_and_not_before(tiny):
    model, data = planted(tiny)
    for kind in ("logistic", "means"):
        found = ls.probe(model, data, span="word", kind=kind)["accuracy"]
        assert found[:2].max() < 0.85 and found[2:].min() == 1
    by_site = ls.probe(model, data, span="word", site="mlp_out")["accuracy"]
    assert (by_site == 1).tolist() == [False, False, True, False]
    sparse = ls.probe(model, data, span="word", kind="sparse", k=2, layers=1).iloc[-1]
    assert sorted(sparse["neurons"].split()) == ["L1N7", "L1N8"] and sparse["accuracy"] == 1


def test_a_saved_probe_reads_steers_and_erases(tiny):
    model, data = planted(tiny)
    ls.probe(model, data, span="word", workspace="layerscope-results")
    assert ls.apply(model, "1 cat door dog", layer=1)["label"][-3:].tolist() == [
        "pet",
        "thing",
        "pet",
    ]
    probe, site = ls.open_probe(model, layer=1), ("resid_post", 1)

    def read(edit):
        states = ls.run(model, ["1 cat", "1 mat"], record=site, edits=edit)[site][:, -1]
        return probe.linear(states).softmax(1)[:, 0].tolist()

    assert min(read(probe.steer("pet", 2))) > 0.9 and max(read(probe.steer("thing", 2))) < 0.1
    assert all(0.2 < each < 0.8 for each in read(probe.erase()))
    corpus = data[:9]
    row = ls.erase(model, layer=1, corpus=corpus).iloc[0]
    clean, erased = (
        float(ls.run(model, corpus["text"], edits=e).loss) for e in ([], probe.erase())
    )
    assert (row["baseline"], row["effect"]) == approx((clean, erased - clean), abs=1e-4)
    assert row["directions"] == 1 and row["random_min"] < row["random_max"]
    with pytest.raises(ls.InputError, match="no probe of these weights"):
        ls.open_probe(tiny)


def test_scores_and_controls_of_word_labels(tiny):
    table = ls.probe(tiny, "pos", layers=0, untrained=True, workspace="results")
    predicted = ls.Workspace("results").results()[0].table("predictions").astype(str)
    row = table.iloc[1]
    assert row["accuracy"] == approx((predicted["0"] == predicted["label"]).mean())
    assert row["f1"] == approx(f1_score(predicted["label"], predicted["0"], average="macro"))
    assert row["f1_low"] < row["f1"] < row["f1_high"] and row["embedding"] == table["accuracy"][0]
    assert row["selectivity"] == approx(row["accuracy"] - row["control"])
    assert row["untrained"] == ls.probe(tiny.untrained(), "pos", layers=0)["accuracy"][1]


def test_the_control_task_is_learnt_where_a_word_decides_its_label(tiny):
    words = "cat dog mat door roof rain bag shops".split()
    rows = [(f"{n:03} {words[n % 8]}", words[n % 8], "ab"[n % 2]) for n in range(200)]
    data = pd.DataFrame(rows, columns=["text", "word", "label"])
    assert ls.probe(tiny, data, span="word", layers=0)["control"][0] == 1


def test_numbers_heads_and_pairs(tiny):
    counts = [n % 7 for n in range(210)]
    texts = [f"{n}" + " cat" * c + " dog" * (6 - c) for n, c in enumerate(counts)]
    table = ls.probe(
        tiny, pd.DataFrame({"text": texts, "label": counts}), kind="ridge", workspace="results"
    )
    predicted = ls.Workspace("results").results()[0].table("predictions")
    assert (
        0.9
        < table["r2"][0]
        == approx(r2_score(predicted["label"].astype(float), predicted["embed"]))
    )
    heads = ls.probe(tiny, animals(), site="heads", layers=1)
    assert heads["component"].tolist() == ["embed", "L1H0", "L1H1", "L1H2", "L1H3"]

    choose = random.Random(0)
    pairs = [choose.choices(["cat", "dog"], k=2) for _ in range(300)]
    rows = [(f"{n:03} {a} {b}", 4, 7, 8, 11, a == b) for n, (a, b) in enumerate(pairs)]
    data = pd.DataFrame(rows, columns=["text", *"abcd", "label"])
    assert ls.probe(tiny, data, span=["a,b", "c,d"], layers=0)["accuracy"][0] == 1


def test_a_group_stays_on_one_side(tiny):
    data = animals(200).assign(author=[f"writer {n % 10}" for n in range(200)])
    ls.probe(tiny, data, group="author", layers=0, workspace="results")
    tested = data["text"].isin(ls.Workspace("results").results()[0].table("predictions")["text"])
    assert data["author"][tested].nunique() == 2 and tested.sum() >= 38


def test_features_on_disk_give_the_same_table(tiny, monkeypatch):
    in_memory = ls.probe(tiny, animals())
    monkeypatch.setattr("layerscope.probes.linear.features._BYTES_IN_MEMORY", 1000)
    pd.testing.assert_frame_equal(ls.probe(tiny, animals()), in_memory)


def test_roles_and_the_commands_of_saved_probes(command):
    printed = command("roles", "--max-tokens", 2500)
    (result,) = ls.Workspace().results("roles")
    assert printed.status == 0 and "L2MLP" in printed.out
    assert result.table().groupby("task").size().tolist() == [4] * 9
    assert "sarcasm" in (result.folder / "roles.svg").read_text()
    assert command("probe", "intent", "--layers", 1).status == 0
    assert "' rain'" in command("apply", "will it rain").out
    assert "random_effect" in command("erase", "--layer", "embed", "--max-tokens", 200).out
    text, unedited = command("generate", "Hi", "--steer", "music=90").out.split("Unedited:")
    assert text.strip() != unedited.strip()


def test_decimal_commas_give_the_same_ridge_and_thousands_are_refused(tiny):
    data = animals(40).assign(label=[n / 4 for n in range(40)])
    commas = data.assign(label=data["label"].astype(str).str.replace(".", ","))
    pd.testing.assert_frame_equal(*(ls.probe(tiny, each, kind="ridge") for each in (data, commas)))
    with pytest.raises(ls.InputError, match="row 1, has the label '1,234'"):
        ls.probe(tiny, data.assign(label=["1,234", *range(39)]), kind="ridge")
    with pytest.raises(ls.InputError, match="may mark thousands"):
        ls.probe(tiny, data.assign(label=["1.954", *range(655, 694)]), kind="ridge")


def test_rows_with_no_text_or_label_are_left_out_and_a_stray_label_is_named(tiny, caplog):
    clean = pd.DataFrame({"text": [f"text {n}" for n in range(40)], "label": ["a", "b"] * 20})
    holes = pd.DataFrame({"text": ["", "one", "two"], "label": ["a", " ", "#N/A"]})
    pd.testing.assert_frame_equal(ls.probe(tiny, pd.concat([clean, holes])), ls.probe(tiny, clean))
    assert "empty text or label: 3 (first: DataFrame, row 41)" in caplog.text
    ls.probe(tiny, pd.concat([clean, pd.DataFrame({"text": ["stray"], "label": ["130"]})]))
    assert "only one row has: 1 (first: '130'" in caplog.text


def test_a_probes_weights_and_direction_are_what_it_reads(tiny):
    data = animals().replace({"cat": 0, "dog": 1})
    ls.probe(tiny, data, layers=1, workspace="layerscope-results")
    probe = ls.open_probe(tiny, layer=1)
    mean = ls.run(tiny, "the dog dog", record="resid_post")["resid_post", 1][0, 1:].mean(dim=0)
    cat, dog = probe.apply("the dog dog")["probabilities"].iloc[-1]
    close((probe.weights @ mean + probe.bias).softmax(0), [cat, dog])
    log_odds = (probe.direction(1) - probe.direction(0)) @ mean + probe.bias.diff()
    close(log_odds.sigmoid(), [dog])
    assert (
        torch.cosine_similarity(probe.direction(1), probe.weights[1] - probe.weights[0], 0) > 0.9999
    )

    both = ls.apply(tiny, ["the cat cat", "the dog dog"], layer=1)
    assert both.groupby("row")["label"].last().tolist() == ["0", "1"]


def test_training_texts_are_never_scored(tiny):
    data = animals().drop_duplicates("text")
    assert ls.probe(tiny, data[:70], test=data[60:], layers=0)["n_test"][0] == len(data) - 70
    with pytest.raises(ls.InputError, match="Every test text is also a training text"):
        ls.probe(tiny, data, test=data)
