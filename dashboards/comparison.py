"""Predictions and generated text, with and without edits, side by side."""

import pandas as pd
import streamlit as st

from layerscope.lens.edits import Edit
from layerscope.lens.generating import generate
from layerscope.lens.inspection.logit_lens import logit_lens
from layerscope.models.decoder import Decoder
from layerscope.results import markup

from . import html
from .view import View
from .widgets import footer

_TOKENS_SHOWN, _TOKENS_GENERATED = 8, 20


def predictions(model: Decoder, prompt: str, position: int, edits: list[Edit]) -> pd.DataFrame:
    last = model.config.n_layers - 1
    return logit_lens(
        model, prompt, position=position, top_k=_TOKENS_SHOWN, layers=last, edits=edits
    )


def probability_bars(table: pd.DataFrame, name: str) -> str:
    def bar(probability: float) -> html.Html:
        style = f"{markup.tint(1, 1.5)};width:{100 * probability:.0f}%;min-width:2px;height:1em"
        return html.Html(f'<div style="width:7em"><div style="{style}"></div></div>')

    rows = [
        (html.Html(markup.chip(token)), f"{probability:.1%}", bar(probability))
        for token, probability in table[["token", "probability"]].to_numpy()
    ]
    return f'<div class="ls-{name}">{html.table(["Next token", "", ""], rows)}</div>'


def compare(
    view: View,
    model: Decoder,
    prompt: str,
    edits: list[Edit],
    position: int = -1,
) -> None:
    sides = dict(zip(("unedited", "edited"), st.columns(2, gap="large"), strict=True))
    for name, side in sides.items():
        table = predictions(model, prompt, position, edits if name == "edited" else [])
        side.html(f"<b>{name.capitalize()}</b>{probability_bars(table, name)}")
    room = model.config.context - len(model.tokenizer.encode([prompt])[0]) + 1
    texts = generate(model, prompt, max_new_tokens=min(_TOKENS_GENERATED, room), edits=edits)
    for side, column in zip(sides.values(), ("unedited", "text"), strict=True):
        start, rest = markup.text(prompt[-80:]), markup.text(texts[column][0])
        side.html(f'<div class="ls-text"><span class="ls-note">{start}</span><b>{rest}</b></div>')
    footer(view, texts, "generated")
