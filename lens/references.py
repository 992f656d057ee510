"""Reading the text over which a mean is taken."""

import os
from dataclasses import replace

from layerscope.data.corpus import CorpusReader, window_length
from layerscope.data.corpus_files import names_a_file
from layerscope.data.prompts import Prompts, Sequences, encode_prompts
from layerscope.defaults import Location
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError

from .templates import find_templates

MAX_REFERENCE_TOKENS = 20_000_000


def reference_ids(model: Decoder, reference: Prompts | Location, bos: bool | None) -> Sequences:
    if isinstance(reference, os.PathLike) or (
        isinstance(reference, str) and names_a_file(reference)
    ):
        return read_reference(model, CorpusReader(reference), window_length(model), bos)
    return encode_prompts(model, reference, bos)


def read_reference(
    model: Decoder, reader: CorpusReader, context: int, bos: bool | None
) -> list[list[int]]:
    """Prompts are often saved one to a line, which in a corpus would run on as one paragraph."""
    if reader.documents == "auto" and reader.has_text_files:
        lines = _windows(model, replace(reader, documents="lines"), context, bos)
        if find_templates(lines):
            return lines
    return _windows(model, reader, context, bos)


def _windows(
    model: Decoder, reader: CorpusReader, context: int, bos: bool | None
) -> list[list[int]]:
    sequences, n_tokens = [], 0
    for window in reader.windows(model, context, bos):
        sequences.append(window.ids)
        if (n_tokens := n_tokens + len(window.ids)) > MAX_REFERENCE_TOKENS:
            raise InputError(
                f"The reference has over {MAX_REFERENCE_TOKENS:,} tokens. A mean needs far fewer: "
                "give a part of it."
            )
    return sequences
