"""The neuron browser: what a neuron reads, what it writes, and what changing it does."""

import math
import random
import re
from collections import Counter
from typing import Any

import pandas as pd
import streamlit as st

from layerscope.dashboards import html
from layerscope.dashboards.view import View, opened_index
from layerscope.dashboards.widgets import (
    choice,
    clickable,
    data_name,
    footer,
    go,
    message,
    number_in,
    pick,
    section,
    text_box,
)
from layerscope.lens.index.reading import in_serving_order
from layerscope.lens.index.searching import Finder
from layerscope.models.errors import InputError
from layerscope.results import markup
from layerscope.results.notes import keep_note, read_notes
from layerscope.results.workspace import Result

_KINDS = {"Top": "top", "Across the range": "sample", "Lowest": "negative"}
_TRY = "Your text"
_ORDERS = {
    "number": "",
    "maximum": "maximum",
    "firing rate": "firing_rate",
    "agreement": "agreement",
}
_FIRST_SHOWN = {"openai-community/gpt2": "L10N2601"}  # it promotes drinks
_MATCHES_SHOWN = 50


def show(view: View) -> None:
    result = pick(view, "Index", ["index"], "index CORPUS", _serving_index(view))
    if result is None:
        return
    if not view.is_current(result):
        raise InputError(f"{result.name} is of weights that have changed since. Index them again.")
    finder, neurons = opened_index(result)
    notes = read_notes(view.identity, view.workspace)
    with st.sidebar:
        listed = _filtered(neurons, finder.index.layers)
    first = _FIRST_SHOWN.get(view.identity.origin.name, "")
    is_default = first in listed.index and "sort" not in st.query_params
    first = first if is_default else (listed if len(listed) else neurons).index[0]
    with st.container(horizontal=True, vertical_alignment="bottom"):
        typed = text_box("Neuron", "id", first, width=130)
        at = int(listed.index.get_indexer(pd.Index([typed.strip().upper()]))[0])
        steps = {"Previous": max(at, 0) - 1, "Next": at + 1, "Random": random.getrandbits(32)}
        for label, step in steps.items():
            target = html.address(id=listed.index[step % len(listed)]) if len(listed) else "?"
            st.button(label, on_click=go, args=(target,), disabled=listed.empty)
        query = text_box(
            "Search tokens and notes", "query", placeholder="a word, such as coffee", type="search"
        )
    if query:
        with section():
            _matches(view, finder, query, listed, notes)
    name = str(finder.index.find(typed))
    _neuron(view, result, finder, name, neurons.loc[name].to_dict(), notes.get(name, ""))
    with st.expander("The neurons that pass the filters", key="listing", on_change="rerun") as box:
        if box.open:
            clickable(html.frame(listed.head(_MATCHES_SHOWN)), "listed")
            footer(view, listed, "neurons", result.manifest)


def _serving_index(view: View) -> str:
    """The name of the newest index that holds the neuron or the layer in the address."""
    asked = re.match(
        r"L?(\d{1,4})",
        (st.query_params.get("id") or st.query_params.get("layer", "")).strip().upper(),
    )
    indexes = in_serving_order(view.of_kind("index", of_model=True))
    holding = [r for r in indexes if asked and int(asked[1]) in r.manifest["options"]["layers"]]
    return next((result.name for result in (*holding, *indexes)), "")


def _filtered(neurons: pd.DataFrame, layers: list[int]) -> pd.DataFrame:
    layer = choice("Layer", "layer", ["all", *map(str, layers)])
    order = _ORDERS[choice("Sort by", "sort", list(_ORDERS))]
    kept = neurons if layer == "all" else neurons[neurons["layer"] == int(layer)]
    for label, column in list(_ORDERS.items())[1:]:
        bounds = text_box(label.capitalize(), column, placeholder="such as 0.1 to 0.5")
        with section():
            low, _, high = (part.strip() for part in bounds.partition("to"))
            if low:
                kept = kept[kept[column] >= number_in(low, "A bound")]
            if high:
                kept = kept[kept[column] <= number_in(high, "A bound")]
    message(f"Previous, Next and search cover {len(kept):,} neurons.")
    return kept.sort_values(order, ascending=False, kind="stable") if order else kept


def _matches(
    view: View, finder: Finder, query: str, listed: pd.DataFrame, notes: dict[str, str]
) -> None:
    found = finder.search(query)
    found = found[listed.index.get_indexer(pd.Index(found["component"])) >= 0]
    parts = {}
    for relation, rows in found.groupby("relation", sort=False):
        columns = (
            ["examples", "activation"] if str(relation).startswith("fires") else ["rank", "logit"]
        )
        parts[f"{str(relation).capitalize()} it: {len(rows)}"] = rows[
            ["component", "token", *columns]
        ]
    noted = [(name, note) for name, note in notes.items() if query.casefold() in note.casefold()]
    if noted:
        parts[f"Notes: {len(noted)}"] = pd.DataFrame(noted, columns=["component", "note"])
    with st.container(border=True):
        if not parts:
            message(f"No top example, value or note matches {query!r}.")
            return
        blocks = []
        for title, rows in parts.items():
            # These links keep the search open.
            links = [
                html.link(name, html.address(id=name))
                for name in rows["component"][:_MATCHES_SHOWN]
            ]
            shown = rows.head(_MATCHES_SHOWN).assign(
                component=pd.Series(links, rows.index[:_MATCHES_SHOWN], object)
            )
            table = html.frame(shown.rename(columns={"component": "neuron"}), ["token"])
            blocks.append(f'<div><b>{title}</b><div class="ls-matches">{table}</div></div>')
        clickable(f'<div class="ls-columns">{"".join(blocks)}</div>', "matches")
        footer(view, found, "search", finder.index.describe("search", "", {"query": query}))


def _neuron(
    view: View, result: Result, finder: Finder, name: str, statistics: dict[Any, Any], note: str
) -> None:
    index, values = finder.index, finder.index.value_tokens(name)
    scale = max(statistics["maximum"], -statistics["minimum"])
    message(
        f"{name} is above zero on {statistics['firing_rate']:.1%} of the "
        f"{result.manifest['tokens']:,} tokens in {data_name(result)}, and ranges from "
        f"{statistics['minimum']:.2f} to {statistics['maximum']:.2f}. Its value's top token "
        f"follows {statistics['agreement']:.0%} of its triggers."
    )
    reads, writes = st.columns([5, 2], gap="large")
    with reads:
        tab = choice("Examples", "examples", [*_KINDS, _TRY], tabs=True)
        examples = index.examples(name, _KINDS.get(tab, "top"))
        if tab == _TRY:
            from .neuron_trial import try_neuron

            with section():
                try_neuron(view, result, name, scale, next(iter(examples["context"]), "")[-400:])
        else:
            st.html(examples_table(examples, values, scale))
            message("✓ marks a next token that is among the 20 that this activation promotes.")
            footer(view, examples, name, index.describe("neuron", name, {"examples": _KINDS[tab]}))
    with writes:
        is_firing = examples["activation"] * (-1 if tab == "Lowest" else 1) > 0
        triggers = Counter(examples["token"][is_firing]).most_common(12)
        parts = {
            "Trigger tokens": "".join(
                f"{markup.chip(token)}<small>{n}</small> " for token, n in triggers
            ),
            "Promotes": markup.chips(
                values["promoted"].tolist(), values["promoted_logit"].tolist()
            ),
            "Suppresses": markup.chips(
                values["suppressed"][:10].tolist(), values["suppressed_logit"][:10].tolist()
            ),
            "Activations, log scale": _histogram(index.histogram(name)),
            "Most like it": html.frame(
                finder.similar(name, 5)
                .rename(columns={"same_triggers": "triggers", "same_promoted": "promoted"})
                .drop(columns="similarity")
            ),
        }
        clickable("".join(f"<h3>{title}</h3>{part}" for title, part in parts.items()), "about")
        footer(view, values, f"{name}-value", index.describe("neuron", name, {}))
        _note(view, name, note)


def examples_table(examples: pd.DataFrame, values: pd.DataFrame, scale: float) -> str:
    rows = []
    for row in examples.to_dict("records"):
        written = values["promoted" if row["activation"] > 0 else "suppressed"].tolist()
        following = markup.chip(row["next_token"]) if row["next_token"] else ""
        if row["next_token"] in written:
            rank = 1 + written.index(row["next_token"])
            following = (
                markup.chip(row["next_token"], markup.tint(1, 2), f"The value's token {rank}") + "✓"
            )
        context = markup.strip(
            row["strip_tokens"], row["strip_activations"], scale, row["strip_position"]
        )
        rows.append((f"{row['activation']:.2f}", html.Html(context), html.Html(following)))
    return html.table(["Activation", "Context", "Next token"], rows)


def _histogram(bins: pd.DataFrame) -> str:
    filled = bins.index[bins["share"] > 0]
    if filled.empty:
        return ""
    shown = bins.loc[filled[0] : filled[-1]]
    bars = "".join(
        f'<span style="{markup.tint(1 if low >= 0 else -1, 1)};'
        f'height:{max(0, 100 + 20 * math.log10(share or 1e-9)):.0f}%" '
        f'title="{low:.3g} to {high:.3g}: {share:.2%}"></span>'
        for low, high, share in shown.itertuples(index=False)
    )
    ends = f"<span>{shown['low'].iloc[0]:.2g}</span><span>{shown['high'].iloc[-1]:.2g}</span>"
    return f'<div class="ls-bars">{bars}</div><div class="ls-ends">{ends}</div>'


def _note(view: View, name: str, note: str) -> None:
    key = f"note {view.identity.fingerprint} {name}"

    def keep() -> None:
        """Runs when the box loses focus, so leaving the neuron loses no note."""
        with section():
            keep_note(view.identity, name, st.session_state[key], view.workspace)
            st.toast(f"The note on {name} is saved.")

    st.text_area("Your note", note, key=key, on_change=keep, height=90)
