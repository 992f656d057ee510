"""The Python examples of each page run, in order, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import layerscope as ls

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, gpt2, monkeypatch):
    text, names = page.read_text(encoding="utf-8"), {}
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    monkeypatch.setattr(ls, "load", lambda name: {gpt2.name: gpt2}[name])
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, names)
