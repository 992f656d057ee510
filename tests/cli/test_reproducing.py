"""Each option is declared once, and reaches the function, the command and the reproduction."""

import inspect
import json
import shlex
from pathlib import Path

import pandas as pd
import pytest

import layerscope as ls
from layerscope.cli.main import app
from layerscope.results.reproducing import command_for
from tiny import NUMBERED_PETS, TASK, TEXTS

PROBED = "probe pets.csv --layers 1-2 --kind means --seed 3 --no-control"
INDEXED = "index corpus.txt --top-k 5 --context 16 --documents lines --max-tokens 900 --no-bos"
# The last command of each is the one that is reproduced.
COMMANDS = [
    ["ablate heads --task task.csv --zero L0MLP --positions last --layers 1-2 --confirm 3"],
    ["ablate L0H1 L1N2 --corpus corpus.txt --rows 3 --context 8 --together --mode mean --seed 2"],
    ["patch layers --task ioi --rows 3 --direction corrupt --zero L0H0 --by-position"],
    ["trace 'The cat sat' --subject cat --answer answer --samples 2 --noise 1.5 --window 2"],
    ["attribute heads --task task.csv --foil answer --answer foil --rows 2"],
    ["lens 'The cat' --all-positions --top-k 2 --zero L1H1 --dtype bfloat16"],
    ["attention 'The cat sat' --head L1H2 --position 2 --no-bos"],
    ["heads --length 9 --samples 3 --seed 1"],
    ["tokens --bos -- '-The cat'"],
    ["info"],
    ["generate Hi Ho --top-k 9 --seed 4 --max-new-tokens 5 --scale L0MLP=2 --positions text"],
    [PROBED],
    [PROBED, "apply 'cat 3' --layer 2"],
    [PROBED, "erase --layer 1 --corpus corpus.txt --max-tokens 50"],
    [INDEXED],
    [INDEXED, "neuron L1N3 --examples sample"],
    [INDEXED, "search ' cat' --exact"],
    ["memory --prompt 'The cat' --top 2 --position 1 --zero L0H0 --no-bos --untrained"],
    ["memory corpus.txt --layers 1 --test-tokens 200 --keys 2 --test held-out.txt"],
    ["roles --tasks sarcasm --max-tokens 900"],
    ["claims --only 3,10"],
    ["train order --steps 3 --size 64 --set n_layers=1 --learning-rate 0.01 --to small"],
]


@pytest.mark.parametrize("lines", COMMANDS, ids=lambda lines: lines[-1].split()[0])
def test_a_printed_command_gives_the_same_table(command, tiny_folder, lines):
    TASK.to_csv("task.csv", index=False)
    NUMBERED_PETS.to_csv("pets.csv", index=False)
    Path("corpus.txt").write_text("\n\n".join(f"{n} {text}" for n in range(9) for text in TEXTS))
    Path("held-out.txt").write_text("\n\n".join(f"So {text} {n}" for n in "abc" for text in TEXTS))

    def table_of(name, *words):
        model = [] if name == "train" or "--model" in words else ["--model", tiny_folder]
        ran = command(name, "--json", *model, *words)
        assert ran.status == 0, ran.err
        return pd.DataFrame(json.loads(ran.out))

    first = [table_of(*shlex.split(line)) for line in lines][-1]
    printed = command_for(ls.Workspace().results()[0].manifest)
    pd.testing.assert_frame_equal(table_of(*shlex.split(printed)[1:]), first, atol=1e-4)


def test_every_command_that_makes_a_table_is_tried():
    names = {each.callback.__name__ for each in app.registered_commands}
    assert names - {lines[-1].split()[0] for lines in COMMANDS} == {"demo", "dashboard"}


def test_a_function_shows_and_checks_its_declared_keywords(tiny):
    parameters = inspect.signature(ls.ablate).parameters
    assert [*parameters][:3] == ["model", "components", "task"]
    assert parameters["mode"].default == "zero"
    assert len(ls.ablate(model=tiny, components=iter(["L0H0"]), task=TASK)) == 1
    with pytest.raises(TypeError, match="mood"):
        ls.ablate(tiny, "heads", TASK, mood="zero")
