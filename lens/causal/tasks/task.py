"""A task as tokens: built in, read from a table, or made of a corpus's windows."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from random import Random

import pandas as pd
import torch

from layerscope.data.corpus import CorpusReader
from layerscope.data.formats.header import MissingColumn
from layerscope.data.prompts import check_fits
from layerscope.data.public import PUBLIC_TASKS
from layerscope.data.sources import is_on_hub
from layerscope.data.spacing import occurrences
from layerscope.data.tables import Row, Table, is_path, read_rows, source_name
from layerscope.lens.causal.sweep.forest import Branch, Example
from layerscope.lens.causal.sweep.metrics import Metric
from layerscope.lens.positions import NAMED_POSITIONS, Positions, check_positions, select_positions
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError, check_pairing, check_range, excerpt
from layerscope.options.shared import TaskOptions

from .answers import split_answers
from .generators import GENERATORS
from .readings import Answers, as_prose, read_answers

log = logging.getLogger(__name__)

DEFAULT_ROWS = 32  # of a built-in task
PUBLIC_ROWS = 100
MAX_ROWS = 100_000
_PROMPTS_KEPT, _FRUITLESS_DRAWS = 1000, 1000


@dataclass(frozen=True)
class Task:
    name: str
    examples: list[Example]  # with their positions chosen, and their corrupted prompts as donors
    places: list[str]  # each row's, for messages
    metric: str  # what the engine computes
    metric_name: str  # what people call it
    spare: list[Example] = field(default_factory=list)  # fresh rows of a built-in task

    def scored_by(self, asked: Metric | None) -> tuple[Metric, str]:
        """What the engine computes for the metric that was asked for, and its name."""
        if callable(asked):
            return asked, getattr(asked, "__name__", "function")
        return ("kl", "KL") if asked == "kl" else (self.metric, self.metric_name)

    def content(self) -> list[object]:
        """What identifies the task's data."""
        return [(example.prompt, example.branches, example.donor) for example in self.examples]

    def prompts(self, model: Decoder) -> list[str]:
        """The ends of the first rows' prompts, to show beside their effects."""
        tokenizer, shown = model.tokenizer, self.examples[:_PROMPTS_KEPT]
        ids = [e.prompt[e.prompt[:1] == tokenizer.prefix() :] for e in shown]
        return [tokenizer.vocabulary.text(each)[-200:] for each in ids]

    def check_corrupted(self) -> None:
        for place, example in zip(self.places, self.examples, strict=True):
            if example.donor is None:
                raise InputError(f"{place}, has no corrupted prompt: fill a `corrupted` column.")


def span_column(positions: Positions) -> str | None:
    """The task's column that `positions` names, if it names one."""
    if not isinstance(positions, str) or positions in NAMED_POSITIONS:
        return None
    return None if re.fullmatch(r"[-\d,:\s]*", positions) else positions


def read_task(
    model: Decoder, task: Table, options: TaskOptions | None = None, positions: Positions = "all"
) -> Task:
    options = options or TaskOptions()
    rows, bos = options.rows, options.bos
    name, span = source_name(task), span_column(positions)
    is_built_in = isinstance(task, str) and task in GENERATORS
    check_pairing("A column's name", options.names_columns(), "a task from a file", not is_built_in)
    if is_built_in:
        n_rows = DEFAULT_ROWS if rows is None else rows
        check_range("The number of rows", n_rows, 1, MAX_ROWS)
        read = _generate(model, name, n_rows + DEFAULT_ROWS, options.seed)
        n_rows = min(n_rows, len(read)) if rows is None and read else n_rows
        if len(read) < n_rows:
            raise InputError(f"The task {name} has only {len(read)} rows for this model.")
    elif isinstance(task, str) and task in PUBLIC_TASKS:
        table = PUBLIC_TASKS[task]()
        table.attrs["name"] = name
        read = _read_table(table, options, span, rows or PUBLIC_ROWS)
        n_rows = len(read)
    elif not is_path(task) or is_on_hub(task) or Path(task).expanduser().exists():
        read = _read_table(task, options, span, rows)
        n_rows = len(read)
    else:
        raise InputError(
            f"The task {name!r} is neither a file nor one of: "
            f"{', '.join(GENERATORS | PUBLIC_TASKS)}."
        )

    if ending := [row.place for row in read if row.cells["prompt"].endswith(" ")]:
        log.warning(
            "Prompts that end in a space: %d (first: %s). The space is scored with the answer.",
            len(ending),
            ending[0],
        )
    if "answer" in read[0].cells:
        names = {"answer": options.answer, "foil": options.foil or "foil"}
        if is_built_in and not options.exact_answers:
            answers = as_prose(read)
        else:
            answers = read_answers(model, read, names, options.exact_answers, bos)
        examples = [_encode(model, *pair, bos) for pair in zip(read, answers, strict=True)]
    else:
        examples = [_encode_years(model, row, bos) for row in read]
    if span:
        spans = [_span_positions(model, row, span, bos) for row in read]
        examples = [replace(e, edited=s) for e, s in zip(examples, spans, strict=True)]
    else:
        examples = at_positions(examples, positions)
    metric, metric_name = "log_probability", "log-probability"
    if "answer" not in read[0].cells:
        metric, metric_name = "probability", "probability difference"
    elif len(examples[0].branches) > 1:
        single = all(len(ids) == 1 for example in examples for ids, _ in example.branches)
        metric_name = "logit difference" if single else "log-probability difference"
    places = [row.place for row in read[:n_rows]]
    return Task(name, examples[:n_rows], places, metric, metric_name, examples[n_rows:])


def written_task(model: Decoder, options: TaskOptions, positions: Positions) -> Task:
    """A task of the texts that stand where the names of its columns would."""
    table = pd.DataFrame([options.columns()])
    table.attrs["name"] = "The task"
    plain = TaskOptions(exact_answers=options.exact_answers, rows=options.rows, bos=options.bos)
    return replace(read_task(model, table, plain, positions), name="")


def corpus_task(
    model: Decoder, reader: CorpusReader, context: int, options: TaskOptions, positions: Positions
) -> Task:
    """Each window is a row, and its score is the loss summed over its tokens."""
    windows = (
        each.ids for each in reader.windows(model, context, options.bos) if len(each.ids) > 1
    )
    examples = [
        Example(ids[:-1], [Branch(ids[-1:], -1.0)], n_read=len(ids) - 1)
        for ids in _at_most(windows, options.rows, "The corpus")
    ]
    places = [f"window {number}" for number in range(1, len(examples) + 1)]
    name = ", ".join(reader.names)
    return Task(name, at_positions(examples, positions), places, "log_probability", "loss")


def at_positions(examples: list[Example], positions: Positions) -> list[Example]:
    lengths = [len(example.prompt) for example in examples]
    check_positions(positions, lengths)
    every = torch.arange(max(example.length for example in examples))
    chosen = select_positions(positions, every[None], torch.tensor(lengths)[:, None])
    return [
        replace(example, edited=frozenset(every[row & (every < example.length)].tolist()))
        for example, row in zip(examples, chosen, strict=True)
    ]


def _at_most[Item](items: Iterable[Item], rows: int | None, what: str) -> list[Item]:
    if rows is not None:
        check_range("The number of rows", rows, 1, MAX_ROWS)
    taken = list(islice(items, rows or MAX_ROWS + 1))
    if not taken:
        raise InputError(f"{what} has no rows.")
    if len(taken) > MAX_ROWS:
        raise InputError(f"{what} has over {MAX_ROWS:,} rows. Take the first ones with `--rows`.")
    return taken


def _generate(model: Decoder, name: str, n_rows: int, seed: int) -> list[Row]:
    """Distinct prompts, each as long as its corrupted form under this model's tokenizer."""
    distinct: dict[str, dict[str, str]] = {}
    seen: set[tuple[str, str]] = set()
    n_fruitless = 0
    for cells in GENERATORS[name](Random(seed)):
        pair, n_fruitless = (cells["prompt"], cells["corrupted"]), n_fruitless + 1
        if pair not in seen and cells["prompt"] not in distinct:
            seen.add(pair)
            if len({*map(len, model.tokenizer.encode(pair))}) == 1:
                distinct[cells["prompt"]], n_fruitless = cells, 0
        if len(distinct) == n_rows or n_fruitless == _FRUITLESS_DRAWS:
            break
    return [Row(f"{name}, row {n}", cells) for n, cells in enumerate(distinct.values(), 1)]


def _read_table(
    table: Table, options: TaskOptions, span: str | None, rows: int | None
) -> list[Row]:
    named = {role: name for role, name in options.columns().items() if name}
    named |= {span: span} if span and span not in named else {}
    optional = [role for role in ("foil", "corrupted") if role not in named]
    names = named | {role: role for role in optional}
    try:
        as_written = list(names.values()) if options.exact_answers else []
        every = read_rows(table, list(named.values()), optional, as_written=as_written)
        found = _at_most(every, rows, source_name(table))
    except MissingColumn as error:
        raise InputError(f"{error} Name them with `--prompt`, `--answer` and `--foil`.") from error
    read = [Row(at, {role: cells[name] for role, name in names.items()}) for at, cells, _ in found]
    # A foil in only some rows would mix two metrics in one mean.
    for role in ("prompt", "answer", "foil"):
        empty = [row.place for row in read if not row.cells[role]]
        if empty and (role != "foil" or len(empty) < len(read)):
            raise InputError(f"{empty[0]}, has no {role}.")
    return read


def _encode_years(model: Decoder, row: Row, bos: bool | None) -> Example:
    """Years are cut off after a bracket, since some would merge with their century."""
    _, years = split_answers(model.tokenizer, "(", [f"{year:02}" for year in range(100)], bos)
    threshold = int(row.cells["threshold"])
    branches = [Branch(ids, 1.0 if n > threshold else -1.0) for n, ids in enumerate(years)]
    ids, donor = model.tokenizer.encode([row.cells["prompt"], row.cells["corrupted"]], bos)
    for sequence in (ids, donor):
        check_fits(model, sequence + max(years, key=len)[:-1], f"The prompt of {row.place},")
    return Example(ids, branches, donor=donor)


def _encode(model: Decoder, row: Row, answers: Answers, bos: bool | None) -> Example:
    prompt, corrupted = row.cells["prompt"], row.cells["corrupted"]

    def split(text: str) -> tuple[list[int], list[list[int]]]:
        ids, continuations = split_answers(model.tokenizer, text, answers, bos)
        if not ids:
            raise InputError(f"{row.place}, has no token before its answer.")
        for continuation in continuations:
            check_fits(model, ids + continuation[:-1], f"The prompt of {row.place},")
        return ids, continuations

    ids, continuations = split(prompt)
    if continuations[1:] == continuations[:1]:
        raise InputError(f"In {row.place}, the answer and the foil are the same.")
    branches = [Branch(*pair) for pair in zip(continuations, (1.0, -1.0), strict=False)]
    if not corrupted:
        return Example(ids, branches)
    donor, donor_continuations = split(corrupted)
    if donor_continuations != continuations:
        raise InputError(
            f"In {row.place}, the answer splits into other tokens after the corrupted prompt. "
            "End both prompts alike."
        )
    return Example(ids, branches, donor=donor)


def _span_positions(model: Decoder, row: Row, column: str, bos: bool | None) -> frozenset[int]:
    """The tokens of every place where the column's text stands in the prompt."""
    if column not in row.cells:
        choices = ", ".join([*NAMED_POSITIONS, *({"subject"} & row.cells.keys())])
        raise InputError(f"Unknown positions {column!r}. This task has: {choices}, or numbers.")
    prompt = row.cells["prompt"]
    if not (found := occurrences(row.cells[column], prompt)):
        text = excerpt(row.cells[column])
        raise InputError(f"In {row.place}, the {column} {text} is not in the prompt.")
    (encoded,) = model.tokenizer.encode_with_spans([prompt], bos)
    return frozenset(
        position
        for position, (start, end) in enumerate(encoded.spans)
        if any(start < last and end > first for first, last in found)
    )


def show_tokens(model: Decoder, task: Task) -> None:
    labels, example = model.tokenizer.vocabulary.labels, task.examples[0]
    if len(example.branches) > 2:
        return
    scored = " against ".join(str(labels(branch.ids)) for branch in example.branches)
    log.info("The first row scores %s after …%s", scored, labels(example.prompt)[-3:])
