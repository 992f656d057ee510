"""Scoring many edits on many rows. The result equals one full rerun for each edit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from layerscope.lens.batching import Budget
from layerscope.lens.edits import Edits, listed_edits
from layerscope.lens.selecting import Numbers
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError
from layerscope.models.sites import n_features
from layerscope.results.progress import progress

from .base_run import BaseRun, Replacements, replacements_for
from .component_sets import ComponentSets
from .forest import Example, Forest, pack
from .intervention import Interventions
from .jobs import Job, Tally
from .metrics import Metric, scorer
from .rounding import N_LEADERS, Scores, with_exact_leaders
from .standing import StandingEdits

MAX_SCORES = 200_000_000  # edits times rows
_MOST_TOKENS_FOR_A_DOZEN = 2560


@dataclass(frozen=True)
class Sweep:
    """Edits write each example's donor, or else these means, or else zeros."""

    model: Decoder
    examples: Sequence[Example]
    metric: Metric = "log_probability"
    means: Replacements = field(default_factory=dict)
    memory_gb: float | None = None
    standing: StandingEdits | None = None
    job: Job = field(default_factory=Job)

    def under(self, edits: Edits, bos: bool | None = None) -> "Sweep":
        """With standing edits. It can also run any part of its examples, or their donors."""
        if not (edits := listed_edits(edits)):
            return self
        prompts = [example.prompt for example in self.examples]
        donors = [example.donor for example in self.examples if example.donor]
        n_more = max(example.length - len(example.prompt) for example in self.examples)
        standing = StandingEdits(self.model, edits, prompts, donors, n_more, bos)
        return replace(self, standing=standing)

    def base_scores(self) -> Float[Tensor, "row"]:
        return self.run(ComponentSets.of([])).base

    def run(
        self,
        interventions: Interventions,
        description: str = "Sweeping",
        n_leaders: int = N_LEADERS,
    ) -> Scores:
        n_edits, n_rows = len(interventions.first_layers), len(self.examples)
        if n_edits * n_rows > MAX_SCORES:
            raise InputError(
                f"{n_edits:,} edits on {n_rows:,} rows exceed the limit of {MAX_SCORES:,} "
                "scores. Use fewer layers or rows, or `--top`."
            )

        def measure(numbers: Numbers, in_float32: bool) -> Scores:
            title = f"{description} in float32" if in_float32 else description
            return _Measurement(self, interventions, numbers, in_float32).scores(title)

        if self.model.dtype.itemsize < 4:
            return with_exact_leaders(measure, n_edits, n_leaders)
        return measure(np.arange(n_edits), False)


class _Measurement:
    """Some of the interventions on all of a sweep's rows, in one precision."""

    def __init__(
        self, sweep: Sweep, interventions: Interventions, numbers: Numbers, in_float32: bool
    ) -> None:
        self.sweep, self.interventions, self.in_float32 = sweep, interventions, in_float32
        self.order = interventions.first_layers[numbers].argsort(stable=True)
        self.numbers = numbers[self.order]
        self.starts = interventions.first_layers[self.numbers]
        self.sites = interventions.replaced_sites(numbers)
        self.budget = Budget(sweep.model, sweep.memory_gb)
        # The work for each edit, and on each row.
        self.depths = sweep.model.config.n_layers - self.starts
        self.lengths = np.array([example.length for example in sweep.examples])

    @torch.no_grad()
    def scores(self, description: str) -> Scores:
        sweep = self.sweep
        content = (sweep.examples, self.interventions, self.numbers, self.in_float32)
        tally = sweep.job.tally(content, len(self.numbers), len(sweep.examples), sweep.model.device)
        work = sum(
            float(self.depths[is_left].sum() * length)
            for is_left, length in zip(tally.is_left[:-1].T, self.lengths, strict=True)
        )
        with progress(description, work) as advance:
            while rows := tally.rows_left():
                with self.budget.halved_if_short():
                    sizes = self._sizes()
                    for forest in pack(sweep.model, sweep.examples, rows, sweep.standing, *sizes):
                        self._score(forest, tally, advance)
        scores = sweep.job.processes.summed(tally.scores.to("cpu", copy=True))
        return Scores(scores[-1], scores[self.order.argsort()])

    def _sizes(self) -> tuple[int, int]:
        """The nodes in a forest, whose edited copies fill about two passes, and in one pass."""
        config = self.sweep.model.config
        n_sites = len({*self.starts.tolist()}) + len(self.interventions.kept_sites())
        n_kept = n_sites * config.width + config.n_cached_per_token
        if self.sweep.means or self.sweep.examples[0].donor:
            n_kept += sum(n_features(config, site) for site in self.sites)
        if self.sweep.metric == "kl":
            n_kept += 2 * config.vocab_size
        n_tokens = self.budget.tokens(n_kept=n_kept)
        return n_tokens // max(1, len(self.numbers) // 2), n_tokens

    def _batch_size(self, forest: Forest) -> int:
        # Every batch runs its edits' first layer anew, so it should hold a dozen of them.
        wanted = min(12 * forest.n_active, _MOST_TOKENS_FOR_A_DOZEN)
        return max(1, self.budget.tokens(forest.widest, at_least=wanted) // forest.n_active)

    def _score(self, forest: Forest, tally: Tally, advance: Callable[[float], None]) -> None:
        sweep, model, rows = self.sweep, self.sweep.model, np.array(forest.rows)
        starts, kept = set(self.starts.tolist()), self.interventions.kept_sites()
        base = BaseRun(model, forest, self.in_float32, starts, kept)
        score = scorer(model, forest, sweep.metric, base.final)
        base_scores = score(base.final)
        tally.enter(np.array([tally.BASE]), rows, base_scores)
        edits = tally.edits_left(rows)
        if not (len(edits) and forest.is_edited):
            tally.enter(edits, rows, base_scores.expand(len(edits), -1))
            advance(float(self.depths[edits].sum() * self.lengths[rows].sum()))
            return
        replacements = replacements_for(model, forest, self.sites, sweep.means, self.in_float32)
        size = self._batch_size(forest)
        for batch in np.split(edits, range(size, len(edits), size)):
            scores = score(self.interventions.run(self.numbers[batch], base, replacements))
            base.check_reruns()
            tally.enter(batch, rows, scores)
            sweep.job.save_if_due()
            advance(float(self.depths[batch].sum() * self.lengths[rows].sum()))
