"""Parts that several pages share."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import streamlit as st

from ..lens.export import as_csv
from ..lens.workspace import Result
from . import markup


@dataclass(frozen=True)
class View:
    """The chosen model's results, newest first."""

    results: list[Result]

    def pick(self, label: str, kinds: tuple[str, ...], command: str) -> Result | None:
        """Let the user choose a result, or say which command makes one."""
        found = {r.name: r for r in self.results if r.manifest["kind"] in kinds}
        if not found:
            st.info("There is nothing to show here yet. Run this, and reload the page:")
            st.code(command, language="bash")
            return None
        name = st.sidebar.selectbox(label, list(found), key=label.lower(), bind="query-params")
        return found[name]


def message(content: str, kind: str = "note") -> None:
    """Streamlit's own messages read their text as Markdown."""
    st.html(f'<div class="ls-{kind}">{markup.text(content)}</div>')


def data_name(result: Result) -> str:
    return Path(result.manifest["data"]).name


def table_with_download(table: pd.DataFrame, name: str) -> None:
    st.dataframe(table.drop(columns=["per_prompt", "curve"], errors="ignore"), hide_index=True)
    download(table, name)


def download(table: pd.DataFrame, name: str) -> None:
    st.download_button(
        "Download CSV", lambda: as_csv(table), f"{name}.csv", "text/csv", key=f"download-{name}"
    )
