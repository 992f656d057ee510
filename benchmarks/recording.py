"""Reading every layer's activations, as written with each peer."""

from collections.abc import Callable
from functools import partial

import torch

import layerscope as ls
from layerscope.data.corpus import CorpusReader

from .harness import CORPUS, GPT2, check_agreement, load_peer, report, timed, timed_products

Keep = Callable[[int, torch.Tensor], object]


def readers(site: str, dtype: torch.dtype = torch.float32) -> dict[str, Callable[..., None]]:
    """Each passes ids through GPT-2, with no logits, and calls `keep(number, activations)`.

    The site is `neurons`, by layer, or `residual`: the embeddings and then each layer's output.
    """
    import nnsight
    from transformer_lens.model_bridge import TransformerBridge

    body = load_peer(GPT2, dtype=dtype).transformer
    traced = nnsight.NNsight(load_peer(GPT2, dtype=dtype).transformer)
    bridge = TransformerBridge.boot_transformers(GPT2, device="cpu", dtype=dtype)
    layers = range(len(body.h))
    names = [f"blocks.{n}.mlp.hook_post" for n in layers]
    if site == "residual":
        names = ["blocks.0.hook_resid_pre", *(f"blocks.{n}.hook_resid_post" for n in layers)]

    def modules(root) -> list:
        blocks = [root.h[n] for n in layers]
        return [root.drop, *blocks] if site == "residual" else [block.mlp.act for block in blocks]

    def on_output(keep: Keep, number: int, *given: torch.Tensor, hook: object = None) -> None:
        keep(number, given[-1])

    def hooks(ids: torch.Tensor, keep: Keep) -> None:
        added = [
            module.register_forward_hook(partial(on_output, keep, number))
            for number, module in enumerate(modules(body))
        ]
        body(ids, use_cache=False)
        for each in added:
            each.remove()

    def lens(ids: torch.Tensor, keep: Keep) -> None:
        added = [(name, partial(on_output, keep, number)) for number, name in enumerate(names)]
        bridge.run_with_hooks(ids, fwd_hooks=added, stop_at_layer=len(layers))

    def trace(ids: torch.Tensor, keep: Keep) -> None:
        with traced.trace(ids, use_cache=False):
            for number, module in enumerate(modules(traced)):
                keep(number, module.output)

    return {"TransformerLens": lens, "nnsight": trace, "hooks on transformers": hooks}


def recording() -> None:
    model, peers = ls.load(GPT2, device="cpu"), readers("neurons")
    tokens = [
        token for w in CorpusReader(CORPUS, max_tokens=2000).windows(model, 128) for token in w.ids
    ]
    for shape in ((1, 12), (8, 128), (1, 1000)):
        ids, kept = torch.tensor(tokens[: shape[0] * shape[1]]).view(shape), {}
        ours, run, share = timed_products(model, partial(ls.run, model, ids, record="neurons"), 5)
        job = f"Record all neurons, {shape[0]} × {shape[1]:,} tokens{share}"
        for peer, read in peers.items():
            theirs, _ = timed(partial(read, ids, kept.__setitem__), repeats=5)
            check_agreement(peer, kept.pop(11), run["neurons", 11])
            report(job, ours, peer, theirs)
            kept.clear()
