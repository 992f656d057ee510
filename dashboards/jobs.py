"""Work that a page starts: its upload, its progress, and the remarks that it logs."""

import logging
import sys
import threading
from collections.abc import Callable, Sequence
from logging.handlers import BufferingHandler
from pathlib import Path

import pandas as pd
import streamlit as st

from layerscope.data.tables import TABLE_SUFFIXES
from layerscope.results.progress import reporting_to
from layerscope.results.workspace import Result

from .view import without_input_folder
from .widgets import message


def uploaded_file(label: str, suffixes: Sequence[str]) -> tuple[str, bytes] | None:
    file = st.file_uploader(label, [*TABLE_SUFFIXES, *suffixes, ".txt"])
    return (file.name, file.getvalue()) if file else None


def make_result(work: Callable[[], pd.DataFrame]) -> str:
    """Do work that saves a result, and give its name. `show_remarks` has what it logged."""
    log, thread, bar = logging.getLogger("layerscope"), threading.get_ident(), st.empty()
    collector = BufferingHandler(sys.maxsize)
    collector.addFilter(lambda record: record.thread == thread)  # other browsers work too
    collector.addFilter(lambda record: record.name != Result.__module__)  # where it was saved
    log.setLevel(logging.INFO)
    log.addHandler(collector)
    try:
        bar.progress(0.0, "Starting")
        with reporting_to(lambda text, done: bar.progress(min(done, 1.0), text)):
            name = Path(work().attrs["folder"]).name
    finally:
        log.removeHandler(collector)
        bar.empty()
    remarks = ((each.levelno, each.getMessage()) for each in collector.buffer)
    st.session_state[f"remarks-{name}"] = list(dict.fromkeys(remarks))
    return name


def show_remarks(result: Result) -> None:
    for level, text in st.session_state.get(f"remarks-{result.name}", ()):
        message(without_input_folder(text), "error" if level >= logging.WARNING else "note")
