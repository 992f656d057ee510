"""Commands that read a model without changing it."""

from dataclasses import dataclass
from typing import Annotated

import layerscope as ls
from layerscope.options.declaring import Flag
from layerscope.options.inspecting import (
    AttentionOptions,
    AttributeOptions,
    HeadsOptions,
    LensOptions,
    TokensOptions,
)

from .commands import command
from .flags import Loading, Results, SwitchedOff


@dataclass
class _LensFlags(SwitchedOff):
    all_positions: Annotated[bool, Flag("Read every token.")] = False


@command
def lens(options: LensOptions, flags: _LensFlags, loading: Loading, results: Results) -> None:
    """Show the prediction after each layer."""
    output = results.output()
    position = None if flags.all_positions else options.position
    model = loading.load()
    output.show(output.run(ls.logit_lens, model, options, position=position, edits=flags.edits()))


@command
def attention(
    options: AttentionOptions, off: SwitchedOff, loading: Loading, results: Results
) -> None:
    """Show where heads look."""
    output = results.output()
    table = output.run(ls.attention, loading.load(), options, edits=off.edits())
    output.show(table, rank_by=table["weight"] * (table["key"] > 0))


@command
def info(loading: Loading, results: Results) -> None:
    """Show the architecture, the sites and the parameter ledger. Downloads no weights."""
    output = results.output()
    table = output.run(ls.info, loading.load_without_weights(), workspace=results.workspace)
    for section, rows in table.groupby("section", sort=False):
        headings = {"name": section, "parameters": "count"}
        output.show(rows.drop(columns="section").rename(columns=headings))
        output.gap()


@command
def tokens(options: TokensOptions, loading: Loading, results: Results) -> None:
    """Show a text's tokens and their ids. Downloads no weights."""
    output = results.output()
    output.show(output.run(ls.tokens, loading.load_without_weights(), options))


@command
def attribute(options: AttributeOptions, loading: Loading, results: Results) -> None:
    """Split the answer's logit into each component's direct share."""
    output = results.output()
    table = output.run(ls.attribute, loading.load(), options)
    output.show(table, rank_by=table["effect"].abs())


@command
def heads(options: HeadsOptions, loading: Loading, results: Results) -> None:
    """Score every head as a previous-token, duplicate-token, induction or sink head."""
    output = results.output()
    table = output.run(ls.heads, loading.load(), options)
    # The leaders of each kind, and not only the many sinks.
    places = table.drop(columns="component").rank(ascending=False).min(axis="columns")
    output.show(table, rank_by=-places)
