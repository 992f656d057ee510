"""Prose loses its hard wrapping by default. Code, verse and lists keep their lines."""

import inspect
import textwrap
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from layerscope.data.corpus import CorpusReader

PROSE = [
    "The ferry left an hour late, and by the time it had rounded the headland the light was "
    "already going. Nobody on the upper deck seemed to mind. A woman in a green coat shared out "
    "what was left of a loaf, and the gulls, who knew the timetable better than the crew did, "
    "followed us as far as the second buoy.",
    "On the island there was one shop, which also served as the post office and, in bad weather, "
    "as the waiting room. Its owner kept the accounts in pencil. He said that nothing there was "
    "settled enough for ink, and after a week of watching the tides I came to agree with him.",
]
CHINESE = "渡船晚了一个小时才开，绕过海角的时候天色已经暗了下来，甲板上的人似乎都不在意。" * 4
KEPT = {
    "verse": "The ferry leaves the harbour late,\nThe gulls go with it, wing on wing,\n"
    "And those who stay to lock the gate\nCan hear the far-off buoy bell ring.",
    "Chinese verse": "晚渡离孤岸，\n群鸥逐浪飞。\n灯明人未语，\n潮落月同归。",
    "list": "- two loaves of bread from the shop on the quay\n- a pencil for the accounts and a "
    "knife for it\n- the timetable, in case the weather turns again",
    "dialogue": "Anna: Is the ferry going to be late again today, then?\n"
    "Tom: It is, and I would not count on the next one\nAnna: Then we may as well walk to the shop",
    "table": "name      tide   height\nMonday    06:10  4.2\nTuesday   07:02  4.0",
}


def documents(text, kind="auto"):
    Path("a.txt").write_text(text)
    return list(CorpusReader("a.txt", kind).texts())


@given(width=st.integers(24, 140), ending=st.sampled_from(["\n", "\r\n", " \n"]))
def test_prose_is_unwrapped_at_any_width(tmp_path_factory, width, ending):
    path = tmp_path_factory.getbasetemp() / "wrapped.txt"
    wrapped = "\n\n".join(textwrap.fill(paragraph, width) for paragraph in PROSE)
    path.write_bytes(wrapped.replace("\n", ending).encode())
    assert list(CorpusReader(path).texts()) == PROSE


@pytest.mark.parametrize("width", [17, 25, 36])
def test_chinese_gains_no_spaces(width):
    wrapped = textwrap.fill(CHINESE, width)
    assert documents(wrapped) == documents(wrapped, "unwrapped") == [CHINESE]


@pytest.mark.parametrize("kind", KEPT)
def test_other_lines_stay_even_among_wrapped_prose(kind):
    assert documents(KEPT[kind]) == [KEPT[kind]]
    first, second = (textwrap.fill(paragraph, 56) for paragraph in PROSE)
    assert documents(f"{first}\n\n{KEPT[kind]}\n\n{second}") == [PROSE[0], KEPT[kind], PROSE[1]]


def test_source_code_and_sentences_one_to_a_line_stay():
    sentences = " ".join(PROSE).replace(". ", ".\n")
    for text in (inspect.getsource(textwrap), sentences):
        assert documents(text) == documents(text, "paragraphs")
