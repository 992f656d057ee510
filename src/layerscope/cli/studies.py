"""Commands that run a whole study and say what held."""

import json
from dataclasses import dataclass
from typing import Annotated

import layerscope as ls
from layerscope.models.errors import check_pairing
from layerscope.options.declaring import Flag
from layerscope.options.inspecting import SubUpdatesOptions
from layerscope.options.studies import ClaimsOptions, MemoryOptions, RolesOptions, TrainOptions

from .commands import command
from .flags import Loading, LoadingOrUntrained, Results, SwitchedOff

_OF_THE_STUDY = "corpus documents text test index max_tokens test_tokens keys".split()
_MEMORY_SHOWN = {
    "same_last_token": "same_token",
    "same_topic_only": "same_topic",
    "agreement": "agreement",
    "active": "active",
    "refinement": "refinement",
    "ablation_drop": "ablation",
}


@command
def roles(options: RolesOptions, loading: Loading, results: Results) -> None:
    """Map what each layer holds, from token identity to sarcasm."""
    import pandas as pd

    from layerscope.probes.roles.figure import task_summary

    output = results.output()
    table = output.run(ls.roles, loading.load(), options)
    output.show(task_summary(table))
    output.heading("The rise in loss when a layer is removed:")
    output.show(pd.DataFrame(table.attrs["removal"]))


@command
def memory(
    study: MemoryOptions,
    listing: SubUpdatesOptions,
    off: SwitchedOff,
    loading: LoadingOrUntrained,
    results: Results,
) -> None:
    """Test whether the FFNs are key-value memories (Geva et al. 2021 and 2022)."""
    output, has_prompt = results.output(), listing.prompt is not None
    is_study = study.any_given(*_OF_THE_STUDY)
    is_listing = off.zero or listing.any_given("position", "top", "bos")
    check_pairing("A corpus, or an option of the study,", is_study, "no `--prompt`", not has_prompt)
    check_pairing(
        "`--position`, `--top`, `--bos` or `--zero`", is_listing, "`--prompt`", has_prompt
    )
    if has_prompt:
        output.show(output.run(ls.sub_updates, loading.load(), listing, edits=off.edits()))
        return
    table = output.run(ls.memory, loading.load(), study)
    by_layer = table.pivot_table(index="layer", columns="measure", values="value")
    shown = by_layer.reindex(columns=list(_MEMORY_SHOWN)).rename(columns=_MEMORY_SHOWN)
    output.show(shown.reset_index())
    output.show_findings(table.attrs["findings"])


@command
def claims(options: ClaimsOptions, loading: LoadingOrUntrained, results: Results) -> None:
    """Test the textbook's claims about Transformers, and write a report."""
    output = results.output()
    for row in output.run(ls.claims, loading.load(), options).to_dict("records"):
        asides = [each | {"claim": f"Aside: {each['claim']}"} for each in row["asides"]]
        title = f"{row['claim']}. {row['statement']}"
        output.show_findings([row | {"claim": title, "parts": row["findings"] + asides}])


@dataclass
class _Architecture:
    settings: Annotated[
        list[str] | None,
        Flag("A field of ls.Config, such as n_layers=4.", name="set", metavar="KEY=VALUE"),
    ] = None


@command
def train(options: TrainOptions, architecture: _Architecture, results: Results) -> None:
    """Train a small decoder that every other command can study. Run it again to resume."""
    output = results.output()
    config = dict(map(_setting, architecture.settings or ()))
    output.show(output.run(ls.train, None, options, config=config))


def _setting(spec: str) -> tuple[str, object]:
    name, _, value = spec.partition("=")
    try:
        return name, json.loads({"True": "true", "False": "false"}.get(value, value))
    except ValueError:
        return name, value
