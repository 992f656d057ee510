"""Tokenising, and reading tokens back."""

import json

import pandas as pd
import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st

import layerscope as ls
from layerscope.lens.causal.tasks.answers import split_answers
from layerscope.models.tokenizer import Tokenizer
from layerscope.results import markup
from tiny import END, make_tokenizer, save_checkpoint

MIXED = "猫が好き 🦊 café"


@pytest.mark.parametrize(
    ("name", "by_default"), [("llama", True), ("qwen2", False), ("gpt2", True)]
)
def test_never_two_bos_and_none_on_an_answer(tmp_path, name, by_default):
    save_checkpoint(name, tmp_path)
    model = ls.load(tmp_path)
    plain = make_tokenizer().encode("Hi").ids
    for bos, added in ((True, True), (False, False), (None, by_default)):
        assert ls.tokens(model, "Hi", bos=bos)["id"].tolist() == [0] * added + plain
        assert ls.run(model, END + "Hi", bos=bos).ids[0].tolist() == [0, *plain]
        assert split_answers(model.tokenizer, "The", ["Hi"], bos)[1] == [plain]


def test_saved_truncation_and_padding_are_ignored(tmp_path):
    save_checkpoint("qwen2", tmp_path)
    tokenizer = make_tokenizer()
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=16)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert ls.run(ls.load(tmp_path), ["q" * 3, "q" * 20]).mask.sum(1).tolist() == [3, 20]


def test_a_split_character_reads_once_and_each_token_keeps_its_value(gpt2):
    (pieces,) = ls.run(gpt2, MIXED, bos=False).tokens
    assert "".join(pieces) == MIXED and pieces[:3] == ["猫", "", ""]
    html = markup.strip(pieces, list(range(len(pieces))), scale=1)
    assert html.count("<span") == len(pieces) and html.count(">猫<") == 1
    assert ls.tokens(gpt2, MIXED)["token"][1:4].tolist() == ["猫[1/3]", "猫[2/3]", "猫[3/3]"]


def test_split_characters_are_readable_in_commands_and_the_index(command, tiny):
    assert "猫[2/3]" in command("tokens", MIXED).out
    ls.index(tiny, pd.DataFrame({"text": ["小李昨天买了一只小猫"]}), context=8)
    rows = [
        row for n in range(20) for row in json.loads(command("neuron", f"L1N{n}", "--json").out)
    ]
    for row in rows:
        shown = row["token"] + row["context"] + row["next_token"] + "".join(row["strip_tokens"])
        assert "\\x" not in shown and "\ufffd" not in shown


@given(st.text(max_size=12))
def test_pieces_join_to_the_text(tiny, text):
    (ids,) = tiny.tokenizer.encode([text], bos=False)
    vocabulary = tiny.tokenizer.vocabulary
    assert "".join(vocabulary.pieces(ids)) == vocabulary.text(ids) == text
    assert all(vocabulary.labels(ids))


def test_a_sentencepiece_vocabulary_with_byte_fallback():
    spellings = ["<s>", "▁", "▁A", "A", "x", "▁x", *(f"<0x{byte:02X}>" for byte in range(256))]
    numbered = {spelling: number for number, spelling in enumerate(spellings)}
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(numbered, [("▁", "A"), ("▁", "x")], byte_fallback=True)
    )
    normalizers = tokenizers.normalizers
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer = Tokenizer(backend)
    assert tokenizer.vocabulary.pieces(tokenizer.encode(["A猫"])[0]) == [" A", "猫", "", ""]
    # Encoded alone, " A" would gain a stray space token.
    assert split_answers(tokenizer, "x", [" A"], None) == ([numbered["▁x"]], [[numbered["▁A"]]])


def test_a_spare_vocabulary_row_shows_as_a_placeholder(tiny):
    push = ls.replace(("resid_post", 2), 1000 * tiny.embedding[399] / tiny.final_norm.weight)
    with torch.no_grad():
        table = ls.logit_lens(tiny, "Hi", edits=push)
    assert table["token"].iloc[-1] == "<id 399>"
