"""The part of the neuron page that runs the model: the user's text, ablated and steered."""

import streamlit as st

from layerscope.dashboards.comparison import compare
from layerscope.dashboards.view import View
from layerscope.dashboards.widgets import choice, message, number_in, text_box
from layerscope.lens import edits
from layerscope.lens.components import Component
from layerscope.lens.recording import run
from layerscope.results import markup
from layerscope.results.workspace import Result

from .prompt import labels_of


def try_neuron(view: View, index: Result, name: str, scale: float, example: str) -> None:
    text = text_box("Text", "text", example, area=True)
    model, neuron = view.model(behind=index), Component.parse(name)
    labels_of(model, text)
    result = run(model, text, record=[neuron.site], bos=index.manifest["options"]["bos"])
    values = result.records[neuron.site][0, 1:].movedim(0, -1)[neuron.unit].tolist()
    if values:
        peak = values.index(max(values, key=abs))
        st.html(
            f'<div class="ls-own">{markup.strip(result.tokens[0][1:], values, scale, peak)}</div>'
        )
        message(
            f"The strongest activation is {values[peak]:.2f}, against {scale:.2f} in the index."
        )
    with st.container(horizontal=True, vertical_alignment="bottom"):
        action = choice("Change", "change", ["Ablate", "Steer"], tabs=True)
        if action == "Steer":
            level = number_in(
                text_box("Hold it at", "level", f"{5 * scale:.3g}", width=110), "The level"
            )
    if action == "Steer":
        compare(view, model, text, [edits.replace(name, level)])
    else:
        compare(view, model, text, [edits.zero(name)])
