"""The `layerscope` command."""

import logging
import signal
import sys

import typer

from ..lens.display import visible
from ..models.errors import InputError
from . import browsing, generating, interventions, probing, reading, studies

app = typer.Typer(
    help="Record, probe, ablate and browse the inside of a Transformer.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for commands in (
    browsing.app,
    probing.app,
    reading.app,
    interventions.app,
    studies.app,
    generating.app,
):
    app.add_typer(commands)


class _Notes(logging.Handler):
    """Notes quote users' text, so they are escaped like everything else that is printed."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "")
        print(prefix + visible(record.getMessage()), file=sys.stderr, flush=True)


def main() -> None:
    log = logging.getLogger("layerscope")
    log.handlers, log.propagate = [_Notes()], False
    log.setLevel(logging.INFO)
    # A polite kill unwinds like Ctrl-C, which removes drafts and stops the server.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="layerscope")
    except (InputError, OSError) as error:
        log.error("%s", error)
        sys.exit(2)
