"""Loading: the same logits as `transformers`, or a refusal by name."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import layerscope as ls
from tiny import FAMILIES, SIZES, close, edit_config, save_checkpoint


def assert_same_logits(folder, lengths=(7, 100), **options):
    """Against what `transformers` makes of the same files."""
    model = ls.load(folder)
    for length in lengths:
        reference = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )
        ids = torch.randint(1, 390, (2, length))
        expected = reference(ids).logits
        assert expected.std() > 0.5
        close(model(ids), expected)
        close(ls.run(model, ids, record="pattern").logits, expected)


def test_every_family_matches_transformers(family):
    assert_same_logits(family.folder)


LONGROPE = {
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
}
ORIGINAL = {"original_max_position_embeddings": 32}


@pytest.mark.parametrize("spelling", ["old", "new"])
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | ORIGINAL,
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.88} | ORIGINAL,
        {
            "rope_type": "yarn",
            "factor": 4.0,
            "mscale": 0.7,
            "mscale_all_dim": 1.2,
            "beta_fast": 4,
            "truncate": False,
        }
        | ORIGINAL,
        {"rope_type": "longrope", "factor": 4.0} | LONGROPE | ORIGINAL,
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rotary_scalings_in_both_spellings(tmp_path, rope, spelling):
    context = 32 if rope["rope_type"] == "dynamic" else 128
    parameters = rope | {"rope_theta": 500_000.0}
    save_checkpoint("llama", tmp_path, rope_parameters=parameters, max_position_embeddings=context)
    if spelling == "old":
        old = {key.replace("rope_type", "type"): value for key, value in rope.items()}
        edit_config(tmp_path, ["rope_parameters"], rope_theta=500_000.0, rope_scaling=old)
    assert ls.load(tmp_path).config.rotary.theta == 500_000
    assert_same_logits(tmp_path)


@pytest.mark.parametrize(
    ("name", "remove", "changes"),
    [
        ("gpt2", [], {"scale_attn_by_inverse_layer_idx": True}),
        ("gpt2", [], {"scale_attn_weights": False, "activation_function": "relu"}),
        ("gpt_neox", ["rope_parameters"], {"rotary_pct": 0.75, "rotary_emb_base": 300}),
        ("gpt_neox", ["rope_parameters"], {"use_parallel_residual": False}),
        ("mistral", [], {"sliding_window": None}),
        ("mistral", [], {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}),
        ("qwen2", ["layer_types"], {}),
        ("qwen2", ["layer_types"], {"use_sliding_window": False}),
        ("gemma2", ["layer_types"], {"hidden_act": "gelu"}),
        (
            "gemma3_text",
            ["layer_types", "rope_parameters", "_sliding_window_pattern"],
            {"sliding_window_pattern": 3, "rope_theta": 5000.0, "rope_local_base_freq": 50.0}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
        (
            "phi3",
            ["rope_parameters"],
            {"rope_scaling": {"type": "su", "short_factor": [1.0, 2.0], "long_factor": [3.0, 4.0]}}
            | {"partial_rotary_factor": 0.5},
        ),
        ("qwen3_moe", [], {"norm_topk_prob": True}),
    ],
)
def test_settings_that_change_the_computation(tmp_path, name, remove, changes):
    save_checkpoint(name, tmp_path)
    edit_config(tmp_path, remove, **changes)
    assert_same_logits(tmp_path)


def test_absent_keys_take_the_familys_defaults(family, tmp_path):
    save_checkpoint(family.name, tmp_path)
    shapes = ("size", "heads", "head_dim", "layers", "experts", "bias", "tie", "n_", "model_type")
    stored = json.loads((tmp_path / "config.json").read_text())
    optional = [key for key in stored if not any(part in key for part in shapes) or "rope" in key]
    edit_config(tmp_path, [*optional, "original_max_position_embeddings"])
    assert_same_logits(tmp_path)


@pytest.mark.parametrize("name", ["gemma2", "gemma3_text"])
def test_windows_in_every_layer(tmp_path, name):
    reference = save_checkpoint(name, tmp_path, num_hidden_layers=7, sliding_window_pattern=6)
    ids = torch.randint(1, 390, (1, 20))
    expected = reference(ids, output_attentions=True).attentions
    patterns = ls.run(ls.load(tmp_path), ids, record="pattern")["pattern"]
    close(patterns, torch.stack(expected))
    full = [layer for layer in range(7) if patterns[layer].tril(-4).any()]
    assert full == ([1, 3, 5] if name == "gemma2" else [5])


def test_the_text_decoder_of_a_multimodal_gemma(tmp_path):
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = transformers.Gemma3Config(
        text_config=SIZES | FAMILIES["gemma3_text"] | {"initializer_range": 0.2},
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    assert_same_logits(tmp_path)


@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16, torch.float64])
def test_shards_in_any_float_type(tmp_path, stored):
    reference = save_checkpoint("llama", tmp_path / "whole")
    reference.to(stored).save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    shards = sorted((tmp_path / "shards").glob("*.safetensors"))
    assert len(shards) > 2
    assert_same_logits(tmp_path / "shards")
    shards[1].unlink()
    with pytest.raises(ls.InputError, match=shards[1].name):
        ls.load(tmp_path / "shards")


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.1), ("float16", 0.02)])
def test_half_precision_stays_near_float32(family, dtype, tolerance):
    ids = torch.randint(1, 390, (2, 20))
    logits = ls.load(family.folder, dtype=dtype)(ids)
    assert logits.dtype == torch.float32
    assert (logits - family.model(ids)).abs().median() < tolerance


def change_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def test_tied_tensors_that_differ_stay_untied(tmp_path):
    save_checkpoint("qwen2", tmp_path)
    change_weights(
        tmp_path, lambda weights: weights.update({"lm_head.weight": torch.randn(400, 32) / 5})
    )
    assert not ls.load(tmp_path).config.tied
    assert_same_logits(tmp_path)


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        ({"model_type": "mamba"}, None, "'mamba' is not supported"),
        ({"quantization_config": {"bits": 4}}, None, "quantization_config"),
        ({"rope_parameters": {"rope_type": "spiral"}}, None, "rope type 'spiral'"),
        ({"rope_parameters": {"mrope_section": [1]}}, None, "mrope_section"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 2}}, None, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, None, "partial_rotary_factor"),
        ({"hidden_act": "xielu"}, None, "'xielu'"),
        ({"use_bidirectional_attention": True}, None, "use_bidirectional_attention"),
        ({"hidden_size": "wide"}, None, "wrong kind"),
        ({"intermediate_size": 50}, None, "config.json implies"),
        ({}, lambda weights: weights.pop(UP), "lacks the weight layers.1.mlp.up_proj"),
        ({}, lambda weights: weights.update(extra=torch.ones(1)), "does not use, extra"),
        ({}, lambda weights: weights.update({UP: weights[UP].char()}), "I8: quantised"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(tmp_path, settings, change, message):
    save_checkpoint("llama", tmp_path)
    edit_config(tmp_path, **settings)
    if change:
        change_weights(tmp_path, change)
    with pytest.raises(ls.InputError, match=message):
        ls.load(tmp_path)


def test_truncated_and_pickled_weights_are_refused(tmp_path):
    save_checkpoint("gpt2", tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ls.InputError, match="damaged or cut short"):
        ls.load(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ls.InputError, match="Only safetensors"):
        ls.load(tmp_path)
