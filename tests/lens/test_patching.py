"""Patching, tracing, attribution and head scores."""

import json
from random import Random

import pandas as pd
import pytest
import torch
from pytest import approx

import layerscope as ls
from layerscope.lens.causal.tasks.generators import GENERATORS
from tiny import TASK, close, ioi_task

PAIRS = pd.DataFrame(
    {
        "prompt": ["The cat sat on the", "When John and Mary went to the"],
        "corrupted": ["The dog sat on the", "When Mary and John went to the"],
        "answer": ["mat", "shops"],
        "foil": ["door", "bag"],
    }
)


def effects(table):
    return table.set_index("component")["effect"]


def difference(model, run):
    """Each row of PAIRS's logit difference."""
    answers, foils = (
        [ids for (ids,) in model.tokenizer.encode(list(" " + PAIRS[column]), False)]
        for column in ("answer", "foil")
    )
    last = run.logits[[0, 1], run.mask.sum(1) - 1]
    return last[[0, 1], answers] - last[[0, 1], foils]


def both_runs(model):
    record = ["resid_pre", "q", "k", "v", "z", "neurons", "mlp_out"]
    return [ls.run(model, list(PAIRS[side]), record=record) for side in ("prompt", "corrupted")]


def share(model, patched):
    high, low = (difference(model, run).mean() for run in both_runs(model))
    return float((difference(model, patched).mean() - low) / (high - low))


def test_published_patching_values(gpt2):
    published = {"L10H7": -0.480, "L5H5": 0.343, "L8H6": 0.319, "L11H10": -0.278}
    published |= {"L8H10": 0.278, "L9H9": 0.264, "L7H9": 0.192}
    table = ls.patch(gpt2, "heads", ioi_task(), top=7)
    assert effects(table).to_dict() == approx(published, abs=2e-3)
    assert (table["clean"][0], table["corrupted"][0]) == approx((3.5519, -3.5519), abs=1e-3)
    by_position = ls.patch(gpt2, "L0MLP", ioi_task(), by_position=True)
    assert (
        by_position["effect"][10] == approx(0.851, abs=2e-3) and by_position["token"][10] == " John"
    )


def test_published_head_scores(gpt2):
    table = ls.heads(gpt2, bos=False).set_index("component")
    published = {
        "previous": {"L4H11": 0.992, "L3H7": 0.529, "L6H8": 0.499, "L2H2": 0.482},
        "duplicate": {"L0H5": 0.703, "L3H0": 0.678, "L0H1": 0.132},
        "induction": {"L5H1": 0.931, "L6H9": 0.926, "L5H5": 0.926, "L7H10": 0.904, "L7H2": 0.851},
    }
    for kind, leaders in published.items():
        assert table[kind].nlargest(len(leaders)).to_dict() == approx(leaders, abs=2e-3)


def test_the_sink_score_is_attention_to_the_first_position(tiny):
    drawn = torch.randint(100, 400, (2, 10), generator=torch.Generator().manual_seed(0))
    patterns = ls.run(tiny, drawn.repeat(1, 2), record="pattern")["pattern"]
    close(
        ls.heads(tiny, length=10, bos=False)["sink"].tolist(),
        patterns[..., 1:, 0].mean((1, 3)).flatten(),
    )


def test_published_attribution(gpt2):
    """The published figures are on weights whose value biases were folded out of the heads."""
    published = {"L9H9": 2.985, "L10H7": -1.899, "L9H6": 1.384, "L11H10": -0.970, "L10H0": 0.561}
    shares = effects(ls.attribute(gpt2, "heads", ioi_task()))
    # Each name is as often the answer as the foil, so a constant vector's share nearly cancels.
    assert shares[list(published)].to_dict() == approx(published, abs=0.01)
    assert shares.sum() == approx(3.5519, abs=1e-3)


@pytest.mark.parametrize("direction", ["restore", "corrupt"])
def test_patching_equals_plain_runs(tiny, direction):
    source, target = both_runs(tiny)[:: 1 if direction == "restore" else -1]
    prompts = list(PAIRS["corrupted" if direction == "restore" else "prompt"])
    values = {"L1H2": source["z", 1][:, :, 2], "L0N9": source["neurons", 0][..., 9]}
    values |= {"L2MLP": source["mlp_out", 2], "L1RESID": source["resid_pre", 1]}
    table = effects(ls.patch(tiny, list(values), PAIRS, direction=direction))
    by_position = ls.patch(tiny, list(values), PAIRS, direction=direction, by_position=True)
    assert table["L1RESID"] == approx(int(direction == "restore"), abs=1e-4)
    assert sorted(set(by_position["position"])) == list(range(-int(target.mask[0].sum()), 0))
    for name, position, effect in [
        *((name, "all", effect) for name, effect in table.items()),
        *by_position[["component", "position", "effect"]].itertuples(index=False),
    ]:
        patched = ls.run(tiny, prompts, edits=ls.replace(name, values[name], positions=position))
        assert effect == approx(share(tiny, patched), abs=1e-3)


@pytest.mark.parametrize("to", ["logits", "L2H1.q", "L2H1.k", "L1H3.v"])
def test_path_patching_equals_the_three_pass_recipe(tiny, to):
    (clean, corrupted), prompts = both_runs(tiny), list(PAIRS["corrupted"])
    table = effects(ls.patch(tiny, "heads", PAIRS, to=to))
    assert len(table) == {"l": 12, "2": 8, "1": 4}[to.lstrip("L")[0]]
    for sender, effect in table.items():
        frozen = [ls.replace(("z", layer), corrupted["z", layer]) for layer in range(3)]
        sent = ls.replace(sender, clean["z", int(sender[1])][:, :, int(sender[3])])
        patched = ls.run(tiny, prompts, record=list("qkv"), edits=[*frozen, sent])
        if to != "logits":
            received = patched[to[-1], int(to[1])][:, :, int(to[3])]
            patched = ls.run(tiny, prompts, edits=ls.replace(to[:4], received, site=to[-1]))
        assert effect == approx(share(tiny, patched), abs=1e-3)
    assert table.abs().max() > 0.01


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (TASK, {}, "row 1, has no corrupted prompt"),
        (
            PAIRS.assign(corrupted="The"),
            {},
            "row 1, the prompt has 6 tokens and the corrupted one 2",
        ),
        (PAIRS.assign(corrupted=PAIRS["prompt"]), {}, "score alike"),
        (PAIRS, {"to": "L1H1"}, "such as L8H6.v"),
        (PAIRS, {"to": "L0H1.q"}, "comes before L0H1"),
    ],
)
def test_what_cannot_be_patched_is_refused(tiny, task, options, message):
    with pytest.raises(ls.InputError, match=message):
        ls.patch(tiny, "heads", task, **options)


def test_tracing_equals_plain_runs_with_the_same_noise(tiny):
    prompt, (answer,) = "The cat sat on the", tiny.tokenizer.encode([" mat"], False)[0]
    table = ls.trace(tiny, prompt, subject="cat", answer="mat", samples=2, window=2)
    clean = ls.run(tiny, prompt, record=["resid_pre", "attn_out", "mlp_out"])
    seeds = torch.randint(2**31, (2, 6), generator=torch.Generator().manual_seed(0))[:, 2].tolist()
    noise = torch.stack(
        [torch.randn(1, 32, generator=torch.Generator().manual_seed(s)) for s in seeds]
    )
    blur = ls.add("embed", 3 * tiny.embedding.std().cpu() * noise, positions=2)

    def probability(*edits):
        return float(
            ls.run(tiny, [prompt] * 2, edits=[blur, *edits])
            .logits[:, -1]
            .softmax(-1)[:, answer]
            .mean()
        )

    assert table["corrupted"][0] == approx(probability(), rel=1e-4)
    for row in table.itertuples():
        layer, name = (
            int(row.component[1]),
            {"R": "resid_pre", "A": "attn_out", "M": "mlp_out"}[row.component[2]],
        )
        layers = [layer] if name == "resid_pre" else range(max(layer - 1, 0), layer + 1)
        edits = [ls.replace((name, n), clean[name, n], positions=row.position) for n in layers]
        assert row.effect == approx(probability(*edits) - probability(), abs=1e-7)
    assert set(table["token"][table["in_subject"]]) == {" cat"}


@pytest.mark.parametrize("by", ["layers", "heads", "neurons"])
def test_attributions_add_up_to_the_logit_before_its_cap(family, by):
    run = ls.run(family.model, list(PAIRS["prompt"]))
    if cap := family.model.config.logit_cap:
        run.logits = cap * torch.atanh(run.logits / cap)
    table = ls.attribute(family.model, by, PAIRS)
    close(table["per_prompt"].sum(), difference(family.model, run), 1e-3)
    assert (
        table["component"].iloc[[0, -1]].tolist() == ["embed", "bias"]
        and table["component"].is_unique
    )


def test_a_share_is_what_the_component_writes_through_the_frozen_norm(tiny):
    run = ls.run(tiny, "The cat sat on the", record=["head_out", "neurons", "resid_post"])
    spread = (run["resid_post", 2][0, -1].var(correction=0) + 1e-5).sqrt()
    direction = tiny.final_norm.weight * (
        tiny.embedding[tiny.tokenizer.encode([" mat"], False)[0][0]] - tiny.embedding.mean(0)
    )
    neuron = run["neurons", 0][0, -1, 9] * ls.value_vector(tiny, "L0N9")
    for by, name, vector in (
        ("heads", "L1H2", run["head_out", 1][0, -1, 2]),
        ("neurons", "L0N9", neuron),
    ):
        found = effects(ls.attribute(tiny, by, PAIRS[["prompt", "answer"]][:1]))[name]
        close(found, (vector - vector.mean()) / spread @ direction, 1e-5)


def test_attribution_is_refused_on_post_norm_blocks(tiny):
    sizes = {"vocab_size": 400, "context": 16, "width": 8, "n_layers": 1, "n_heads": 2}
    with pytest.raises(ls.InputError, match="Post-norm"):
        ls.attribute(ls.Decoder(ls.Config(**sizes, block="post"), tiny.tokenizer), "heads", PAIRS)


@pytest.mark.parametrize("task", GENERATORS)
def test_gpt2_solves_each_built_in_task_and_not_its_corruption(gpt2, task):
    row = ls.patch(gpt2, "L11MLP", task).iloc[0]
    assert row["clean"] > (0.6 if task == "greater-than" else 1.5) and row["corrupted"] < 0
    assert len(row["per_prompt"]) == 32


def test_greater_than_is_a_difference_of_probabilities(gpt2):
    cells = next(
        row
        for row in GENERATORS["greater-than"](Random(0))
        if len({len(ids) for ids in gpt2.tokenizer.encode([row["prompt"], row["corrupted"]])}) == 1
    )
    years = [ids for (ids,) in gpt2.tokenizer.encode([f"{year:02}" for year in range(100)], False)]
    shares, cut = (
        ls.run(gpt2, cells["prompt"]).logits[0, -1].softmax(-1)[years],
        int(cells["threshold"]) + 1,
    )
    baseline = ls.ablate(gpt2, "L11H0", "greater-than", rows=1)["baseline"][0]
    assert baseline == approx(float(shares[cut:].sum() - shares[:cut].sum()), abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "n_rows"),
    [
        (
            [
                "patch",
                "layers",
                "--task",
                "pairs.csv",
                "--prompt",
                "start",
                "--direction",
                "corrupt",
            ],
            6,
        ),
        (["patch", "resid", "--task", "pairs.csv", "--prompt", "start", "--by-position"], 18),
        (["trace", "The cat sat", "--subject", "cat", "--answer", "on"], 36),
        (["attribute", "heads", "--task", "pairs.csv", "--prompt", "start"], 17),
        (["heads"], 12),
    ],
)
def test_commands(command, arguments, n_rows):
    PAIRS.rename(columns={"prompt": "start"}).to_csv("pairs.csv", sep=";")
    assert "component" in command(*arguments).out
    assert len(json.loads(command(*arguments, "--json").out)) == n_rows
