"""Reading every layer's neurons, as written with each peer."""

from collections.abc import Callable
from functools import partial

import torch

import layerscope as ls
from layerscope.lens.inputs.corpus import CorpusReader

from .harness import CORPUS, GPT2, check_agreement, load_peer, matmul_share, report, timed

Keep = Callable[[int, torch.Tensor], object]


def neuron_readers(dtype: torch.dtype = torch.float32) -> dict[str, Callable[..., None]]:
    """Each passes ids through GPT-2, with no logits, and calls `keep(layer, neurons)`."""
    import nnsight
    from transformer_lens.model_bridge import TransformerBridge

    body = load_peer(GPT2, dtype=dtype).transformer
    traced = nnsight.NNsight(load_peer(GPT2, dtype=dtype).transformer)
    bridge = TransformerBridge.boot_transformers(GPT2, device="cpu", dtype=dtype)
    layers = range(len(body.h))

    def on_output(keep: Keep, layer: int, *given: torch.Tensor, hook: object = None) -> None:
        keep(layer, given[-1])

    def hooks(ids: torch.Tensor, keep: Keep) -> None:
        added = [
            body.h[n].mlp.act.register_forward_hook(partial(on_output, keep, n)) for n in layers
        ]
        body(ids, use_cache=False)
        for each in added:
            each.remove()

    def lens(ids: torch.Tensor, keep: Keep) -> None:
        added = [(f"blocks.{n}.mlp.hook_post", partial(on_output, keep, n)) for n in layers]
        bridge.run_with_hooks(ids, fwd_hooks=added, stop_at_layer=len(layers))

    def trace(ids: torch.Tensor, keep: Keep) -> None:
        with traced.trace(ids, use_cache=False):
            for n in layers:
                keep(n, traced.h[n].mlp.act.output)

    return {"TransformerLens": lens, "nnsight": trace, "hooks on transformers": hooks}


def recording() -> None:
    model, readers = ls.load(GPT2, device="cpu"), neuron_readers()
    tokens = [
        token for w in CorpusReader(CORPUS, max_tokens=2000).windows(model, 128) for token in w.ids
    ]
    for shape in ((1, 12), (8, 128), (1, 1000)):
        ids, kept = torch.tensor(tokens[: shape[0] * shape[1]]).view(shape), {}
        ours, run = timed(partial(ls.run, model, ids, record="neurons"), repeats=3)
        job = f"Record all neurons, {shape[0]} × {shape[1]:,} tokens"
        job += matmul_share(model, ids.numel(), ours)
        for peer, read in readers.items():
            theirs, _ = timed(partial(read, ids, kept.__setitem__), repeats=3)
            check_agreement(peer, kept.pop(11), run["neurons", 11])
            report(job, ours, peer, theirs)
            kept.clear()
