"""Standing edits: those that hold in every run of a sweep, the base run and the donors' too."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from layerscope.data.prompts import Sequences
from layerscope.defaults import A_MASK
from layerscope.lens.editing import Editor, Indices
from layerscope.lens.edits import Edits, Mean, listed_edits
from layerscope.lens.positions import positions_name
from layerscope.models.call import Hook
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError


class StandingEdits:
    """Tokens that the edits treat alike get the same mark, and only they may share a node."""

    def __init__(
        self,
        model: Decoder,
        edits: Edits,
        prompts: Sequences,
        donors: Sequences,
        n_more: int,
        bos: bool | None,
    ) -> None:
        over_prompts = Mean(prompts)  # and not over their donors
        listed = [
            replace(each, change=over_prompts)
            if isinstance(each.change, Mean) and each.change.reference is None
            else each
            for each in listed_edits(edits)
        ]
        if any(positions_name(each.positions) == A_MASK for each in listed):
            raise InputError("A sweep's standing edits take positions by name or number, no mask.")
        distinct = list(dict.fromkeys(map(tuple, [*prompts, *donors])))
        self._editor = Editor(model, listed, distinct, bos, n_more)
        self.sites = self._editor.sites
        tables = []
        for bound in self._editor.bound:
            if not bound.is_tokenwise:
                raise InputError(
                    f"A sweep runs the tokens that prompts share once, so {bound.edit!r} cannot "
                    "stand in it. Use zero, mean, a probe's edits, or replace, scale or add with "
                    "one value for all tokens, at any site but `scores` and `pattern`."
                )
            tables += [bound.chosen] + ([] if bound.mean_rows is None else [bound.mean_rows])
        self._width = tables[0].shape[1]
        treatments = torch.stack([table.cpu().long() for table in tables], dim=2).flatten(0, 1)
        # A mark is the place, among all prompts' positions, of the first token treated so.
        firsts: dict[tuple[int, ...], int] = {}
        marks = [firsts.setdefault(tuple(each), at) for at, each in enumerate(treatments.tolist())]
        self._marks = {
            prompt: marks[row * self._width : (row + 1) * self._width]
            for row, prompt in enumerate(distinct)
        }

    def marks_of(self, prompt: Sequence[int]) -> list[int]:
        """For each position of the prompt, and of any answer."""
        return self._marks[tuple(prompt)]

    def hook(self, marks: Indices) -> Hook:
        return self._editor.hook(marks % self._width, marks // self._width)
