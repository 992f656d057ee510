"""The first page: a map of the model, what to try, and what the workspace holds."""

import streamlit as st

from layerscope.dashboards import html
from layerscope.dashboards.view import View
from layerscope.dashboards.widgets import clickable, data_name, heading, message, section
from layerscope.lens.components import Component
from layerscope.lens.index.reading import NeuronIndex
from layerscope.results.reproducing import command_for

# The page that shows each kind of result, and its parameter for one.
_PAGES = {
    "index": ("neurons", "index"),
    "probe": ("probes", "probe"),
    "roles": ("probes", "roles"),
    "memory": ("memory", "study"),
    "claims": ("claims", "report"),
    **dict.fromkeys(("ablate", "patch", "trace", "attribute"), ("ablation", "sweep")),
}
_FIRST_STEPS = (
    ("Follow a sentence", html.address("prompt"), "through the layers, and switch a head off."),
    (
        "Search for a word",
        html.address("neurons", query="water"),
        "among what neurons read and write.",
    ),
    ("Ablate every head", html.address("ablation"), "and see which ones a task needs."),
    ("Probe the layers", html.address("probes"), "for a label from your own file."),
    ("Test the memory claim", html.address("memory"), "of Geva et al., with its nulls."),
)
_RESULTS_SHOWN = 100


def show(view: View) -> None:
    st.title("layerscope", anchor=False)
    left, right = st.columns([3, 2], gap="large")
    with right:
        heading("What to try first")
        steps = (f"<p>{html.link(what, href)} {rest}</p>" for what, href, rest in _FIRST_STEPS)
        clickable("".join(steps), "steps")
    heading("In this workspace")
    if view.results:
        _results(view)
    else:
        st.info("There are no results for this model yet. To get some from the samples, run:")
        st.code(view.command("demo --no-dashboard"), language="bash", wrap_lines=True)
    with left, section():
        heading("The model")
        _model_map(view)


def _results(view: View) -> None:
    rows = []
    for result in view.results[:_RESULTS_SHOWN]:
        page, key = _PAGES.get(result.manifest["kind"], ("", ""))
        href = html.address(
            page, **{key: result.name}, **{"tab": "Roles"} if key == "roles" else {}
        )
        command = html.Html(
            f'<span class="ls-command">{html.safe(command_for(result.manifest))}</span>'
        )
        when = result.manifest["created"][:16].replace("T", "\xa0").replace("-", "\u2011")
        rows.append(
            (
                html.link(result.name, href) if page else result.name,
                data_name(result),
                when,
                command,
            )
        )
    clickable(html.table(["result", "data", "made (UTC)", "command"], rows), "results")
    if len(view.results) > _RESULTS_SHOWN:
        message(f"The newest {_RESULTS_SHOWN} of {len(view.results)}.")


def _model_map(view: View) -> None:
    indexes = view.of_kind("index")
    config = NeuronIndex(indexes[0]).config if indexes else view.architecture().config
    sweeps = [r for r in view.of_kind("ablate") if r.manifest["options"]["components"] == ["heads"]]
    sweeps = [result for result in sweeps if not result.standing_edits]
    rows = {r["component"]: r for r in sweeps[0].table().to_dict("records")} if sweeps else {}
    effects = {name: row["effect"] for name, row in rows.items()}
    cells = {}
    for layer in range(config.n_layers):
        for head in range(config.n_heads):
            name = str(Component(layer, "head", (head,)))
            title = f"{name}: {effects[name]:+.3f}" if name in effects else name
            cells[layer, head] = html.effect_cell(
                rows.get(name, {}), effects.get(name, 0), title, html.address("heads", id=name)
            )
        neurons = " × ".join(f"{size:,}" for size in config.neuron_shape(layer))
        href = html.address("neurons", layer=layer, sort="agreement")
        cells[layer, config.n_heads] = html.Cell(0, f"L{layer}MLP", f"{neurons} neurons", href)
    columns = [*(f"H{head}" for head in range(config.n_heads)), "FFN"]
    content: str = html.wide(html.grid([f"L{n}" for n in range(config.n_layers)], columns, cells))
    if effects:
        what = f"is the effect of ablating a head on {data_name(sweeps[0])}."
        if len(effects) < config.n_layers * config.n_heads:
            what += f" That sweep holds only {len(effects)} heads."
        shaded = [cell.value for cell in cells.values()]
        content += html.legend(min(shaded), max(shaded), what)
    clickable(content, "map")
    message("Click a head or an FFN to open it.")
