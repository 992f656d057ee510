"""Tokens as a checkpoint's files define them, and chats, which those tokens hold together."""

import json
from pathlib import Path

import pytest
import tokenizers
import transformers

import layerscope as ls
from layerscope.data.corpus import CorpusReader
from layerscope.models.tokenizer import Tokenizer
from tiny import END, TEXTS, close, make_tokenizer, save_checkpoint


def write_json(path, content):
    path.write_text(json.dumps(content))


def ids_of(folder, text):
    return ls.run(ls.load(folder), text, bos=False).ids[0].tolist()


def reference_ids(folder, text):
    return transformers.AutoTokenizer.from_pretrained(folder).encode(text, add_special_tokens=False)


@pytest.mark.parametrize("place", ["tokenizer_config.json", "added_tokens.json"])
def test_a_token_that_is_listed_beside_the_tokenizer_is_one_token(tmp_path, place):
    save_checkpoint("gpt2", tmp_path)
    number = make_tokenizer().get_vocab_size()
    token = {"content": "<think>", "special": False, "lstrip": True, "normalized": False}
    listed = {"added_tokens_decoder": {number: token}} if "config" in place else {"<think>": number}
    write_json(tmp_path / place, listed)
    text = "The cat <think>sat"
    assert number in ids_of(tmp_path, text)
    assert ids_of(tmp_path, text) == reference_ids(tmp_path, text)


def test_a_token_that_is_only_named_as_special_is_one_token(tmp_path):
    save_checkpoint("gpt2", tmp_path)
    write_json(tmp_path / "tokenizer_config.json", {"additional_special_tokens": ["<think>"]})
    assert ids_of(tmp_path, "The<think>") == reference_ids(tmp_path, "The<think>")


def test_a_vocabulary_with_its_own_marks_is_given_no_end_of_text(tmp_path):
    save_checkpoint("gpt2", tmp_path, bos_token_id=0, eos_token_id=1)
    (tmp_path / "tokenizer.json").unlink()
    own = tokenizers.ByteLevelBPETokenizer()
    own.train_from_iterator(TEXTS, 300, special_tokens=["<s>", "</s>"], show_progress=False)
    own.save_model(str(tmp_path))
    model = ls.load(tmp_path)
    for text in ("The cat</s>", END):
        assert ls.run(model, text).ids[0].tolist() == [0, *own.encode(text).ids]
    assert model.tokenizer.end_ids == (1,)


def test_an_end_of_text_with_no_row_in_the_embedding_is_never_added(tmp_path):
    tokenizer = make_tokenizer()
    size = tokenizer.get_vocab_size()
    save_checkpoint("gpt2", tmp_path, vocab_size=size, bos_token_id=size, eos_token_id=size)
    renamed = tokenizer.to_str().replace(END, "<pad>")
    tokenizer = tokenizers.Tokenizer.from_str(renamed)
    tokenizer.add_special_tokens([END])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert ls.run(tmp_path, "The cat").ids[0].tolist() == tokenizer.encode("The cat").ids


@pytest.mark.parametrize(
    ("legacy", "expected"),
    [(False, ["▁A", "</s>", "A", "▁A"]), (True, ["▁", "▁A", "</s>", "▁A", "▁A"])],
)
def test_a_llama_2_tokenizer_adds_spaces_as_its_settings_say(tmp_path, legacy, expected):
    save_checkpoint("llama", tmp_path)
    spellings = ["<unk>", "<s>", "</s>", "▁", "A", "▁A"]
    model = tokenizers.models.BPE({s: n for n, s in enumerate(spellings)}, [("▁", "A")])
    backend, normalizers = tokenizers.Tokenizer(model), tokenizers.normalizers
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.add_special_tokens(spellings[:3])
    backend.save(str(tmp_path / "tokenizer.json"))
    write_json(tmp_path / "tokenizer_config.json", {"legacy": legacy})
    assert [spellings[n] for n in ids_of(tmp_path, " A</s>A A")] == expected


def test_wordpiece_reads_as_its_own_decoder_spells_it():
    spellings = ["[UNK]", "the", "girl", "was", "play", "##ing", "."]
    model = tokenizers.models.WordPiece({s: n for n, s in enumerate(spellings)})
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.decoder = tokenizers.decoders.WordPiece()
    tokenizer = Tokenizer(backend)
    (ids,) = tokenizer.encode(["the girl was playing."])
    assert tokenizer.vocabulary.text(ids).strip() == backend.decode(ids) == "the girl was playing."


CHATS = {
    "ChatML": (
        ["<|im_start|>", "<|im_end|>"],
        "<|im_start|>user\nHi\n\nthere<|im_end|>\n<|im_start|>assistant\nThe cat<|im_end|>",
    ),
    "Llama 3": (
        ["<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"],
        "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\nThe cat<|eot_id|>",
    ),
    "Mistral": (["<s>", "</s>"], "<s>[INST] Hi [/INST] The cat</s>[INST] And? [/INST] sat</s>"),
    "Gemma": (
        ["<bos>", "<end_of_turn>", "<start_of_turn>"],
        "<start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\nThe cat<end_of_turn>",
    ),
}


@pytest.mark.parametrize("style", CHATS)
def test_a_chat_in_a_corpus_is_one_document(tmp_path, style):
    marks, chat = CHATS[style]
    save_checkpoint("qwen2", tmp_path / "m")
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens(marks)
    tokenizer.save(str(tmp_path / "m/tokenizer.json"))
    write_json(tmp_path / "m/tokenizer_config.json", {"bos_token": marks[0], "eos_token": marks[1]})
    model, whole = ls.load("m"), tokenizer.encode(chat).ids
    Path("chats.txt").write_text(f"{chat}\n\n{chat}\n")
    for corpus in ([{"text": chat}] * 2, "chats.txt", [{"text": chat + END + chat}]):
        windows = [window.ids for window in CorpusReader(corpus).windows(model, 128)]
        assert windows in ([whole] * 2, [whole[1:]] * 2)
    loss = ls.ablate(model, "L0H0", corpus="chats.txt")["baseline"][0]
    close(loss, ls.run(model, windows[0]).loss)


def test_packed_plain_text_is_still_cut_at_its_ends(tiny):
    assert len(list(CorpusReader([{"text": f"The cat{END}The dog"}]).windows(tiny, 16))) == 2


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
def test_an_adapter_is_never_ignored(tmp_path, file):
    save_checkpoint("llama", tmp_path)
    (tmp_path / file).write_text("{}")
    with pytest.raises(ls.InputError, match="PEFT adapter"):
        ls.load(tmp_path)
