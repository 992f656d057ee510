"""The prompt page: one sentence on its way through the model."""

import pandas as pd
import streamlit as st

from layerscope.dashboards import html
from layerscope.dashboards.comparison import compare, predictions, probability_bars
from layerscope.dashboards.view import View
from layerscope.dashboards.widgets import clickable, footer, heading, message, section, text_box
from layerscope.lens.edits import zero
from layerscope.lens.inspection.logit_lens import logit_lens
from layerscope.lens.inspection.patterns import attention
from layerscope.lens.inspection.sub_updates import sub_updates
from layerscope.lens.selecting import find_components
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError
from layerscope.results import markup

EXAMPLE = "When John and Mary went to the shops, John gave the bag to"
MAX_TOKENS = 256
_MEMORIES_SHOWN = 2  # in each layer
_MAX_SWITCHED_OFF = 200


def labels_of(model: Decoder, text: str) -> list[str]:
    (ids,) = model.tokenizer.encode([text])
    if len(ids) > MAX_TOKENS:
        raise InputError(f"A page shows up to {MAX_TOKENS} tokens, and this text has {len(ids):,}.")
    return model.tokenizer.vocabulary.labels(ids)


def show(view: View) -> None:
    text = text_box("Prompt", "text", EXAMPLE, area=True)
    typed = text_box("Switch off", "off", placeholder="heads or neurons, such as L9H9 L8N2049")
    model = view.model()
    off = find_components(model.config, [typed]).names() if typed.strip() else []
    if len(off) > _MAX_SWITCHED_OFF:
        raise InputError(f"Switch off up to {_MAX_SWITCHED_OFF} components here, not {len(off):,}.")
    edits, labels = [zero(name) for name in off], labels_of(model, text)
    asked = st.query_params.get("position", "")
    # A position that was clicked belongs to the text that it was clicked in.
    is_own = st.query_params.get("of") == str(len(text)) and asked in map(str, range(len(labels)))
    position = int(asked) if is_own else len(labels) - 1

    def at(number: int) -> str:
        return html.address(position=number, of=len(text))

    lens = logit_lens(model, text, position=None, edits=edits)
    tokens = (
        html.link(
            html.Html(markup.chip(label, markup.tint(1, 1.5) * (n == position))),
            at(n),
            f"position {n}",
        )
        for n, label in enumerate(labels)
    )
    clickable(f'<div class="ls-tokens">{"".join(tokens)}</div>', "tokens")
    compared = st.container()

    heading("The prediction after each layer")
    cells = {
        (layer, n): html.Cell(
            p,
            f"{token!r}: {p:.1%}",
            markup.spaces_shown(token),
            at(n),
            n == position and layer == model.config.n_layers - 1,
        )
        for layer, n, token, p in lens[["layer", "position", "token", "probability"]].to_numpy()
    }
    layers = [f"L{layer}" for layer in range(model.config.n_layers)]
    clickable(html.grid(layers, list(map(markup.spaces_shown, labels)), cells, 1.0), "lens")
    footer(view, lens, "lens")

    left, right = st.columns([1, 2], gap="large")
    with left:
        heading("What follows the chosen token")
        following = predictions(model, text, position, edits)
        st.html(probability_bars(following, "next"))
        footer(view, following, "next-token")
    with right:
        heading("The memories that fire on it")
        memories = sub_updates(model, text, position=position, top=_MEMORIES_SHOWN, edits=edits)
        shown = memories[["component", "coefficient", "dominance", "promotes"]][::-1]
        clickable(f'<div class="ls-tall">{html.frame(shown, ["promotes"])}</div>', "memories")
        footer(view, memories, "memories")

    heading("Where each head looks from it")
    looks = attention(model, text, position=position, edits=edits)
    clickable(_looks(looks, text), "heads")
    message("The token with the most weight, past the first position. Click a head to open it.")
    footer(view, looks, "attention")
    if off:
        with compared, section():
            compare(view, model, text, edits, position)


def _looks(looks: pd.DataFrame, text: str) -> str:
    """Most heads rest on the first position, which says little."""
    looks = looks[looks["key"] >= min(1, looks["key"].max())]
    best = looks.loc[looks.groupby("component")["weight"].idxmax()]
    cells = {
        name: html.Cell(
            weight,
            f"{name}: {weight:.0%} on {token!r}",
            markup.spaces_shown(token),
            html.address("heads", id=name, text=text),
        )
        for name, token, weight in best[["component", "key_token", "weight"]].to_numpy()
    }
    return html.head_grid(cells, 1.0)
