"""Real weights: agreement with `transformers`, and values that others have published."""

import pandas as pd
import pytest
import torch
import transformers
from pytest import approx

import layerscope as ls
from tiny import close, ioi_task

LONG = (
    "Natural language processing tasks, such as question answering, machine translation, reading "
    "comprehension, and summarization, are typically approached with supervised learning on "
    "taskspecific datasets."
)


def reference_sites(reference, ids):
    """Every site that `transformers` shows through its outputs or its modules."""
    found, handles, heads = {}, [], (12, 64)

    def keep(module, layer, inputs=None, outputs=None):
        def hook(_, given, made):
            if inputs:
                found[inputs, layer] = given[0]
            if outputs:
                found[outputs, layer] = made[0] if isinstance(made, tuple) else made

        handles.append(module.register_forward_hook(hook))

    for layer, block in enumerate(reference.transformer.h):
        keep(block, layer, "resid_pre", "resid_post")
        keep(block.attn.c_attn, layer, outputs="qkv")
        keep(block.attn.c_proj, layer, "z", "attn_out")
        keep(block.ln_2, layer, "resid_mid")
        keep(block.mlp.c_fc, layer, outputs="neuron_pre")
        keep(block.mlp.c_proj, layer, "neurons", "mlp_out")
    with torch.no_grad():
        output = reference(ids, output_attentions=True, output_hidden_states=True)
    for handle in handles:
        handle.remove()
    for layer, pattern in enumerate(output.attentions):
        found["pattern", layer] = pattern
        found["z", layer] = found["z", layer].unflatten(-1, heads)
        for name, part in zip("qkv", found.pop(("qkv", layer)).chunk(3, -1), strict=True):
            found[name, layer] = part.unflatten(-1, heads)
    return output.logits, found | {("embed", 0): output.hidden_states[0]}


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "distilbert/distilgpt2"])
def test_logits_and_sites_match_transformers_alone_and_padded(name):
    model = ls.load(name)
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = ["Cats", LONG, "猫が好き 🦊 café"]
    for row, prompt in enumerate(prompts):
        ids = tokenizer(tokenizer.bos_token + prompt, return_tensors="pt").input_ids
        logits, sites = reference_sites(reference, ids)
        length = ids.shape[1]
        close(model(ids).log_softmax(-1), logits.log_softmax(-1), 1e-3)
        for batch, at in (([prompt], 0), (prompts, row)):
            run = ls.run(model, batch, record=list(sites))
            assert run.ids[at, :length].tolist() == ids[0].tolist()
            close(run.logits[at, :length].log_softmax(-1), logits[0].log_softmax(-1), 1e-3)
            for site, expected in sites.items():
                ours = run[site][at]
                ours = ours[:, :length, :length] if site[0] == "pattern" else ours[:length]
                torch.testing.assert_close(ours, expected[0], atol=1e-3, rtol=1e-4)


def test_published_losses(gpt2):
    assert ls.run(gpt2, "Hello world!").loss == approx(5.331856, abs=1e-4)
    run = ls.run(gpt2, LONG)
    assert run.ids.shape == (1, 33)
    assert run.loss == approx(3.999, abs=1e-3)
    assert ls.run(gpt2, LONG, edits=ls.zero("L0H8", site="v")).loss == approx(4.117, abs=1e-3)
    # TransformerLens's processing moves this bias out of the head, so its "zero" leaves it in.
    block, rows = gpt2.blocks[0], slice(2 * 768 + 8 * 64, 2 * 768 + 9 * 64)
    bias = block.attention.qkv(block.attn_norm.bias)[rows]
    assert ls.run(gpt2, LONG, edits=ls.replace("L0H8", bias, site="v")).loss == approx(
        5.453, abs=1e-3
    )


def test_published_logit_differences(gpt2):
    (john,), (mary,) = gpt2.tokenizer.encode([" John", " Mary"], bos=False)
    template = "After John and Mary went to the store, {} gave a bottle of milk to"
    logits = ls.run(gpt2, [template.format("Mary"), template.format("John")]).logits[:, -1]
    close(logits[:, john] - logits[:, mary], [4.276, -2.738], 1e-3)
    assert logits[1].softmax(-1)[mary] == approx(0.7007, abs=1e-4)


def test_published_mean_of_the_eight_ioi_prompts(gpt2):
    assert ls.ablate(gpt2, "L9H9", ioi_task())["baseline"][0] == approx(3.5519, abs=1e-3)


def test_values_promote_the_published_tokens(gpt2):
    tokens = ls.project(gpt2, ls.value_vector(gpt2, "L10N2601"), top_k=4)["token"]
    assert tokens.tolist() == [" drinks", " soda", " tea", " coffee"]


def test_a_long_neighbour_changes_nothing_about_a_short_prompt(gpt2):
    edits, both = ls.zero("L0H8"), ["Cats", LONG + " They need data, and then more data."]
    alone, other, beside = (ls.run(gpt2, p, record="neurons", edits=edits) for p in (*both, both))
    length, other_length = alone.ids.shape[1], other.ids.shape[1]
    assert other_length >= 40
    close(beside["neurons"][:, 0, :length], alone["neurons"][:, 0], 1e-3)
    assert not beside["neurons"][:, 0, length:].any()
    total = alone.loss * (length - 1) + other.loss * (other_length - 1)
    assert beside.loss == approx(float(total) / (length + other_length - 2), abs=1e-4)
    task = pd.DataFrame({"prompt": both, "answer": "are"})
    effects = [ls.ablate(gpt2, "L0H8", rows)["per_prompt"][0][0] for rows in (task, task[:1])]
    assert effects[0] == approx(effects[1], abs=1e-3)


def test_the_context_holds_1024_tokens_with_the_bos(gpt2):
    assert ls.run(gpt2, " a" * 1023, record=("resid_post", 0)).ids.shape == (1, 1024)
    with pytest.raises(ls.InputError, match=r"1025 tokens.*1024"):
        ls.run(gpt2, " a" * 1024)


def test_a_cached_model_loads_without_the_network(gpt2, monkeypatch):
    def refuse(*_):
        raise AssertionError("tried to connect")

    monkeypatch.setattr("socket.socket.connect", refuse)
    monkeypatch.setattr("socket.getaddrinfo", refuse)
    assert ls.load().fingerprint() == gpt2.fingerprint()
