"""The frame around every page: navigation, the choice of model, and error messages."""

from functools import partial

import streamlit as st

from ..lens.workspace import Workspace
from ..models.errors import InputError
from . import ablation, neurons, overview, probes
from .markup import STYLE
from .widgets import View, message

_PAGES = {"Overview": overview, "Neurons": neurons, "Probes": probes, "Ablation": ablation}


def show(workspace: str, first_model: str = "") -> None:
    st.set_page_config(page_title="layerscope", layout="wide", initial_sidebar_state=250)
    st.html(STYLE)
    results = Workspace(workspace).results()
    models = list(dict.fromkeys(result.manifest["model"] for result in results))
    models.sort(key=lambda name: name != first_model)
    model = (
        st.sidebar.selectbox("Model", models, key="model", bind="query-params") if models else None
    )
    view = View([result for result in results if result.manifest["model"] == model])
    pages = [
        st.Page(partial(module.show, view), title=title, url_path=title.lower())
        for title, module in _PAGES.items()
    ]
    try:
        st.navigation(pages).run()
    except InputError as error:
        message(str(error), kind="error")
