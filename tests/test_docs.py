"""The Python examples of each page run, in order, and its links lead somewhere."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import layerscope as ls
from layerscope.data.labelled.passages import SAMPLES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, gpt2, monkeypatch):
    text, names = page.read_text(encoding="utf-8"), {}
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    load = ls.load
    monkeypatch.setattr(ls, "load", lambda name: gpt2 if name == gpt2.name else load(name))
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code, names)


def example(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(ROOT / "examples" / name))


def test_the_memory_example_agrees_with_the_study(tiny, tiny_folder):
    found = example("key_value_memory.py", tiny_folder, 2, SAMPLES / "sentiment.csv")["rows"]
    ls.memory(tiny, test_tokens=100, keys=2)
    neurons = ls.Workspace().results("memory")[0].table("neurons")
    both = neurons.merge(found, on="component")
    assert len(both) > 100 and both["promoted_x"].equals(both["promoted_y"])
    assert both["next_token"].equals(both["next"])


def test_the_roles_example(tiny_folder, capsys):
    example("layer_roles.py", tiny_folder, "syntax", "intent")
    assert re.fullmatch(r"syntax: macro-F1 0\.\d\d .*\nintent: .*\n", capsys.readouterr().out)
