"""The pass over a corpus, with checkpoints from which it resumes."""

import logging
import time
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from layerscope.lens.batching import batches, watch
from layerscope.lens.units import Units
from layerscope.models.call import Activations
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError
from layerscope.models.sites import Site
from layerscope.results.progress import progress
from layerscope.results.replacing import replacing

from .examples import Windows
from .statistics import LayerStatistics
from .tokens import CorpusTokens

log = logging.getLogger(__name__)

SECONDS_BETWEEN_CHECKPOINTS = 20.0
_LARGEST_SHARE_SPENT_SAVING = 0.02
_HISTOGRAM_TOKENS, _LARGEST_HISTOGRAM_STEP = 4096, 16


class Scan:
    """The checkpoint's name must stand for the weights, the tokens and the options."""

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
        self.checkpoint = checkpoint
        step = min(max(1, tokens.n_tokens // _HISTOGRAM_TOKENS), _LARGEST_HISTOGRAM_STEP)
        self.sites = [each.site for each in units]
        self.statistics = {
            each.layer: LayerStatistics(each.layer, len(each), top_k, step, model.device)
            for each in units
        }

    def read(self, share: range, batch_size: int | None) -> None:
        model, tokens, n_done = self.model, self.tokens, self._resume()
        if n_done:
            log.info("Resuming after %d of %d windows", n_done, len(share))
        left = share[n_done:]

        def update(site: Site, activations: Activations) -> None:
            self.statistics[site.layer].update(activations.flatten(2), windows)

        due = time.monotonic() + SECONDS_BETWEEN_CHECKPOINTS
        n_tokens = tokens.start_of(left.stop) - tokens.start_of(left.start)
        with progress("Indexing", n_tokens) as advance:
            for starts, sequences in tokens.parts(left):
                for batch in batches(model, sequences, batch_size):
                    batch_starts = torch.from_numpy(starts[batch.rows]).to(model.device)
                    windows = Windows.of(batch.ids, batch.mask, batch_starts, self.seed)
                    watch(model, batch, self.sites, update)
                    advance(int(batch.mask.sum()))
                    n_done += len(batch.rows)
                    if (now := time.monotonic()) >= due:
                        self._save(n_done)
                        pause = (time.monotonic() - now) / _LARGEST_SHARE_SPENT_SAVING
                        due = now + max(SECONDS_BETWEEN_CHECKPOINTS, pause)

    def _state(self) -> dict[str, Tensor]:
        return {
            f"{layer}.{name}": tensor
            for layer, statistics in self.statistics.items()
            for name, tensor in statistics.state().items()
        }

    def _save(self, n_done: int) -> None:
        with replacing(self.checkpoint) as draft:
            save_file(self._state(), draft, {"windows": str(n_done)})

    def _resume(self) -> int:
        if not self.checkpoint.exists():
            return 0
        try:
            with safe_open(self.checkpoint, "pt", backend="pread") as stored:
                for name, tensor in self._state().items():
                    tensor.copy_(stored.get_tensor(name))
                return int(stored.metadata()["windows"])
        except SafetensorError as error:
            raise InputError(f"{self.checkpoint} is damaged. Delete it to start over.") from error
