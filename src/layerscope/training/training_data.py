"""What a model is trained on: a corpus or a synthetic task, with a tokenizer made for it."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice, product
from random import Random
from typing import NamedTuple

import numpy as np
import pandas as pd
import tokenizers
import torch

from layerscope.data.corpus import MAX_TOKENS, CorpusReader
from layerscope.models.errors import InputError, check_range
from layerscope.models.tokenizer import END_OF_TEXT, Tokenizer
from layerscope.models.training import Sequences

_TOKENIZER_CHARACTERS = 20_000_000
_VALIDATION_ONE_IN, _MOST_VALIDATION_TOKENS = 20, 32_768
_SYLLABLES = [c + v for c in "bdklmnrstvz" for v in "aeiou"]


class TrainingData(NamedTuple):
    tokenizer: Tokenizer
    train: Sequences
    validation: Sequences
    task: pd.DataFrame | None = None  # of prompt and answer


def _trained_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Byte-level BPE, which can spell any text in any script."""
    check_range("vocab_size", vocab_size, 257, 1_000_000)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return Tokenizer(backend, 0, [0], adds_bos=True)


def corpus_training_data(reader: CorpusReader, vocab_size: int, context: int) -> TrainingData:
    """Documents end to end, cut into rows that each start with the BOS, as prompts will. The last
    twentieth is for validation."""
    check_range("The context", context, 2)

    def first_texts() -> Iterator[str]:
        room = _TOKENIZER_CHARACTERS
        for text in reader.texts():
            yield text
            if (room := room - len(text)) < 0:
                return

    tokenizer, parts, room = (
        _trained_tokenizer(list(first_texts()), vocab_size),
        [],
        reader.max_tokens or MAX_TOKENS + 1,
    )
    texts = reader.texts()
    while room > 0 and (some := list(islice(texts, 256))):
        ids = [token for each in tokenizer.encode(some) for token in each][:room]
        parts.append(np.array(ids, np.int32))
        room -= len(ids)
    stream = torch.from_numpy(np.concatenate(parts or [np.zeros(0, np.int32)]))[1:]
    if len(stream) >= MAX_TOKENS:
        raise InputError(
            f"The corpus has over {MAX_TOKENS:,} tokens. Bound it with `--max-tokens`."
        )
    if len(stream) < 4 * context:
        raise InputError(
            f"The corpus has {len(stream)} tokens: too few for a context of {context}."
        )
    rows = torch.nn.functional.pad(stream.unfold(0, context, context), (1, 0))
    n_held = max(1, min(len(rows) // _VALIDATION_ONE_IN, _MOST_VALIDATION_TOKENS // context))
    return TrainingData(
        tokenizer, Sequences(rows[:-n_held], context), Sequences(rows[-n_held:], context)
    )


def _words(count: int, random: Random) -> list[str]:
    return random.sample([a.title() + b for a, b in product(_SYLLABLES, repeat=2)], count)


def _of_rows(rows: list[tuple[str, str]], n_train: int) -> TrainingData:
    """Only the answer is scored. With no rows held out, validation is recall of the training
    ones."""
    texts = [f"{prompt} {answer}" for prompt, answer in rows]
    tokenizer = _trained_tokenizer(texts * 2, 100_000)  # room for every word to be one token
    ids, first = torch.tensor(tokenizer.encode(texts)), n_train % len(rows)
    task = pd.DataFrame(rows[first:], columns=["prompt", "answer"])
    return TrainingData(tokenizer, Sequences(ids[:n_train], 1), Sequences(ids[first:], 1), task)


def facts(size: int = 1024, seed: int = 0) -> TrainingData:
    """An invented person's two names, and then their town. Neither name alone gives it away."""
    check_range("The number of facts", size, 4, 1_000_000)
    random, n_names = Random(seed), int(np.ceil(size**0.5))
    words = _words(2 * n_names + 32, random)
    people = random.sample(list(product(words[:n_names], words[n_names:-32])), size)
    return _of_rows([(" ".join(person), random.choice(words[-32:])) for person in people], size)


ORDER_LENGTH = 4


def order(size: int = 8192, seed: int = 0) -> TrainingData:
    """Four different words and a question mark, and then the word that came first."""
    check_range("The number of rows", size, 10, 40_000)
    random = Random(seed)
    words = _words(16, random)
    rows: dict[str, str] = {}
    while len(rows) < size:
        listed = random.sample(words, ORDER_LENGTH)
        # The first word has a space before it too, or its token would give it away.
        rows[f" {' '.join(listed)} ?"] = listed[0]
    return _of_rows(list(rows.items()), size - size // 10)


SYNTHETIC: dict[str, Callable[..., TrainingData]] = {"facts": facts, "order": order}
