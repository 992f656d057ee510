"""`generate`: text from the model, with edits that hold throughout, beside the unedited text."""

import codecs
from collections.abc import Callable, Iterable

import pandas as pd

from layerscope.data.prompts import Prompts, Sequences, encode_prompts, spelling_of, text_of
from layerscope.models.decoder import Decoder
from layerscope.models.errors import check_pairing, check_range
from layerscope.models.generation import Sampling, generate_ids
from layerscope.results.workspace import Location, describe, finish

from .edits import Edit, Editor, edit_options, listed_edits
from .entry import experiment
from .recording import check_size

OnText = Callable[[int, str], object]


@experiment
def generate(
    model: Decoder,
    prompts: Prompts,
    *,
    max_new_tokens: int = 40,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    edits: Edit | Iterable[Edit] = (),
    compare: bool = True,
    on_text: OnText | None = None,
    bos: bool | None = None,
    workspace: Location | None = None,
) -> pd.DataFrame:
    """Continue each prompt, until its end-of-text token or `max_new_tokens`.

    Decoding is greedy unless `temperature`, `top_k` or `top_p` is given. `on_text(row, text)`
    receives whole characters as they come. With edits, `compare` adds the column `unedited`, drawn
    with the same random numbers. Positions are absolute, and `all` and `text` reach new tokens.
    """
    check_range("max_new_tokens", max_new_tokens, 1, model.config.context)
    if temperature is None:
        temperature = 0.0 if top_k is None and top_p is None else 1.0
    check_pairing("`top_k` or `top_p`", top_k or top_p, "a temperature above 0", temperature)
    sampling = Sampling(temperature, top_k, top_p, seed)
    sequences, config = encode_prompts(model, prompts, bos), model.config
    per_token = 2 * config.n_layers * config.n_kv_heads * config.head_width + 3 * config.ffn_width
    n_tokens = len(sequences) * (max(map(len, sequences)) + max_new_tokens)
    check_size("cache", n_tokens * per_token * model.dtype.itemsize)
    edits = listed_edits(edits)
    editor = Editor(model, edits, sequences, bos, n_more=max_new_tokens - 1)

    text = model.tokenizer.vocabulary.text
    ids = _continue(model, sequences, max_new_tokens, sampling, editor, on_text)
    texts = [text_of(model, prompts, each, bos) for each in sequences]
    table = pd.DataFrame({"prompt": texts, "text": list(map(text, ids)), "ids": ids})
    if edits and compare:
        unedited = _continue(
            model, sequences, max_new_tokens, sampling, Editor(model, (), sequences)
        )
        table.insert(2, "unedited", list(map(text, unedited)))
    options = {
        "prompts": texts,
        "max_new_tokens": max_new_tokens,
        "bos": bos,
        **edit_options(edits, ("zero", "set", "scale", "add", "steer", "positions")),
        **vars(sampling),
    }
    manifest = describe("generate", model, "", sequences, options)
    return finish(table, manifest | spelling_of(model, texts, sequences, bos), model, workspace)


def _continue(
    model: Decoder,
    prompts: Sequences,
    n_tokens: int,
    sampling: Sampling,
    editor: Editor,
    on_text: OnText | None = None,
) -> list[list[int]]:
    tokenizer = model.tokenizer
    rows: list[list[int]] = [[] for _ in prompts]
    running = {
        row: codecs.getincrementaldecoder("utf-8")("backslashreplace") for row in range(len(rows))
    }
    steps = generate_ids(model, prompts, n_tokens, sampling, editor.apply, set(editor.by_site))
    for tokens in steps:
        for row, decoder in list(running.items()):
            data = b""
            if tokens[row] not in tokenizer.end_ids:
                rows[row].append(tokens[row])
                data = tokenizer.vocabulary.bytes_of(tokens[row])
            is_last = tokens[row] in tokenizer.end_ids or len(rows[row]) == n_tokens
            if (piece := decoder.decode(data, final=is_last)) and on_text:
                on_text(row, piece)
            if is_last:
                del running[row]
        if not running:
            break
    return rows
