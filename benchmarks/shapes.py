"""Random weights in the shapes of real models, with a tokenizer, made with no download."""

from itertools import islice
from random import Random
from typing import NamedTuple

import tokenizers
import torch
import transformers

import layerscope as ls
from layerscope.data.corpus import CorpusReader
from layerscope.data.labelled.passages import SAMPLES
from layerscope.lens.causal.tasks.generators import GENERATORS

_START = "<|endoftext|>"


def _sizes(layers: int, width: int, heads: int, kv_heads: int, **others: object) -> dict:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        **others,
    }


SHAPES = {
    "gpt2": ("gpt2", {}),
    # Llama 3.2 1B and Llama 3 8B
    "1b": ("llama", _sizes(16, 2048, 32, 8, intermediate_size=8192, vocab_size=128_256)),
    "8b": ("llama", _sizes(32, 4096, 32, 8, intermediate_size=14_336, vocab_size=128_256)),
    # A quarter of the layers of Qwen3-30B-A3B
    "moe": ("qwen3_moe", _sizes(12, 2048, 32, 4, head_dim=128, norm_topk_prob=True)),
}


class Twins(NamedTuple):
    ours: ls.Decoder
    theirs: transformers.PreTrainedModel


def twins(shape: str, device: str, dtype: torch.dtype) -> Twins:
    family, sizes = SHAPES[shape]
    config = transformers.AutoConfig.for_model(family, bos_token_id=0, eos_token_id=0, **sizes)
    torch.manual_seed(0)
    with torch.device(device):
        theirs = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    return Twins(ls.load(theirs, device=device, dtype=dtype, tokenizer=_tokenizer()), theirs)


def _tokenizer() -> transformers.PreTrainedTokenizerFast:
    """Every word of the sample corpus and of the IOI task is one token, as in a real one."""
    texts = [*CorpusReader(SAMPLES / "corpus").texts()]
    texts += [row["prompt"] for row in islice(GENERATORS["ioi"](Random(0)), 2000)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=30_000,
        special_tokens=[_START],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{_START} $A", special_tokens=[(_START, 0)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=_START)
