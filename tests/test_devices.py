"""On a GPU, every tool gives the table that it gives on the CPU."""

import numpy as np
import pandas as pd
import pytest

import layerscope as ls
from tiny import DEVICE, NUMBERED_PETS, TASK, TEXTS, ioi_task

pytestmark = pytest.mark.skipif(DEVICE.type == "cpu", reason="no GPU is present")

_TOOLS = {
    "heads": lambda model: ls.ablate(model, "heads", TASK),
    "neurons": lambda model: ls.ablate(model, "neurons", TASK, confirm=0, metric="kl"),
    "means": lambda model: ls.ablate(model, "layers", "ioi", rows=4, mode="mean"),
    "corpus": lambda model: ls.ablate(model, "layers", corpus=TEXTS[:3], confirm=0),
    "donors": lambda model: ls.ablate(model, "heads", ioi_task(), mode="resample"),
    "paths": lambda model: ls.patch(model, "heads", "ioi", rows=4, to="L2H0.v"),
    "trace": lambda model: ls.trace(model, "The cat sat on", subject="cat", answer="the"),
    "attribute": lambda model: ls.attribute(model, "neurons", TASK),
    "lens": lambda model: ls.logit_lens(model, TEXTS[0], position=None),
    "attention": lambda model: ls.attention(model, TEXTS[0], edits=ls.zero("L0H1")),
    "head scores": ls.heads,
    "sub-updates": lambda model: ls.sub_updates(model, TEXTS[0], top=3),
    "generate": lambda model: ls.generate(
        model, TEXTS, max_new_tokens=12, edits=ls.scale("L1MLP", 3, positions="text")
    ),
    "sample": lambda model: ls.generate(model, TEXTS[0], max_new_tokens=12, top_p=0.9),
    "index": lambda model: ls.index(model, TEXTS),
    "probe": lambda model: ls.probe(model, NUMBERED_PETS, kind="means"),
}


@pytest.mark.parametrize("tool", _TOOLS)
def test_a_gpu_gives_the_processors_table(family, tool):
    found = _TOOLS[tool](family.model)
    expected = _TOOLS[tool](ls.load(family.folder, device="cpu"))
    exact = [name for name in expected if name != "per_prompt"]
    pd.testing.assert_frame_equal(found[exact], expected[exact], atol=1e-3, rtol=1e-3)
    if "per_prompt" in expected:
        np.testing.assert_allclose([*found["per_prompt"]], [*expected["per_prompt"]], 1e-3, 1e-3)
