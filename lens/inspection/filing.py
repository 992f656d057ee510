"""Filing what was read from the run of one prompt."""

import pandas as pd

from layerscope.data.prompts import spelling_of, text_of
from layerscope.lens.edits import edit_options
from layerscope.lens.recording import Run
from layerscope.options.inspecting import OnePromptOptions
from layerscope.results.workspace import describe, finish


def finish_reading(
    kind: str, table: pd.DataFrame, result: Run, options: OnePromptOptions, **settled: object
) -> pd.DataFrame:
    model, ids = result.model, result.ids[0].tolist()
    text = text_of(model, options.prompt, ids, options.bos)
    recorded = options.recorded(prompt=text, **settled, **edit_options(options.edits))
    manifest = describe(kind, model, "", ids, recorded)
    manifest |= spelling_of(model, [text], [ids], options.bos)
    return finish(table, manifest, model, options.workspace)
