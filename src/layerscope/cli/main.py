"""The `layerscope` command."""

import logging
import re
import signal
import sys
from contextvars import copy_context

from safetensors import SafetensorError

from layerscope.models.errors import InputError
from layerscope.results.display import visible

# Importing a module adds its commands.
from . import browsing, generating, interventions, probing, reading, studies  # noqa: F401
from .commands import app


class _Notes(logging.Handler):
    """Notes quote users' text, so they are escaped like everything else that is printed."""

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:  # a file that is read twice would warn twice
            if record.getMessage() in self._warned:
                return
            self._warned.add(record.getMessage())
        prefix = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "")
        print(prefix + visible(record.getMessage()), file=sys.stderr, flush=True)


def main() -> None:
    log = logging.getLogger("layerscope")
    log.handlers, log.propagate = [_Notes()], False
    log.setLevel(logging.INFO)
    # A polite kill unwinds like Ctrl-C, which removes drafts and stops the server.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        copy_context().run(app, prog_name="layerscope")  # what a command declares ends with it
    except (InputError, OSError, SafetensorError, MemoryError) as error:
        log.error("%s", str(error) or "Out of memory.")
        sys.exit(2)
    except RuntimeError as error:  # torch has no narrower one for the CPU
        if not re.search("allocate memory|out of memory", str(error)):
            raise
        log.error("Out of memory. Use fewer layers or rows, a smaller batch or a smaller model.")
        sys.exit(2)
