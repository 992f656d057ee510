"""Features for probes: recorded once for all layers, and kept on disk if they outgrow memory."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import SpooledTemporaryFile

import torch
from jaxtyping import Float
from torch import Tensor

from layerscope.models.decoder import Decoder
from layerscope.models.sites import Site

from .collecting import Placement

_BYTES_IN_MEMORY = 1_000_000_000


class Features:
    """For each slot, the mean activation of its tokens. `stack` closes the files in `folder`."""

    def __init__(
        self,
        model: Decoder,
        placement: Placement,
        sites: Sequence[Site],
        stack: ExitStack,
        batch_size: int | None = None,
        folder: Path | None = None,
    ) -> None:
        share = _BYTES_IN_MEMORY // len(sites)
        spool = partial(SpooledTemporaryFile, share, dir=None if folder is None else str(folder))
        self._files = {site: stack.enter_context(spool()) for site in sites}
        self._counts = torch.tensor(placement.counts).clamp(min=1)
        order = []
        for picks, records in placement.stream(model, sites, batch_size):
            items, which = picks[1].unique(return_inverse=True)
            order.append(items)
            for site, record in records.items():
                values = record.flatten(1).float().cpu()
                sums = values.new_zeros(len(items), values.shape[1]).index_add_(0, which, values)
                self._files[site].write(sums.numpy().data)
        self._order = torch.cat(order)

    def __getitem__(self, site: Site) -> Float[Tensor, "slot feature"]:
        file = self._files[site]
        sums = torch.empty(file.seek(0, 2) // 4).view(len(self._order), -1)
        file.seek(0)
        file.readinto(sums.numpy().data.cast("B"))
        totals = sums.new_zeros(len(self._counts), sums.shape[1]).index_add_(0, self._order, sums)
        return totals.div_(self._counts[:, None])
