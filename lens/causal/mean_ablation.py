"""Making a sweep write means."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace

from layerscope.data.prompts import Sequences
from layerscope.lens.means import site_means
from layerscope.models.sites import Site

from .sweep.engine import Sweep
from .sweep.forest import Example

_LARGEST_SHARE_OF_ONE_ANSWER = 0.75


def with_means(
    sweep: Sweep,
    sites: Collection[Site],
    reference: Sequences,
    *,
    by_position: bool,
    is_own: bool,
) -> Sweep:
    """`is_own` says that the reference is the task's own prompts."""
    prompts = [example.prompt for example in sweep.examples] if by_position else []
    means = site_means(sweep.model, sites, reference, prompts)
    if not by_position:
        return replace(sweep, means=means.tables)
    pairs = zip(sweep.examples, means.rows, strict=True)
    examples = [replace(example, mean_rows=rows) for example, rows in pairs]
    if is_own:
        examples = _pooled_where_answers_agree(examples)
    return replace(sweep, examples=examples, means=means.tables)


def _pooled_where_answers_agree(examples: list[Example]) -> list[Example]:
    """A template's mean keeps what its rows share, so it could not remove their one answer."""
    answers: dict[tuple[int, ...], Counter[str]] = defaultdict(Counter)
    for example in examples:
        right = [branch.ids for branch in example.branches if branch.weight > 0]
        answers[tuple(example.mean_rows[:1])][str(right)] += 1
    agreeing = {
        template
        for template, counts in answers.items()
        if max(counts.values()) > _LARGEST_SHARE_OF_ONE_ANSWER * counts.total()
    }
    return [
        replace(example, mean_rows=()) if tuple(example.mean_rows[:1]) in agreeing else example
        for example in examples
    ]
