"""Revisions, gated repositories and failures, against a stand-in for the hub on loopback."""

import gzip
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pandas as pd
import pytest

import layerscope as ls
from tiny import save_checkpoint

COMMITS = {"main": "a" * 40, "step1000": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = urlparse(self.path).path.strip("/").split("/")
        if self.server.fault in (429, 503):
            return self.reply(self.server.fault, b"", {"Retry-After": 0})
        revision = (
            parts[5] if parts[:2] == ["api", "models"] else parts[3] if len(parts) > 4 else ""
        )
        commit = COMMITS.get(revision, revision)
        if commit not in COMMITS.values():
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = sorted((self.server.folder / commit).iterdir())
        if parts[0] == "api" and parts[4] == "tree":
            listed = [
                {
                    "type": "file",
                    "path": file.name,
                    "size": file.stat().st_size,
                    "oid": digest(file),
                }
                for file in files
            ]
            return self.reply(200, json.dumps(listed).encode())
        if parts[0] == "api":
            siblings = [{"rfilename": file.name} for file in files]
            return self.reply(
                200, json.dumps({"id": "lab/tiny", "sha": commit, "siblings": siblings}).encode()
            )
        if self.headers.get("Authorization") != "Bearer made-up":
            return self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        file = self.server.folder / commit / parts[4]
        return self.reply(200, file.read_bytes(), {"X-Repo-Commit": commit, "ETag": digest(file)})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            is_dropped = self.path.endswith(str(getattr(self.server, "fault", None)))
            self.wfile.write(body[: len(body) // 2] if is_dropped else body)

    def log_message(self, *_):
        pass


def digest(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


@pytest.fixture
def hub(tmp_path):
    for seed, commit in enumerate(COMMITS.values()):
        save_checkpoint("gpt_neox", tmp_path / commit, seed)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.fault = tmp_path, None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()


def python_beside(hub, *arguments, **variables):
    """The hub's client reads its address once, so each run needs a process of its own."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(hub.folder / "cache"),
    }
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment | variables, capture_output=True, text=True)


def test_a_gated_revision_loads_with_the_usual_token(hub, tmp_path):
    lens = partial(python_beside, hub, "-m", "layerscope", "lens", "Hi", "--model", "lab/tiny")
    refused = lens()
    assert refused.returncode == 2 and "is gated" in refused.stderr
    absent = lens("--revision", "step7", HF_TOKEN="made-up")
    assert absent.returncode == 2 and "no revision 'step7'" in absent.stderr
    assert lens("--revision", "step1000", HF_TOKEN="made-up").returncode == 0
    manifest = ls.Workspace().results()[0].manifest
    assert manifest["model"] == "lab/tiny@step1000"
    assert manifest["fingerprint"] == ls.load(tmp_path / COMMITS["step1000"]).fingerprint()


FETCH = """
import time
from layerscope.models.checkpoints.files import CheckpointFiles
from layerscope.models.errors import InputError

time.sleep = lambda _: None  # the client pauses between its tries
try:
    files = CheckpointFiles("lab/tiny")
    files.weights()
    print(*sorted(file.name for file in files.folder.iterdir()))
except InputError as error:
    print(error)
"""


def fetch(hub, fault=None):
    hub.fault = fault
    done = python_beside(hub, "-c", FETCH, HF_TOKEN="made-up")
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_failure_is_named_and_the_next_try_completes_the_cache(hub):
    assert "too many requests" in fetch(hub, 429)
    assert "unavailable (503)" in fetch(hub, 503)
    assert "download of lab/tiny failed" in fetch(hub, "tokenizer.json")
    assert "download of lab/tiny failed" in fetch(hub, "model.safetensors")
    whole = sorted(file.name for file in (hub.folder / COMMITS["main"]).iterdir())
    assert fetch(hub).split() == whole
    assert fetch(hub, 503).split() == whole  # with no request

    for name in ("tokenizer.json", "generation_config.json"):
        next(hub.folder.glob(f"cache/**/snapshots/*/{name}")).unlink()
    assert "The cache lacks tokenizer.json" in fetch(hub, 503)
    assert fetch(hub).split() == whole


def test_a_corpus_streams_from_the_hub(tmp_path):
    files = {
        "README.md": b"A card",
        "data/a.txt.gz": gzip.compress(b"one\n\ntwo"),
        "data/b.parquet": pd.DataFrame({"text": ["three"]}).to_parquet(),
    }

    def entry(name):
        return {"type": "file", "path": name, "size": len(files[name]), "oid": "0"}

    class DataSets(Hub):
        def do_GET(self):
            path = unquote(urlparse(self.path).path)
            if "/resolve/main/" in path:
                content = files[path.partition("/resolve/main/")[2]]
                first, last = re.findall(r"\d+", self.headers.get("Range", f"0-{len(content)}"))
                return self.reply(206, content[int(first) : int(last) + 1])
            listed = {"id": "lab/texts"}
            if "/tree/main" in path:
                under = path.partition("/tree/main")[2].strip("/")
                listed = [entry(name) for name in files if name.startswith(under)]
                listed += [] if under else [{"type": "directory", "path": "data", "oid": "0"}]
            return self.reply(200, json.dumps(listed).encode())

    server = ThreadingHTTPServer(("127.0.0.1", 0), DataSets)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    script = (
        "from layerscope.data.corpus import CorpusReader\n"
        "for end in ('', '/data/*.gz', '/data/b.parquet', '/data/c.txt'):\n"
        "    print(*CorpusReader('hf://datasets/lab/texts' + end).texts())"
    )
    hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | hub, capture_output=True, text=True
    )
    server.shutdown()
    assert done.stdout.splitlines() == ["one two three", "one two", "three"], done.stderr
    assert "c.txt does not exist" in done.stderr
