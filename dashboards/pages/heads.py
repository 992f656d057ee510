"""The heads page: which heads attend in known ways, and what one head does on the user's text."""

import pandas as pd
import streamlit as st

from layerscope.dashboards import html
from layerscope.dashboards.comparison import predictions
from layerscope.dashboards.view import View
from layerscope.dashboards.widgets import (
    choice,
    clickable,
    footer,
    heading,
    message,
    section,
    text_box,
)
from layerscope.data.spacing import spaced
from layerscope.lens.causal.ablation import ablate
from layerscope.lens.inspection.attribution import attribute
from layerscope.lens.inspection.head_scores import heads
from layerscope.lens.inspection.patterns import attention
from layerscope.models.errors import InputError
from layerscope.results import markup

from .prompt import EXAMPLE, labels_of

_SCORES = {
    "induction": "the token after an earlier copy of this one",
    "previous": "the token before",
    "duplicate": "an earlier copy of this token",
    "sink": "the first position",
}


def show(view: View) -> None:
    left, right = st.columns([5, 6], gap="large")
    with right:
        name = text_box("Head", "id", "L0H0", width=130).strip().upper()
        text = text_box("Text", "text", EXAMPLE, area=True)
    with left, section():
        _scores(view, name)
    with right, section():
        _pattern(view, name, text)
        with left, section():
            _effects(view, name, text)


def _scores(view: View, chosen: str) -> None:
    score = choice("Score", "score", list(_SCORES), tabs=True)
    stored = view.of_kind("heads", of_model=True)
    table = stored[0].table() if stored else heads(view.model(), workspace=view.workspace)
    cells = {
        name: html.Cell(value, f"{name}: {value:.2f}", "", html.address(id=name), name == chosen)
        for name, value in table[["component", score]].to_numpy()
    }
    what = f"is the attention to {_SCORES[score]}, in random tokens said twice."
    clickable(html.head_grid(cells, 1.0) + html.legend(0, 1, what), "scores")
    footer(view, table, "heads")


def _pattern(view: View, name: str, text: str) -> None:
    labels = list(map(markup.spaces_shown, labels_of(view.model(), text)))
    table = attention(view.model(), text, head=name)
    cells = {
        (int(query), int(key)): html.Cell(
            weight, f"{labels[int(query)]} → {labels[int(key)]}: {weight:.2f}"
        )
        for query, key, weight in table[["position", "key", "weight"]].to_numpy()
    }
    st.html(f'<div class="ls-pattern">{html.grid(labels, labels, cells, 1.0, upright=True)}</div>')
    message("Each row is a token, and shows how it spreads its attention over those before it.")
    footer(view, table, "pattern")


def _effects(view: View, name: str, text: str) -> None:
    heading("Its effect on this text")
    model = view.model()
    with st.container(horizontal=True):
        answer = text_box("Answer", "answer", placeholder="the model's own")
        foil = text_box("Foil", "foil", placeholder="none")
    scored = answer
    if not answer:
        scored, token = predictions(model, text, -1, [])[["token", "id"]].iloc[0]
        if model.tokenizer.encode([text + scored])[0][-1] != token:
            raise InputError(
                f"The model's own next token, {scored!r}, is no whole text. Type an answer."
            )
    # The model's own token is exact, and so must be a foil beside it.
    foil = foil if answer else spaced(text, foil.rstrip())
    task = pd.DataFrame({"prompt": [text], "answer": [scored], "foil": [foil]})
    file = view.keep_input("task.jsonl", task.to_json(orient="records", lines=True).encode())
    ablated = ablate(model, name, file, exact_answers=not answer)
    row = ablated.iloc[0]
    with_mean = f" Its mean changes it by {row['mean_effect']:+.3f}." if "confirmed" in row else ""
    message(
        f"Ablating {name} changes the {row['metric']} of {scored!r} "
        f"by {row['effect']:+.3f}, from {row['baseline']:.3f}.{with_mean}",
        "text",
    )
    footer(view, ablated, "ablation")
    parts = attribute(model, "heads", file, exact_answers=not answer)
    row = parts[parts["component"] == name].iloc[0]
    message(
        f"Directly, it adds {row['effect']:+.3f} to a lead of {row['total']:.3f} over "
        f"{'the foil' if foil else 'the average token'}.",
        "text",
    )
    footer(view, parts, "attribution")
