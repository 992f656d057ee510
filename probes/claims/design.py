"""Claims about the architecture, tested on small models that are trained for the purpose."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from jaxtyping import Float

from layerscope.models.config import Config
from layerscope.models.errors import NotFinite
from layerscope.models.training import Schedule, Trainer, evaluate
from layerscope.results.intervals import mean_of
from layerscope.results.progress import progress
from layerscope.results.report import Figure
from layerscope.results.verdicts import judged
from layerscope.training.train import new_model
from layerscope.training.training_data import ORDER_LENGTH, SYNTHETIC, TrainingData

from .claim import Outcome, Study, bars, claim

N_SEEDS = 4
Accuracies = Float[np.ndarray, "seed"]


@dataclass(frozen=True)
class TrainingPlan:
    """How a claim's models are trained. They are so small that the CPU is the fastest device."""

    task: str
    steps: int
    batch_size: int
    learning_rate: float = 1e-2
    warm_up: float = 0.05
    size: int = 4096  # facts, or rows of the order task

    def accuracies(self, seed: int, **settings: Any) -> Accuracies:
        sizes = {"vocab_size": 1, "context": 8, "width": 32, "n_layers": 1, "n_heads": 4}
        return _accuracies(self, Config.from_json(sizes | {"activation": "relu"} | settings), seed)


@cache
def _accuracies(plan: TrainingPlan, config: Config, first_seed: int) -> Accuracies:
    found = []
    with progress(f"Training {N_SEEDS} models on {plan.task}", N_SEEDS) as advance:
        for seed in range(first_seed, first_seed + N_SEEDS):
            training_data = _training_data(plan.task, plan.size, seed)
            schedule = Schedule(plan.steps, plan.batch_size, plan.learning_rate, plan.warm_up, seed)
            trainer = Trainer(new_model(config, training_data, seed), schedule)
            try:
                for _ in range(plan.steps):
                    trainer.step(training_data.train)
                found.append(evaluate(trainer.model, training_data.validation)[1])
            except NotFinite:  # it diverged
                found.append(0.0)
            advance(1)
    return np.array(found)


@cache
def _training_data(task: str, size: int, seed: int) -> TrainingData:
    return SYNTHETIC[task](size, seed)


def _figure(arms: dict[str, Accuracies]) -> Figure:
    return bars({name: mean_of(each) for name, each in arms.items()}, "accuracy", ".0%")


# The facts are many because attention alone learns 1,024, which leaves an FFN nothing to add.
_ORDER, _FACTS = TrainingPlan("order", 300, 64), TrainingPlan("facts", 1500, 512)
_DEEP = TrainingPlan("order", 100, 32, warm_up=0)


@claim(
    "Without positional encoding, word order is lost.",
    experiment=f"Models of one and of two layers learn to name the first of {ORDER_LENGTH} words, "
    f"with learned positions or none, over {N_SEEDS} seeds.",
    criterion="With one layer, positions add over 30 points. Two layers are judged apart, since "
    "the causal mask lets the second see some order.",
    control="The same models with positions. Guessing among the words gives 25%.",
)
def word_order(study: Study, plan: TrainingPlan = _ORDER) -> Outcome:
    arms: dict[str, Accuracies] = {}
    findings = []
    for n_layers, depth in ((1, "one layer"), (2, "two layers")):
        placed, bare = (
            plan.accuracies(study.seed, n_layers=n_layers, positions=p) for p in ("learned", "none")
        )
        arms |= {f"{depth}, positions": placed, f"{depth}, none": bare}
        what = (
            f"Accuracy is {placed.mean():.0%} with positions and {bare.mean():.0%} without. The "
            "difference"
        )
        findings.append(
            judged(f"With {depth}, order is lost.", what, mean_of(placed - bare), 0.3, ".0%")
        )
    return Outcome(findings[:1], _figure(arms), findings[1:])


@claim(
    "Attention alone is not enough, and an FFN without its non-linearity gains little.",
    experiment=f"One-layer models memorise 4,096 invented facts, with a ReLU FFN, a linear one or "
    f"none, over {N_SEEDS} seeds.",
    criterion="The ReLU FFN adds over 20 points, and the linear one less than half of what it "
    "adds.",
    control="The same model with its FFN off.",
)
def non_linearity(study: Study, plan: TrainingPlan = _FACTS) -> Outcome:
    arms = {
        kind: plan.accuracies(study.seed, ffn_width=256, activation=kind)
        for kind in ("relu", "identity", "off")
    }
    full, linear = arms["relu"] - arms["off"], arms["identity"] - arms["off"]
    what = f"A linear FFN adds {linear.mean():.0%}. Half of the ReLU FFN's gain, less that"
    findings = [
        judged("Attention alone is not enough.", "What a ReLU FFN adds", mean_of(full), 0.2, ".0%"),
        judged("A linear FFN gains little.", what, mean_of(full / 2 - linear), 0.0, ".0%"),
    ]
    names = ("ReLU FFN", "linear FFN", "attention alone")
    return Outcome(findings, _figure(dict(zip(names, arms.values(), strict=True))))


@claim(
    "Deep stacks need residual connections and normalisation, and pre-norm trains more stably than "
    "post-norm.",
    experiment="Twelve-layer models learn the word-order task with no warm-up, at learning rates "
    f"of 0.003 and 0.02, over {N_SEEDS} seeds. Stability is the accuracy averaged over both rates.",
    criterion="The pre-norm model beats each of the three variants by over 10 points.",
    control="The pre-norm model with residual connections, on the same batches.",
)
def deep_stacks(study: Study, plan: TrainingPlan = _DEEP) -> Outcome:
    variants: dict[str, dict[str, object]] = {
        "pre-norm": {},
        "no residual connections": {"residual": False},
        "no normalisation": {"norm": "none"},
        "post-norm": {"block": "post"},
    }
    rates = (0.003, 0.02)
    arms = {
        (name, rate): replace(plan, learning_rate=rate).accuracies(
            study.seed, n_layers=12, ffn_width=64, **settings
        )
        for name, settings in variants.items()
        for rate in rates
    }
    means = {name: np.mean([arms[name, rate] for rate in rates], axis=0) for name in variants}
    findings = [
        judged(
            f"Pre-norm beats {name}.",
            "Its lead",
            mean_of(means["pre-norm"] - means[name]),
            0.1,
            ".0%",
        )
        for name in list(variants)[1:]
    ]
    return Outcome(
        findings, _figure({f"{name}, rate {rate}": each for (name, rate), each in arms.items()})
    )


@claim(
    "A wider FFN stores more facts.",
    experiment="One-layer models with ever wider FFNs memorise 4,096 invented facts, over "
    f"{N_SEEDS} seeds.",
    criterion="Each widening adds over 5 points of facts recalled.",
    control="The narrower model, on the same facts and batches.",
)
def capacity(study: Study, plan: TrainingPlan = _FACTS) -> Outcome:
    widths = (4, 32, 256)
    arms = {width: plan.accuracies(study.seed, ffn_width=width) for width in widths}
    findings = [
        judged(
            f"{wide} neurons store more than {narrow}.",
            "The gain",
            mean_of(arms[wide] - arms[narrow]),
            0.05,
            ".0%",
        )
        for narrow, wide in pairwise(widths)
    ]
    return Outcome(findings, _figure({f"{width} neurons": each for width, each in arms.items()}))
