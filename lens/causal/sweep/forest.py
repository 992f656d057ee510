"""Packing prompts and their answers into prefix trees, so that shared tokens run once, and the
trees into forests that run in one pass."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from layerscope.models.decoder import Decoder
from layerscope.models.devices import sent

from .standing import StandingEdits
from .tiles import Trees

# Attention inside a tree is dense, so its share of the work grows with the tree.
_NODES_PER_TREE = 192


class Branch(NamedTuple):
    """Tokens that may follow a prompt, and the weight of their score in the row's."""

    ids: list[int]
    weight: float


@dataclass(frozen=True)
class Example:
    prompt: list[int]
    branches: list[Branch]
    n_read: int = 1  # the prompt's trailing positions whose predictions are scored
    edited: frozenset[int] = frozenset()
    donor: list[int] | None = None  # the prompt whose activations an edit copies in
    mean_rows: Sequence[int] = ()  # each position's row in the tables of means; past them, row 0
    noise: Mapping[int, int] = field(default_factory=dict)  # position to seed
    noise_scale: float = 0.0

    @property
    def length(self) -> int:
        """Of the longest sequence that is run: an answer's last token is only predicted."""
        return len(self.prompt) + max(len(branch.ids) for branch in self.branches) - 1


class _Node(NamedTuple):
    tree: int
    parent: int
    token: int
    position: int
    regime: int
    edited: bool = False
    source: int = 0  # of what an edit writes: the donor's node, or the row of means
    mark: int = 0  # of how the standing edits treat it
    noise: tuple[int, float] | None = None


class Path(NamedTuple):
    """One branch of one row: the scored nodes along it, and the token that each predicts."""

    row: int
    weight: float
    nodes: list[int]
    tokens: list[int]


class Layout:
    """Nodes as tensors, in the order given."""

    def __init__(
        self, model: Decoder, nodes: list[_Node], order: list[int], standing: StandingEdits | None
    ) -> None:
        ordered = [nodes[number] for number in order]
        self.standing, self.trees = standing, _trees_of(nodes, order)
        columns = torch.tensor([node[2:8] for node in ordered]).T
        self.regimes = columns[2, None]
        ids, positions, _, edited, self.sources, marks = sent(columns, model.device)
        self.ids, self.positions, self.marks = ids[None], positions[None], marks[None]
        self.edited = edited.bool()
        self.noise = {number: node.noise for number, node in enumerate(ordered) if node.noise}


def _trees_of(nodes: list[_Node], order: list[int]) -> Trees:
    places: dict[int, list[int]] = defaultdict(list)
    columns = {}
    for place, number in enumerate(order):
        columns[number] = len(places[nodes[number].tree])
        places[nodes[number].tree].append(place)
    numbering = {tree: row for row, tree in enumerate(places)}
    widest = max(map(len, places.values()))
    members = np.array([own + [-1] * (widest - len(own)) for own in places.values()])
    positions = np.array([nodes[number].position for number in order])[members]
    visible = np.zeros((*members.shape, widest), bool)
    for number, node in enumerate(nodes):  # a parent comes before its children
        own = visible[numbering[node.tree]]
        if node.parent >= 0:
            own[columns[number]] = own[columns[node.parent]]
        own[columns[number], columns[number]] = True
    return Trees(members, positions, visible)


class Forest:
    """The nodes that no edit reaches come first, and the scored ones last."""

    def __init__(self, standing: StandingEdits | None) -> None:
        self.standing = standing
        self.rows: list[int] = []
        self.n_read: list[int] = []
        self.paths: list[Path] = []
        self.widest = 0  # the number of nodes in the largest tree
        self._nodes: dict[_Node, int] = {}
        self._donor_nodes: dict[_Node, int] = {}
        self._n_trees, self._n_before_this_tree = 0, 0

    def __len__(self) -> int:
        return len(self._nodes)

    def add(self, model: Decoder, row: int, example: Example) -> None:
        prompt, n_read = example.prompt, example.n_read
        walked: dict[tuple[int, ...], list[int]] = {}
        for ids, weight in example.branches:
            if (fed := tuple(ids[:-1])) not in walked:
                walked[fed] = self._walk(model, example, list(fed))
            first = len(prompt) - n_read
            tokens = (prompt + ids)[first + 1 :]
            self.paths.append(Path(len(self.rows), weight, walked[fed][first:], tokens))
        self.rows.append(row)
        self.n_read.append(n_read)
        self.widest = max(self.widest, len(self) - self._n_before_this_tree)

    def end_tree_if_over(self, n_nodes: int) -> bool:
        if is_over := len(self) - self._n_before_this_tree >= n_nodes:
            self._n_trees, self._n_before_this_tree = self._n_trees + 1, len(self)
        return is_over

    def has_room(self, n_nodes: int) -> bool:
        """For one more tree. Attention fills each up to the widest."""
        return (self._n_trees + 1) * self.widest <= n_nodes

    def _walk(self, model: Decoder, example: Example, continuation: list[int]) -> list[int]:
        ids = example.prompt + continuation
        regime = model.config.rotary.regime(len(ids))
        sources, n_alike = [*example.mean_rows, *[0] * len(ids)], 0
        marks = self._marks_of(example.prompt)
        if example.donor is not None:
            donor_marks = self._marks_of(example.donor)
            donor_ids = example.donor + continuation
            donor_regime, path = model.config.rotary.regime(len(donor_ids)), [-1]
            for position, token in enumerate(donor_ids):
                node = _Node(
                    self._n_trees,
                    path[-1],
                    token,
                    position,
                    donor_regime,
                    mark=donor_marks[position],
                )
                path.append(self._donor_nodes.setdefault(node, len(self._donor_nodes)))
            # Prompts are aligned at their ends. A shorter donor repeats its first token of text.
            shift = len(donor_ids) - len(ids)
            lowest = min(1, len(donor_ids) - 1) if shift else 0
            sources = [path[1 + max(position + shift, lowest)] for position in range(len(ids))]
            if not shift:
                # Before the two prompts part, an edit would copy in what is there already.
                parted = (
                    at
                    for at in range(len(ids))
                    if (ids[at], marks[at]) != (donor_ids[at], donor_marks[at])
                    or at in example.noise
                )
                n_alike = next(parted, len(ids))
        path = [-1]
        for position, token in enumerate(ids):
            edited = position >= n_alike and position in example.edited
            seed = example.noise.get(position)
            noise = None if seed is None else (seed, example.noise_scale)
            source = sources[position] if edited else 0
            node = _Node(
                self._n_trees,
                path[-1],
                token,
                position,
                regime,
                edited,
                source,
                marks[position],
                noise,
            )
            path.append(self._nodes.setdefault(node, len(self._nodes)))
        return path[1:]

    def _marks_of(self, prompt: list[int]) -> Sequence[int] | Mapping[int, int]:
        return self.standing.marks_of(prompt) if self.standing else defaultdict(int)

    def close(self, model: Decoder) -> "Forest":
        nodes = list(self._nodes)
        scored = {number for path in self.paths for number in path.nodes}
        reached: list[bool] = []
        for node in nodes:
            reached.append(node.edited or (node.parent >= 0 and reached[node.parent]))
        order = sorted(range(len(nodes)), key=lambda number: (number in scored, reached[number]))
        self.n_scored = len(scored)
        self.n_active = sum(reached[number] or number in scored for number in order)
        among_scored = {number: at for at, number in enumerate(order[-self.n_scored :])}
        self.paths = [p._replace(nodes=[among_scored[n] for n in p.nodes]) for p in self.paths]
        self.layout = Layout(model, nodes, order, self.standing)
        self.is_edited = any(reached)
        donors = list(self._donor_nodes)
        in_order = list(range(len(donors)))
        self.donors = Layout(model, donors, in_order, self.standing) if donors else None
        return self


def pack(
    model: Decoder,
    examples: Sequence[Example],
    rows: Iterable[int],
    standing: StandingEdits | None,
    n_nodes: int = 0,
    n_fitting: int = _NODES_PER_TREE,
) -> Iterator[Forest]:
    """Forests of about `n_nodes`, and of at least one tree. That ends once it has `n_fitting`."""
    forest, tree_size = Forest(standing), min(_NODES_PER_TREE, n_fitting)
    for row in sorted(rows, key=lambda row: examples[row].prompt):
        forest.add(model, row, examples[row])
        if forest.end_tree_if_over(tree_size) and not forest.has_room(n_nodes):
            yield forest.close(model)
            forest = Forest(standing)
    if forest.rows:
        yield forest.close(model)
