"""Metrics: from the final residual at a forest's scored nodes to one number for each row."""

from collections import Counter
from collections.abc import Callable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from layerscope.models import devices
from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError

from .forest import Forest

# A user's metric takes next-token logits after the prompt, and the task's row that each is for.
MetricFunction = Callable[[Float[Tensor, "n vocab"], Int[Tensor, "n"]], Float[Tensor, "n"]]
Metric = str | MetricFunction  # the names are "log_probability", "probability" and "kl"
Final = Float[Tensor, "edit scored width"]
Scorer = Callable[[Final], Float[Tensor, "edit row"]]

_LOGITS_AT_ONCE = 16_000_000


def scorer(model: Decoder, forest: Forest, metric: Metric, base: Final) -> Scorer:
    if callable(metric):
        return _user_scorer(model, forest, metric)
    if metric == "kl":
        return _divergence_scorer(model, forest, base)
    return _answer_scorer(model, forest, as_probability=metric == "probability")


def read_nodes(model: Decoder, forest: Forest) -> tuple[Int[Tensor, "read"], Int[Tensor, "read"]]:
    """The prompt positions whose predictions count, as their nodes and their rows."""
    nodes = {path.row: path.nodes[: forest.n_read[path.row]] for path in forest.paths}
    pairs = [(node, row) for row, read in nodes.items() for node in read]
    columns = torch.tensor(pairs, device=model.device).T
    return columns[0], columns[1]


def _over_vocabulary(
    model: Decoder,
    final: Float[Tensor, "edit node width"],
    reduce: Callable[[Float[Tensor, "n vocab"], Int[Tensor, "n"]], Float[Tensor, "n"]],
) -> Float[Tensor, "edit node"]:
    """Apply `reduce(logits, their nodes)` to a few rows of logits at a time."""
    flat = final.flatten(0, 1)
    nodes = torch.arange(len(flat), device=flat.device) % final.shape[1]
    size = max(1, devices.at_once(flat.device, _LOGITS_AT_ONCE) // model.config.vocab_size)
    parts = zip(flat.split(size), nodes.split(size), strict=True)
    reduced = [reduce(model.unembed(part), which) for part, which in parts]
    return torch.cat(reduced).view(final.shape[:2])


def _summed(
    values: Float[Tensor, "edit part"], groups: Int[Tensor, "part"], n_groups: int
) -> Float[Tensor, "edit group"]:
    return values.new_zeros(len(values), n_groups).index_add(1, groups, values)


def _answer_scorer(model: Decoder, forest: Forest, as_probability: bool) -> Scorer:
    paths, device = forest.paths, model.device
    terms = [
        (number, node, token)
        for number, path in enumerate(paths)
        for node, token in zip(path.nodes, path.tokens, strict=True)
    ]
    term_paths, term_nodes, term_tokens = torch.tensor(terms, device=device).T
    tokens, term_columns = term_tokens.unique(return_inverse=True)
    weights = torch.tensor([path.weight for path in paths], device=device)
    rows = torch.tensor([path.row for path in paths], device=device)
    # Where an answer and its foil are read at one node, the softmax's normaliser cancels.
    net: Counter[tuple[int, int]] = Counter()
    for path in paths:
        net.update({(path.row, node): path.weight for node in path.nodes})
    nodes = {node for (_, node), weight in net.items() if weight or as_probability}
    normalised = rows.new_tensor(sorted(nodes))

    def score(final: Final) -> Float[Tensor, "edit row"]:
        logits = model.unembed(final, tokens)[:, term_nodes, term_columns]
        if len(normalised):
            totals = _over_vocabulary(model, final[:, normalised], lambda z, _: z.logsumexp(-1))
            logits = logits - _summed(totals, normalised, final.shape[1])[:, term_nodes]
        by_path = _summed(logits, term_paths, len(paths))
        by_path = by_path.exp() if as_probability else by_path
        return _summed(weights * by_path, rows, len(forest.rows))

    return score


def _divergence_scorer(model: Decoder, forest: Forest, base: Final) -> Scorer:
    nodes, rows = read_nodes(model, forest)
    reference = model.unembed(base[0, nodes]).log_softmax(dim=-1)

    def divergence(logits: Tensor, which: Tensor) -> Tensor:
        expected = reference[which]
        return (expected.exp() * (expected - logits.log_softmax(dim=-1))).sum(dim=-1)

    return lambda final: _summed(
        _over_vocabulary(model, final[:, nodes], divergence), rows, len(forest.rows)
    )


def _user_scorer(model: Decoder, forest: Forest, function: MetricFunction) -> Scorer:
    nodes, rows = read_nodes(model, forest)
    task_rows = rows.new_tensor(forest.rows)[rows]

    def checked(logits: Tensor, which: Tensor) -> Tensor:
        scores = function(logits, task_rows[which])
        if not isinstance(scores, Tensor) or scores.shape != which.shape:
            raise InputError("A metric must return a tensor of one number for each row of logits.")
        return scores.float()

    return lambda final: _summed(
        _over_vocabulary(model, final[:, nodes], checked), rows, len(forest.rows)
    )
