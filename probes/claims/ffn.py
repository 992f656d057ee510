"""Claims about FFN layers."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import pandas as pd
import torch

from layerscope.data.public import PUBLIC_TASKS
from layerscope.data.tables import Table
from layerscope.lens.causal.sweep.component_sets import ComponentSets
from layerscope.lens.causal.sweep.engine import Sweep
from layerscope.lens.causal.tasks.task import read_task
from layerscope.lens.inspection.anatomy import info
from layerscope.lens.recording import run
from layerscope.lens.selecting import components_of
from layerscope.models.decoder import Decoder
from layerscope.options.shared import TaskOptions
from layerscope.probes.memory import findings
from layerscope.probes.memory.composition import active_share
from layerscope.probes.memory.figures import FIGURES
from layerscope.results.intervals import Estimate, exactly, mean_of, ratio_interval
from layerscope.results.verdicts import NOT_SUPPORTED, SUPPORTED, Finding, judged

from .claim import Outcome, Study, bars, by_layer, claim, not_applicable


@claim(
    "FFN layers are key-value memories.",
    experiment="Each neuron's top triggers, against the tokens that its value "
    "promotes. The strong form, that each neuron is one pattern, is judged apart.",
    criterion="Triggers share a token or topic 5 points more often than chance, and in the upper "
    "third of layers values predict the next token 0.5 points more often than chance.",
    control="Triggers and values paired at random within a layer.",
)
def key_value_memories(study: Study) -> Outcome:
    table = study.memory
    found = {each["claim"]: Finding(**each) for each in table.attrs["findings"]}
    keys = found[findings.KEYS]
    found[findings.KEYS] = keys._replace(evidence=f"{keys.evidence} {table.attrs['setting']}")
    asides = [found[findings.ONE_PATTERN], found[findings.CAUSAL]]
    return Outcome(
        [found[findings.KEYS], found[findings.VALUES]], FIGURES["agreement"].chart(table), asides
    )


@claim(
    "Only a small share of neurons is active for a token.",
    experiment="The share of neurons whose activation function gets an input above zero, on about "
    "1,000 tokens of text.",
    criterion="Over 75% of neurons are inactive, on average over tokens and layers.",
    control="The same architecture with random weights.",
)
def sparse_activity(study: Study) -> Outcome:
    ids = torch.tensor(study.windows(1024))

    def active(model: Decoder) -> torch.Tensor:
        """By layer and passage."""
        runs = (run(model, some, record="neuron_pre").records.values() for some in ids.split(4))
        shares = [[active_share(r[:, 1:].flatten(1)) for r in each] for each in runs]
        return torch.cat(list(map(torch.stack, shares)), dim=1).cpu()

    own, control = active(study.model), active(study.model.untrained(study.seed))
    what = f"With random weights {1 - control.mean():.0%} are inactive. In this model"
    finding = judged(
        "Most neurons are inactive.", what, mean_of(1 - own.mean(dim=0).numpy()), 0.75, ".0%"
    )
    return Outcome([finding], by_layer(own, control, "active", ".0%"))


@claim(
    "FFNs hold 60-70% of the parameters.",
    experiment="A count of every weight, without the embeddings and with them.",
    criterion="The share without the embeddings, which the textbook derives, lies in 60-70%.",
    control="Attention's share, counted the same way.",
)
def parameter_share(study: Study) -> Outcome:
    ledger = info(study.model).query("section == 'parameters'").set_index("name")["parameters"]
    wholes = {"without": ledger["total"] - ledger["embedding"], "with": ledger["total"]}
    shares = {
        (part, how): ledger[part] / whole
        for how, whole in wholes.items()
        for part in ("FFN", "attention")
    }
    without, including = (
        Finding(
            f"They do, {how} the embeddings.",
            SUPPORTED if 0.6 <= shares["FFN", how] <= 0.7 else NOT_SUPPORTED,
            f"FFNs hold {shares['FFN', how]:.1%}, and attention {shares['attention', how]:.1%}.",
        )
        for how in wholes
    )
    named = {f"{part}, {how} embeddings": exactly(share) for (part, how), share in shares.items()}
    return Outcome([without], bars(named, "share of parameters", ".0%"), [including])


@claim(
    "Facts live in FFNs, while attention moves information between positions.",
    experiment="For facts that the model knows, the outputs of all FFNs, or of all attention "
    "layers, are swapped for those of a prompt about another subject: at the subject, or at the "
    "last token. Layer 0 is left out, since it acts as a part of the embedding.",
    criterion="At the subject, swapping FFNs costs 10% more of the fact than swapping attention. "
    "At the last token, attention costs 10% more than FFNs.",
    control="The other kind of layer, at the same positions.",
)
def facts_in_ffns(study: Study) -> Outcome:
    model, task = study.model, _public_facts(study.model) if study.is_public else "facts"
    at = {
        p: read_task(model, task, TaskOptions(seed=study.seed), p).examples
        for p in ("subject", "last")
    }
    swapped = [replace(each, prompt=each.donor or []) for each in at["last"]]
    clean, corrupted = (Sweep(model, rows).base_scores() for rows in (at["last"], swapped))
    known = ((clean > 1) & (corrupted < -1)).nonzero()[:, 0].tolist()
    if len(known) < 10 or model.config.n_layers < 2:
        return not_applicable(
            f"The model knows {len(known)} of {len(clean)} pairs of facts; it takes 10."
        )
    kinds = {"FFNs": "mlp", "attention": "attention"}
    groups = [
        components_of(model.config, [kind], range(1, model.config.n_layers))
        for kind in kinds.values()
    ]

    def share(losses: torch.Tensor) -> Estimate:
        return Estimate(
            *map(float, ratio_interval(losses.numpy(), (clean - corrupted)[known].numpy()))
        )

    lost = {
        p: clean[known]
        - Sweep(model, [at[p][n] for n in known]).run(ComponentSets.of(groups)).edited
        for p in at
    }
    named = {
        f"{kind} at the {'subject' if p == 'subject' else 'last token'}": share(row)
        for p in at
        for kind, row in zip(kinds, lost[p], strict=True)
    }
    margins = (
        share(lost["subject"][0] - lost["subject"][1]),
        share(lost["last"][1] - lost["last"][0]),
    )
    return Outcome(
        [
            judged(
                "At the subject, FFNs carry the fact.",
                f"Over {len(known)} facts, FFNs' share less attention's",
                margins[0],
                0.1,
                ".0%",
            ),
            judged(
                "At the last token, attention brings it.",
                "Attention's share less FFNs'",
                margins[1],
                0.1,
                ".0%",
            ),
        ],
        bars(named, "share of the fact that is lost", ".0%"),
    )


def _public_facts(model: Decoder, n_pairs: int = 150) -> Table:
    """Pairs of one relation, with other objects and as many tokens."""
    waiting: dict[object, list[dict[Any, Any]]] = defaultdict(list)
    rows = []
    for fact in PUBLIC_TASKS["relations"]().to_dict("records"):
        alike = waiting[fact["relation"], len(model.tokenizer.encode([fact["prompt"]])[0])]
        if alike and alike[-1]["answer"] != fact["answer"]:
            other = alike.pop()
            rows.append(fact | {"foil": other["answer"], "corrupted": other["prompt"]})
        else:
            alike.append(fact)
    return pd.DataFrame(rows[:n_pairs])
