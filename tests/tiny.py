"""Tiny random checkpoints, saved by `transformers`, and what several test files feed them."""

import json

import pandas as pd
import tokenizers
import torch
import transformers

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
FAMILIES = {"gpt2": {}}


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
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith("weight")
            centre = 1 if is_gain and "gemma" not in family else 0
            parameter.normal_(centre, 0.2, generator=generator)
    model.save_pretrained(folder, **save or {})
    make_tokenizer(adds_bos=family in ("llama", "gemma2")).save(str(folder / "tokenizer.json"))
    return model.eval()


def edit_config(folder, remove=(), **changes):
    path = folder / "config.json"
    config = {
        key: value for key, value in json.loads(path.read_text()).items() if key not in remove
    }
    path.write_text(json.dumps(config | changes))


def close(actual, expected, tolerance=1e-4):
    actual, expected = (torch.as_tensor(x).detach().double() for x in (actual, expected))
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
