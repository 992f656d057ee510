"""The papers' figures, and ours, drawn from the table of measures."""

from typing import NamedTuple

import pandas as pd

from layerscope.results import charts

from .composition import BREAKDOWN


class Figure(NamedTuple):
    title: str
    reading: str
    axis: str
    spec: str
    series: dict[str, str]  # a label for each measure
    null: str = ""  # the label of the first measure's null
    by: str = "precision"  # the column that ranks the neurons behind a point; `-` is lowest first

    def points(self, table: pd.DataFrame) -> pd.DataFrame:
        rows = table[table["layer"].notna() | table["group"].str.startswith("decile")]
        rows = rows.assign(decile=rows["group"].str.removeprefix("decile "))
        parts = [rows[rows["measure"] == m].assign(series=s) for m, s in self.series.items()]
        if self.null:
            nulls = {name: parts[0][f"null_{name}"] for name in ("low", "high")}
            parts.append(
                parts[0].assign(series=self.null, value=parts[0]["null"], control=True, **nulls)
            )
        return pd.concat(parts, ignore_index=True)

    def chart(self, table: pd.DataFrame) -> charts.Chart:
        x = "decile" if "agreement_by_confidence" in self.series else "layer"
        return charts.lines(self.points(table), self.axis, x=x, spec=self.spec)


FIGURES = {
    "agreement": Figure(
        "Values agree with the next token",
        "The share of memories whose value's top token is the one that followed their top trigger. "
        "The null pairs each value with another key of its layer.",
        "agreement",
        ".1%",
        {"agreement": "own trigger"},
        "shuffled pairs",
        by="agreement",
    ),
    "rank": Figure(
        "The next token's rank",
        "Its median place among all tokens under the value. Lower is better.",
        "median rank",
        ",.0f",
        {"next_token_rank": "own trigger"},
        "shuffled pairs",
        by="-next_token_rank",
    ),
    "confidence": Figure(
        "Agreement by confidence",
        "Values of all layers in ten equal groups, by their top token's probability.",
        "agreement",
        ".1%",
        {"agreement_by_confidence": "own trigger"},
        "shuffled pairs",
        by="agreement",
    ),
    "precision": Figure(
        "Precision of the most confident values",
        "For each layer's 100 most confident values, the share of their stored triggers that the "
        "top token follows.",
        "precision",
        ".1%",
        {"confident_precision": "own triggers"},
        "shuffled pairs",
    ),
    "patterns": Figure(
        "What triggers share",
        "Pairs of one key's triggers. A topic is shared if their earlier words overlap more than "
        "in 95% of unrelated pairs: an automatic stand-in for the paper's human labels.",
        "share of pairs",
        ".0%",
        {
            "same_topic_only": "only a topic",
            "same_last_token": "the last token",
            "same_last_bigram": "the last two tokens",
        },
        "only a topic, shuffled",
        by="same_topic_only",
    ),
    "removal": Figure(
        "Removing a token from a trigger",
        "The activation's relative change. At -100% none is left. A random token is the control.",
        "change",
        ".0%",
        {"remove_last": "last", "remove_first": "first", "remove_random": "random"},
        by="-remove_last",
    ),
    "active": Figure(
        "Active memories",
        "The share of a layer's neurons whose activation function gets an input above zero.",
        "active",
        ".0%",
        {"active": "active"},
        by="firing_rate",
    ),
    "zero-agreement": Figure(
        "Outputs that no memory predicts",
        "The share of prefixes where the FFN's top token is no active memory's. The null takes "
        "another prefix's output.",
        "share of prefixes",
        ".0%",
        {"zero_agreement": "own output"},
        "another prefix's",
    ),
    "refinement": Figure(
        "Refinement of the residual",
        "How often the residual before each FFN already has the final prediction on top, and the "
        "probability that it gives it. The null takes another prefix's prediction.",
        "share or probability",
        ".0%",
        {
            "refinement": "already on top",
            "final_probability": "its probability",
            "true_token_on_top": "true token on top",
        },
        "another prefix's",
    ),
    "breakdown": Figure(
        "Whose prediction a layer outputs",
        "That of both the residual and the FFN (agreement), of one of them, or of neither "
        "(composition).",
        "share of prefixes",
        ".0%",
        {f"breakdown_{name}": name for name in BREAKDOWN},
    ),
    "dominance": Figure(
        "Dominant sub-updates",
        "The share of the layer's summed update sizes that its ten largest carry.",
        "share",
        ".0%",
        {"dominance": "ten largest"},
        "ten random",
    ),
    "saturation": Figure(
        "Saturation and elimination",
        "The most that a dominant sub-update adds to a token that takes first place for good, and "
        "the most that one takes from a leader at its largest fall.",
        "logit",
        ".1f",
        {"saturation_max": "saturation, highest", "elimination_min": "elimination, lowest"},
        "saturation, ten random",
    ),
    "causal": Figure(
        "Ablating a memory where it fires",
        "The log-probability that the true next token loses, on held-out text. The null ablates a "
        "neuron of that layer whose update at that token is as large.",
        "log-probability lost",
        ".3f",
        {"ablation_drop": "the memory"},
        "matched neuron",
        by="ablation_drop",
    ),
    "middle": Figure(
        "Is a neuron one pattern?",
        "The share of held-out firings that fall on a token that ends one of the top triggers. The "
        "middle is 25% to 75% of the neuron's maximum. The null is such tokens' share of the text.",
        "on a trigger's token",
        ".0%",
        {"middle_on_triggers": "middle of the range", "top_on_triggers": "top of the range"},
        "chance",
        by="middle_on_triggers",
    ),
}
