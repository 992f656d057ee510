"""Tiny random checkpoints, saved by `transformers`, and what several test files feed them."""

import copy
import json
import os
import socket
import subprocess
import sys

import pandas as pd
import tokenizers
import torch
import transformers

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
END = "<|endoftext|>"
TEXTS = [
    "The cat sat on the mat, and the dog slept by the door.",
    "The cat sat on the roof until the rain came.",
    "When John and Mary went to the shops, John gave the bag to Mary.",
    "Prices rose by 17% in 1994, then fell.",
    "猫が好き 🦊 café",
    "Hi",
]
TASK = pd.DataFrame(
    {
        "prompt": ["The cat sat on the", "When John and Mary went to the", "The dog sat on the"],
        "answer": ["mat", "shops", "roof"],
        "foil": ["door", "rain", "mat"],
    }
)
NUMBERED_PETS = pd.DataFrame(
    {"text": [f"{w} {n}" for w in ("cat", "dog") for n in range(20)], "label": [0] * 20 + [1] * 20}
)
SIZES = {
    "vocab_size": 400,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48, "head_dim": 12}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 5}
GEMMA = GROUPED | {"sliding_window": 4, "query_pre_attn_scalar": 20, "final_logit_softcapping": 3.0}
FAMILIES = {
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 48, "rotary_pct": 0.5},
    "llama": GROUPED | {"attention_bias": True, "mlp_bias": True},
    "mistral": GROUPED | {"sliding_window": 5},
    "qwen2": GROUPED | QWEN_WINDOW | {"max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": GROUPED | QWEN_WINDOW | {"max_window_layers": 2},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0},
    "gemma3_text": GEMMA | {"attn_logit_softcapping": 2.0, "sliding_window_pattern": 2},
    "phi3": {
        **{"num_key_value_heads": 2, "intermediate_size": 48, "sliding_window": 6},
        **{"partial_rotary_factor": 0.5, "original_max_position_embeddings": 10},
        "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 9.0]},
    },
    "olmo2": {"num_key_value_heads": 2, "intermediate_size": 48},
    "mixtral": GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5},
    "qwen3_moe": GROUPED
    | QWEN_WINDOW
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    | {"mlp_only_layers": [0]},
}


def ioi_task():
    """The eight prompts of TransformerLens's exploratory analysis demo."""
    scenes = [
        ("When John and Mary went to the shops, {} gave the bag to", "John", "Mary"),
        ("When Tom and James went to the park, {} gave the ball to", "James", "Tom"),
        ("When Dan and Sid went to the shops, {} gave an apple to", "Sid", "Dan"),
        ("After Martin and Amy went to the park, {} gave a drink to", "Amy", "Martin"),
    ]
    rows = [
        (template.format(giver), other, giver, template.format(other))
        for template, *names in scenes
        for giver, other in (names, names[::-1])
    ]
    return pd.DataFrame(rows, columns=["prompt", "answer", "foil", "corrupted"])


def make_tokenizer(adds_bos=False):
    """Byte-level BPE with fewer tokens than the models have rows."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=390,
        special_tokens=[END],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(TEXTS[:3], trainer)
    if adds_bos:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{END} $A", special_tokens=[(END, 0)]
        )
    return tokenizer


def save_checkpoint(family, folder, seed=0, save=None, **settings):
    """Returns the `transformers` model. Norm weights and biases are random too."""
    config = transformers.AutoConfig.for_model(
        family, **copy.deepcopy(SIZES | FAMILIES[family] | settings)
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith("weight")
            centre = 1 if is_gain and "gemma" not in family else 0
            parameter.normal_(centre, 0.2, generator=generator)
    model.save_pretrained(folder, **save or {})
    make_tokenizer(adds_bos=family in ("llama", "gemma2")).save(str(folder / "tokenizer.json"))
    return on_device(model)


def on_device(reference):
    """A `transformers` model that, like ours, takes its ids from any device."""

    def moved(value):
        return value.to(DEVICE) if torch.is_tensor(value) else value

    def move_inputs(_, args, kwargs):
        return tuple(map(moved, args)), {name: moved(value) for name, value in kwargs.items()}

    reference.register_forward_pre_hook(move_inputs, with_kwargs=True)
    return reference.to(DEVICE).eval()


def edit_config(folder, remove=(), **changes):
    path = folder / "config.json"
    config = {
        key: value for key, value in json.loads(path.read_text()).items() if key not in remove
    }
    path.write_text(json.dumps(config | changes))


def close(actual, expected, tolerance=1e-4):
    actual, expected = (torch.as_tensor(x).detach().cpu().double() for x in (actual, expected))
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def torchrun(*words):
    """What two processes print, which meet on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"--master-addr 127.0.0.1 --master-port {free.getsockname()[1]}"
    runner = f"-m torch.distributed.run --nproc-per-node 2 {address}".split()
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.check_output([sys.executable, *runner, *words], env=environment)
