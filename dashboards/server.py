"""Starting Streamlit so that it serves this machine only and reports to no one."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from layerscope.defaults import DEFAULT_PORT, DEFAULT_WORKSPACE
from layerscope.models.errors import InputError, check_range
from layerscope.results.display import NEGATIVE

_HOST = "127.0.0.1"
# Flags outrank Streamlit's config files and environment variables.
_SETTINGS = [
    f"--server.address={_HOST}",
    f"--server.allowedHosts={_HOST}",
    "--server.allowedHosts=localhost",
    "--server.enableCORS=true",
    "--server.enableXsrfProtection=true",
    "--server.baseUrlPath=",
    "--server.showEmailPrompt=false",
    "--server.fileWatcherType=none",
    "--runner.magicEnabled=false",
    "--runner.postScriptGC=false",  # with torch loaded, a collection delays every click
    "--browser.gatherUsageStats=false",
    f"--browser.serverAddress={_HOST}",
    f"--theme.light.primaryColor={NEGATIVE}",
    f"--theme.dark.primaryColor={NEGATIVE}",
    "--client.showErrorDetails=none",
    "--client.toolbarMode=viewer",
    "--logger.hideWelcomeMessage=true",
    "--logger.level=warning",
    "--global.developmentMode=false",
]


def dashboard(
    workspace: str | os.PathLike[str] = DEFAULT_WORKSPACE,
    *,
    port: int | None = None,
    model: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
) -> None:
    """Serve a workspace until interrupted. The results of `model` open first.

    A model is loaded, onto `device`, only when a page first needs it.
    """
    folder, port = Path(workspace).expanduser().resolve(), free_port(port)
    if folder.is_file():
        raise InputError(f"The workspace {folder} is a file, not a folder.")
    # -P keeps the working folder, which may hold a `streamlit.py`, off the import path. The
    # script has a folder to itself because Streamlit puts that folder there.
    script = Path(__file__).with_name("app") / "layerscope_app.py"
    command = [sys.executable, "-P", "-m", "streamlit", "run", str(script), *_SETTINGS]
    command += [f"--server.port={port}", "--", str(folder), model or "", device or "", dtype or ""]
    with subprocess.Popen(command, stdout=sys.__stderr__) as server:
        try:
            while server.poll() is None and not _is_listening(port):
                time.sleep(0.05)
            if server.poll() is None:
                print(f"The dashboard is at http://{_HOST}:{port} (Ctrl-C stops it)", flush=True)
            if server.wait():
                raise InputError(f"The dashboard stopped with status {server.returncode}.")
        finally:
            server.terminate()


def free_port(port: int | None) -> int:
    if port is not None:
        check_range("The port", port, 1, 65535)
    for candidate in [port] if port else range(DEFAULT_PORT, DEFAULT_PORT + 100):
        try:
            socket.create_server((_HOST, candidate)).close()
            return candidate
        except OSError as error:
            problem = os.strerror(error.errno or 0)
    raise InputError(f"Port {candidate} cannot be used: {problem}. Choose another with --port.")


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0
