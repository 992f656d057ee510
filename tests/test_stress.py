"""Hard conditions end in a right result or a clear message, and nothing is lost."""

import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import layerscope as ls
from layerscope.lens.index.searching import Finder
from layerscope.probes.memory.figures import FIGURES
from layerscope.probes.roles.figure import role_figure
from layerscope.results.notes import keep_note
from layerscope.results.reproducing import command_for
from tiny import TASK, TEXTS, close

FORMAT_1 = Path(__file__).with_name("format-1")


@pytest.fixture(autouse=True)
def files(in_empty_folder):
    Path("corpus.txt").write_text("\n\n".join(TEXTS))
    TASK.to_csv("task.csv", index=False)


def test_a_workspace_and_a_model_of_format_1_open_whole():
    """The fixture is never made again: it stands for what users have stored."""
    shutil.copytree(FORMAT_1, ".", dirs_exist_ok=True)
    model, results = (
        ls.load("model"),
        {r.manifest["kind"]: r for r in ls.Workspace("results").results()},
    )
    assert {*results} == {"index", "probe", "ablate", "lens", "memory", "roles", "claims", "claim"}
    assert all(len(each.table()) and command_for(each.manifest) for each in results.values())
    again = ls.ablate(model, "heads", TASK)
    close(again["effect"].tolist(), results["ablate"].table()["effect"].tolist())

    index = ls.open_index(model, workspace="results")
    for kind in ("top", "negative", "sample"):
        example = index.examples("L0N3", kind).iloc[0]
        run = ls.run(model, torch.tensor(example["ids"]), record="neurons")
        close(run["neurons", 0][0, -1, 3], example["activation"])
    promoted = index.value_tokens("L0N3")["promoted"][0]
    assert promoted == ls.project(model, ls.value_vector(model, "L0N3"))["token"][0]
    assert "L0N3" in Finder(index).search(promoted, exact=True)["component"].tolist()

    tested = results["probe"].table("predictions").iloc[0]
    read = ls.apply(model, tested["text"], layer=0, workspace="results")
    assert read["label"].iloc[-1] == tested["0"]
    assert ls.read_notes("model", "results") == {"L0N3": "猫 <s>"}
    assert FIGURES["agreement"].chart(results["memory"].table()).to_dict()["layer"]
    assert role_figure(results["roles"].table()).to_dict()["vconcat"]


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("neuron L1N5", "index*/layer-1.safetensors"),
        ("neuron L1N5", "index*/table.parquet"),
        ("search cat", "index*/corpus.safetensors"),
        ("apply Hi", "probe*/probes.safetensors"),
        ("erase", "probe*/predictions.parquet"),
    ],
)
def test_a_truncated_result_is_named(command, line, file):
    command(*("index corpus.txt" if "index" in file else "probe intent --layers 0").split())
    (path,) = Path("layerscope-results").glob(file)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    result = command(*line.split())
    assert result.status == 2 and "is damaged" in result.err


@pytest.mark.skipif(sys.platform == "win32", reason="sets a POSIX limit")
@pytest.mark.parametrize(
    "line", ["index corpus.txt", "probe intent --layers 0", "ablate neurons --task task.csv"]
)
def test_a_disk_that_takes_no_more_gives_a_message_and_the_result(command, tiny_folder, line):
    command("lens", "Hi")
    limited = (
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000)); from "
        "layerscope.cli.main import main; main()"
    )
    done = subprocess.run(
        [sys.executable, "-B", "-c", limited, *line.split(), "--model", tiny_folder],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and "too large" in done.stderr and "Traceback" not in done.stderr
    assert [path.name for path in Path("layerscope-results").iterdir()] == ["lens"]
    assert ("layer" in done.stdout or "effect" in done.stdout) == (not line.startswith("index"))


def test_two_commands_on_one_workspace(tiny, tiny_folder):
    arguments = [sys.executable, "-m", "layerscope", "index", "corpus.txt", "--model", tiny_folder]
    processes = [subprocess.Popen(arguments, stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    first, second = (ls.neuron(tiny, "L1N5", index=r.name) for r in ls.Workspace().results())
    pd.testing.assert_frame_equal(first, second)


def test_a_note_survives_one_that_was_cut_short():
    keep_note("model", "L0N0", "first", ".")
    with Path("layerscope-notes.jsonl").open("a") as file:
        file.write('\n{"model": "mod')
    keep_note("model", "L0N1", "second", ".")
    assert ls.read_notes("model", ".") == {"L0N0": "first", "L0N1": "second"}


@pytest.mark.parametrize(
    "line",
    [
        "index big.txt",
        "probe big.csv",
        "ablate heads --task big.csv",
        "probe big.txt --format conllu",
    ],
)
def test_one_huge_line_is_refused_before_it_is_tokenised(command, line):
    text = "word " * 10_000_000
    Path("big.txt").write_text(text)
    Path("big.csv").write_text(f"text,label,prompt,answer\n{text},a,{text},b\n")
    result = command(*line.split())
    assert result.status == 2 and "characters" in result.err and len(result.err) < 400


@pytest.mark.parametrize(
    ("line", "limit", "message"),
    [
        ("probe list.json", "data.formats.json_rows.MAX_JSON_CHARACTERS", "JSON Lines"),
        ("probe words.conll", "data.labelled.passages.MAX_ITEMS", "limit of 20 labels"),
        ("probe intent", "probes.linear.layerwise.MAX_SCORES", "Labels times items"),
        ("lens Hello --top-k 9", "lens.recording.MAX_TABLE_ROWS", "27 rows"),
        ("attention Hello-there-you --head L0H0", "lens.recording.MAX_TABLE_ROWS", "a position"),
        (
            "ablate L0H0 --task task.csv --mode mean --reference corpus.txt",
            "lens.references.MAX_REFERENCE_TOKENS",
            "over 20 tokens",
        ),
    ],
)
def test_input_past_a_limit_is_refused(command, monkeypatch, line, limit, message):
    Path("list.json").write_text('[{"text": "a word", "label": "a"}]')
    Path("words.conll").write_text("word O\n" * 21)
    monkeypatch.setattr(f"layerscope.{limit}", 20)
    result = command(*line.split())
    assert result.status == 2 and message in result.err
