"""A new kind of unit is one row of `KINDS`."""

import pytest
import torch

import layerscope as ls
from layerscope.lens.components import KINDS, Kind
from layerscope.models.decoder import Block
from tiny import TASK, TEXTS, close


@pytest.fixture(autouse=True)
def channels(monkeypatch):
    """The dimensions of the attention's output."""
    kind = Kind("C{}", "attn_out", ("channels",), ("width",), "axes", is_unit=True)
    monkeypatch.setitem(KINDS, "channel", kind._replace(is_signed=lambda _: True))
    monkeypatch.setattr(Block, "axes", torch.eye(32), raising=False)


def test_a_sweep_takes_them(tiny):
    table = ls.ablate(tiny, "channels", TASK, confirm=0).set_index("component")
    assert len(table) == 3 * 32
    without_fifth = ls.scale("L1ATTN", (torch.arange(32) != 5).float())
    expected = ls.ablate(tiny, "L0H0", TASK, edits=without_fifth, confirm=0)["baseline"][0]
    close(table["baseline"]["L1C5"] + table["effect"]["L1C5"], expected)


def test_an_index_takes_them_and_stands_beside_that_of_the_neurons(tiny):
    ls.index(tiny, TEXTS)
    table = ls.index(tiny, TEXTS, units="channels", reuse=True).set_index("component")
    recorded = ls.run(tiny, TEXTS, record="attn_out")["attn_out", 1][:, 1:, 5]
    close(table["minimum"]["L1C5"], recorded.min())
    close(ls.neuron(tiny, "L1C5")["activation"][0], recorded.max())
    assert len(ls.neuron(tiny, "L1N5"))
    promoted = ls.open_index(tiny).value_tokens("L1C5")["promoted"][0]
    assert promoted == tiny.tokenizer.vocabulary.text([int(tiny.unembedding[:, 5].argmax())])
    found = ls.search(tiny, "cat")
    negative = found[found["relation"] == "fires negatively on"]["component"]
    assert negative.str.contains("C").all() and found["component"].str.contains("N").any()
