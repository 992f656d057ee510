"""Reading one cell as text. A cell that is something else is never read as its `repr`."""

import ast
import datetime
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pandas as pd

from layerscope.models.errors import InputError
from layerscope.models.tokenizer import whole_characters

_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+(?:\.\d+)?""")
_ITEMS = rf"\s*(?:(?>{_ITEM.pattern})[,\s]*)+"
_WRITTEN_LIST = re.compile(rf"\[{_ITEMS}\]|\((?=['\"].*,){_ITEMS}\)")
_WRITTEN_RECORDS = re.compile(r"""\[?\s*\{\s*(['"])\w+\1\s*:.*\}\s*\]?""", re.DOTALL)


class Number(str):
    """A number as its file spells it, so that `1.10` stays as it is."""


def plain_value(cell: Any) -> Any:
    """Arrays and tensors become lists, and their scalars Python's."""
    is_array = hasattr(cell, "tolist") and getattr(cell, "ndim", 0) > 0
    if is_array or hasattr(cell, "requires_grad"):
        return cell.tolist()
    return list(cell) if isinstance(cell, tuple | set | frozenset) else cell


def is_structured(cell: Any) -> bool:
    return isinstance(cell, list | Mapping)


def written_value(cell: Any) -> Any:
    """The list or record of which a cell is the printed form, as CSV gets them from pandas."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{", "(")):
        return cell
    if _WRITTEN_LIST.fullmatch(cell.strip()):
        with suppress(SyntaxError, ValueError):
            return [ast.literal_eval(item) for item in _ITEM.findall(cell)]
    is_closed = cell.rstrip()[-1] == {"[": "]", "{": "}"}.get(cell.lstrip()[0])
    is_whole = is_closed and cell.count("{") <= cell.count("}")
    return {"written": cell} if is_whole and _WRITTEN_RECORDS.fullmatch(cell.strip()) else cell


def scalar_text(cell: Any) -> str:
    if isinstance(cell, str):
        return whole_characters(str(cell))
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    if pd.isna(cell):
        return ""
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return str(cell.date())
    return str(cell)


def cell_text(cell: Any, place: str, column: str) -> str:
    """A list of one text is that text. What a longer list or a record means is not plain."""
    if not is_structured(cell):
        return scalar_text(cell)
    items = cell if isinstance(cell, list) else [cell]
    if not cell:
        return ""
    if any(isinstance(item, Mapping) for item in items):
        problem = (
            "a record or a chat's messages. Give a column of text: for a chat, what "
            "`apply_chat_template(messages, tokenize=False)` writes"
        )
    elif not all(isinstance(item, str) and not isinstance(item, Number) for item in items):
        problem = "a list of numbers or of lists. Give a column of text"
    elif len(items) > 1:
        problem = f"a list of {len(items)} texts. Give one text in each cell"
    else:
        return scalar_text(items[0])
    raise InputError(
        f"In {place}, the column {column!r} holds {problem}. A text that only looks so stays text "
        "in JSON Lines, and an answer does with `--exact-answers`."
    )
