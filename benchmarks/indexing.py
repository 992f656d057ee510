"""The index's pass over a corpus, beside forward hooks with a running top-k."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import layerscope as ls
from layerscope.data.corpus import CorpusReader
from layerscope.lens.batching import batches, watch
from layerscope.lens.index.scanning import Scan
from layerscope.lens.index.tokens import CorpusTokens
from layerscope.lens.recording import choose_sites
from layerscope.lens.units import Units

from .harness import CORPUS, GPT2, check_agreement, report, timed, timed_products
from .recording import readers

_TOP_K = 20


def scan(model: ls.Decoder, tokens: CorpusTokens, scratch: Path) -> Scan:
    checkpoint = scratch / "saved"
    checkpoint.unlink(missing_ok=True)
    units = [Units(model.config, layer) for layer in range(model.config.n_layers)]
    scanned = Scan(model, tokens, units, _TOP_K, 0, checkpoint)
    scanned.read(tokens.share(0, 1), None)
    return scanned


def _bare_pass(model: ls.Decoder, tokens: CorpusTokens) -> None:
    """The least that any index could cost."""
    sites = choose_sites(model.config, "neurons")
    for _, sequences in tokens.parts(tokens.share(0, 1)):
        for batch in batches(model, sequences):
            watch(model, batch, sites, lambda *_: None)


def _running_top_k(read, model: ls.Decoder, tokens: CorpusTokens) -> torch.Tensor:
    """On our batches, which have little padding. It keeps only top values and their places."""
    values = torch.full((model.config.n_layers, _TOP_K, model.config.ffn_width), -torch.inf)
    places = torch.zeros(values.shape, dtype=torch.long)

    def keep(layer, neurons):
        peaks, at = neurons.masked_fill(~batch.mask[..., None], -torch.inf)[:, 1:].max(dim=1)
        at += torch.from_numpy(starts[batch.rows])[:, None] + 1
        values[layer], best = torch.cat([values[layer], peaks.float()]).topk(_TOP_K, dim=0)
        places[layer] = torch.cat([places[layer], at]).gather(0, best)

    for starts, sequences in tokens.parts(tokens.share(0, 1)):  # noqa: B007 (`keep` reads them)
        for batch in batches(model, sequences):
            read(batch.ids, keep)
    return values[:, 0]


def index() -> None:
    examples = []
    for dtype in ("float32", "bfloat16"):
        if dtype == "bfloat16" and not torch.cpu._is_avx512_bf16_supported():
            print("This processor has no bfloat16 products, so that pass is not timed.")
            break
        model = ls.load(GPT2, device="cpu", dtype=dtype)
        with TemporaryDirectory() as folder:
            windows = CorpusReader(CORPUS, max_tokens=40_000).windows(model, 128)
            tokens = CorpusTokens(windows, Path(folder))
            ours, scanned, share = timed_products(model, partial(scan, model, tokens, Path(folder)))
            bare, _, bare_share = timed_products(model, partial(_bare_pass, model, tokens))
            layers = scanned.statistics.values()
            job = f"Index pass, {tokens.n_tokens:,} tokens, {dtype}{share}"
            report(job, ours, f"our pass, keeping nothing{bare_share}", bare)
            for peer, read in readers("neurons", model.dtype).items():
                theirs, maxima = timed(partial(_running_top_k, read, model, tokens))
                if dtype == "float32":
                    found = torch.stack([each.summary()["maximum"] for each in layers])
                    check_agreement(peer, maxima, found)
                report(job, ours, f"{peer}, a running top-k", theirs)
        examples.append(np.concatenate([s.arrays()["extreme_offsets"][:, 0] for s in layers]))
    if len(examples) == 2:
        print(f"bfloat16 keeps {overlap(*examples):.1%} of float32's top examples.")


def overlap(first: np.ndarray, second: np.ndarray) -> float:
    return float((first[:, :, None] == second[:, None]).any(axis=2).mean())
