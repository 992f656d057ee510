"""What people pass from Python: it is read as they mean it, or refused."""

import json
import os
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import layerscope as ls
from layerscope.results.reproducing import command_for
from tiny import END, NUMBERED_PETS, TASK, TEXTS, close

WORKSPACE = "layerscope-results"


@pytest.fixture(scope="module")
def tokenizer(tiny_folder):
    file = str(tiny_folder / "tokenizer.json")
    return transformers.PreTrainedTokenizerFast(tokenizer_file=file, pad_token=END)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("tensors", ["pt", "np", None])
def test_a_tokenizers_output_runs_as_its_texts(tiny, tokenizer, side, tensors):
    encoded = tokenizer(TEXTS, padding=True, padding_side=side, return_tensors=tensors)
    close(ls.run(tiny, encoded).logits, ls.run(tiny, TEXTS, bos=False).logits)
    one = tokenizer(TEXTS[0], return_tensors=tensors)
    for read in (ls.logit_lens, ls.attention, ls.sub_updates):
        pd.testing.assert_frame_equal(read(tiny, one), read(tiny, TEXTS[0], bos=False))


@pytest.mark.parametrize(
    "prompts",
    [{"text": "Hi"}, TASK, {"a", "b"}, b"Hi", [{"role": "user", "content": "Hi"}], ["a", None]],
    ids=range(6),
)
def test_what_is_no_prompt_is_not_iterated(tiny, prompts):
    with pytest.raises(ls.InputError, match="Prompts must be"):
        ls.run(tiny, prompts)


def test_a_name_or_a_transformers_model_stands_for_a_model(family):
    expected = family.reference(torch.arange(9)[None]).logits
    for given in (family.folder, str(family.folder), family.reference):
        close(ls.run(given, range(9)).logits, expected)


def test_a_transformers_model_brings_its_edits_and_its_tokenizer(tiny_folder, tokenizer):
    edited = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    edited.transformer.h[1].mlp.c_proj.weight.data.zero_()
    run = ls.run(edited, TEXTS[0])
    close(run.logits, edited(run.ids).logits)
    assert ls.logit_lens(edited, "Hi").attrs["model"].endswith("(in memory)")
    given = ls.load(edited, tokenizer=tokenizer)
    assert ls.run(given, TEXTS[0]).ids.tolist() == run.ids.tolist()


def test_numpy_integers_and_a_workspace_are_plain_values(tiny):
    store, three = ls.Workspace("own"), np.int64(3)
    calls = [
        lambda n, where: ls.logit_lens(tiny, "Hi", top_k=n, workspace=where),
        lambda n, where: ls.ablate(tiny, "heads", "ioi", rows=n, seed=n, top=n, workspace=where),
        lambda n, where: ls.generate(
            tiny, "Hi", max_new_tokens=n, top_k=n, seed=n, workspace=where
        ),
        lambda n, where: ls.index(tiny, TEXTS, top_k=n, seed=n, layers=n - 2, workspace=where),
        lambda n, where: ls.probe(tiny, NUMBERED_PETS, seed=n, layers=[n - 2], workspace=where),
    ]
    for call in calls:
        pd.testing.assert_frame_equal(call(three, store), call(3, "plain"))
    assert len(store.results()) == len(calls)


def test_inference_mode_changes_nothing(tiny_folder):
    def study():
        model = ls.load(tiny_folder)
        return [
            ls.run(model.untrained(), "Hi").logits.tolist(),
            ls.probe(model, NUMBERED_PETS, untrained=True, layers=0)["untrained"].tolist(),
            ls.ablate(model, "neurons", TASK, top=3)["effect"].tolist(),
        ]

    with torch.inference_mode():
        inside = study()
    assert inside == study()


def test_a_run_and_a_batch_are_saved_without_their_model(tiny):
    run = ls.run(tiny, TEXTS[:2], record=("neurons", 0))
    batch = next(iter(ls.collect(tiny, TEXTS[:2], record=("neurons", 0))))
    torch.save(run, "run.pt")
    torch.save(batch, "batch.pt")
    back = torch.load("run.pt")
    assert back["neurons", 0].equal(run["neurons", 0]) and back.logits.equal(run.logits)
    assert back.tokens == run.tokens
    assert torch.load("batch.pt")["neurons", 0].equal(batch["neurons", 0])
    assert Path("batch.pt").stat().st_size < 5000 + 4 * batch["neurons", 0].numel()


@pytest.mark.parametrize(
    ("target", "site", "index"),
    [
        ("L0H1", "z", np.s_[:, :, 1]),
        ("L1N7", "neurons", np.s_[:, :, 7]),
        ("L1H2", "pattern", np.s_[:, 2]),
    ],
)
def test_a_unit_takes_its_own_part_of_a_whole_record(tiny, target, site, index):
    record = ls.run(tiny, [0, 5, 6, 7], record=site)[site, int(target[1])]
    whole, own = (
        ls.run(tiny, [0, 1, 2, 3], edits=ls.replace(target, value, site=site)).logits
        for value in (record, record[index])
    )
    assert whole.equal(own) and not whole.equal(ls.run(tiny, [0, 1, 2, 3]).logits)


def test_half_a_surrogate_pair_reads_as_one_unknown_character(tiny, command):
    Path("a.jsonl").write_text('{"text": "The cat \\ud83d"}\n{"text": "The dog sat"}')
    assert command("index", "a.jsonl").status == 0
    assert ls.run(tiny, "a\ud83d").ids.equal(ls.run(tiny, "a\ufffd").ids)
    assert ls.generate(tiny, "a\ud83d", max_new_tokens=1, workspace=WORKSPACE).attrs["folder"]


def test_reading_needs_no_writable_workspace(tiny, command, monkeypatch):
    ls.index(tiny, TEXTS)
    ls.probe(tiny, NUMBERED_PETS, layers=0, workspace=WORKSPACE)
    before = sorted(Path(WORKSPACE).rglob("*"))
    monkeypatch.setattr(os, "access", lambda _, mode: not mode & os.W_OK)  # root may write anywhere
    with pytest.raises(ls.InputError):
        ls.Workspace().check_writable()
    for arguments in (["neuron", "L0N1"], ["search", "cat"], ["apply", "cat 3"]):
        assert command(*arguments).status == 0
    assert sorted(Path(WORKSPACE).rglob("*")) == before


def test_a_users_own_distributed_script_is_not_joined(tiny, command, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    Path("a.txt").write_text(TEXTS[0])
    assert command("index", "a.txt").status == 0
    for name, value in {"RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.distributed, "init_process_group", pytest.fail)
    assert Path(ls.index(tiny, TEXTS).attrs["folder"]).is_dir()


@pytest.mark.parametrize(
    "experiment",
    [
        lambda model: ls.ablate(model, "heads", "task.csv", positions=slice(-3, None)),
        lambda model: ls.ablate(model, "heads", "task.csv", positions=slice(1, 4, 2), confirm=2),
        lambda model: ls.ablate(model, "heads", "task.csv", positions=[1, -1], mode="mean"),
        lambda model: ls.generate(model, "Hi", edits=ls.zero("L0H0", positions="last")),
        lambda model: ls.generate(model, "Hi", edits=ls.open_probe(model, layer=1).steer(1, 30)),
    ],
    ids=range(5),
)
def test_a_printed_command_runs_the_same_experiment(tiny, command, experiment):
    TASK.to_csv("task.csv", index=False)
    ls.probe(tiny, NUMBERED_PETS, layers=1, workspace=WORKSPACE)
    table = experiment(tiny)
    again = command(*shlex.split(command_for(table.attrs))[1:], "--json")
    rows = pd.DataFrame(json.loads(again.out))
    if "effect" in table:
        close(rows["effect"].tolist(), table["effect"].tolist())
    else:
        assert rows["text"].tolist() == table["text"].tolist()


@pytest.mark.parametrize(
    "experiment",
    [
        lambda model: ls.ablate(model, "L0H0", "ioi", metric=lambda logits, _: logits[:, 0]),
        lambda model: ls.patch(model, "L0H0", "ioi", metric=lambda logits, _: logits[:, 0]),
        lambda model: ls.ablate(model, "L0H0", TASK),
        lambda model: ls.logit_lens(model, "Hi", edits=ls.edit("L0H0", torch.neg)),
        lambda model: ls.logit_lens(model, "Hi", edits=ls.zero("L0H0", positions="last")),
        lambda model: ls.logit_lens(model, [5, 0, 5]),
        lambda model: ls.logit_lens(model.untrained(), "Hi"),
    ],
    ids=range(7),
)
def test_no_command_is_offered_for_what_only_python_can_say(tiny, experiment):
    assert command_for(experiment(tiny).attrs).startswith("# No command makes this")


def test_an_unknown_metric_is_refused(tiny):
    for sweep in (ls.ablate, ls.patch):
        with pytest.raises(ls.InputError, match="nonsense"):
            sweep(tiny, "heads", "ioi", metric="nonsense")


@pytest.mark.parametrize(
    ("line", "victim"),
    [
        ("index a", "a/data.csv"),
        ("index a --max-tokens 2", "a/more.csv"),
        ("index link", "a/data.csv"),
        ("ablate heads --corpus a", "a/data.csv"),
        ("ablate heads --task ioi --mode mean --reference=a", "a/data.csv"),
        ("ablate heads --task=a/data.csv --prompt text --answer label", "link/data.csv"),
        ("probe intent --test ./a/../a/data.csv", "a/data.csv"),
        ("lens Hi --model m", "m/config.json"),
    ],
)
def test_out_replaces_no_file_that_is_read(command, tiny_folder, line, victim):
    Path("a").mkdir()
    Path("link").symlink_to("a")
    Path("m").symlink_to(tiny_folder)
    for name in ("data", "more"):
        NUMBERED_PETS.to_csv(f"a/{name}.csv", index=False)
    before = Path(victim).read_bytes()
    refused = command(*line.split(), "--out", victim)
    assert refused.status == 2 and "--out would" in refused.err
    assert Path(victim).read_bytes() == before


def test_an_edit_keeps_the_vector_that_it_was_given(tiny):
    vector = torch.zeros(tiny.config.width)
    edit = ls.add("L2RESID", vector)
    vector[0] = 9
    assert ls.run(tiny, "The cat", edits=edit).loss == ls.run(tiny, "The cat").loss


def test_autocast_rounds_no_logits_and_no_experiment(tiny):
    expected = ls.ablate(tiny, "heads", TASK)["effect"]
    with torch.autocast(tiny.device.type):
        assert ls.run(tiny, "The cat").logits.dtype == torch.float32
        assert ls.ablate(tiny, "heads", TASK)["effect"].equals(expected)


def test_arrays_doubles_and_unlabelled_tables_are_taken(tiny, tiny_folder):
    vector = ls.value_vector(tiny, "L1N5")
    assert ls.project(tiny, vector.cpu().numpy()).equals(ls.project(tiny, vector))
    double = ls.ablate(ls.load(tiny_folder).double(), "heads", TASK)
    close(double["effect"].tolist(), ls.ablate(tiny, "heads", TASK)["effect"].tolist())
    (batch,) = ls.collect(tiny, pd.DataFrame({"text": ["The cat"]}))
    assert "".join(batch.tokens["token"]) == "The cat"
