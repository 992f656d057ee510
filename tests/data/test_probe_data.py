"""Labelled data in each format, and the public sets, against a server on loopback."""

import hashlib
import json
import threading
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pandas as pd
import pytest

import layerscope as ls
from layerscope.data import public
from layerscope.data.corpus import CorpusReader
from layerscope.data.labelled.pronouns import matched_mentions, sample_references
from layerscope.data.labelled.reading import Reading


def read(name, content=None, **options):
    if content is not None:
        Path(name).write_bytes(content.encode())
    data = Reading(**options).labelled(name)
    return [(data.passages[i.passage].text, *data.words(i), i.label) for i in data.items]


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.txt", 'He said "no, never\tNA\nfine\t007\nbad\tNA\n', {}),
        ("a.csv", '\ufeffMy reviews\r\n\r\nNA;"He said ""no, never"\r\n007;fine\r\nNA;bad\r\n', {}),
        ("a.csv", '1,NA,"He said ""no, never"\n2,007,fine\n3,NA,bad', {"text": "3", "label": "2"}),
        ("a.json", r'[["He said \"no, never", "NA"], ["fine", "007"], ["bad", "NA"]]', {}),
    ],
)
def test_tables_without_a_header(name, content, options):
    assert read(name, content, **options) == [
        ('He said "no, never', "NA"),
        ("fine", "007"),
        ("bad", "NA"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", "review,stars\ngood,5\nfine,5\n", {}, "no column 'text'.*--text"),
        ("a.csv", "text,w,label\na cat a,a,x\n", {"spans": ["w"]}, "row 2, 'a' stands 2 times"),
        ("a.csv", "text,s,e,label\ncat,1,9,x\n", {"spans": ["s,e"]}, "row 2, '1,9' is no span"),
        ("a.csv", "text,stars\n" + "a,5\n" * 9, {"text": "1", "label": "2"}, "looks like a header"),
        ("a.conll", "a X O\nb O\n", {}, "line 2, should have 3"),
        ("a.conll", "a X O\n", {"label": "ner"}, "columns 1 to 3"),
        ("gap", None, {"label": "x"}, "takes no `label`"),
    ],
)
def test_unusable_files_are_named(name, content, options, message):
    with pytest.raises(ls.InputError, match=message):
        read(name, content, **options)


def test_conll_columns_get_natural_spacing_or_their_own_text():
    content = "-DOCSTART- -X- O\n\nAnn NNP B-PER\ndid VBD O\nn't RB O\n( ( O\n# # O\n) ) O\n. . O\n"
    rows = read("a.txt", content, format="conll")
    assert rows[0] == ("Ann didn't (#).", "Ann", "B-PER") and rows[4][1:] == ("#", "O")
    assert read("a.txt", format="conll", label="2")[2][1:] == ("n't", "RB")
    numbered = (
        "# newdoc id = x\n# text = 小猫 to-do\n1\t小猫\tB-X\t-\n2\tto\tO\t-\n3\t-do\tO\tann\n"
    )
    assert read("a.iob2", numbered)[::2] == [
        ("小猫 to-do", "小猫", "B-X"),
        ("小猫 to-do", "-do", "O"),
    ]


def test_features_and_arcs_of_a_treebank():
    words = [("Cats", "Number=Plur", 2, "nsubj"), ("eat", "_", 0, "root"), ("raw", "_", 4, "amod")]
    words += [("fish", "Number=Sing", 2, "obj"), ("daily", "_", 2, "advmod")]
    lines = [f"{n}\t{w}\t_\t_\t_\t{f}\t{h}\t{r}\t_\t_\n" for n, (w, f, h, r) in enumerate(words, 1)]
    numbers = read("a.conllu", "".join(lines), label="number")
    assert [row[1:] for row in numbers] == [("Cats", "Plur"), ("fish", "Sing")]
    assert read("a.conllu", label="arc-label")[2][1:] == ("fish", "eat", "obj")
    order = [word for word, *_ in words]
    arcs = [
        (order.index(a) - order.index(b), label) for _, a, b, label in read("a.conllu", label="arc")
    ]
    assert len(arcs) == 8 and [gap for gap, _ in arcs[::2]] == [gap for gap, _ in arcs[1::2]]


def test_chinese_words_are_all_placed(gpt2):
    words = ["小李", "昨天", "买", "了", "一", "只", "小猫", "。"]
    lines = [f"{n}\t{w}\t_\t{w}\t_\t_\t_\t_\t_\tSpaceAfter=No\n" for n, w in enumerate(words, 1)]
    Path("a.conllu").write_text("".join(lines), encoding="utf-8")
    (batch,) = ls.collect(gpt2, "a.conllu", "embed")
    assert batch.tokens["label"].tolist() == words
    (ids,) = gpt2.tokenizer.encode(["".join(words)])
    ends = [gpt2.tokenizer.vocabulary.text(ids[1 : at + 1]) for at in batch.tokens["position"]]
    assert ends == ["".join(words[: n + 1]) for n in range(len(words))]


def test_distance_tells_nothing_about_coreference():
    mentions = matched_mentions(sample_references())
    counts = Counter((each.distance(span) <= 5, is_meant) for each, span, is_meant in mentions)
    assert len(mentions) > 600 and counts[True, True] == counts[True, False] > 0


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Stands in for the pinned file of the set `relations`."""
    fact = {"subject": "The cat", "object": "mat"}
    content = json.dumps({"name": "x", "prompt_templates": ["{} sat on the"], "samples": [fact]})
    file = tmp_path / "site/lab/facts/abc/factual/a.json"
    file.parent.mkdir(parents=True)
    file.write_text(content)
    hashes = {"factual/a.json": hashlib.sha256(file.read_bytes()).hexdigest()}
    source = public.SOURCES["relations"]._replace(origin="lab/facts/abc", hashes=hashes)
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setitem(public.SOURCES, "relations", source)
    monkeypatch.setattr(public, "HOST", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv(public.DATA_SETTING, raising=False)
    yield file
    server.shutdown()


def test_a_public_set_downloads_once_and_is_credited(served, tiny, caplog):
    caplog.set_level("INFO", "layerscope")
    own = pd.DataFrame({"prompt": ["The cat sat on the"], "answer": ["mat"]})
    assert ls.ablate(tiny, "L0H0", "relations")["effect"].equals(
        ls.ablate(tiny, "L0H0", own)["effect"]
    )
    served.unlink()
    assert public.fetch("relations") == [Path("cache/relations/factual/a.json").absolute()]
    assert "Hernandez et al. 2023" in caplog.text and caplog.text.count("Downloading") == 1


def test_a_changed_or_absent_download_is_refused(served):
    served.write_text("{}")
    with pytest.raises(ls.InputError, match="differs from its pinned hash"):
        public.fetch("relations")
    assert not list(Path().glob("cache/**/*.json"))
    served.unlink()
    with pytest.raises(ls.InputError, match=r"could not be downloaded.*LAYERSCOPE_DATA"):
        public.fetch("relations")


def test_the_setting_names_a_folder_that_holds_the_sets(served, monkeypatch):
    Path("held/relations/factual").mkdir(parents=True)
    held = served.rename("held/relations/factual/a.json")
    monkeypatch.setenv(public.DATA_SETTING, "held")
    assert public.fetch("relations") == [held]
    held.write_text("{}")
    with pytest.raises(ls.InputError, match="differs from the pinned file"):
        public.fetch("relations")


TAGGED = [
    [("The", "DET"), ("cat", "NOUN"), ("can", "AUX"), ("run", "VERB"), (".", "PUNCT")],
    [("The", "DET"), ("run", "NOUN"), ("can", "AUX"), ("end", "VERB"), (".", "PUNCT")],
]


def sentences_and_tags(source, **options):
    data = Reading(**options).labelled(source)
    tags = [(data.words(item)[0], item.label) for item in data.items]
    return [passage.text for passage in data.passages], tags


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("pos.tsv", "{word}\t{tag}"),
        ("pos.txt", "{word} {tag}"),
        ("pos.csv", "{word},{tag}"),
        ("pos.tsv", "{word};{tag}"),
        ("pos.tsv", '"{word}"\t"{tag}"'),
        ("pos.train", "{n}\t{word}\t{tag}"),
        ("pos.conll", "{n}\t{word}\t_\t{tag}\tX\t_\t0\troot\t_\t_"),
        ("pos.tsv", "{n}\t{word}\t_\t{tag}\tX\t_\t0\troot\t_\t_"),
    ],
)
def test_tagged_sentences_are_known_by_their_content(name, line):
    blocks = [
        "\n".join(line.format(n=n, word=word, tag=tag) for n, (word, tag) in enumerate(words, 1))
        for words in TAGGED
    ]
    Path(name).write_text("\n\n".join(blocks) + "\n\n")
    texts, tags = sentences_and_tags(name)
    assert [text.replace(" .", ".") for text in texts] == ["The cat can run.", "The run can end."]
    assert tags == TAGGED[0] + TAGGED[1]
    assert list(CorpusReader(name).texts()) == ["The cat can run.", "The run can end."]


def test_tagged_sentences_may_have_a_title_or_their_tags_first():
    sentences = [[(word, "DET"), ("cat", "NOUN")] for word in ("The", "A", "My", "No")]
    for title, line in (("Tagged news\t\n# by: us\n", "{0}\t{1}\n"), ("", "{1}\t{0}\n")):
        blocks = ["".join(line.format(*pair) for pair in pairs) for pairs in sentences]
        Path("pos.tsv").write_text(title + "\n".join(blocks))
        texts, tags = sentences_and_tags("pos.tsv")
        assert texts == ["The cat", "A cat", "My cat", "No cat"] and tags[:2] == sentences[0]
        assert list(CorpusReader("pos.tsv").texts()) == texts


def test_lists_of_words_and_of_tags_label_each_word():
    rows = [
        dict(zip(("tokens", "tags"), zip(*words, strict=True), strict=True)) for words in TAGGED
    ]
    pd.DataFrame(rows).map(list).to_csv("a.csv")
    pd.DataFrame(rows).to_json("a.jsonl", orient="records", lines=True)
    pd.DataFrame(rows).to_parquet("a.parquet")
    for source in (rows, "a.csv", "a.jsonl", "a.parquet"):
        texts, tags = sentences_and_tags(source, text="tokens", label="tags")
        assert texts == ["The cat can run.", "The run can end."] and tags == TAGGED[0] + TAGGED[1]
