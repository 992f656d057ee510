"""What a hook means, and that every tool works, on every family and block type."""

import copy
import json
import os

import pandas as pd
import pytest
import torch
import transformers
from pytest import approx

import layerscope as ls
from layerscope.models.sites import AXES
from tiny import TASK, TEXTS, close, save_checkpoint


def zeroed(model, columns):
    """A copy of the model without some columns of its weights."""
    model = copy.deepcopy(model)
    with torch.no_grad():
        columns(model).zero_()
    return model


def test_every_tool_on_every_family(family):
    model, config = family.model, family.model.config
    sites = [name for name in AXES if name != "router" or config.experts]
    run = ls.run(model, TEXTS, record=sites)
    close(run["resid_pre"] + run["attn_out"] + run["mlp_out"], run["resid_post"])
    close(run["embed"], run["resid_pre", 0])
    for row, length in enumerate(run.mask.sum(1).tolist()):
        close(run.logits[row, :length], family.reference(run.ids[row, None, :length]).logits[0])

    lens = ls.logit_lens(model, TEXTS[0], top_k=400).query("layer == 2").sort_values("id")
    close(lens["probability"].tolist(), ls.run(model, TEXTS[0]).logits[0, -1].softmax(-1), 1e-5)

    width, neuron = config.head_width, "L1E2N7" if config.experts else "L1N7"
    for name, columns in {
        "L1H3": lambda m: m.blocks[1].attention.out.weight[:, 3 * width :],
        neuron: lambda m: (
            m.blocks[1].ffn.members[2] if config.experts else m.blocks[1].ffn
        ).down.weight[:, 7],
    }.items():
        without = zeroed(model, columns)
        edited = ls.run(model, TEXTS, edits=ls.zero(name)).logits
        close(edited, ls.run(without, TEXTS).logits)
        assert (edited - run.logits).abs().max() > 1e-3
        swept, plain = (ls.ablate(each, name, TASK).iloc[0] for each in (model, without))
        assert swept["baseline"] + swept["effect"] == approx(plain["baseline"], abs=1e-4)

    ls.index(model, pd.DataFrame({"text": TEXTS}))
    values = run["neurons", 1][:, 1:][run.mask[:, 1:]][(..., 2, 7) if config.experts else (..., 7)]
    for kind, extreme in (("top", values.max()), ("negative", values.min())):
        assert ls.neuron(model, neuron, examples=kind)["activation"][0] == approx(
            float(extreme), abs=1e-4
        )

    texts = [f"{n} {'cat cat cat' if n % 2 else 'dog dog dog'}" for n in range(400)]
    table = ls.probe(model, pd.DataFrame({"text": texts, "label": ["a", "b"] * 200}))
    assert len(table) == 4 and table["accuracy"].min() > 0.9


def test_info_gives_the_recorded_shapes_and_every_parameter(family, command):
    rows = json.loads(command("info", "--json", "--model", family.folder).out)
    ledger = {row["name"]: row["parameters"] for row in rows if row["section"] == "parameters"}
    assert ledger.pop("total") == sum(ledger.values()) == family.reference.num_parameters()
    shapes = {row["name"]: row["value"] for row in rows if row["section"] == "sites"}
    run = ls.run(family.model, torch.arange(7), record=list(shapes))
    for site, record in run.records.items():
        sizes = ", ".join(rf"\w+( {size})" + "?" * (size in (1, 7)) for size in record.shape)
        assert pd.Series(shapes[site.name]).str.count(rf"\[{sizes}\]")[0] == 1


def test_gpt2s_ledger_has_the_published_shares(gpt2):
    counts = ls.info(gpt2).query("section == 'parameters'").set_index("name")["parameters"]
    assert counts["FFN"] / counts["total"] == approx(0.455, abs=1e-3)
    assert counts["FFN"] / (counts["total"] - counts["embedding"]) == approx(0.666, abs=1e-3)


def test_a_kv_head_serves_its_group(tmp_path):
    save_checkpoint("llama", tmp_path)
    model = ls.load(tmp_path)
    clean = ls.run(model, TEXTS[0], record="z")["z", 1]
    for site in "kv":
        edited = ls.run(model, TEXTS[0], record="z", edits=ls.zero("L1H1", site=site))["z", 1]
        assert ((edited - clean).abs().amax((0, 1, 3)) > 1e-4).tolist() == [
            False,
            False,
            True,
            True,
        ]
    with pytest.raises(ls.InputError, match="only KV heads 0-1"):
        ls.run(model, TEXTS[0], edits=ls.zero("L1H2", site="k"))


def test_neurons_of_gated_and_expert_layers(tmp_path):
    reference, seen = save_checkpoint("qwen3_moe", tmp_path), {}
    layers, model = reference.model.layers, ls.load(tmp_path)
    layers[0].mlp.down_proj.register_forward_pre_hook(
        lambda _, given: seen.update(neurons=given[0])
    )
    layers[1].mlp.gate.register_forward_hook(lambda _, __, made: seen.update(chosen=made[-1]))
    ids = torch.randint(390, (1, 9))
    reference(ids)
    run = ls.run(model, ids, record=["neurons", "router"])
    close(run["neurons", 0], seen["neurons"])
    assert run["router", 1][0].topk(2).indices.tolist() == seen["chosen"].tolist()
    assert (
        run["neurons", 1][0].any(-1).nonzero()[:, 1].tolist()
        == seen["chosen"].sort().values.flatten().tolist()
    )
    forced = ls.add("router", torch.tensor([99.0, 0, 0, 99]))
    rerouted = ls.run(model, ids, record="neurons", edits=forced)["neurons", 2]
    assert rerouted.any(-1).any(1).tolist() == [[True, False, False, True]]
    for name, message in (
        ("L1N3", "has experts"),
        ("L0E1N3", "no experts"),
        ("L1E4", "experts 0-3"),
    ):
        with pytest.raises(ls.InputError, match=message):
            ls.run(model, ids, edits=ls.zero(name))


@pytest.mark.parametrize("positions", ["sinusoidal", "none"])
def test_the_2017_design_matches_torchs_own_layer(positions):
    sizes = {"vocab_size": 50, "context": 16, "width": 16, "n_layers": 2, "n_heads": 4}
    config = ls.Config(
        **sizes, positions=positions, block="post", activation="relu", embed_scale=4.0
    )
    model, ids = ls.Decoder(config), torch.randint(50, (2, 9))
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.4)
    state = 4 * model.embedding[ids]
    if positions == "sinusoidal":
        angles = torch.arange(9)[:, None] / 10_000 ** (torch.arange(16) // 2 * 2 / 16)
        state = state + torch.where(torch.arange(16) % 2 == 0, angles.sin(), angles.cos())
    names = {"attention.qkv.": "self_attn.in_proj_", "attention.out": "self_attn.out_proj"}
    names |= {"ffn.up": "linear1", "ffn.down": "linear2", "mid_norm": "norm1", "post_norm": "norm2"}
    for block in model.blocks:
        layer = torch.nn.TransformerEncoderLayer(16, 4, 64, dropout=0, batch_first=True)
        layer.load_state_dict(
            {
                k.replace(a, b): v
                for k, v in block.state_dict().items()
                for a, b in names.items()
                if a in k
            }
        )
        state = layer(state, torch.nn.Transformer.generate_square_subsequent_mask(9))
    close(model(ids), state @ model.embedding.T)


def test_huge_activations_survive_and_overflow_names_its_layer(tiny):
    model = copy.deepcopy(tiny)
    with torch.no_grad():
        model.blocks[1].ffn.up.weight[3], model.blocks[1].ffn.up.bias[3] = 0, 100_000
    run = ls.run(model, ["", "a" * 29], record="neurons")
    assert run.mask.sum(1).tolist() == [1, 30] and run.logits.isfinite().all()
    assert run["neurons", 1][0, 0, 3] == 100_000
    ls.index(model, pd.DataFrame({"text": TEXTS}))
    top = ls.neuron(model, "L1N3").iloc[0]
    assert top["activation"] == 100_000 and top["strip_activations"][0] == approx(1e5, rel=0.01)
    with pytest.raises(ls.InputError, match=r"Layer 1 produced .* torch\.float16"):
        ls.run(model.half(), "Hi")
    with pytest.raises(ls.InputError, match="Layer 1 produced"):
        ls.index(model, pd.DataFrame({"text": TEXTS}))


@pytest.mark.parametrize(
    "arguments",
    [
        ["index", "task.csv", "--text", "prompt"],
        ["probe", "sentiment", "--layers", "0"],
        ["ablate", "neurons", "--task", "task.csv", "--mode", "mean", "--top", "3"],
        ["patch", "heads", "--task", "ioi", "--rows", "4", "--to", "L2H0.k"],
        ["trace", "The cat sat on", "--subject", "cat", "--answer", "the"],
        ["attribute", "neurons", "--task", "task.csv"],
        *(
            ["heads"],
            ["lens", "Hi"],
            ["generate", "Hi", "--top-p", "0.9"],
            ["info"],
            ["tokens", "Hi"],
        ),
    ],
    ids=lambda arguments: arguments[0],
)
def test_device_and_dtype_reach_every_command(command, arguments):
    TASK.to_csv("task.csv")
    assert command(*arguments, "--dtype", "bfloat16").status == 0
    assert ls.Workspace().results()[0].manifest["dtype"] == "bfloat16"
    assert "'cuda:99' is not available" in command(*arguments, "--device", "cuda:99").err


@pytest.mark.hub
@pytest.mark.parametrize("name", ["EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_weights_of_other_families(name):
    try:
        model = ls.load(name)
    except ls.InputError as error:
        if os.environ.get("CI") or not isinstance(error.__cause__, Exception):
            raise
        pytest.skip(f"the hub does not serve {name} here")
    single, double = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        for dtype in (torch.float32, torch.float64)
    )
    run = ls.run(model, TEXTS)
    assert [ids[mask].tolist() for ids, mask in zip(run.ids, run.mask, strict=True)] == (
        transformers.AutoTokenizer.from_pretrained(name)(TEXTS).input_ids
    )
    ours, theirs, exact = (
        logits[run.mask].log_softmax(-1).detach()
        for logits in (run.logits, single(run.ids).logits, double(run.ids).logits)
    )
    # Pythia's huge attention scores cost any float32 implementation more than 1e-3.
    close(ours, exact, max(1e-3, 2 * float((theirs - exact).abs().max())))


@pytest.mark.parametrize("edits", [[], [ls.zero("L0MLP"), ls.scale("L1H1", 3, site="scores")]])
def test_attention_from_one_token_is_a_row_of_the_whole_pattern(family, edits):
    text = " ".join(TEXTS[:2])
    patterns = ls.run(family.model, text, record="pattern", edits=edits)["pattern"][:, 0]
    table = ls.attention(family.model, text, position=-2, edits=edits)
    close(table["weight"].tolist(), patterns[:, :, -2, :-1].flatten())
    table = ls.attention(family.model, text, head="L2H3", edits=edits)
    close(
        table["weight"].tolist(), patterns[2, 3][table["position"].tolist(), table["key"].tolist()]
    )
