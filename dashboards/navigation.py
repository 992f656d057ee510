"""The frame around every page: navigation, the choice of model, and error messages."""

from functools import partial
from importlib import import_module
from pathlib import Path

import streamlit as st

from layerscope.models.config import DEFAULT_MODEL
from layerscope.results.workspace import Workspace

from .html import STYLE
from .view import View
from .widgets import NEXT_PAGE, section

_PAGES = ("overview", "neurons", "prompt", "heads", "ablation", "probes", "memory", "claims")


def show(workspace: str, first_model: str, device: str, dtype: str) -> None:
    st.set_page_config(page_title="layerscope", layout="wide", initial_sidebar_state=250)
    st.html(STYLE)
    results = Workspace(workspace).results()
    names = [first_model, *(result.manifest["model"] for result in results)]
    models = list(dict.fromkeys(filter(None, names))) or [DEFAULT_MODEL]
    model = st.sidebar.selectbox("Model", models, key="model", bind="query-params")
    view = None
    with section():
        view = View.of(Path(workspace), model, results, device or None, dtype or None)
    if view is None:
        return
    pages = {
        name: st.Page(partial(_show_page, name, view), title=name.title(), url_path=name)
        for name in _PAGES
    }
    present = st.navigation(list(pages.values()))
    if followed := st.session_state.pop(NEXT_PAGE, None):
        st.switch_page(pages[followed[0]], query_params=followed[1])
    with section():
        present.run()


def _show_page(name: str, view: View) -> None:
    """A page is imported when it is opened, so that browsing an index never waits for torch."""
    import_module(f".pages.{name}", __package__).show(view)
