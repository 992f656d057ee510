"""The command line and the workspace."""

import csv
import json
import shlex
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pandas as pd
import pytest

import layerscope as ls
from layerscope.results.export import write_table
from layerscope.results.reproducing import command_for
from tiny import TASK, TEXTS


@pytest.fixture(autouse=True)
def files(in_empty_folder):
    Path("corpus.txt").write_text("\n\n".join(TEXTS))
    Path("blank.txt").write_text(" \n\n")
    TASK.to_csv("task.csv", index=False)


@pytest.mark.parametrize(
    ("arguments", "columns", "n_rows"),
    [
        (["lens", "The cat"], "layer token probability", 3),
        (["ablate", "heads", "--task", "task.csv"], "component baseline effect mode", 12),
        (["ablate", "neurons", "--task", "task.csv", "--layers", "1-2"], "component effect", 256),
        (["ablate", "layers", "--task", "ioi", "--mode", "resample"], "component effect", 6),
        (["ablate", "L0H1", "l1mlp", "--together", "--task", "task.csv"], "effect curve", 1),
        (["probe", "sentiment"], "layer accuracy majority", 4),
        (["index", "corpus.txt"], "component firing_rate", 384),
        (["memory", "--prompt", "The cat"], "component dominance promotes", 30),
    ],
)
def test_a_table_is_printed_saved_and_written(command, arguments, columns, n_rows):
    printed = command(*arguments, "--out", "out.csv")
    assert printed.status == 0 and all(name in printed.out for name in columns.split()[:-1])
    rows = json.loads(command(*arguments, "--json", "--out", "out.parquet").out)
    assert len(rows) == n_rows and set(columns.split()) <= set(rows[0])
    result = ls.Workspace().results()[0]
    assert {"format", "fingerprint", "data_hash", "options", "seed"} <= set(result.manifest)
    for table in (result.table(), pd.read_parquet("out.parquet"), pd.read_csv("out.csv")):
        assert len(table) == n_rows and list(table) == list(rows[0])


def test_neuron_reads_the_index_without_torch(command, tiny_folder):
    command("index", "corpus.txt", "--top-k", 3)
    rows = json.loads(command("neuron", "L1N5", "--json").out)
    assert [row["rank"] for row in rows] == [1, 2, 3]
    assert {"activation", "token", "context", "next_token"} <= set(rows[0])
    assert "torch" not in imported_by("-m", "layerscope", "neuron", "L1N5", "--model", tiny_folder)


def imported_by(*arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True
    )
    return {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def test_help_needs_no_torch_and_the_library_no_streamlit():
    assert not {"torch", "pandas"} & imported_by("-m", "layerscope", "ablate", "--help")
    assert not {"streamlit", "transformers"} & imported_by("-c", "from layerscope import *")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["lens", "Hi", "--model", "no such model"], "'no such model' is neither a folder nor"),
        (["lens", "Hi", "--model", "."], "no config.json"),
        (["lens", "word " * 200], "too long"),
        (["lens", "Hi", "--out", "table.xlsx"], "should end in .csv"),
        (["lens", "Hi", "--out", "absent/table.csv"], "cannot be written"),
        (["lens", "Hi", "--workspace", "task.csv"], "is a file"),
        (["lens", "Hi", "--device", "cuda:99"], "not available"),
        (["lens", "Hi", "--dtype", "int8"], "Unknown dtype"),
        (["probe", "absent.csv"], "absent.csv does not exist"),
        (["probe", "task.csv"], "no column 'text'"),
        (["ablate", "L0H4", "--task", "ioi"], "L0H4 is out of range"),
        (["ablate", "L3MLP", "--task", "ioi"], "layers 0-2"),
        (["ablate", "head", "--task", "ioi"], "not one of heads"),
        (["ablate", "heads"], "a task, a corpus"),
        (["ablate", "heads", "--task", "oio"], "neither a file nor one of: ioi"),
        (["ablate", "heads", "--task", "ioi", "--layers", "2-1"], "does not name layers"),
        (["index", "blank.txt"], "corpus is empty"),
        (["index", "corpus.txt", "absent.txt"], "'absent.txt' does not exist"),
        (["index", "corpus.txt", "--context", 129], "between 2 and 128"),
        (["neuron", "L0N0"], "layerscope index"),
        (["ablate", "L0H0", "--task", "task.csv", "--out", "./task.csv"], "would overwrite"),
        (["ablate", "L0H0", "--task", "task.csv", "--foil", "answer"], "are the same"),
        (["ablate", "L0H0", "--task", "ioi", "--foil", "x"], "goes with a task from a file"),
        (["ablate", "L0H0", "--task", "."], "is a folder"),
        (["generate", "Hi", "--layer", "1"], "goes with `--steer`"),
        (["probe", "intent", "--k", "4"], "goes with the kind `sparse`"),
    ],
)
def test_bad_input_exits_with_2_and_a_short_message(command, arguments, cause):
    result = command(*arguments)
    assert (result.status, result.out) == (2, "")
    assert cause in result.err and len(result.err) < 400
    assert not list(Path().glob("layerscope-results/*"))


def test_a_model_that_the_hub_does_not_serve_is_named(command, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    result = command("lens", "Hi", "--model", "openai-community/gtp2")
    assert result.status == 2 and "'openai-community/gtp2' was not found" in result.err


def test_text_stays_text_in_a_terminal(command):
    Path("odd.txt").write_text("[red]a[/red] :smile: \x1b[2J\u202e end")
    command("index", "odd.txt")
    printed = "".join(command("neuron", f"L0N{n}").out for n in range(12))
    assert "[red]a[/red] :smile: \\x1b[2J" in printed
    assert "\x1b" not in printed and "\u202e" not in printed


def test_json_keeps_small_numbers():
    write_table(pd.DataFrame({"p": [1.234e-12, float("nan")]}), Path("out.json"))
    assert json.loads(Path("out.json").read_text()) == [{"p": 1.234e-12}, {"p": None}]


def test_csv_cells_cannot_run_and_json_and_parquet_keep_them():
    texts = ["=1+1", " +cmd", "-2", "@A1", "\t=1", "a;=1", "plain"]
    table = pd.DataFrame({"token": texts, "effect": -1.5})
    for suffix in (".csv", ".json", ".parquet"):
        write_table(table, Path(f"out{suffix}"))
    with Path("out.csv").open() as file:
        assert list(csv.reader(file))[1:] == [
            ["'" * (n < 5) + text, "-1.5"] for n, text in enumerate(texts)
        ]
    assert [row["token"] for row in json.loads(Path("out.json").read_text())] == texts
    assert pd.read_parquet("out.parquet")["token"].tolist() == texts


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_command_leaves_earlier_results_whole(command, tiny_folder, sent):
    command("index", "corpus.txt")
    before = command("neuron", "L1N5", "--json").out
    Path("corpus.txt").write_text("\n\n".join(TEXTS * 20_000))
    arguments = [sys.executable, "-m", "layerscope", "index", "corpus.txt", "--model", tiny_folder]
    # A background job inherits an ignored SIGINT, which a user's terminal never hands on.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as process:
        while not list(Path().glob("layerscope-results/.draft*/*")) and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(sent)
        assert process.wait() != 0 and "Traceback" not in process.stderr.read()
    assert command("neuron", "L1N5", "--json").out == before
    assert len(ls.Workspace().results("index")) == 1


def test_results_saved_at_once_all_survive(tiny):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: ls.logit_lens(tiny, f"{n}", workspace="results"), range(12)))
    prompts = {result.manifest["options"]["prompt"] for result in ls.Workspace("results").results()}
    assert prompts == set(map(str, range(12)))


def test_a_damaged_result_is_named_and_hides_no_other(tiny, caplog):
    for _ in range(3):
        ls.logit_lens(tiny, "Hi", workspace="results")
    Path("results/lens/manifest.json").write_text("{")
    Path("results/lens-2/table.parquet").write_text("PAR1")
    whole, damaged = ls.Workspace("results").results()
    assert len(whole.table()) == 3 and "lens/manifest.json" in caplog.text
    with pytest.raises(ls.InputError, match="lens-2 is damaged"):
        damaged.table()


def test_a_second_demo_reuses_the_first(command):
    assert command("demo", "--no-dashboard").status == 0
    first = ls.Workspace().results()
    assert sorted(result.manifest["kind"] for result in first) == [
        "ablate",
        "index",
        "probe",
        "probe",
    ]
    assert command("demo", "--no-dashboard").err.count("already done") == 4
    assert ls.Workspace().results() == first

    shutil.rmtree(ls.Workspace().results("ablate")[0].folder)
    command(*"ablate heads --task ioi --rows 8 --zero L0H0".split())
    assert command("demo", "--no-dashboard").err.count("already done") == 3


@pytest.mark.parametrize(
    "line",
    [
        "index corpus.txt task.csv --text prompt --top-k 3 --layers 0,2 --max-tokens 60",
        "ablate heads --task task.csv --mode mean --reference corpus.txt --metric kl --no-bos",
        "ablate L0H1 L1MLP --together --corpus corpus.txt --rows 2 --seed 3",
        "patch layers --task ioi --rows 2 --direction corrupt --positions last",
        "attribute layers --task task.csv",
        "trace 'The cat sat' --subject cat --answer on --samples 2",
        "probe intent --kind sparse --k 3 --layers 1 --no-control",
        "lens --all-positions --top-k 2 -- '-a b'",
        "attention 'The cat' --head L1H1 --zero L0MLP",
        "generate Hi --set L0N1=9 --scale L1H1=-2 --zero L0H0 --max-new-tokens 3",
        "generate Hi there --top-p 0.9 --max-new-tokens 3 --dtype bfloat16",
        "memory --prompt 'The cat' --top 2 --zero L0H0 --untrained --seed 3",
        "heads --length 5",
    ],
    ids=lambda line: line.split()[0],
)
def test_a_results_command_makes_it_again(command, tiny_folder, line):
    name, *rest = shlex.split(line)
    assert command(name, "--model", tiny_folder, *rest).status == 0
    (first,) = ls.Workspace().results()
    assert command(*shlex.split(command_for(first.manifest, "again"))[1:]).status == 0
    pd.testing.assert_frame_equal(ls.Workspace("again").results()[0].table(), first.table())
