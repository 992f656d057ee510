"""Attention over a forest's nodes, for many edited copies of them, in one fused call.

Everything but attention treats the nodes as one long row. Attention gathers them into tiles, each
of one tree, so that its cost grows with the size of a tree and not with that of the forest. Where
edited copies share many fixed nodes, several copies stand in one tile behind them.
"""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from layerscope.models.call import Attend, Heads, Mask
from layerscope.models.devices import sent

_FEWEST_QUERIES = 16  # in a tile that has fixed nodes
_MOST_GATHERINGS_KEPT = 8


class Trees(NamedTuple):
    """Each tree's nodes by their places in the row, in rising order and filled up with -1."""

    members: Int[np.ndarray, "tree node"]
    positions: Int[np.ndarray, "tree node"]
    visible: Bool[np.ndarray, "tree node node"]  # a node's ancestors, and itself


class _Tile(NamedTuple):
    """For one copy of the nodes. Queries and active nodes are numbered among themselves."""

    queries: Int[Tensor, "tree query"]
    fixed: Int[Tensor, "tree fixed"]
    active: Int[Tensor, "tree active"]
    sees_fixed: Bool[Tensor, "tree query fixed"]
    sees_active: Bool[Tensor, "tree query active"]
    tree_of: Int[Tensor, "node"]  # where each query's result is found
    slot_of: Int[Tensor, "node"]


class _Gathering(NamedTuple):
    queries: Int[Tensor, "tile query"]
    keys: Int[Tensor, "tile key"]
    mask: Mask
    results: Int[Tensor, "copy node"]


class Tiles:
    """The first `n_fixed` nodes are not computed, and are the same in every copy."""

    def __init__(self, trees: Trees, n_fixed: int, device: torch.device) -> None:
        self._trees, self._n_fixed, self._device = trees, n_fixed, device
        self._n_nodes = int(trees.members.max()) + 1
        self._tiles: dict[tuple[int, int | None], _Tile] = {}
        self._gatherings: dict[tuple[int, int, int | None], _Gathering] = {}

    def attend(
        self,
        q: Heads,
        k: Heads,
        v: Heads,
        fixed: tuple[Heads, Heads] | None,
        window: int | None,
        attend: Attend,
    ) -> Heads:
        n_copies, n_queries = q.shape[:2]
        if (n_queries, window) not in self._tiles:
            self._tiles[n_queries, window] = self._tile(n_queries, window)
        tile = self._tiles[n_queries, window]
        if fixed is None and len(tile.queries) == 1:
            return attend(q, k, v, tile.sees_active)

        if (n_copies, n_queries, window) not in self._gatherings:
            if len(self._gatherings) == _MOST_GATHERINGS_KEPT:
                self._gatherings.clear()
            self._gatherings[n_copies, n_queries, window] = self._gathering(tile, n_copies)
        gathering = self._gatherings[n_copies, n_queries, window]
        keys, values = k.flatten(0, 1), v.flatten(0, 1)
        if fixed is not None:
            keys, values = torch.cat([fixed[0][0], keys]), torch.cat([fixed[1][0], values])
        z = attend(
            _take(q.flatten(0, 1), gathering.queries),
            _take(keys, gathering.keys),
            _take(values, gathering.keys),
            gathering.mask,
        )
        return _take(z.flatten(0, 1), gathering.results)

    def _tile(self, n_queries: int, window: int | None) -> _Tile:
        members, positions, visible = self._trees
        if window:
            visible = visible & (positions[:, :, None] - positions[:, None, :] < window)

        def between(start: int, stop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            """The nodes in a range: their columns, their numbers in it, and which are real."""
            is_inside = (members >= start) & (members < stop)
            columns = (~is_inside).argsort(axis=1, stable=True)[:, : is_inside.sum(axis=1).max()]
            is_real = np.take_along_axis(is_inside, columns, axis=1)
            return columns, (np.take_along_axis(members, columns, 1) - start) * is_real, is_real

        asking, queries, is_query = between(self._n_nodes - n_queries, self._n_nodes)
        trees = np.arange(len(members))[:, None, None]
        numbers, masks = [], []
        for span in ((0, self._n_fixed), (self._n_fixed, self._n_nodes)):
            columns, among, is_real = between(*span)
            sees = visible[trees, asking[:, :, None], columns[:, None, :]] & is_real[:, None, :]
            numbers.append(among)
            masks.append(sees | ~is_query[:, :, None])  # a query that saw nothing would give NaN
        tree_of, slot_of = np.argwhere(is_query)[queries[is_query].argsort()].T
        arrays = (queries, *numbers, *masks, tree_of, slot_of)
        return _Tile(*(sent(array, self._device) for array in arrays))

    def _gathering(self, tile: _Tile, n_copies: int) -> _Gathering:
        n_trees, n_slots = tile.queries.shape
        n_fixed, n_active = tile.fixed.shape[1], tile.active.shape[1]
        per_tile = (
            min(n_copies, max(1, max(n_fixed, _FEWEST_QUERIES) // n_active)) if n_fixed else 1
        )
        n_rounds = -(-n_copies // per_tile)
        places = torch.arange(n_rounds * per_tile, device=self._device)
        copies = places.clamp(max=n_copies - 1).view(n_rounds, 1, per_tile, 1)

        def of_copies(nodes: Int[Tensor, "tree _node"], stride: int) -> Int[Tensor, "tile _slot"]:
            return (copies * stride + nodes[:, None]).view(n_rounds * n_trees, -1)

        own_keys = self._n_fixed + of_copies(tile.active, self._n_nodes - self._n_fixed)
        is_same_copy = torch.eye(per_tile, dtype=torch.bool, device=self._device)
        sees_own = is_same_copy[:, None, :, None] & tile.sees_active[:, None, :, None, :]
        mask = torch.cat(
            [tile.sees_fixed.repeat(1, per_tile, 1), sees_own.flatten(3).flatten(1, 2)], dim=2
        )
        wanted = places[:n_copies, None]
        tile_of = wanted // per_tile * n_trees + tile.tree_of
        return _Gathering(
            queries=of_copies(tile.queries, len(tile.tree_of)),
            keys=torch.cat([tile.fixed.repeat(n_rounds, 1), own_keys], dim=1),
            mask=mask if n_trees == 1 else mask.repeat(n_rounds, 1, 1),
            results=(tile_of * per_tile + wanted % per_tile) * n_slots + tile.slot_of,
        )


def _take(tokens: Tensor, index: Int[Tensor, "rows columns"]) -> Heads:
    taken = tokens.index_select(0, index.flatten().to(tokens.device))
    return taken.view(*index.shape, *tokens.shape[1:])
