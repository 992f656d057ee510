"""What held and what did not. Each bar is the smallest effect that would bear a claim out."""

from functools import partial

import pandas as pd

from layerscope.results.verdicts import Finding, judged

from .measures import ALL, LOWER, UPPER, pooled
from .values import N_DECILES

KEYS, VALUES, RISE, CAUSAL, ONE_PATTERN, REFINES = (
    "Keys detect patterns.",
    "In the upper layers, values promote the token that follows their trigger.",
    "Agreement rises with depth.",
    "A memory that fires helps the true next token more than a matched neuron does.",
    "A neuron is one pattern.",
    "The residual stream refines the prediction from layer to layer.",
)


def findings(table: pd.DataFrame) -> list[Finding]:
    get = partial(pooled, table)

    def beats_null(
        claim: str, measure: str, group: str, bar: float, spec: str, what: str, null: str
    ) -> Finding:
        value, chance = (get(measure, group, part).value for part in ("value", "null"))
        what = f"{what} is {value:{spec}}, against {chance:{spec}} for {null}. The difference"
        return judged(claim, what, get(measure, group, "gain"), bar, spec)

    def trend(
        claim: str, measure: str, high: str, low: str, bar: float, spec: str, what: str
    ) -> Finding:
        first, second = get(measure, high), get(measure, low)
        what = (
            f"{what} is {first.value:{spec}} ({high}) against {second.value:{spec}} ({low}). "
            "The difference"
        )
        return judged(claim, what, first.minus(second), bar, spec)

    pairs, agreeing = (
        "The share of trigger pairs with",
        "Agreement with the top trigger's next token",
    )
    promotion = get("saturation_mean").minus(get("elimination_mean").negated())
    return [
        beats_null(
            KEYS,
            "same_token_or_topic",
            ALL,
            0.05,
            ".1%",
            f"{pairs} one last token or one topic",
            "shuffled triggers",
        ),
        trend(
            "Lower layers' patterns are shallower.",
            "same_last_token",
            LOWER,
            UPPER,
            0.05,
            ".1%",
            f"{pairs} one last token",
        ),
        trend(
            "Upper layers' patterns are more often topics.",
            "same_topic_only",
            UPPER,
            LOWER,
            0.02,
            ".1%",
            f"{pairs} only a topic in common, by our automatic stand-in for human labels,",
        ),
        judged(
            "A trigger's last token matters more than its first.",
            "The further share of the activation that is lost with the last token",
            get("last_minus_first").negated(),
            0.1,
            ".0%",
        ),
        beats_null(VALUES, "agreement", UPPER, 0.005, ".2%", agreeing, "shuffled pairs"),
        trend(RISE, "agreement", UPPER, LOWER, 0.005, ".2%", "Agreement"),
        trend(
            "Confident values agree more often.",
            "agreement_by_confidence",
            f"decile {N_DECILES}",
            "decile 1",
            0.005,
            ".2%",
            "Agreement",
        ),
        judged(
            "A layer's output is a composition, and seldom one memory's prediction.",
            "The share of prefixes where no active memory has the FFN's top token",
            get("zero_agreement"),
            0.5,
            ".0%",
        ),
        trend(
            REFINES,
            "true_token_on_top",
            UPPER,
            LOWER,
            0.05,
            ".1%",
            "The share of residuals whose top token is the true next one",
        ),
        judged(
            "Sub-updates work by promoting tokens, more than by eliminating them.",
            "What a dominant sub-update adds to a saturating token's logit, less "
            "what it takes from an eliminated one's",
            promotion,
            0.1,
            ".2f",
        ),
        beats_null(
            CAUSAL,
            "ablation_drop",
            ALL,
            0.005,
            ".4f",
            "The log-probability lost by ablating it",
            "a neuron matched on layer and size of update",
        ),
        judged(
            ONE_PATTERN,
            f"Chance is {get('middle_on_triggers', ALL, 'null').value:.0%} and the top of the "
            f"range has {get('top_on_triggers').value:.0%}. The share of mid-range firings that "
            "fall on a top trigger's token",
            get("middle_on_triggers"),
            0.5,
            ".0%",
        ),
    ]
