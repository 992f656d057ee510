"""Scoring many edits on many rows. The result equals one full rerun for each edit."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from layerscope.lens.batching import tokens_per_batch
from layerscope.lens.edits import Edits, listed_edits
from layerscope.lens.selecting import Numbers
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError
from layerscope.results.progress import progress

from .base_run import BaseRun, Replacements, replacements_for
from .component_sets import ComponentSets
from .intervention import Interventions
from .metrics import Metric, scorer
from .rounding import N_LEADERS, Scores, with_exact_leaders
from .standing import StandingEdits
from .tree import Example, Tree, pack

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

    def under(self, edits: Edits, bos: bool | None = None) -> "Sweep":
        """With standing edits. It can also run any part of its examples, or their donors."""
        if not (edits := listed_edits(edits)):
            return self
        prompts = [example.prompt for example in self.examples]
        donors = [example.donor for example in self.examples if example.donor]
        n_more = max(example.length - len(example.prompt) for example in self.examples)
        return replace(
            self, standing=StandingEdits(self.model, edits, prompts, donors, n_more, bos)
        )

    def _batch_size(self, tree: Tree) -> int:
        # Every batch runs its edits' first layer anew, so it should hold a dozen of them.
        wanted = min(12 * tree.n_active, _MOST_TOKENS_FOR_A_DOZEN)
        tokens = tokens_per_batch(self.model, self.memory_gb, len(tree), at_least=wanted)
        return max(1, tokens // tree.n_active)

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
            return self._scores(interventions, numbers, title, in_float32)

        if self.model.dtype.itemsize < 4:
            return with_exact_leaders(measure, n_edits, n_leaders)
        return measure(np.arange(n_edits), False)

    @torch.no_grad()
    def _scores(
        self, interventions: Interventions, numbers: Numbers, description: str, in_float32: bool
    ) -> Scores:
        model, n_rows = self.model, len(self.examples)
        starts = torch.from_numpy(interventions.first_layers[numbers])
        order = starts.argsort(stable=True)
        costs = model.config.n_layers - starts
        sites = interventions.replaced_sites(numbers)
        scores = Scores(torch.empty(n_rows), torch.empty(len(numbers), n_rows))
        work = int(costs.sum()) * sum(example.length for example in self.examples)
        with progress(description, work) as advance:
            for tree in pack(model, self.examples, self.standing):
                base = BaseRun(model, tree, in_float32, interventions.frozen_sites())
                rows = torch.tensor(tree.rows)
                score = scorer(model, tree, self.metric, base.final)
                scores.base[rows] = score(base.final)[0].float().cpu()
                size = sum(self.examples[row].length for row in tree.rows)
                if not len(numbers) or not base.edited.any():
                    scores.edited[:, rows] = scores.base[rows]
                    advance(int(costs.sum()) * size)
                    continue
                replacements = replacements_for(model, tree, sites, self.means, in_float32)
                for batch in order.split(self._batch_size(tree)):
                    final = interventions.run(numbers[batch.numpy()], base, replacements)
                    scores.edited[batch[:, None], rows] = score(final).float().cpu()
                    advance(int(costs[batch].sum()) * size)
        return scores
