"""What a task's answers mean, where a cell can be read in two ways.

No rule says whether `join` has a space before it after `os.path.`, or whether `5335` is a number
or a token's id. The unedited model can.
"""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from statistics import median

import torch
from jaxtyping import Float
from torch import Tensor

from layerscope.data.tables import Row
from layerscope.lens.causal.sweep.engine import Sweep
from layerscope.lens.causal.sweep.forest import Branch, Example
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError

from .answers import reads_as_prose, spellings, split_answers

log = logging.getLogger(__name__)

Answers = Sequence[str | int]  # the answer and any foil, as exact text or as token ids

_NAMES_IDS = re.compile(r"(?:^|[_\s.-])(?i:idx|ids?|index|indices)$|[a-z]I[dD][xs]?$")
_SMALLEST_WORD_ID = 256  # below this lie single bytes, and the numbers of choices or of years
_ROWS_ASKED, _CLEAR_LEAD = 16, 3.0  # in nats
_PROSE_LEAD = 6.0  # `import tensor` + `flow` has over 11, and `He walked in` + `to` has less
_WHOLE_NUMBER = re.compile(r"\s*([0-9]{1,9})(?:\.0)?\s*")


def read_answers(
    model: Decoder, rows: list[Row], columns: Mapping[str, str], exact: bool, bos: bool | None
) -> list[Answers]:
    """`columns` has the table's own names for `answer` and `foil`."""
    roles = [role for role in columns if rows[0].cells[role]]
    prompts = [row.cells["prompt"] for row in rows]
    written = [[row.cells[role] for role in roles] for row in rows]
    if exact:
        return [*written]
    numbers = [[_WHOLE_NUMBER.fullmatch(cell) for cell in cells] for cells in written]
    if all(map(all, numbers)):
        digits = [[match[1] for match in matches if match] for matches in numbers]
        ids = [list(map(int, cells)) for cells in digits]
        if _are_token_ids(model, prompts, ids, columns["answer"], bos):
            log.info("The column %r is read as this model's token ids", columns["answer"])
            return [*ids]
        if _has_stray_points(model, prompts, written, bos):
            log.info("The column %r is read as whole numbers, without `.0`", columns["answer"])
            written = digits
    return _likelier_spellings(model, prompts, written, bos)


def as_prose(rows: list[Row]) -> list[Answers]:
    """For rows whose spelling is known to be the usual one."""
    return [
        [
            spellings(cells["prompt"], cells[role])[0]
            for role in ("answer", "foil")
            if cells.get(role)
        ]
        for _, cells, _ in rows
    ]


def _likelier_spellings(
    model: Decoder, prompts: list[str], written: list[list[str]], bos: bool | None
) -> list[Answers]:
    chosen: list[Answers] = []
    doubtful: dict[int, tuple[Answers, Answers]] = {}
    for row, (prompt, cells) in enumerate(zip(prompts, written, strict=True)):
        usual, other = zip(*(spellings(prompt, cell) for cell in cells), strict=True)
        chosen.append(usual)
        if usual != other:
            doubtful[row] = usual, other
    if not doubtful:
        return chosen
    questions = [(prompts[row], [*usual, *other]) for row, (usual, other) in doubtful.items()]
    # An answer and its foil are spelled alike, so their probabilities count together.
    scores = _log_probabilities(model, questions, bos).unflatten(1, (2, -1)).logsumexp(dim=2)
    plainly_expected = _PROSE_LEAD - 1 - math.log(model.config.vocab_size)
    changed = []
    for row, (as_usual, as_other) in zip(doubtful, scores.tolist(), strict=True):
        if reads_as_prose(prompts[row], written[row][0]):
            as_usual = max(as_usual + _PROSE_LEAD, plainly_expected)
        if as_other > as_usual:
            chosen[row] = doubtful[row][1]
            changed.append(prompts[row][-20:] + str(chosen[row][0]))
    if changed:
        log.info(
            "In %d rows the model expects other spacing than prose has, as in %r",
            len(changed),
            changed[0],
        )
    return chosen


def _has_stray_points(
    model: Decoder, prompts: list[str], written: list[list[str]], bos: bool | None
) -> bool:
    """pandas writes 1945 as `1945.0` once its column has had a gap. `Web 2.0` is meant so."""
    if not all(cell.strip().endswith(".0") for cells in written for cell in cells):
        return False
    questions: list[tuple[str, Answers]] = []
    for prompt, cells in zip(prompts[:_ROWS_ASKED], written, strict=False):
        answer = spellings(prompt, cells[0])[0]
        questions.append((prompt, [answer, answer.removesuffix(".0")]))
    with_point, without = _log_probabilities(model, questions, bos).mean(dim=0).tolist()
    return bool(without > with_point + _CLEAR_LEAD)


def _are_token_ids(
    model: Decoder, prompts: list[str], ids: list[list[int]], column: str, bos: bool | None
) -> bool:
    numbers = [number for row in ids for number in row]
    may_be_ids = median(numbers) >= _SMALLEST_WORD_ID and max(numbers) < model.config.vocab_size
    advice = "To score its digits, pass `--exact-answers`, with any space that comes before them."
    is_named_so = bool(_NAMES_IDS.search(column))
    if not may_be_ids:
        if is_named_so:
            raise InputError(
                f"The column {column!r} holds numbers from {min(numbers)} to {max(numbers)}, which "
                f"are hardly this model's token ids. Name a column of text. {advice}"
            )
        return False
    questions: list[tuple[str, Answers]] = [
        (prompt, [row[0], *spellings(prompt, str(row[0]))])
        for prompt, row in zip(prompts[:_ROWS_ASKED], ids, strict=False)
    ]
    as_ids, *as_digits = _log_probabilities(model, questions, bos).mean(dim=0).tolist()
    if is_named_so:  # `user_id` may well hold what the prompt asks for
        return bool(as_ids + _CLEAR_LEAD > max(as_digits))
    if as_ids > max(*as_digits, -math.log(model.config.vocab_size)) + _CLEAR_LEAD:
        raise InputError(
            f"The column {column!r} seems to hold token ids: the model expects those tokens, "
            f"and not the digits. If so, rename it to `{column}_id`. {advice}"
        )
    return False


def _log_probabilities(
    model: Decoder, questions: Sequence[tuple[str, Answers]], bos: bool | None
) -> Float[Tensor, "prompt answer"]:
    """Minus infinity for what the model cannot run, which is refused later by its row."""
    examples, places = [], []
    for row, (prompt, answers) in enumerate(questions):
        shared, continuations = split_answers(model.tokenizer, prompt, answers, bos)
        for column, ids in enumerate(continuations):
            is_known = max(shared + ids) < model.config.vocab_size
            if shared and is_known and len(shared + ids) - 1 <= model.config.context:
                examples.append(Example(shared, [Branch(ids, 1.0)]))
                places.append((row, column))
    scores = torch.full((len(questions), len(questions[0][1])), -torch.inf)
    if examples:
        scores[tuple(zip(*places, strict=True))] = Sweep(model, examples).base_scores()
    return scores
