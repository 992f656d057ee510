"""Recording and editing."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import layerscope as ls
from layerscope.lens.inspection.weights import largest
from layerscope.models.sites import AXES
from tiny import TEXTS, close

SITES = [name for name in AXES if name != "router"]
PROMPT = TEXTS[0]


@pytest.mark.parametrize("site", SITES)
def test_zeroing_any_site_changes_the_logits_and_is_recorded(tiny, site):
    run = ls.run(tiny, TEXTS, record=site, edits=ls.zero(site))
    assert not run[site].any()
    assert (run.logits - ls.run(tiny, TEXTS).logits)[0].abs().max() > 0.01


@pytest.mark.parametrize("site", SITES)
def test_no_edit_lets_a_token_see_the_future(tiny, site):
    ids = torch.randint(400, (1, 8)).repeat(2, 1)
    ids[1, -1] += 1
    logits = ls.run(tiny, ids, edits=ls.add(site, 0.5)).logits
    close(logits[0, :-1], logits[1, :-1])


@pytest.mark.parametrize("record", [(), "pattern"])
def test_huge_scores_do_not_leak_the_future(tiny, record):
    model = copy.deepcopy(tiny)
    with torch.no_grad():
        model.blocks[1].attention.qkv.weight[:64] *= 2000
    ids = torch.randint(399, (1, 12)).repeat(2, 1)
    ids[1, -1] += 1
    assert ls.run(model, ids, record="scores")["scores", 1].tril().min() < -1e6
    logits = ls.run(model, ids, record=record).logits
    close(logits[0, :-1], logits[1, :-1])


def test_each_edit_writes_what_it_says_at_the_chosen_positions(tiny):
    prompts, site = TEXTS[:2], ("resid_post", 1)
    clean = ls.run(tiny, prompts, record=site)
    before, vector = clean[site], torch.randn(32, device=tiny.device)
    mean = before[:, 1:][clean.mask[:, 1:]].mean(0)
    for edit, expected in (
        (ls.zero(site, positions=[2, -1]), 0 * before),
        (ls.scale(site, -2, positions="2,-1"), -2 * before),
        (ls.add(site, vector, positions=[2, -1]), before + vector),
        (ls.replace(site, vector, positions=[2, -1]), vector.expand_as(before)),
        (ls.mean(site, positions=[0, 2, -1]), mean.expand_as(before)),
        (ls.edit(site, torch.Tensor.tanh_, positions=[2, -1]), before.tanh()),
    ):
        wanted = before.clone()
        for row, length in enumerate(clean.mask.sum(1).tolist()):
            wanted[row, [2, length - 1]] = expected[row, [2, length - 1]]
        close(ls.run(tiny, prompts, record=site, edits=edit)[site], wanted)


@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        ("all", [0, 1, 2, 3, 4]),
        ("text", [1, 2, 3, 4]),
        ("last", [4]),
        ("1-2", [1, 2]),
        (slice(-2, None), [3, 4]),
        (slice(0, -1, 2), [0, 2]),
        (torch.tensor([[False, True, False, True, False]]), [1, 3]),
    ],
)
def test_ways_to_choose_positions(tiny, positions, expected):
    edit = ls.zero("L1H2", site="pattern", positions=positions)
    pattern = ls.run(tiny, torch.arange(5), record="pattern", edits=edit)["pattern", 1][0]
    assert (pattern.sum(-1) == 0).nonzero().tolist() == [[2, at] for at in expected]


def test_a_record_from_another_run_patches_this_one(tiny):
    clean, corrupted = torch.randint(400, (2, 1, 6))
    source = ls.run(tiny, clean, record="resid_pre")
    patched = ls.run(tiny, corrupted, edits=ls.replace(("resid_pre", 2), source["resid_pre", 2]))
    close(patched.logits, source.logits)


def test_the_mean_of_a_reference(tiny):
    reference = ls.run(tiny, TEXTS, record=("neurons", 1))
    expected = reference["neurons", 1][:, 1:][reference.mask[:, 1:]][:, 7].mean()
    run = ls.run(tiny, "Hi there", record="neurons", edits=ls.mean("L1N7", TEXTS))
    close(run["neurons", 1][0, -1, 7], expected)


def test_layers_past_the_last_record_wait_until_logits_are_read(tiny):
    calls = []
    with tiny.blocks[2].register_forward_hook(lambda *_: calls.append(1)):
        run = ls.run(tiny, PROMPT, record=["neurons", "embed"], layers=[1])
        assert not calls
        assert list(run.records) == [("embed", 0), ("neurons", 1)]
        logits, _ = run.logits, run.loss
        assert calls == [1]
    close(logits, tiny(run.ids))


def test_late_logits_are_refused_after_the_weights_change(tiny):
    model = copy.deepcopy(tiny)
    run = ls.run(model, PROMPT, record=("z", 0))
    with torch.no_grad():
        model.blocks[2].ffn.down.weight.zero_()
    with pytest.raises(ls.InputError, match="weights changed"):
        _ = run.logits


def test_gradients_flow_only_on_request_and_match_finite_differences(tiny):
    assert not ls.run(tiny, PROMPT).loss.requires_grad
    vector = torch.zeros(32, requires_grad=True)
    steer = ls.add(("resid_mid", 1), vector)
    run = ls.run(copy.deepcopy(tiny), PROMPT, record="neurons", edits=steer, grad=True)
    run.loss.backward()

    def slope(target, direction, **where):
        up, down = (ls.add(target, step * direction, **where) for step in (0.01, -0.01))
        return (ls.run(tiny, PROMPT, edits=up).loss - ls.run(tiny, PROMPT, edits=down).loss) / 0.02

    close(vector.grad[5], slope(("resid_mid", 1), torch.eye(32)[5]))
    close(run["neurons", 0].grad[0, 3, 9], slope("L0N9", 1.0, positions=3))
    assert run["neurons", 0].grad[0, 3, 9].abs() > 1e-3


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_hook_that_raises_leaves_nothing_behind(tiny, error):
    def fail(_):
        raise error

    baseline = ls.run(tiny, PROMPT).logits
    with pytest.raises(error):
        ls.run(tiny, PROMPT, edits=[ls.zero("L0H0"), ls.edit("L1MLP", fail)])
    assert torch.equal(ls.run(tiny, PROMPT).logits, baseline)


def test_recording_inside_an_ablation_leaves_it_on(tiny):
    inner = []

    def record(values):
        inner.append(ls.run(tiny, PROMPT, record="z")["z", 2])
        return values

    nested = ls.run(tiny, PROMPT, edits=[ls.edit("L0MLP", record), ls.zero("L2H1")])
    assert inner[0][:, :, 1].any()
    close(nested.logits, ls.run(tiny, PROMPT, edits=ls.zero("L2H1")).logits)


def test_in_place_work_reaches_neither_records_nor_the_model(tiny):
    clean = ls.run(tiny, PROMPT, record=("resid_post", 0))
    edit = ls.edit(("resid_pre", 1), torch.Tensor.zero_)
    assert torch.equal(
        ls.run(tiny, PROMPT, record="resid_post", edits=edit)["resid_post", 0],
        clean["resid_post", 0],
    )
    clean["resid_post", 0].zero_()
    close(clean.logits, tiny(clean.ids))


def test_two_threads_share_a_model(tiny):
    jobs = [[], [ls.zero("L1H1")]] * 20
    serial = [ls.run(tiny, TEXTS, edits=edits).logits for edits in jobs[:2]]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda edits: ls.run(tiny, TEXTS, edits=edits).logits, jobs))
    for number, logits in enumerate(results):
        close(logits, serial[number % 2], 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"record": "resid_pots"}, "Unknown site 'resid_pots'"),
        ({"record": ("neurons", 3)}, "layers 0-2"),
        ({"record": "router"}, "no 'router'"),
        ({"edits": ls.zero("nuerons")}, "Unknown site"),
        ({"edits": ls.zero("L1H4")}, "heads 0-3"),
        ({"edits": ls.zero("L1N128")}, "neurons 0-127"),
        ({"edits": ls.zero("L1X2")}, "not a component"),
        ({"edits": ls.zero("L1N2", site="v")}, "has no 'v'"),
        ({"edits": ls.zero("L1H0", positions=90)}, "Position 90"),
        ({"edits": ls.zero("L1H0", positions=[])}, "would do nothing"),
        ({"edits": ls.add("L1MLP", torch.ones(5))}, r"shape \[5\]"),
        ({"edits": ls.add("L1MLP", torch.nan)}, "Layer 1 produced"),
        ({"edits": ls.edit("L1MLP", lambda _: None)}, "must return a tensor"),
        ({"edits": ls.mean("L1MLP", "a")}, "larger reference"),
    ],
)
def test_mistakes_are_named(tiny, options, message):
    with pytest.raises(ls.InputError, match=message):
        ls.run(tiny, PROMPT, **options)


def test_a_run_too_large_for_memory_is_refused(gpt2):
    with pytest.raises(ls.InputError, match=r"ls\.collect"):
        ls.run(gpt2, torch.ones(100, 1000, dtype=torch.long), record="pattern")


def test_keys_values_and_circuits_reproduce_the_activations():
    sizes = {"vocab_size": 50, "context": 8, "width": 16, "n_layers": 1, "n_heads": 4}
    model = ls.Decoder(ls.Config(**sizes, n_kv_heads=2))  # its biases start at zero
    run = ls.run(model, torch.arange(6), record=SITES)
    site, block = {name: run[name, 0][0] for name in SITES}, model.blocks[0]
    inputs = block.attn_norm(site["resid_pre"])
    close(inputs @ ls.qk_matrix(model, "L0H3") @ inputs.T / 2, site["scores"][3], 1e-6)
    close(site["pattern"][3] @ inputs @ ls.ov_matrix(model, "L0H3"), site["head_out"][:, 3], 1e-6)
    key = ls.key_vector(model, "L0N5")
    close(block.ffn_norm(site["resid_mid"]) @ key, site["neuron_pre"][:, 5], 1e-6)
    values = torch.stack([ls.value_vector(model, f"L0N{n}") for n in range(64)])
    close(site["neurons"] @ values, site["mlp_out"], 1e-6)


def test_every_lens_row_uses_its_own_norm_and_the_last_is_the_prediction(tiny):
    run, table = ls.run(tiny, PROMPT, record="resid_post"), ls.logit_lens(tiny, PROMPT)
    norm = tiny.final_norm
    normed = torch.layer_norm(run["resid_post"][:, 0, -1], [32], norm.weight, norm.bias)
    expected = (normed @ tiny.embedding.T).softmax(-1)
    close(table["probability"].tolist(), expected.amax(-1))
    assert table["id"].iloc[-1] == run.logits[0, -1].argmax()
    close(table["probability"].iloc[-1], run.logits[0, -1].softmax(-1).max())


@given(st.integers(1, 3000), st.integers(1, 25))
def test_largest_is_topk(length, k):
    scores = torch.randn(3, length + k)
    values, columns = largest(scores, k)
    assert torch.equal(values, scores.topk(k).values)
    assert torch.equal(scores.gather(1, columns), values)


def test_numbers_from_a_table_and_a_load_in_inference_mode(tiny_folder):
    with torch.inference_mode():
        model = ls.load(tiny_folder)
    one = np.int64(1)
    given, plain = (
        ls.run(model, "Hi there", record="neurons", layers=n, edits=ls.zero("L0H0", positions=n))
        for n in (one, 1)
    )
    close(given["neurons"], plain["neurons"], 0)


def test_a_first_run_waits_for_no_library_of_tables(tiny_folder):
    script = (
        "import sys, layerscope as ls\n"
        "ls.run(sys.argv[1], 'Hi', record='z', edits=ls.zero('L0H0'))\n"
        "assert 'pandas' not in sys.modules"
    )
    subprocess.check_call([sys.executable, "-c", script, tiny_folder])
