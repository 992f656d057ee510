"""A text file as documents."""

from collections.abc import Iterable, Iterator
from itertools import islice

from layerscope.defaults import Location
from layerscope.models.chats import is_inside_turn, starts_chat, starts_turn
from layerscope.models.tokenizer import MAX_CHARACTERS

from .sources import open_text
from .wrapping import joined, unwrapped

DOCUMENT_KINDS = ("auto", "paragraphs", "unwrapped", "lines", "files")
_PARAGRAPHS_JUDGED_TOGETHER = 200


def read_documents(path: Location, kind: str) -> Iterator[str]:
    with open_text(path) as file:
        lines = iter(lambda: file.readline(MAX_CHARACTERS + 2), "")
        blocks = _blocks(lines, kind)
        if kind == "auto":
            yield from _with_prose_unwrapped(blocks)
        else:
            yield from map(joined if kind == "unwrapped" else _as_written, blocks)


def _blocks(lines: Iterable[str], kind: str) -> Iterator[list[str]]:
    """A blank line inside a chat's turn ends no paragraph."""
    block: list[str] = []
    length, is_chat, is_in_turn = 0, False, False
    for line in lines:
        if kind == "auto" and starts_turn(line):
            if not block or block[-1].isspace() or (starts_chat(line) and not is_in_turn):
                yield block
                block, length = [], 0
            is_chat = True
        is_in_turn = is_chat and is_inside_turn(line, is_in_turn)
        block.append(line)
        length += len(line)
        ends = {"lines": True, "files": False}.get(kind, line.isspace() and not is_in_turn)
        if ends or length > MAX_CHARACTERS + 1:  # one that is too long is refused at once
            yield block
            block, length, is_chat = [], 0, False
    yield block


def _with_prose_unwrapped(blocks: Iterator[list[str]]) -> Iterator[str]:
    texts = filter(None, map(_as_written, blocks))
    while some := list(_up_to_a_limit(islice(texts, _PARAGRAPHS_JUDGED_TOGETHER))):
        prose = [text for text in some if not _is_kept_as_it_is(text)]
        rejoined = iter(unwrapped([text.split("\n") for text in prose]))
        yield from (text if _is_kept_as_it_is(text) else next(rejoined) for text in some)


def _up_to_a_limit(texts: Iterable[str]) -> Iterator[str]:
    room = MAX_CHARACTERS
    for text in texts:
        yield text
        if (room := room - len(text)) < 0:
            return


def _is_kept_as_it_is(text: str) -> bool:
    return len(text) > MAX_CHARACTERS or any(map(starts_turn, text.split("\n")))


def _as_written(lines: list[str]) -> str:
    return "".join(lines).rstrip().lstrip("\n")
