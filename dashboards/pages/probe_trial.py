"""The parts of the probes page that run the model: reading typed text, and fitting a new probe."""

import streamlit as st

from layerscope.dashboards import html
from layerscope.dashboards.jobs import make_result, uploaded_file
from layerscope.dashboards.view import View
from layerscope.dashboards.widgets import choice, footer, go, message, text_box
from layerscope.data.conll import SUFFIXES
from layerscope.models.errors import InputError
from layerscope.probes.linear.layerwise import KINDS, SITES
from layerscope.probes.linear.probing import probe
from layerscope.probes.linear.saved import Probe
from layerscope.results import markup
from layerscope.results.workspace import Result, describe

from .prompt import labels_of

_EXAMPLE = "The film was slow at first, but the ending moved me."


def read_text(view: View, result: Result, place: str) -> None:
    text, model = text_box("Text", "text", _EXAMPLE, area=True), view.model(behind=result)
    labels_of(model, text)
    opened = Probe(model, result, place)
    table = opened.apply(text)
    values, answers = (
        table.get("value", table.get("probability", table["position"] * 0.0)),
        table.get("label"),
    )
    if "probabilities" in table:
        label = choice("Shade by", "shade", ["the top label", *opened.labels], width=240)
        if label in opened.labels:
            values = table["probabilities"].map(lambda row: row[opened.labels.index(label)])
    scale = float(values.abs().max()) if "value" in table else 1.0
    shown = [f"{value:.3g}" for value in values] if answers is None else answers
    words = "".join(
        f'<span class="ls-word">{markup.chip(token, markup.tint(value, scale), f"{value:.3f}")}'
        f"<small>{html.safe(answer)}</small></span>"
        for token, value, answer in zip(table["token"], values, shown, strict=True)
    )
    st.html(f'<div class="ls-read">{words}</div>')
    if not result.manifest["spans"]:
        message("This probe reads whole texts, so each token shows its answer for the text so far.")
    options = {"text": text, "probe": result.name, "layer": place}
    footer(view, table, "reading", describe("apply", model, "", text, options))


def new_probe(view: View) -> None:
    file = uploaded_file("A table of text and label, CoNLL-U, or CoNLL columns", SUFFIXES)
    with st.container(horizontal=True, vertical_alignment="bottom"):
        text = st.text_input("Text column", placeholder="text")
        label = st.text_input("Label column", placeholder="label, or upos")
        kind = st.selectbox("Kind", KINDS)
        site = st.selectbox("Site", SITES, disabled=kind == "sparse")
        layers = st.text_input("Layers", placeholder="all")
        max_tokens = st.number_input("Sample of tokens", 100, value=None, placeholder="all")
        if not st.button("Fit", type="primary"):
            return
    if file is None:
        raise InputError("Upload a file first.")
    name = make_result(
        lambda: probe(
            view.model(),
            view.keep_input(*file),
            text=text or None,
            label=label or None,
            kind=kind,
            site=None if kind == "sparse" else site,
            layers=layers or None,
            max_tokens=max_tokens,
            workspace=view.workspace,
        )
    )
    go(html.address("probes", probe=name))
    st.rerun()
