"""Generation, against `transformers` and against a loop without a cache."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from scipy import stats

import layerscope as ls
from layerscope.results.reproducing import command_for
from tiny import TEXTS, save_checkpoint

PROMPTS = ["The cat sat on", TEXTS[2], "When John and Mary"]


def without_cache(model, prompt, n_tokens, edits=()):
    (ids,) = model.tokenizer.encode([prompt])
    start = len(ids)
    for _ in range(n_tokens):
        token = int(ls.run(model, torch.tensor(ids), edits=edits).logits[0, -1].argmax())
        if token == 0:
            break
        ids.append(token)
    return ids[start:]


@pytest.mark.parametrize("positions", [2, "all"])
def test_a_ragged_batch_with_edits_matches_a_loop_without_a_cache(family, positions):
    edits = [
        ls.zero("L0ATTN", positions=positions),
        ls.scale("L1H1", 9.0, positions=positions, site="v"),
    ]
    table = ls.generate(family.model, PROMPTS, max_new_tokens=8, edits=edits)
    for prompt, row in zip(PROMPTS, table.itertuples(), strict=True):
        assert row.ids == without_cache(family.model, prompt, 8, edits)
        assert row.unedited == family.model.tokenizer.vocabulary.text(
            without_cache(family.model, prompt, 8)
        )
    assert positions == 2 or (table["text"] != table["unedited"]).any()


def test_dynamic_rotary_turns_cached_keys_anew(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 8.0}
    save_checkpoint("llama", tmp_path, rope_parameters=rope, max_position_embeddings=8)
    model = ls.load(tmp_path)
    table = ls.generate(model, PROMPTS, max_new_tokens=20)
    assert table["ids"].tolist() == [without_cache(model, prompt, 20) for prompt in PROMPTS]


def test_greedy_gpt2_matches_transformers(gpt2):
    reference = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    ids = ls.run(gpt2, "The capital of France").ids
    expected = reference.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=20)
    assert (
        ls.generate(gpt2, ids, max_new_tokens=20)["ids"][0] == expected[0, ids.shape[1] :].tolist()
    )


@pytest.mark.parametrize(("top_k", "top_p"), [(6, None), (None, 0.3), (12, 0.6)])
def test_samples_follow_the_distribution_that_transformers_would_use(tiny, top_k, top_p):
    logits = ls.run(tiny, "Hi").logits[:, -1].cpu() / 0.7
    logits = transformers.TopKLogitsWarper(top_k or 400)(None, logits)
    expected = transformers.TopPLogitsWarper(top_p or 1.0)(None, logits)[0].double().softmax(-1)
    table = ls.generate(
        tiny, ["Hi"] * 3000, max_new_tokens=1, temperature=0.7, top_k=top_k, top_p=top_p
    )
    counts = Counter((*ids, 0)[0] for ids in table["ids"])
    assert sorted(counts) == expected.nonzero()[:, 0].tolist()
    assert (
        stats.chisquare([counts[n] for n in sorted(counts)], 3000 * expected[expected > 0]).pvalue
        > 0.001
    )


def test_a_seed_fixes_a_row_whatever_its_neighbours(tiny):
    def sample(prompts, seed):
        return ls.generate(tiny, prompts, temperature=1.0, seed=seed, max_new_tokens=10)["ids"][0]

    assert sample(PROMPTS, 1) == sample(PROMPTS[0], 1) != sample(PROMPTS[0], 2)


def test_streaming_gives_whole_characters(gpt2):
    pieces = []
    table = ls.generate(
        gpt2, "猫猫猫猫猫猫", max_new_tokens=9, on_text=lambda _, text: pieces.append(text)
    )
    assert pieces == ["猫"] * 3 and table["text"][0] == "猫猫猫"


def test_a_row_stops_at_the_end_of_text_and_others_go_on(tiny):
    ending = ls.replace(
        ("resid_post", 2), 1000 * tiny.embedding[0] / tiny.final_norm.weight, positions=6
    )
    table = ls.generate(tiny, PROMPTS[:2], max_new_tokens=8, edits=ending)
    assert list(map(len, table["ids"])) == [2, 8]


def test_the_context_limits_generation(tiny):
    assert (
        len(ls.generate(tiny, torch.ones(120, dtype=torch.long), max_new_tokens=9)["ids"][0]) == 9
    )
    with pytest.raises(ls.InputError, match="room to generate 9, not 10"):
        ls.generate(tiny, torch.ones(120, dtype=torch.long), max_new_tokens=10)


def test_a_neuron_steers_gpt2(gpt2):
    row = ls.generate(
        gpt2, "My favourite thing is", max_new_tokens=10, edits=ls.replace("L10N2601", 40.0)
    ).iloc[0]
    drinks = ("coffee", "tea", "drink", "beer")
    assert any(word in row["text"] for word in drinks)
    assert not any(word in row["unedited"] for word in drinks)


def test_the_command_steers_with_numbers_and_directions(command, tiny):
    direction = torch.randn(32)
    np.save("direction.npy", direction)
    flags = [
        "--zero",
        "L0H1",
        "--set",
        "L1N3=5",
        "--scale",
        "L2MLP=-1",
        "--add",
        "L1RESID=2*direction.npy",
    ]
    edits = [
        ls.zero("L0H1"),
        ls.replace("L1N3", 5),
        ls.scale("L2MLP", -1),
        ls.add(("resid_pre", 1), 2 * direction),
    ]
    (row,) = json.loads(command("generate", PROMPTS[0], *flags, "--json").out)
    assert row["ids"] == without_cache(tiny, PROMPTS[0], 40, edits)
    printed = command("generate", PROMPTS[0], *flags).out
    assert printed.startswith(PROMPTS[0]) and f"\nUnedited:\n{PROMPTS[0]}" in printed
    assert "should be COMPONENT=NUMBER" in command("generate", "Hi", "--set", "L1N3").err


def test_a_command_is_not_claimed_for_edits_in_an_order_that_it_cannot_give(tiny):
    edits = [ls.scale("L0N1", 2), ls.add("L0N1", 3)]
    kept, turned = (ls.generate(tiny, "Hi", edits=each).attrs for each in (edits, edits[::-1]))
    assert command_for(kept).count("L0N1=") == 2 and "from Python" in command_for(turned)
