"""The neuron browser: what a neuron reads, beside what it writes."""

import random

import pandas as pd
import streamlit as st

from ..lens.index.reading import NeuronIndex
from ..lens.workspace import Result
from . import markup
from .widgets import View, data_name, download, message

_KINDS = {"top": "Top", "sample": "Across the range", "negative": "Lowest"}
_FIRST_SHOWN = {"openai-community/gpt2": "L10N2601"}  # it promotes drinks


@st.cache_resource(max_entries=4, show_spinner=False)
def _opened(folder: str, created: str, _result: Result) -> tuple[NeuronIndex, pd.DataFrame]:
    return NeuronIndex(_result), _result.table().set_index("component")


def show(view: View) -> None:
    result = view.pick("Index", ("index",), "layerscope index CORPUS")
    if result is None:
        return
    index, neurons = _opened(str(result.folder), result.manifest["created"], result)
    first = _FIRST_SHOWN.get(result.manifest["model"], "")
    first = first if first in neurons.index else neurons.index[0]

    def go(step: int) -> None:
        current = st.session_state["id"].strip().upper()
        at = int(neurons.index.get_indexer(pd.Index([current]))[0])
        st.session_state["id"] = neurons.index[(at + step) % len(neurons)]

    with st.container(horizontal=True, vertical_alignment="bottom"):
        typed = st.text_input("Neuron", first, key="id", bind="query-params", width=160)
        st.button("Previous", on_click=go, args=(-1,))
        st.button("Next", on_click=go, args=(1,))
        st.button("Random", on_click=go, args=(random.randrange(len(neurons)),))
    name = str(index.find(typed))
    statistics = neurons.loc[name].to_dict()
    message(
        f"{name} is above zero on {statistics['firing_rate']:.1%} of the "
        f"{result.manifest['tokens']:,} tokens in {data_name(result)}, and ranges from "
        f"{statistics['minimum']:.2f} to {statistics['maximum']:.2f}."
    )

    reads, writes = st.columns([3, 1], gap="large")
    with reads:
        st.subheader("Fires on", anchor=False)
        kind = st.radio(
            "Examples",
            list(_KINDS),
            format_func=_KINDS.__getitem__,
            horizontal=True,
            label_visibility="collapsed",
        )
        examples = index.examples(name, kind)
        scale = max(statistics["maximum"], -statistics["minimum"])
        st.html(markup.examples_table(examples, scale))
        download(examples, f"{name}-{kind}")
    with writes:
        tokens = index.value_tokens(name)
        for heading, column in (("Promotes", "promoted"), ("Suppresses", "suppressed")):
            st.subheader(heading, anchor=False)
            st.html(markup.chips(tokens[column].tolist(), tokens[f"{column}_logit"].tolist()))
        message("The neuron's value vector times the unembedding (the raw projection).")
