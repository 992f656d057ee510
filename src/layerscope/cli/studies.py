"""Commands that run a whole study and say what held."""

from json import loads
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import layerscope as ls
from layerscope.defaults import TEST_TOKENS
from layerscope.models.errors import check_pairing

from . import options as o
from .grouping import with_groups

app = typer.Typer()

_MEMORY_SHOWN = {
    "same_last_token": "same_token",
    "same_topic_only": "same_topic",
    "agreement": "agreement",
    "active": "active",
    "refinement": "refinement",
    "ablation_drop": "ablation",
}


@app.command()
@with_groups
def memory(
    *,
    corpus: Annotated[
        list[str] | None, Argument(help="The text of triggers.", show_default="the newest index")
    ] = None,
    test: Annotated[
        list[str] | None, Option(help="Held-out text.", show_default="the built-in samples")
    ] = None,
    index: o.Index = None,
    prompt: Annotated[
        str | None, Option(help="Only list this prompt's dominant sub-updates.")
    ] = None,
    position: Annotated[int, Option(help="With --prompt: the token to read.")] = -1,
    top: Annotated[int, Option(help="With --prompt: sub-updates in each layer.")] = 10,
    zero: o.Zero = None,
    layers: o.Layers = None,
    max_tokens: o.MaxTokens = None,
    corpus_reading: o.CorpusReading,
    test_tokens: Annotated[int, Option(help="How much held-out text to sample.")] = TEST_TOKENS,
    keys: Annotated[int, Option(help="Neurons in each layer for the token-removal test.")] = 16,
    seed: o.Seed = 0,
    loading: o.Loading,
    untrained: o.Untrained = False,
    results: o.Results,
) -> None:
    """Test whether the FFNs are key-value memories (Geva et al. 2021 and 2022)."""
    from .output import print_findings

    output = results.output()
    is_study = corpus or test or index or max_tokens or (test_tokens, keys) != (TEST_TOKENS, 16)
    check_pairing("A corpus, or an option of the study,", is_study, "no `--prompt`", prompt is None)
    check_pairing(
        "`--position`, `--top` or `--zero`",
        zero or (position, top) != (-1, 10),
        "`--prompt`",
        prompt,
    )
    loaded = loading.load()
    loaded = loaded.untrained(seed) if untrained else loaded
    if prompt is not None:
        edits = [ls.zero(name) for name in zero or ()]
        table = ls.sub_updates(
            loaded, prompt, position=position, top=top, layers=layers, edits=edits
        )
        output.deliver(table, loaded)
        return
    table = ls.memory(
        loaded,
        o.file_names(corpus),
        test=o.file_names(test),
        index=index,
        layers=layers,
        max_tokens=max_tokens,
        **vars(corpus_reading),
        test_tokens=test_tokens,
        keys=keys,
        seed=seed,
        workspace=results.workspace,
    )
    output.export(table)
    by_layer = table.pivot_table(index="layer", columns="measure", values="value")
    output.show(
        by_layer.reindex(columns=list(_MEMORY_SHOWN)).rename(columns=_MEMORY_SHOWN).reset_index()
    )
    print_findings([] if results.json else table.attrs["findings"])


@app.command()
@with_groups
def claims(
    *,
    data: Annotated[str, Argument(help="samples, or public.")] = "samples",
    only: Annotated[str | None, Option(help="Such as 1-10 or 3,8.", show_default="all")] = None,
    add: Annotated[
        list[Path] | None, Option(help="A Python file of your own claims, which is run.")
    ] = None,
    again: Annotated[bool, Option("--again", help="Do not reuse finished claims.")] = False,
    seed: o.Seed = 0,
    loading: o.Loading,
    untrained: o.Untrained = False,
    results: o.Results,
) -> None:
    """Test the textbook's claims about Transformers, and write a report."""
    from .output import print_findings

    output = results.output()
    loaded = loading.load()
    loaded = loaded.untrained(seed) if untrained else loaded
    table = ls.claims(
        loaded, data, only=only, add=add or (), again=again, seed=seed, workspace=results.workspace
    )
    output.export(table)
    rows = [] if results.json else table.to_dict("records")
    for row in rows:
        asides = [each | {"claim": f"Aside: {each['claim']}"} for each in row["asides"]]
        title = f"{row['claim']}. {row['statement']}"
        print_findings([row | {"claim": title, "parts": row["findings"] + asides}])


@app.command()
@with_groups
def train(
    *,
    data: Annotated[list[str], Argument(help="A corpus, or the synthetic task facts or order.")],
    to: Annotated[Path, Option(help="The new model's folder.")] = Path("trained-model"),
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="A field of ls.Config, such as n_layers=4."),
    ] = None,
    steps: int = 1000,
    batch_size: Annotated[
        int | None, Option(help="Sequences in a step.", show_default="about 1,024 tokens")
    ] = None,
    learning_rate: float = 3e-3,
    size: Annotated[
        int | None, Option(help="Rows of a synthetic task.", show_default="1,024 facts")
    ] = None,
    corpus_reading: o.CorpusReading,
    max_tokens: o.MaxTokens = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    dtype: Annotated[str, Option(help="float32, or bfloat16 for mixed precision.")] = "float32",
    results: o.Results,
) -> None:
    """Train a small decoder that every other command can study. Run it again to resume."""
    output = results.output()
    table = ls.train(
        o.file_names(data) or [],
        to,
        config=dict(map(_setting, settings or ())),
        steps=steps,
        batch_size=batch_size,
        learning_rate=learning_rate,
        size=size,
        **vars(corpus_reading),
        max_tokens=max_tokens,
        seed=seed,
        device=device,
        dtype=dtype,
        workspace=results.workspace,
    )
    output.export(table)
    output.show(table)


def _setting(spec: str) -> tuple[str, object]:
    name, _, value = spec.partition("=")
    try:
        return name, loads({"True": "true", "False": "false"}.get(value, value))
    except ValueError:
        return name, value
