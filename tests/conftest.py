import gc
import logging
import os
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
from hypothesis import settings

import layerscope as ls
import shape_checks
from tiny import DEVICE, FAMILIES, save_checkpoint

# `layerscope` imports lazily, so this comes soon enough.
shape_checks.install(
    [f"layerscope.{name}" for name in "models results data lens training probes".split()]
)
settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")
os.environ["TOKENIZERS_PARALLELISM"] = "false"
if "PYTEST_XDIST_WORKER" in os.environ:  # threads that outnumber the cores wait on each other
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def pytest_addoption(parser):
    parser.addoption("--device", help="Fail unless the tests run here, on the best device present.")


def pytest_configure(config):
    if config.getoption("device") not in (None, DEVICE.type):
        raise pytest.UsageError(f"The best device is {DEVICE}. CUDA_VISIBLE_DEVICES= hides GPUs.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "gpt2" in item.fixturenames:
            item.add_marker("hub")


def pytest_collection_finish():
    gc.freeze()  # or each collection would walk through all that the libraries have made


@pytest.fixture(scope="session")
def gpt2():
    return ls.load("openai-community/gpt2")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A random three-layer GPT-2, saved by `transformers`, with a byte-level tokenizer."""
    folder = tmp_path_factory.mktemp("tiny")
    save_checkpoint("gpt2", folder)
    return folder


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    return ls.load(tiny_folder)


@pytest.fixture(scope="session", params=FAMILIES)
def family(request, tmp_path_factory):
    """Each family in turn, as our model and as that of `transformers`."""
    folder = tmp_path_factory.mktemp(request.param)
    reference = save_checkpoint(request.param, folder)
    model = ls.load(folder)
    return SimpleNamespace(name=request.param, folder=folder, model=model, reference=reference)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    shape_checks.calls.clear()


@pytest.fixture
def command(tiny_folder, monkeypatch, capsys):
    """Run `layerscope ...` in this process, on the tiny model unless another is named."""
    from layerscope.cli.main import main

    log = logging.getLogger("layerscope")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, name, getattr(log, name))

    def run(*arguments):
        is_settled = "--model" in arguments or arguments[0] == "train"
        model = [] if is_settled else ["--model", tiny_folder]
        monkeypatch.setattr(sys, "argv", ["layerscope", *map(str, [*arguments, *model])])
        with pytest.raises(SystemExit) as stopped:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stopped.value.code, out=out, err=err)

    return run


@pytest.fixture(params=["as it is", "as a GPU"])
def either_route(request, monkeypatch):
    """A processor also takes the routes that were written for a GPU."""
    if request.param == "as a GPU":
        monkeypatch.setattr("layerscope.models.devices.is_accelerator", lambda _: True)
