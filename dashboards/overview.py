"""The first page: what the workspace holds, and where to start."""

import pandas as pd
import streamlit as st

from .widgets import View, data_name


def show(view: View) -> None:
    st.title("layerscope")
    st.markdown(
        "- **Neurons**: the text that each neuron fires on, and the tokens that it promotes.\n"
        "- **Probes**: how well a label can be read from each layer.\n"
        "- **Ablation**: what a task loses when a head, a neuron or a layer is removed."
    )
    if not view.results:
        st.info("This workspace is empty. To fill it from the built-in samples, run:")
        st.code("layerscope demo", language="bash")
        return
    st.subheader("Results for this model")
    rows = [
        (
            each.name,
            each.manifest["kind"],
            data_name(each),
            each.manifest["created"][:16].replace("T", " "),
        )
        for each in view.results
    ]
    st.dataframe(
        pd.DataFrame(rows, columns=["name", "kind", "data", "created (UTC)"]), hide_index=True
    )
