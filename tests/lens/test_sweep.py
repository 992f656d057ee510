"""The sweep engine's one promise: it equals a full rerun for each edit."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import layerscope as ls
from layerscope.lens.causal.sweep import forest, screening
from layerscope.lens.causal.sweep.component_sets import ComponentSets
from layerscope.lens.causal.sweep.engine import Sweep
from layerscope.lens.causal.sweep.forest import Branch, Example
from layerscope.lens.components import KINDS
from layerscope.lens.means import site_means
from layerscope.lens.selecting import components_of
from layerscope.models import devices
from tiny import TASK, close

# Few distinct tokens, so that prompts often share prefixes.
tokens = st.lists(st.integers(0, 2), min_size=1, max_size=7)


@st.composite
def models(draw, block):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    stretched = ls.Rotary(scaling="dynamic", factor=4.0, original_context=4)
    config = ls.Config(
        **{
            "vocab_size": 9,
            "context": 16,
            "width": 16,
            "n_layers": 3,
            "n_heads": 4,
            "ffn_width": 6,
        },
        block=block,
        n_kv_heads=one_of(4, 2),
        positions=one_of("rotary", "learned", "sinusoidal", "none"),
        rotary=one_of(ls.Rotary(), stretched),
        norm=one_of("layer", "rms"),
        residual=one_of(True, True, False),
        gated=one_of(False, True),
        experts=one_of(None, ls.Experts(3, 2, 4, dense_layers=(1,))),
        windows=one_of((), (2, None, 3)),
        score_cap=one_of(None, 2.0),
        logit_cap=one_of(None, 3.0),
    )
    model, generator = ls.Decoder(config), torch.Generator().manual_seed(draw(st.integers(0, 99)))
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.5, generator=generator)
    return model


@st.composite
def examples(draw, with_donor):
    answers = draw(
        st.lists(st.lists(st.integers(0, 8), min_size=1, max_size=3), min_size=1, max_size=2)
    )
    prompt = draw(tokens)
    alike = st.lists(st.integers(0, 1), min_size=len(prompt), max_size=len(prompt))
    return Example(
        prompt,
        [Branch(*pair) for pair in zip(answers, (1.0, -1.0), strict=False)],
        n_read=draw(st.sampled_from([1, len(prompt)])),
        edited=draw(st.just(frozenset(range(10))) | st.frozensets(st.integers(0, 9))),
        donor=draw(alike | tokens) if with_donor else None,
    )


def rerun(model, example, group, means):
    """One plain forward pass for each answer, with a hook written here."""
    total = 0.0
    for answer, weight in example.branches:
        ids, donated = example.prompt + answer, {}
        if example.donor:
            model(torch.tensor([example.donor + answer[:-1]]), donated.setdefault)

        def hook(site, tensor, donated=donated):
            tensor = tensor.clone()
            for unit in (component.unit for component in group if component.site == site):
                for at in example.edited & set(range(tensor.shape[1])):
                    value = means[site][0][unit] if means else 0
                    if example.donor:
                        shift = len(example.donor) - len(example.prompt)
                        source = min(max(at + shift, int(shift != 0)), donated[site].shape[1] - 1)
                        value = donated[site][(0, source, *unit)]
                    tensor[(0, at, *unit)] = value
            return tensor

        scores = model(torch.tensor([ids[:-1]]), hook)[0].log_softmax(-1)
        first = len(example.prompt) - example.n_read
        total += weight * sum(float(scores[at, ids[at + 1]]) for at in range(first, len(scores)))
    return total


@pytest.mark.parametrize("block", ["pre", "post", "output", "sandwich", "parallel"])
@given(data=st.data())
@settings(max_examples=25)
def test_a_sweep_equals_one_full_rerun_per_edit(block, data):
    model, mode = data.draw(models(block)), data.draw(st.sampled_from(["zero", "mean", "resample"]))
    rows = data.draw(st.lists(examples(mode == "resample"), min_size=1, max_size=4))
    component = st.sampled_from(list(components_of(model.config, KINDS, range(3))))
    groups = data.draw(
        st.lists(st.lists(component, min_size=1, max_size=3), min_size=1, max_size=5)
    )
    sites = {component.site for group in groups for component in group}
    means = site_means(model, sites, [[0, 1, 2, 3, 4]]).tables if mode == "mean" else {}
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(forest, "_NODES_PER_TREE", data.draw(st.sampled_from([192, 8, 1])))
        if data.draw(st.booleans()):
            patch.setattr(devices, "is_accelerator", lambda _: True)
        memory_gb = data.draw(st.sampled_from([None, 0.001]))
        scores = Sweep(model, rows, means=means, memory_gb=memory_gb).run(ComponentSets.of(groups))
        close(scores.base, [rerun(model, row, [], {}) for row in rows], 5e-4)
        close(
            scores.edited,
            [[rerun(model, row, group, means) for row in rows] for group in groups],
            5e-4,
        )


def test_a_small_memory_budget_makes_smaller_batches_and_the_same_result(tiny):
    sizes = []
    with tiny.blocks[1].ffn.up.register_forward_hook(
        lambda _, __, out: sizes.append(out[..., 0].numel())
    ):
        large = ls.ablate(tiny, "neurons", TASK, layers=0)
        most, sizes[:] = max(sizes), []
        small = ls.ablate(tiny, "neurons", TASK, layers=0, memory_gb=0.001)
    assert max(sizes) * 4 * 128 < 1e6 / 4 and max(sizes) < most / 4
    close(small["effect"].tolist(), large["effect"].tolist(), 1e-5)


@pytest.mark.parametrize(
    "options",
    [{}, {"mode": "mean"}, {"mode": "resample", "positions": "last"}, {"metric": "kl"}],
    ids=str,
)
def test_top_reports_exact_effects_of_the_true_winners(tiny, monkeypatch, caplog, options):
    monkeypatch.setattr(screening, "_SMALLEST_ROUND", 10)
    caplog.set_level("INFO", "layerscope")
    everything = ls.ablate(tiny, "neurons", TASK, **options)
    expected = everything.loc[everything["effect"].abs().nlargest(4).index]
    table = ls.ablate(tiny, "neurons", TASK, top=4, **options)
    assert table["component"].tolist() == expected["component"].tolist()
    close(table["effect"].tolist(), expected["effect"].tolist(), 1e-5)
    assert table["screened"].all() and table["estimate_correlation"][0] > 0.6
    assert table.attrs["screening"]["edited"] < 384 and "Screened" in caplog.text


def test_winners_picked_from_noise_shrink_on_held_out_rows(tiny):
    random = np.random.default_rng(0)
    prompts = ["".join(random.choice(list("abcdefgh "), 6)) + "x" for _ in range(48)]
    answers = [random.permutation(["cat", "dog"]) for _ in prompts]
    task = pd.DataFrame(answers, columns=["answer", "foil"]).assign(prompt=prompts)
    table = ls.ablate(tiny, "neurons", task, top=10)
    everything = ls.ablate(tiny, "neurons", task).set_index("component")
    close(table["effect"].tolist(), everything["effect"][table["component"]].tolist(), 1e-5)
    chosen_on = (48 * table["effect"] - 12 * table["held_out"]) / 36
    assert (table["held_out"] * np.sign(chosen_on)).mean() < chosen_on.abs().mean() / 2


def test_a_built_in_task_checks_winners_on_fresh_rows(tiny):
    table = ls.ablate(tiny, "heads", "ioi", top=3, rows=8)
    longer = ls.ablate(tiny, list(table["component"]), "ioi", rows=40)
    close(table["effect"].tolist(), [each[:8].mean() for each in longer["per_prompt"]])
    close(table["held_out"].tolist(), [each[8:].mean() for each in longer["per_prompt"]])
