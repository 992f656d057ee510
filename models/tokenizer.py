"""Text to token ids, with one rule for the beginning-of-sequence (BOS) token."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import tokenizers

from .chats import TURN_MARK, is_chat, marks_in
from .errors import InputError, check_text, excerpt
from .vocabulary import Vocabulary

# Byte-level vocabularies spell a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


MAX_CHARACTERS = 10_000_000  # in one text: tokenising takes about 100 bytes for each
_TEXTS_AT_ONCE = 4096
_SURROGATE = re.compile(r"[\ud800-\udfff]")
END_OF_TEXT = "<|endoftext|>"


class Encoded(NamedTuple):
    ids: list[int]
    spans: list[tuple[int, int]]  # of characters; empty for an added BOS


class Tokenizer:
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        bos_id: int | None = None,
        end_ids: Sequence[int] = (),
        adds_bos: bool | None = None,
        chat_template: str = "",
    ) -> None:
        """`adds_bos=None` follows what the tokenizer itself puts in front of a text."""
        # Published files often keep the padding and truncation of their last use.
        backend.no_padding()
        backend.no_truncation()
        sample = backend.encode("a")
        added = len(list(takewhile(lambda source: source is None, sample.sequence_ids)))
        self.backend, self.end_ids = backend, tuple(end_ids)
        self.bos_id: int | None = sample.ids[0] if added else bos_id
        self.adds_bos = self.bos_id is not None and (added > 0 if adds_bos is None else adds_bos)
        self.vocabulary = Vocabulary(self._bytes_of)
        self._literal_ids = set(backend.get_added_tokens_decoder())
        self._byte_level = "ByteLevel" in repr(backend.decoder)
        self._chat_template, self._chat_marks = chat_template, marks_in(chat_template)
        # WordPiece marks the pieces that go on with a word, and some BPE those that end one.
        self._continuing: str = getattr(backend.model, "continuing_subword_prefix", None) or ""
        self._ending: str = getattr(backend.model, "end_of_word_suffix", None) or ""
        is_word_level = isinstance(backend.model, tokenizers.models.WordLevel)
        self._drops_spaces = bool(self._continuing or (is_word_level and not backend.decoder))

    def prefix(self, bos: bool | None = None) -> list[int]:
        """What goes in front of a text: `None` follows the model's custom."""
        if not (self.adds_bos if bos is None else bos):
            return []
        if self.bos_id is None:
            raise InputError("A BOS token was asked for, but this model has none.")
        return [self.bos_id]

    def document_ends(self, text: str) -> set[int]:
        """The tokens that part one document from the next. In a chat, some only end a turn."""
        ends = {self.bos_id, *self.end_ids, self.backend.token_to_id(END_OF_TEXT)}
        known = {token for token in ends if token is not None}
        if not is_chat(text, self._chat_marks):
            return known
        return {token for token in known if not self._is_in_turns(token)}

    def _is_in_turns(self, token: int) -> bool:
        spelling, template = self.backend.id_to_token(token) or "", self._chat_template
        return (
            spelling in self._chat_marks
            or bool(TURN_MARK.fullmatch(spelling))
            or (token == self.bos_id and "bos_token" in template)
            or (token in self.end_ids[:1] and "eos_token" in template)
        )

    def encode(self, texts: Sequence[str], bos: bool | None = None) -> list[list[int]]:
        encodings = self.backend.encode_batch_fast(_checked(texts), add_special_tokens=False)
        return [self._with_prefix(each.ids, bos) for each in encodings]

    def encode_with_spans(self, texts: Sequence[str], bos: bool | None = None) -> list[Encoded]:
        encoded, texts = [], _checked(texts)
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some = texts[start : start + _TEXTS_AT_ONCE]
            for each in self.backend.encode_batch(some, add_special_tokens=False):
                ids = self._with_prefix(each.ids, bos)
                encoded.append(Encoded(ids, [(0, 0)] * (len(ids) - len(each)) + each.offsets))
        return encoded

    def _with_prefix(self, ids: list[int], bos: bool | None) -> list[int]:
        prefix = self.prefix(bos)
        return ids if ids[:1] == prefix else prefix + ids

    def _bytes_of(self, token: int) -> bytes:
        spelling: str | None = self.backend.id_to_token(token)
        if spelling is None:
            return f"<id {token}>".encode()  # a spare row of the embedding
        if re.fullmatch(r"<0x[0-9A-F]{2}>", spelling):
            return bytes.fromhex(spelling[3:5])
        if token in self._literal_ids and self._byte_level:
            return spelling.encode()
        if self._byte_level and all(character in _BYTE_OF_CHARACTER for character in spelling):
            return bytes(_BYTE_OF_CHARACTER[character] for character in spelling)
        return self._with_spaces(token, spelling).encode()

    def _with_spaces(self, token: int, spelling: str) -> str:
        if self._ending and spelling.endswith(self._ending):
            return spelling.removesuffix(self._ending) + " "
        if not self._drops_spaces or token in self._literal_ids or spelling in tuple(".,!?"):
            return spelling.replace("▁", " ")
        if self._continuing and spelling.startswith(self._continuing):
            return spelling.removeprefix(self._continuing)
        return " " + spelling


def whole_characters(text: str) -> str:
    """Half of a surrogate pair, as a text cut short in JSON leaves it, becomes U+FFFD."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def _checked(texts: Sequence[Any]) -> list[str]:
    for text in texts:
        check_text("A text", text)
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"The text {excerpt(text)} has over {MAX_CHARACTERS:,} characters.")
    return list(map(whole_characters, texts))
