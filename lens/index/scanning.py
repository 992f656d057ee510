"""The pass over a corpus, with checkpoints from which it resumes."""

import copy
import logging
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from layerscope.lens.batching import Batch, batches, tally
from layerscope.lens.checkpointing import Checkpoint
from layerscope.lens.processes import Processes
from layerscope.lens.units import Units
from layerscope.models.call import Activations
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError
from layerscope.models.sites import Site
from layerscope.results.progress import progress

from .examples import Windows
from .statistics import LayerStatistics
from .tokens import CorpusTokens

log = logging.getLogger(__name__)

_HISTOGRAM_TOKENS, _LARGEST_HISTOGRAM_STEP = 4096, 16


class Scan:
    """The checkpoint's name must stand for the tokens and the options."""

    def __init__(
        self,
        model: Decoder,
        tokens: CorpusTokens,
        units: list[Units],
        top_k: int,
        seed: int,
        checkpoint: Path,
    ) -> None:
        self.model, self.tokens, self.seed = model, tokens, seed
        self.checkpoint = Checkpoint(checkpoint, model)
        self._histogram_step = min(
            max(1, tokens.n_tokens // _HISTOGRAM_TOKENS), _LARGEST_HISTOGRAM_STEP
        )
        self.sites = [each.site for each in units]
        self.statistics = {
            each.layer: LayerStatistics(len(each), top_k, model.device) for each in units
        }

    def read(self, share: range, batch_size: int | None) -> None:
        model, tokens, state = self.model, self.tokens, self._state()
        n_done = self.checkpoint.load(lambda name, saved: state[name].copy_(saved)) or 0
        if n_done:
            log.info("Resuming after %d of %d windows", n_done, len(share))
        left = share[n_done:]
        n_tokens = tokens.start_of(left.stop) - tokens.start_of(left.start)
        with progress("Indexing", n_tokens) as advance:
            for starts, sequences in tokens.parts(left):
                for batch in batches(model, sequences, batch_size):
                    # After a shortage of memory, some layers are ahead until the halves are done.
                    if self.checkpoint.is_due() and not batch.counted:
                        self.checkpoint.save(state, n_done)
                    with batch.halved_if_short():
                        self._read_batch(batch, starts[batch.rows])
                        advance(sum(batch.lengths))
                        n_done += len(batch.rows)

    def _read_batch(self, batch: Batch, starts: Int[np.ndarray, "window"]) -> None:
        windows = Windows.of(batch, starts, self.seed, self._histogram_step)

        def update(site: Site, activations: Activations) -> None:
            self.statistics[site.layer].update(activations.flatten(2), windows)

        tally(self.model, batch, self.sites, update)
        totals = torch.stack([each.peaks.sum() for each in self.statistics.values()])
        for layer, is_finite in zip(self.statistics, totals.isfinite().tolist(), strict=True):
            if not is_finite:
                raise InputError(f"Layer {layer} produced an infinite or NaN activation.")

    def merge(self, processes: Processes) -> None:
        """The first process takes in the others' statistics, in the order of their shares."""
        for statistics in self.statistics.values():
            if processes.rank:
                processes.send_to_first(statistics.state().values())
                continue
            for rank in range(1, processes.size):
                later = copy.deepcopy(statistics)
                processes.receive(rank, later.state().values())
                statistics.merge(later)

    def _state(self) -> dict[str, Tensor]:
        return {
            f"{layer}.{name}": tensor
            for layer, statistics in self.statistics.items()
            for name, tensor in statistics.state().items()
        }
