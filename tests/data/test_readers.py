"""Tables and corpora, as people really save them."""

import csv
import gzip
import json
import lzma
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layerscope as ls
from layerscope.data.corpus import CorpusReader
from layerscope.data.tables import read_rows

ROWS = [{"text": "One, two; three", "label": "NA"}, {"text": "猫", "label": "007"}]


def read(name, content=None, columns=("text", "label")):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row.cells for row in read_rows(name, columns)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"One, two; three",NA\n猫,007'),
        ("a.CSV", '\ufeffText ; LABEL\r\n"One, two; three";NA\r\n\r\n;\r\n猫;007\r\n'),
        ("a.csv", 'My text data,,\n\nid,label,text\n1,NA,"One, two; three"\n2,007,猫,,\n'),
        ("a.csv", 'sep=;\r"text";"label"\r"One, two; three";"NA"\r"猫";"007"\r'),
        ("a.txt", "text\tlabel\nOne, two; three\tNA\n猫\t007\n"),
        ("a.jsonl", '{"text": "One, two; three", "Label": "NA"}\n\n{"text": "猫", "label": "007"}'),
        ("a.json", pd.DataFrame(ROWS).to_json(orient="records", indent=2)),
        ("a.csv.gz", gzip.compress(pd.DataFrame(ROWS).to_csv().encode())),
        ("a.parquet", pd.DataFrame(ROWS).to_parquet()),
    ],
    ids=range(9),
)
def test_every_form_gives_the_clean_rows(name, content):
    assert read(name, content) == ROWS


def test_quotation_marks_in_a_raw_tsv_swallow_no_rows():
    texts = ['"Open', "plain", 'closed"', 'He said "no"']
    rows = read("a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert [row["text"] for row in rows] == texts


def test_a_lone_column_keeps_its_commas():
    rows = read("a.csv", 'text\nOne, two\n"Three, ""four"""\n', ["text"])
    assert [row["text"] for row in rows] == ["One, two", 'Three, "four"']


@given(
    st.lists(st.tuples(*[st.text("ab ,;\"\n'猫", min_size=1).filter(str.strip)] * 2), max_size=5),
    st.sampled_from(",;\t"),
)
def test_what_a_csv_writer_saves_comes_back(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("text", "label"), *rows])
    assert [(row["text"], row["label"]) for row in read(path)] == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\ncafé,1".encode("latin-1"), "not UTF-8"),
        ("a.csv", "text,label\na,1".encode("utf-16"), "not UTF-8"),
        ("a.csv", "text,label\na,1\nOne, two,1\n", "row 3, has 3 cells"),
        ("a.csv", 'text,label\na,1\n"open,1\nb,2\n', "row 3, has a misplaced quotation"),
        ("a.csv", "sentence,label\na,1", "no column 'text'. Its columns are: 'sentence', 'label'"),
        ("a.csv", "text,label,label\na,1,2", "2 columns named 'label'"),
        ("a.csv", "\n", "is empty"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text"', "line 2"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"}', "row 2 has no column 'label'"),
        ("a.parquet", "nonsense", "cannot be read"),
        ("a.csv.gz", "nonsense", "cannot be read"),
        ("a.xlsx", "PK", "a.xlsx cannot be read"),
        ("absent.csv", None, "does not exist"),
    ],
)
def test_what_cannot_be_read_is_named(name, content, message):
    with pytest.raises(ls.InputError, match=message):
        read(name, content)


@pytest.mark.parametrize(
    ("documents", "expected"),
    [
        ("paragraphs", ["one\n  two", "three\x85four"]),
        ("unwrapped", ["one two", "three\x85four"]),
        ("lines", ["one", "  two", "three\x85four"]),
        ("files", ["one\n  two\n \t\n\nthree\x85four"]),
    ],
)
def test_documents_of_a_text_file(documents, expected):
    Path("a.txt").write_bytes("\ufeffone\r\n  two\r\n \t\r\n\r\nthree\x85four\r\n".encode())
    assert list(CorpusReader("a.txt", documents).texts()) == expected


def test_a_folder_gives_its_texts_and_tables_and_reports_the_rest(tiny, caplog):
    Path("b").mkdir()
    for name, content in {"a.TXT": "one", "b/c.csv": "text\ntwo", "d.png": "x", ".e": "x"}.items():
        Path(name).write_text(content)
    ls.logit_lens(tiny, "Hi", workspace="results")
    assert list(CorpusReader(".").texts()) == ["one", "two"]
    assert "Skipped 1 files" in caplog.text and "d.png" in caplog.text


def test_compressed_corpora_and_treebanks_give_their_text():
    Path("a.jsonl.zst").write_bytes(pyarrow.compress(b'{"text": "one"}', "zstd", asbytes=True))
    Path("b.txt.XZ").write_bytes(lzma.compress(b"two"))
    Path("c.conllu").write_text("# text = three\n1\tthree\n")
    texts = CorpusReader(["a.jsonl.zst", "b.txt.XZ", "c.conllu"]).texts()
    assert list(texts) == ["one", "two", "three"]


def test_max_tokens_stops_reading_and_says_so(tiny, caplog):
    caplog.set_level("INFO", "layerscope")
    corpus = pd.DataFrame({"text": ["The cat sat on the mat. " * 30]})
    whole = list(CorpusReader(corpus).windows(tiny, 16))
    first, second = CorpusReader(corpus, max_tokens=20).windows(tiny, 16)
    assert (first, second.ids, second.after) == (whole[0], whole[1].ids[:4], whole[1].ids[4:8])
    assert "Stopped after 20 tokens" in caplog.text


def test_windows_cover_a_long_document_and_know_what_follows(tiny):
    text = "The cat sat on the mat. " * 30
    windows = list(CorpusReader(pd.DataFrame({"text": [text, "Hi"]})).windows(tiny, 16))
    own = [window for window in windows if window.document == 0]
    assert [i for window in own for i in window.ids[1:]] == tiny.tokenizer.encode([text], False)[0]
    assert {len(window.ids) for window in own[:-1]} == {16}
    assert [window.after for window in own] == [window.ids[1:5] for window in own[1:]] + [[]]


def test_a_document_past_the_limit_is_refused():
    Path("a.txt").write_text("word " * 2_100_000)
    with pytest.raises(ls.InputError, match="over 10,000,000 characters"):
        list(CorpusReader("a.txt").texts())


def test_a_row_never_displaces_a_header_and_padding_follows_it():
    rows = read("a.csv", "text\nOne\nImages, text, and sound\nTwo\n", ["text"])
    assert [row["text"] for row in rows] == ["One", "Images, text, and sound", "Two"]
    assert read("a.csv", '"text", "label"\n"a, b", "x"\n') == [{"text": "a, b", "label": "x"}]
    assert read("a.csv", "text,label\na, x\n") == [{"text": "a", "label": " x"}]
    frame = pd.DataFrame({"ids": [np.arange(3)], "text": ["a"]})
    assert [row.cells for row in read_rows(frame, ["text"])] == [{"text": "a"}]


def test_without_a_header_no_row_is_lost_in_silence(caplog):
    texts = ["First", "Second", "Third", "Fourth; with a semicolon", "Fifth"]
    assert read("a.csv", "\n".join(texts), "1") == [{"1": text} for text in texts]
    assert len(read("b.csv", "Reviews;\ngood;1\nbad;0\n", "12")) == 2
    assert "left out as a title" in caplog.text and "Reviews" in caplog.text


def test_linked_folders_of_a_corpus_are_read_once():
    for name in ("corpus", "other"):
        Path(name).mkdir()
        Path(name, "a.txt").write_text(name)
    Path("corpus/link").symlink_to("../other")
    Path("other/loop").symlink_to("../corpus")
    assert list(CorpusReader("corpus").texts()) == ["corpus", "other"]


def test_a_missing_column_lists_the_header_and_not_a_title_with_a_comma():
    with pytest.raises(ls.InputError, match="are: 'Review', 'Score'"):
        read("a.csv", "Reviews, March;\n\nReview;Score\ngood;5\nbad;1\n")


def test_a_workbook_gives_the_sheet_that_has_the_columns():
    with pd.ExcelWriter("a.xlsx") as book:
        pd.DataFrame({"About": ["Some reviews"]}).to_excel(book, sheet_name="Notes")
        pd.DataFrame([*ROWS, {"text": 1990, "label": 2.5}]).to_excel(book, startrow=2, startcol=1)
    assert read("a.xlsx") == [*ROWS, {"text": "1990", "label": "2.5"}]
    pd.DataFrame({"label": "x", "n": [1, 2], "text": ["a", "b"]}).set_index(
        ["label", "n"]
    ).to_excel("merged.xlsx")
    assert [row["label"] for row in read("merged.xlsx")] == ["x", "x"]
    with pd.ExcelWriter("b.xlsx") as book:
        for name in ("train", "test"):
            pd.DataFrame(ROWS).to_excel(book, sheet_name=name)
    with pytest.raises(ls.InputError, match="several sheets: 'train', 'test'"):
        read("b.xlsx")


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({"version": 1, "data": ROWS}),
        json.dumps({"data": ROWS}, indent=2),
        json.dumps(pd.DataFrame(ROWS).to_dict("list")),
        *(pd.DataFrame(ROWS).to_json(orient=o) for o in ("columns", "index", "split", "table")),
    ],
    ids=range(7),
)
def test_json_holds_a_table_in_many_ways(content):
    assert read("a.json", content) == ROWS


def test_tables_and_texts_in_memory():
    columns = pd.DataFrame(ROWS).to_dict("list")
    for table in (ROWS, iter(ROWS), columns):
        assert [row.cells for row in read_rows(table, ["text", "label"])] == ROWS
    texts = columns["text"]
    for corpus in (texts, tuple(texts), pd.Series(texts), np.array(texts), iter(texts), ROWS):
        assert list(CorpusReader(corpus).texts()) == texts
    with pytest.raises(ls.InputError, match=r"absent\.txt' does not exist"):
        CorpusReader(["absent.txt"])


def test_a_folder_that_datasets_saved_is_one_table():
    """`tests/saved-dataset` was written by `DatasetDict.save_to_disk`."""
    folder = Path(__file__).with_name("saved-dataset")
    assert read(folder / "train") == ROWS
    assert list(CorpusReader(folder / "train").texts()) == [row["text"] for row in ROWS]
    with pytest.raises(ls.InputError, match="the splits train, test"):
        read(folder)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    ("cell", "problem"),
    [
        ([{"role": "user", "content": "Hi"}], "a chat's messages"),
        ({"body": "Hi"}, "a record"),
        ([15, 16], "a list of numbers"),
        (["Hi", "there"], "a list of 2 texts"),
    ],
    ids=range(4),
)
def test_a_cell_that_is_no_text_is_refused_by_its_column(name, cell, problem):
    write_table(pd.DataFrame({"text": [cell], "label": "x"}), name)
    with pytest.raises(ls.InputError, match=f"the column 'text' holds .*{problem}"):
        read(name)


def test_brackets_in_a_text_are_text():
    texts = ["[Music] and then", "[1] A note", "{x} is a set", "['a']"]
    for name in ("a.csv", "a.jsonl"):
        write_table(pd.DataFrame({"text": texts}), name)
        assert [row["text"] for row in read(name, columns=["text"])] == texts


def write_table(frame, name):
    if name.endswith(".jsonl"):
        frame.to_json(name, orient="records", lines=True)
    else:
        getattr(frame, f"to_{name[2:]}")(name)


RATED = [f"review {n},{1 + n % 5}" for n in range(20)]


@pytest.mark.parametrize(
    "lines",
    [
        [*RATED, "Total,60"],
        [*RATED, "", "Summe:,60", "Average,3.0"],
        [*RATED, ",60"],
        ["Total,60", *RATED],
        [*RATED, "Total reviews counted,58"],
        [*RATED, "Overall average,3.04", "Std,1.4", "N,20"],
        [*RATED[:10], "Subtotal,30", *RATED[10:], "Subtotal,30"],
        [*RATED[:10], "text,label", *RATED[10:]],
        [*RATED[:10], "Total,30", '\ufeff"Text","Label"', *RATED[10:], "Total,30"],
    ],
    ids=range(9),
)
def test_totals_and_repeated_headers_are_no_data(lines):
    assert read("a.csv", "\n".join(["text,label", *lines])) == read(
        "b.csv", "\n".join(["text,label", *RATED])
    )


def test_rows_that_only_resemble_a_total_or_a_header_are_data():
    lines = [*RATED[:10], "Total,3", "text,2", *RATED[10:], "Average,3"]
    assert len(read("a.csv", "\n".join(["text,label", *lines]))) == len(lines)
    with pytest.raises(ls.InputError, match="row 3, is a second header"):
        read("b.csv", "text,label\na,1\nlabel,text\n2,b")


def test_a_data_sets_paperwork_is_no_part_of_its_text():
    paperwork = "README.md README_zh.md LICENSE license.txt CITATION.cff DATA_LICENSE CHANGES.md"
    texts = ["copying-machines.txt", "licence-to-kill.txt", "licensed drivers.txt"]
    for name in (*paperwork.split(), *texts):
        Path(name).write_text(name)
    assert list(CorpusReader(".").texts()) == texts
    assert list(CorpusReader("README.md").texts()) == ["README.md"]


def test_a_printed_list_is_known_in_any_row_and_a_text_that_resembles_one_stays_text():
    content = "text,label\n\"[1, 2]\",Paris\nb,['Rome']\nc,\"('Oslo',)\"\n"
    assert [tuple(row.values()) for row in read("a.csv", content)] == [
        ("[1, 2]", "Paris"),
        ("b", "Rome"),
        ("c", "Oslo"),
    ]
    with pytest.raises(ls.InputError, match="row 5, the column 'label' holds a list of 2"):
        read("a.csv", content + "d,\"['Oslo', 'Christiania']\"")
    texts = ['{"a": 1, "b": 2}', "[1, 2, 3]"]
    assert list(CorpusReader(texts).texts()) == texts


def test_a_list_that_names_a_file_holds_no_texts():
    Path("c.txt").write_text("Some text")
    with pytest.raises(ls.InputError, match="'My Books' does not exist"):
        CorpusReader(["c.txt", "My Books", "Old Letters"])


def test_a_tables_texts_are_unwrapped_on_request():
    reader = CorpusReader(pd.Series(["one\ntwo\n\nthree\nfour"]), "unwrapped")
    assert list(reader.texts()) == ["one two\n\nthree four"]


def test_chats_stay_whole_under_a_heading_and_apart_with_no_gap():
    chat = "<|im_start|>system\nHelp<|im_end|>\n<|im_start|>user\nOne\n\nTwo<|im_end|>"
    Path("a.txt").write_text(f"{chat}\n{chat}\n\nChat 3\n{chat}\n")
    assert list(CorpusReader("a.txt").texts()) == [chat, chat, "Chat 3", chat]


@pytest.mark.parametrize(
    "rows",
    [
        ["Total Recall,261", "Mean Girls,130", "The Count of Monte Cristo,75"],
        ["Total waste of money.,120"],
        ["average,4.15", "count,4.36", "total,4.57"],
        ["count,200", "number of,300", "last,2"],
    ],
)
def test_large_values_beside_words_like_total_are_data(rows):
    assert len(read("a.csv", "\n".join(["text,label", *RATED, *rows]))) == len(RATED) + len(rows)


def test_short_sentences_and_groups_of_words_are_not_conll():
    pairs = [f"{name} likes Mary.\nMary likes {name}." for name in ("John", "Tom", "Ann")]
    Path("pairs.txt").write_text("\n\n".join(pairs))
    assert list(CorpusReader("pairs.txt").texts()) == pairs
    groups = {"animal": ["cat", "dog", "bat"], "tool": ["saw", "bat", "axe"]}
    blocks = ["".join(f"{word},{label}\n" for word in words) for label, words in groups.items()]
    Path("groups.csv").write_text("text,label\n" + "\n".join(blocks))
    assert list(CorpusReader("groups.csv").texts()) == groups["animal"] + groups["tool"]


@pytest.mark.parametrize("texts", [["word", "text", "Text"], ["[0, 1, 0]", '{"a": 0}']])
def test_a_frames_one_column_is_taken_as_it_is(texts):
    assert list(CorpusReader(pd.DataFrame({"text": texts})).texts()) == texts
