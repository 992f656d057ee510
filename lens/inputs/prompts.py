"""From what a user passes as prompts to checked token ids."""

from collections.abc import Iterable, Sequence

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from ...models.decoder import Decoder
from ...models.errors import InputError, excerpt

Prompts = str | Iterable[str] | Int[Tensor, "..."]
Sequences = Sequence[Sequence[int]]


def encode_prompts(model: Decoder, prompts: Prompts, bos: bool | None = None) -> list[list[int]]:
    """Text is tokenised; a tensor of ids is used as it is."""
    if isinstance(prompts, Tensor):
        if prompts.ndim not in (1, 2) or not prompts.numel():
            raise InputError(f"Ids must be [batch, position], not {list(prompts.shape)}.")
        ids = torch.atleast_2d(prompts)
        model.check_ids(ids)
        return list(ids.tolist())
    texts = [prompts] if isinstance(prompts, str) else list(prompts)
    if not texts or not all(isinstance(text, str) for text in texts):
        raise InputError("Prompts must be a string, one or more strings, or a tensor of ids.")
    sequences = model.tokenizer.encode(texts, bos)
    for text, sequence in zip(texts, sequences, strict=True):
        check_fits(model, sequence, f"The prompt {excerpt(text)}")
    return sequences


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
