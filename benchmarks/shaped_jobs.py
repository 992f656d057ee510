"""The main jobs on a model of any shape and device, beside hooks on `transformers` and nnsight."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import layerscope as ls
from layerscope.data.corpus import Window
from layerscope.lens.index.tokens import CorpusTokens

from . import indexing
from .harness import report, timed, timed_products
from .shapes import Twins
from .sweeps import ONE_PROMPT, Peer, compare


def _batch_sizes(models: Twins) -> tuple[int, ...]:
    return (512, 2048) if models.ours.device.type == "cpu" else (2048, 8192, 32768)


def _sweep(models: Twins, title: str, kind: str, task, n_sampled: int, **options) -> None:
    from .sweep_peers import expert

    sizes = _batch_sizes(models)
    peers = [
        Peer("nnsight, batched", partial(expert, models.theirs, traced=True), n_sampled, sizes),
        Peer("expert hooks", partial(expert, models.theirs), n_sampled, sizes),
    ]
    compare(title, models.ours, kind, task, peers, confirm=0, **options)


def heads(models: Twins) -> None:
    _sweep(models, "All heads, 32 IOI prompts", "heads", "ioi", 64, rows=32)


def heads_512(models: Twins) -> None:
    _sweep(models, "All heads, 512 IOI prompts", "heads", "ioi", 4, rows=512)


def neurons(models: Twins) -> None:
    config = models.ours.config
    if not config.experts:  # `transformers` gives no module on which to hook an expert's neurons
        layers = range(config.n_layers - 8, config.n_layers)
        title = "The last 8 layers' neurons, one prompt"
        _sweep(models, title, "neurons", ONE_PROMPT, 8192, layers=layers)


def index(models: Twins) -> None:
    model = models.ours
    n_windows = 64 if model.device.type == "cpu" else 2048
    ids = torch.randint(1, model.config.vocab_size, (n_windows, 127)).tolist()
    windows = (Window([0, *row], number, [], []) for number, row in enumerate(ids))
    with TemporaryDirectory() as folder:
        tokens = CorpusTokens(windows, Path(folder))
        ours, _, share = timed_products(model, partial(indexing.scan, model, tokens, Path(folder)))
        job = f"Index pass, {tokens.n_tokens:,} tokens{share}"
    batches = torch.tensor(ids, device=model.device).split(_batch_sizes(models)[1] // 128)

    def bare_pass() -> None:
        for batch in batches:
            models.theirs.base_model(torch.nn.functional.pad(batch, (1, 0)), use_cache=False)

    report(job, ours, "`transformers` with no hooks", timed(bare_pass)[0])


def generation(models: Twins) -> None:
    model, n_tokens = models.ours, 100
    ids = ls.run(model, "The history of the city begins in").ids
    steering = ls.add(f"L{model.config.n_layers // 2}RESID", torch.randn(model.config.width) / 10)
    generate = partial(ls.generate, model, ids, max_new_tokens=n_tokens, compare=False)
    ours, table = timed(partial(generate, edits=steering), repeats=2)
    job = f"{len(table['ids'][0])} greedy tokens, steered"
    options = {"max_new_tokens": n_tokens, "min_new_tokens": n_tokens, "do_sample": False}
    theirs = partial(models.theirs.generate, ids, attention_mask=torch.ones_like(ids), **options)
    report(job, ours, "`transformers`, unedited", timed(theirs, repeats=2)[0])
    report(job, ours, "layerscope, unedited", timed(generate, repeats=2)[0])


JOBS = {job.__name__: job for job in (heads, heads_512, neurons, index, generation)}
