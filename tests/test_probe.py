"""Probes, their data and their splits."""

import random
from pathlib import Path

import pandas as pd
import pytest
import torch
from pytest import approx
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler

import layerscope as ls
from layerscope.probes.labelled import SAMPLES, read_labelled
from layerscope.probes.logistic import LogisticFitter
from layerscope.probes.splits import groups_of, hold_out
from tiny import TEXTS, close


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


@pytest.mark.parametrize("n_labels", [2, 5])
@pytest.mark.parametrize("c", [0.01, 1.0])
def test_the_fit_is_scikit_learns(n_labels, c):
    features = torch.randn(600, 30) @ torch.randn(30, 30) * torch.logspace(-1, 2, 30) + 7
    features[:, 3] = 5
    labels = (features[:, :n_labels] - 7 + torch.randn(600, n_labels)).argmax(1)
    labels[:n_labels] = torch.arange(n_labels)
    standard = StandardScaler().fit_transform(features.double())
    theirs = LogisticRegression(C=c, tol=1e-9, max_iter=5000).fit(standard, labels)
    ours = LogisticFitter(features, labels, n_labels).fit(c).logits(features).softmax(1)
    close(ours, theirs.predict_proba(standard), 0.01)
    assert log_loss(labels, ours) == approx(
        log_loss(labels, theirs.predict_proba(standard)), abs=1e-3
    )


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
    n_tokens = len(tiny.tokenizer.encode([read_labelled("part.conllu").texts[0]])[0])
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
    assert read_labelled(path).texts == ["I don't tag #tag unbelievability.", "Il parle du chat"]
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
        (lambda data: data.assign(label=["", *data["label"][1:]]), "row 1, has an empty 'label'"),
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
