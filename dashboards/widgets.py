"""Parts that several pages share. The URL holds each page's state, so any view can be shared."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

import pandas as pd
import streamlit as st

from layerscope.models.errors import InputError, excerpt
from layerscope.results import charts, markup
from layerscope.results.export import FORMATS
from layerscope.results.reproducing import command_for
from layerscope.results.workspace import Result

from .view import View, without_input_folder

NEXT_PAGE = "next-page"

# A plain click on a link is handled without loading the page anew.
_SCRIPT = """
export default function ({ data, parentElement, setTriggerValue }) {
  const root = parentElement.querySelector(".ls-clickable");
  root.innerHTML = data.html;
  for (const link of root.querySelectorAll("a")) {
    link.dataset.href = link.getAttribute("href");
    const url = new URL(link.dataset.href, location.href);
    const here = new URLSearchParams(location.search);
    for (const [key, value] of here) {
      const holds = link.dataset.href.startsWith("?") || key === "model";
      if (holds && !url.searchParams.has(key)) url.searchParams.set(key, value);
    }
    link.href = url;
  }
  root.onclick = (event) => {
    const link = event.target.closest("a");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    setTriggerValue("followed", link.dataset.href);
  };
}
"""
_clickable = st.components.v2.component(
    "clickable", html='<div class="ls-clickable"></div>', js=_SCRIPT, isolate_styles=False
)


def go(address: str) -> None:
    page, _, query = address.partition("?")
    parameters = dict(parse_qsl(query, keep_blank_values=True))
    if page:
        st.session_state[NEXT_PAGE] = page, parameters
    else:
        st.query_params.update(parameters)


def clickable(content: str, key: str) -> None:
    """HTML from the `html` module, whose links work."""
    key = f"clickable-{key}"
    _clickable(
        data={"html": content},
        key=key,
        on_followed_change=lambda: go(st.session_state[key].get("followed") or "?"),
    )


def _in_url(widget: Callable[..., Any], label: str, key: str, value: object, **options: Any) -> Any:
    def store() -> None:
        st.query_params[key] = st.session_state[state]

    state = f"url-{key}"
    st.session_state[state] = value
    return widget(label, key=state, on_change=store, **options)


def text_box(label: str, key: str, default: str = "", area: bool = False, **options: Any) -> str:
    widget = partial(st.text_area, height=68) if area else st.text_input
    return str(_in_url(widget, label, key, st.query_params.get(key, default), **options))


def choice(
    label: str,
    key: str,
    choices: Sequence[str],
    default: str = "",
    tabs: bool = False,
    **options: Any,
) -> str:
    """A drop-down, or else a row of tabs, whose choices must then be our own words."""
    chosen = st.query_params.get(key, default)
    widget: Callable[..., Any] = st.selectbox
    if tabs:
        widget = partial(st.segmented_control, required=True, label_visibility="collapsed")
    value = chosen if chosen in choices else choices[0]
    return str(_in_url(widget, label, key, value, options=choices, **options))


def number_in(text: str, what: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{what} should be a number, not {excerpt(text)}.") from None


def pick(
    view: View, label: str, kinds: Sequence[str], command: str, default: str = ""
) -> Result | None:
    """Let the user choose a result, by default the newest, or say which command makes one."""
    found = {result.name: result for result in view.of_kind(*kinds)}
    if not found:
        st.info("There is nothing stored here yet. Run this, and reload the page:")
        st.code(view.command(command), language="bash", wrap_lines=True)
        return None
    with st.sidebar:
        return found[choice(label, label.lower(), list(found), default)]


def message(content: str, kind: str = "note") -> None:
    """Streamlit's own messages read their text as Markdown."""
    st.html(f'<div class="ls-{kind}">{markup.text(content)}</div>')


def heading(title: str) -> None:
    st.subheader(title, anchor=False)


@contextmanager
def section() -> Iterator[None]:
    """Bad input ends only this part of the page."""
    try:
        yield
    except (InputError, OSError) as error:
        message(without_input_folder(str(error)), kind="error")


def data_name(result: Result) -> str:
    return Path(result.manifest["data"]).name


def chart(figure: charts.Chart, key: str) -> dict[str, Any]:
    """Draw a chart, and give the fields of the point that was clicked."""
    event = st.altair_chart(figure, key=key, on_select="rerun", width="stretch")
    return dict(next(iter(event["selection"].get(charts.PICK) or []), {}))


def footer(
    view: View,
    table: pd.DataFrame,
    name: str,
    manifest: Mapping[Any, Any] | None = None,
) -> None:
    """A table's downloads, and the command that makes it."""
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        with st.popover("Download", type="tertiary", key=f"downloads-{name}"):
            for suffix, encode in FORMATS.items():
                file = name + suffix
                st.download_button(
                    suffix[1:].upper(), partial(encode, table), file, key=file, on_click="ignore"
                )
        message(command_for(manifest or table.attrs, view.workspace), "command")
