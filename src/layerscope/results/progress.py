"""Progress on long work: a bar in a terminal or notebook, and otherwise a log line at times."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

log = logging.getLogger(__name__)

_QUIET_SECONDS = 0.5  # work that ends sooner shows nothing
_SECONDS_BETWEEN_LINES = 5
_is_reporting = ContextVar("is_reporting", default=False)


Listener = Callable[[str, float], object]
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def reporting_to(listener: Listener) -> Iterator[None]:
    """Pass the description of this thread's work, and the share done, to a function instead."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def progress(
    description: str, total: float, covers_inner: bool = True
) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the amount of work done since its last call.

    A generator must not cover inner work: that would be whatever its caller does meanwhile.
    """
    if _is_reporting.get():  # the outer task's bar covers this one
        yield lambda _: None
        return
    # Imported here to spare a first `ls.run` the time.
    from rich.console import Console
    from rich.progress import (
        BarColumn,
        Progress,
        TaskProgressColumn,
        TextColumn,
        TimeRemainingColumn,
    )

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    bar = Progress(
        *columns, TimeRemainingColumn(), console=console, transient=True, redirect_stdout=False
    )
    task = bar.add_task(description, total=total)
    started = reported = time.monotonic()

    def advance(amount: float) -> None:
        nonlocal reported
        bar.advance(task, amount)
        now, done = time.monotonic(), bar.tasks[0].percentage / 100
        if listener := _listener.get():
            listener(description, done)
        elif console.is_terminal or console.is_jupyter:
            if now - started > _QUIET_SECONDS:
                bar.start()
        elif now - reported > _SECONDS_BETWEEN_LINES and 0 < done < 1:
            reported, left = now, (now - started) * (1 - done) / done
            log.info("%s: %.0f%%, about %.0f s left", description, 100 * done, left)

    _is_reporting.set(covers_inner)
    try:
        yield advance
    finally:
        _is_reporting.set(False)
        if bar.live.is_started:
            bar.stop()
