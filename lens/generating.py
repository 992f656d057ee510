"""`generate`: text from the model, with edits that hold throughout, beside the unedited text."""

import codecs
from collections.abc import Callable

import pandas as pd

from layerscope.data.prompts import Sequences, encode_prompts, spelling_of, text_of
from layerscope.models.decoder import Decoder
from layerscope.models.errors import check_pairing, check_range
from layerscope.models.generation import Sampling, generate_ids
from layerscope.options.declaring import with_options
from layerscope.options.inspecting import GenerateOptions
from layerscope.results.workspace import describe, finish

from .editing import Editor
from .edits import edit_options, listed_edits
from .entry import experiment
from .recording import check_size

OnText = Callable[[int, str], object]


@experiment
@with_options(GenerateOptions)
def generate(model: Decoder, options: GenerateOptions) -> pd.DataFrame:
    """Continue each prompt, until its end-of-text token or `max_new_tokens`.

    Decoding is greedy unless `temperature`, `top_k` or `top_p` is given. `on_text(row, text)`
    receives whole characters as they come. With edits, `compare` adds the column `unedited`, drawn
    with the same random numbers. Positions are absolute, and `all` and `text` reach new tokens.
    """
    n_new, bos = options.max_new_tokens, options.bos
    check_range("max_new_tokens", n_new, 1, model.config.context)
    sampling = _sampling(options)
    sequences, config = encode_prompts(model, options.prompts, bos), model.config
    per_token = config.n_cached_per_token + 3 * config.ffn_width
    n_tokens = len(sequences) * (max(map(len, sequences)) + n_new)
    check_size("cache", n_tokens * per_token * model.dtype.itemsize)
    edits = listed_edits(options.edits)
    editor = Editor(model, edits, sequences, bos, n_more=n_new - 1)

    text = model.tokenizer.vocabulary.text
    ids = _continue(model, sequences, n_new, sampling, editor, options.on_text)
    texts = [text_of(model, options.prompts, each, bos) for each in sequences]
    table = pd.DataFrame({"prompt": texts, "text": list(map(text, ids)), "ids": ids})
    if edits and options.compare:
        unedited = _continue(model, sequences, n_new, sampling, Editor(model, (), sequences))
        table.insert(2, "unedited", list(map(text, unedited)))
    edit_flags = edit_options(edits, ("zero", "set", "scale", "add", "steer", "positions"))
    recorded = options.recorded(prompts=texts, temperature=sampling.temperature, **edit_flags)
    manifest = describe("generate", model, "", sequences, recorded)
    manifest |= spelling_of(model, texts, sequences, bos)
    return finish(table, manifest, model, options.workspace)


def _sampling(options: GenerateOptions) -> Sampling:
    temperature, top_k, top_p = options.temperature, options.top_k, options.top_p
    if temperature is None:
        temperature = 0.0 if top_k is None and top_p is None else 1.0
    check_pairing("`top_k` or `top_p`", top_k or top_p, "a temperature above 0", temperature)
    return Sampling(temperature, top_k, top_p, options.seed)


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
    steps = generate_ids(model, prompts, n_tokens, sampling, editor)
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
