"""From what a user passes as prompts to checked token ids."""

from collections.abc import Iterable, Mapping, Sequence, Set
from numbers import Integral
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from layerscope.defaults import FROM_PYTHON
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError, excerpt
from layerscope.models.tokenizer import whole_characters

Prompts = str | Iterable[Any]  # texts, ids, or what a tokenizer of `transformers` gives
Sequences = Sequence[Sequence[int]]

_FORMS = "Prompts must be a string, a list of strings, token ids, or a tokenizer's output"


def encode_prompts(model: Decoder, prompts: Prompts, bos: bool | None = None) -> list[list[int]]:
    """Text is tokenised. Ids are used as they are, less any that an attention mask hides."""
    if isinstance(prompts, Mapping) and "input_ids" in prompts:
        return _checked_ids(model, prompts["input_ids"], prompts.get("attention_mask"))
    # Iterating these would give their keys, their columns or their bytes, or no fixed order.
    is_misleading = isinstance(prompts, Mapping | Set | bytes) or hasattr(prompts, "columns")
    if is_misleading or not isinstance(prompts, Iterable):
        raise InputError(f"{_FORMS}, not a {type(prompts).__name__}.")
    texts = [prompts] if isinstance(prompts, str) else _listed(prompts)
    if not texts:
        raise InputError("There are no prompts.")
    if not all(isinstance(text, str) for text in texts):
        return _checked_ids(model, texts)
    sequences = model.tokenizer.encode(texts, bos)
    for text, sequence in zip(texts, sequences, strict=True):
        check_fits(model, sequence, f"The prompt {excerpt(text)}")
    return sequences


def _listed(values: Any) -> list[Any]:
    if isinstance(values, Tensor | np.ndarray):
        return list(np.atleast_1d(values.cpu() if isinstance(values, Tensor) else values).tolist())
    return [_listed(each) if isinstance(each, Tensor | np.ndarray) else each for each in values]


def _checked_ids(model: Decoder, ids: Any, mask: Any = None) -> list[list[int]]:
    rows, masks = _listed(ids), None if mask is None else _listed(mask)
    if not any(isinstance(row, list | tuple) for row in rows):
        rows, masks = [rows], masks and [masks]
    for token in (t for row in rows for t in (row if isinstance(row, list | tuple) else [None])):
        if isinstance(token, Mapping):
            raise InputError(f"{_FORMS}. Write a chat out with its template first.")
        if not isinstance(token, Integral) or isinstance(token, bool):
            raise InputError(f"{_FORMS}. Ids are whole numbers, as [batch, position].")
    for number, real in enumerate(masks or ()):
        rows[number] = [token for token, is_real in zip(rows[number], real, strict=True) if is_real]
    for row in rows:
        model.check_ids(torch.tensor([row], dtype=torch.long))
    return [list(map(int, row)) for row in rows]


def text_of(model: Decoder, prompt: Prompts, ids: list[int], bos: bool | None) -> str:
    """A prompt as it was written, or else as its ids spell it."""
    if isinstance(prompt, str):
        return whole_characters(prompt)
    prefix = model.tokenizer.prefix(bos)
    return model.tokenizer.vocabulary.text(ids[len(prefix) :] if ids[:1] == prefix else ids)


def spelling_of(
    model: Decoder, texts: list[str], sequences: list[list[int]], bos: bool | None
) -> dict[str, str]:
    """For a manifest: a mark, if a command that is given these texts would run other ids."""
    return {} if model.tokenizer.encode(texts, bos) == sequences else {FROM_PYTHON: "token ids"}


def check_fits(model: Decoder, sequence: Sequence[int], what: str) -> None:
    if not sequence:
        raise InputError(f"{what} has no tokens.")
    if len(sequence) > model.config.context:
        raise InputError(
            f"{what} is too long: it has {len(sequence)} tokens, and the model's context holds "
            f"{model.config.context}."
        )
    if max(sequence) >= model.config.vocab_size:
        raise InputError(f"{what} has the token id {max(sequence)}, which the model lacks.")


def pad(
    sequences: Sequences, device: torch.device
) -> tuple[Int[Tensor, "batch position"], Bool[Tensor, "batch position"]]:
    """Ids padded on the right, and a mask of the real ones.

    The mask comes from lengths, since padding, BOS and end-of-text may share an id.
    """
    lengths = torch.tensor([len(sequence) for sequence in sequences])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    ids = torch.zeros(mask.shape, dtype=torch.long)
    ids[mask] = torch.tensor([token for sequence in sequences for token in sequence])
    return ids.to(device), mask.to(device)
