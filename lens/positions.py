"""Choosing the positions at which an edit acts."""

import operator
import re
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from layerscope.defaults import A_MASK
from layerscope.models.errors import InputError, check_range

from .components import parse_numbers

Positions = str | int | np.integer | Sequence[int] | slice | Tensor | np.ndarray
NAMED_POSITIONS: dict[str, slice | list[int]] = {
    "all": slice(None),
    "text": slice(1, None),
    "last": [-1],
}


def _parsed(choice: Positions) -> list[int] | slice | Bool[Tensor, "_batch _position"]:
    if isinstance(choice, str):
        if choice in NAMED_POSITIONS:
            return NAMED_POSITIONS[choice]
        if not re.fullmatch(r"(-?\d{1,6})?(:(-?\d{1,6})?){1,2}", choice):
            return parse_numbers(choice, "positions: all, text, last, or numbers such as 2,5-7")
        choice = slice(*(int(part) if part else None for part in choice.split(":")))
    if isinstance(choice, slice):
        check_range("A slice's step", 1 if choice.step is None else choice.step, 1)
        return choice
    try:
        given = torch.as_tensor(choice)
        if given.dtype == torch.bool:
            return given[None] if given.ndim == 1 else given
        return list(map(operator.index, torch.atleast_1d(given).tolist()))
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            "Positions are a name, whole numbers, a slice, or a mask of True and False."
        ) from None


def select_positions(
    choice: Positions, positions: Int[Tensor, "#batch position"], lengths: Int[Tensor, "batch 1"]
) -> Bool[Tensor, "batch position"]:
    """Which of the absolute `positions` are chosen, in prompts of the given `lengths`.

    Negative numbers count from each prompt's own end. Positions past it belong to an answer or to
    generated text: `all`, `text` and an open slice reach them.
    """
    positions, lengths = torch.broadcast_tensors(positions, lengths)

    def absolute(position: int) -> Tensor | int:
        return lengths + position if position < 0 else position

    choice = _parsed(choice)
    if isinstance(choice, slice):
        offsets = positions - absolute(choice.start or 0)
        chosen: Tensor = (offsets >= 0) & (offsets % (choice.step or 1) == 0)
        return chosen if choice.stop is None else chosen & (positions < absolute(choice.stop))
    if isinstance(choice, Tensor):
        shape = (len(lengths), int(lengths.max()))
        if choice.shape != shape:
            raise InputError(f"The position mask has shape {tuple(choice.shape)}, not {shape}.")
        inside = positions.clamp(0, shape[1] - 1)
        return choice.to(positions.device).gather(1, inside) & (positions == inside)
    chosen = torch.zeros_like(positions, dtype=torch.bool)
    for position in choice:
        chosen |= positions == absolute(position)
    return chosen


def check_positions(choice: Positions, lengths: Sequence[int], n_more: int = 0) -> None:
    """Refuse a choice that names a position which some prompt lacks, or that names none."""
    choice, shortest = _parsed(choice), min(lengths)
    for position in choice if isinstance(choice, list) else []:
        if not -shortest <= position < shortest + n_more:
            raise InputError(
                f"Position {position} is out of range: a prompt has {shortest} tokens."
            )
    ends = torch.tensor(lengths)[:, None]
    positions = torch.arange(max(lengths) + n_more)[None]
    if not (select_positions(choice, positions, ends) & (positions < ends + n_more)).any():
        raise InputError("The chosen positions hold no token, so the edit would do nothing.")


def positions_name(choice: Positions) -> str:
    """As `--positions` takes them."""
    if isinstance(choice, str):
        return choice
    parsed = _parsed(choice)
    if isinstance(parsed, slice):
        parts = [parsed.start, parsed.stop, *([parsed.step] if parsed.step else [])]
        return ":".join("" if part is None else str(part) for part in parts)
    return A_MASK if isinstance(parsed, Tensor) else ",".join(map(str, parsed))
