"""The form that starts a sweep from the ablation page."""

from collections.abc import Callable
from typing import Any

import streamlit as st

from layerscope.dashboards.jobs import make_result, uploaded_file
from layerscope.dashboards.view import View
from layerscope.lens.causal.ablation import ablate
from layerscope.lens.causal.patching import patch
from layerscope.lens.causal.tasks.generators import GENERATORS
from layerscope.models.errors import InputError

_TYPED = (
    "prompt | answer | foil | corrupted\n"
    "When John and Mary left, John gave the bag to|Mary|John|"
    "When John and Mary left, Mary gave the bag to"
)
_SWEEPS: dict[str, tuple[Callable[..., Any], str, dict[str, object]]] = {
    "Ablate heads": (ablate, "heads", {}),
    "Ablate layers": (ablate, "layers", {}),
    "Ablate neurons, the top 20": (ablate, "neurons", {"top": 20}),
    "Patch heads": (patch, "heads", {}),
    "Patch the stream by position": (patch, "resid", {"by_position": True}),
    "Patch layers by position": (patch, "layers", {"by_position": True}),
}


def sweep_form(view: View) -> str | None:
    """The name of the new result, once a sweep has run."""
    source = st.segmented_control(
        "Task", ["Built in", "Typed", "Uploaded"], default="Built in", required=True
    )
    task: str | tuple[str, bytes] | None = None
    columns: dict[str, str] = {}
    if source == "Built in":
        task = st.selectbox("Built-in task", list(GENERATORS), width=240)
    elif source == "Typed":
        task = "typed.csv", st.text_area("A header, and then a row on each line", _TYPED).encode()
    else:
        task = uploaded_file("A table of prompt and answer, with foil and corrupted if any", ())
        with st.container(horizontal=True):
            for role in ("prompt", "answer", "foil", "corrupted"):
                if name := st.text_input(f"{role.capitalize()} column", placeholder=role):
                    columns[role] = name
    with st.container(horizontal=True, vertical_alignment="bottom"):
        function, components, options = _SWEEPS[st.selectbox("Sweep", list(_SWEEPS), width=250)]
        mode = st.selectbox(
            "Mode", ["zero", "mean", "resample"], disabled=function is patch, width=130
        )
        positions = st.text_input("Positions", "all", width=100)
        layers = st.text_input("Layers", placeholder="all", width=100)
        rows = st.number_input(
            "Rows", 1, 100_000, 8 if source == "Built in" else None, placeholder="all", width=130
        )
        if not st.button("Run", type="primary"):
            return None
    if task is None:
        raise InputError("Upload a file first.")
    settings = options | {"positions": positions, "layers": layers or None, "rows": rows}
    settings |= {"mode": mode} if function is ablate else {}
    read = task if isinstance(task, str) else view.keep_input(*task)
    return make_result(
        lambda: function(
            view.model(), components, read, workspace=view.workspace, **settings, **columns
        )
    )
