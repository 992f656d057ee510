"""Ablating every head or neuron. Peers are timed on an even sample of components, and scaled."""

import random
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pandas as pd
import torch

import layerscope as ls
from layerscope.data.corpus import CorpusReader
from layerscope.data.labelled.passages import SAMPLES
from layerscope.lens.causal.tasks.task import read_task
from layerscope.lens.components import Component
from layerscope.options.shared import TaskOptions

from .harness import GPT2, check_agreement, load_peer, report, save_llama, timed, timed_products

ONE_PROMPT = pd.DataFrame(
    {"prompt": ["When John and Mary went to the shops, John gave the bag to"]}
).assign(answer="Mary", foil="John")


class Peer(NamedTuple):
    name: str
    run: Callable[..., torch.Tensor]  # from a job, some units and a batch size to their scores
    n_sampled: int
    batch_sizes: Collection[int]


def compare(title: str, model: ls.Decoder, kind: str, task, peers: list[Peer], **options) -> None:
    from .sweep_peers import Job

    sweep = partial(ls.ablate, model, task=task, positions="all" if kind == "heads" else "last")
    sweep("L0MLP")
    seconds, table, share = timed_products(model, partial(sweep, kind, **options))
    scores = torch.tensor((table["baseline"] + table["effect"]).to_numpy())
    units = [(each.layer, *each.unit) for each in map(Component.parse, table["component"])]
    examples = read_task(model, task, TaskOptions(rows=options.get("rows"))).examples
    pairs = torch.tensor([[branch.ids for branch in each.branches] for each in examples])[..., 0]
    job = Job(kind, [each.prompt for each in examples], pairs)
    # In 16 bits, the peers' residual stream is rounded too.
    tolerance = 2e-3 if model.dtype == torch.float32 else 0.5

    for name, run, n_sampled, sizes in peers:
        sample = torch.linspace(0, len(units) - 1, n_sampled).long().tolist()
        times = []
        run(job, units[:1], min(sizes))
        for size in sizes:  # each peer gets the batch size that suits it best
            with suppress(torch.OutOfMemoryError):
                taken, theirs = timed(partial(run, job, [units[n] for n in sample], size))
                check_agreement(name, theirs, scores[sample], tolerance)
                times.append(taken.times(len(units) / n_sampled))
        report(title + share, seconds, f"{name} ({n_sampled:,} sampled)", min(times))


def _compare(title: str, name: str, kind: str, task, n_looped: int, n_batched: int) -> None:
    from transformer_lens.model_bridge import TransformerBridge

    from .sweep_peers import expert, tutorial_loop

    plain, bridge = load_peer(name), TransformerBridge.boot_transformers(name, device="cpu")
    n_prompts = 32 if isinstance(task, str) else len(task)
    sizes = (256, 512, 2048)
    peers = [
        Peer(
            "TransformerLens loop",
            partial(tutorial_loop, bridge),
            n_looped,
            {min(4, n_prompts), n_prompts},
        ),
        Peer("nnsight, batched", partial(expert, plain, traced=True), n_batched, sizes),
        Peer("expert hooks", partial(expert, plain), n_batched, sizes),
    ]
    compare(title, ls.load(name, device="cpu"), kind, task, peers)


def heads() -> None:
    _compare("144 heads, 32 IOI prompts", GPT2, "heads", "ioi", 4, 12)


def neurons() -> None:
    _compare("36,864 neurons, one prompt, last position", GPT2, "neurons", ONE_PROMPT, 24, 2048)


def ragged() -> None:
    tokenizer, choose = ls.load(GPT2, device="meta").tokenizer, random.Random(0)
    texts = choose.sample(list(CorpusReader(SAMPLES / "corpus/reference.txt").texts()), 16)
    prompts = [
        tokenizer.vocabulary.text(ids[:length]).rstrip()
        for ids, length in zip(
            tokenizer.encode([t + " " + t for t in texts], False), range(4, 200, 13), strict=True
        )
    ]
    task = pd.DataFrame({"prompt": prompts, "answer": " the", "foil": " of"})
    _compare("144 heads, 16 prompts of 5 to 200 tokens", GPT2, "heads", task, 2, 4)


def llama() -> None:
    with TemporaryDirectory() as folder:
        name = str(save_llama(Path(folder)))
        _compare("Llama shape: 270 heads, 32 IOI prompts", name, "heads", "ioi", 3, 8)
        _compare(
            "Llama shape: 46,080 neurons, last position", name, "neurons", ONE_PROMPT, 24, 2048
        )


def top() -> None:
    """How many of the 20 truly strongest neurons, at all positions, screening finds."""
    model = ls.load(GPT2, device="cpu")
    for prompt, answer, foil in (
        ("The keys to the old cabinet", "are", "is"),
        ("Barack Obama was born in the state of", "Hawaii", ""),
        ("def add(a, b): return a +", "b", ""),
    ):
        task = pd.DataFrame([{"prompt": prompt, "answer": answer, "foil": foil}])
        seconds, found, share = timed_products(
            model, partial(ls.ablate, model, "neurons", task, top=20)
        )
        exhaustive, table = timed(partial(ls.ablate, model, "neurons", task))
        true = table["component"][table["effect"].abs().nlargest(20).index]
        title = f"`--top 20` on {prompt!r}: {len({*true} & {*found['component']})} of 20 found"
        report(title + share, seconds, "layerscope's full sweep", exhaustive)
