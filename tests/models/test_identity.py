"""Results, indexes, probes and notes follow a model's weights, and not its path."""

import copy
import hashlib
import json
import pickle
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import layerscope as ls
from layerscope.results.notes import keep_note
from tiny import NUMBERED_PETS, TEXTS, close, save_checkpoint

WORKSPACE = "layerscope-results"


@pytest.fixture
def model(tiny_folder):
    return ls.load(shutil.copytree(tiny_folder, "m"))


def down(model):
    return model.blocks[2].ffn.down


WRITES = {
    "data in place": lambda model: down(model).weight.data.zero_(),
    "data indexed": lambda model: down(model).weight.data.__setitem__((0, 0), 9.0),
    "data assigned": lambda model: setattr(down(model).weight, "data", down(model).weight.data * 2),
    "detached": lambda model: down(model).weight.detach().mul_(2),
    "new parameter": lambda model: setattr(
        down(model), "bias", torch.nn.Parameter(down(model).bias + 1)
    ),
    "state dict": lambda model: model.load_state_dict(model.untrained().state_dict()),
    "assigned state": lambda model: model.load_state_dict(
        model.untrained().state_dict(), assign=True
    ),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_edited_weights_never_pass_for_the_originals(model, write, dtype):
    name, fingerprint = model.name, model.fingerprint()
    assert (model.to(dtype).name, model.fingerprint()) == (name, fingerprint)
    before = ls.run(model, "The cat", record=("neurons", 0))
    WRITES[write](model)
    with pytest.raises(ls.InputError, match="weights changed"):
        _ = before.logits
    manifest = ls.logit_lens(model, "Hi", workspace=WORKSPACE).attrs
    assert manifest["model"] == f"{name} (modified)" and manifest["fingerprint"] != fingerprint


def test_a_write_behind_torchs_back_is_seen_when_a_result_is_saved(model):
    down(model.cpu()).weight.detach().numpy()[0] = 0
    assert ls.index(model, TEXTS).attrs["model"].endswith("(modified)")
    with pytest.raises(ls.InputError, match="no index"):
        ls.neuron("m", "L0N1")


def test_an_undone_edit_and_a_copy_are_the_same_model(model):
    name, weight = model.name, down(model).weight
    kept = weight.detach().clone()
    weight.data.zero_()
    assert model.name != name
    weight.data.copy_(kept)
    for same in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert (same.name, same.fingerprint()) == (name, model.fingerprint())
    twin = pickle.loads(pickle.dumps(model))
    down(twin).weight.data.zero_()
    assert twin.name != name == model.name


def test_weights_that_went_through_16_bits_are_no_longer_the_checkpoints(model):
    assert model.bfloat16().float().name.endswith("(modified)")


def test_a_moved_model_keeps_its_index_probe_and_notes(model, command):
    ls.index(model, TEXTS)
    ls.probe(model, NUMBERED_PETS, layers=1, workspace=WORKSPACE)
    keep_note(model, "L1N5", "cats")
    expected = ls.neuron(model, "L1N5")["activation"].tolist()
    Path("m").rename("m2")
    shutil.copytree("m2", "m3")
    for place in ("m2", "m3"):
        shown = command("neuron", "L1N5", "--model", place, "--json")
        close([row["activation"] for row in json.loads(shown.out)], expected)
        assert command("search", "cat", "--model", place).status == 0
        for given in (place, Path(place), ls.load(place), ls.load(place, dtype="bfloat16")):
            assert ls.read_notes(given) == {"L1N5": "cats"}
            assert ls.apply(given, "cat 7")["label"].iloc[-1] == "0"


def test_other_weights_in_the_same_folder_get_nothing(model):
    ls.index(model, TEXTS)
    keep_note("m", "L1N5", "cats")
    save_checkpoint("gpt2", Path("m"), seed=1)
    assert ls.read_notes("m") == ls.read_notes(ls.load("m")) == {}
    with pytest.raises(ls.InputError, match="no index"):
        ls.neuron("m", "L1N5")
    assert ls.read_notes(model) == {"L1N5": "cats"}


def test_a_result_that_states_no_origin_is_found_by_its_16_bit_hash(model):
    """Such a manifest has the hash of the bytes that ran, which is computed here on its own."""
    half = ls.load("m", dtype="bfloat16")
    path = Path(ls.index(half, TEXTS).attrs["folder"], "manifest.json")
    manifest = json.loads(path.read_text())
    parts = [
        weight.detach().cpu().view(torch.uint8).numpy().tobytes() for weight in half.parameters()
    ]
    joined = b"".join(hashlib.sha256(part).digest() for part in parts)
    manifest["fingerprint"] = hashlib.sha256(joined).hexdigest()
    del manifest["origin"], manifest["architecture"]
    path.write_text(json.dumps(manifest))
    Path("m").rename("m2")
    for given in ("m2", half, model):
        assert len(ls.neuron(given, "L1N5"))


def test_format_1_notes_and_indexes_follow_their_model():
    shutil.copytree(Path(__file__).parents[1] / "format-1", ".", dirs_exist_ok=True)
    Path("model").rename("moved")
    Path("results").rename(WORKSPACE)
    (line,) = Path(WORKSPACE, "layerscope-notes.jsonl").read_text().split("\n")[1:]
    record = json.loads(line)
    assert ls.read_notes("moved") == {record["component"]: record["note"]}
    assert len(ls.neuron("moved", "L0N3"))


def test_a_later_index_of_fewer_layers_hides_nothing(model):
    ls.index(model, TEXTS)
    whole = ls.search(model, "cat")
    expected = ls.neuron(model, "L0N5")
    ls.index(model, TEXTS, layers=1)
    assert ls.open_index(model).layers == [0, 1, 2]
    pd.testing.assert_frame_equal(ls.search(model, "cat"), whole)
    other = ls.index(model, ["The cat ran far away"], layers=1).attrs["folder"]
    pd.testing.assert_frame_equal(ls.neuron(model, "L0N5"), expected)
    assert ls.neuron(model, "L1N5").attrs["options"]["index"] == Path(other).name
    assert set(ls.search(model, "cat")["component"].str[1]) == set("012")


def test_a_later_probe_of_fewer_layers_hides_nothing(model):
    for layers in (None, 2):
        ls.probe(model, NUMBERED_PETS, layers=layers, control=False, workspace=WORKSPACE)
    assert ls.open_probe(model, layer=0).place == "0"


@pytest.mark.parametrize("fused", [False, True])
def test_an_optimisers_step_is_a_change(tiny_folder, fused):
    model = ls.load(tiny_folder)
    before = ls.run(model, "The cat", record=("neurons", 0))
    ls.run(model, "The cat", grad=True).loss.backward()
    torch.optim.AdamW(model.parameters(), fused=fused).step()
    assert model.name.endswith("(modified)")
    with pytest.raises(ls.InputError, match="weights"):
        _ = before.logits


def test_an_index_made_under_torchs_hooks_is_not_the_checkpoints(tiny_folder):
    model = ls.load(tiny_folder)
    ls.index(model, ["The cat sat"])
    original = ls.neuron(model, "L2N0")["activation"][0]
    with model.blocks[1].ffn.register_forward_hook(lambda _, __, output: output * 0):
        assert ls.index(model, ["The cat sat"]).attrs["model"].endswith("(modified)")
        assert ls.neuron(model, "L2N0")["activation"][0] != original
    for named in (model, tiny_folder):
        assert ls.neuron(named, "L2N0")["activation"][0] == original
