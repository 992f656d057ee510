"""`search` and `similar`: finding neurons by what they fire on and by what they promote."""

import logging
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from layerscope.defaults import DEFAULT_WORKSPACE, Location
from layerscope.lens.units import Units
from layerscope.models.errors import InputError, check_range, check_text, excerpt
from layerscope.models.tokenizer import whole_characters
from layerscope.options.declaring import with_options
from layerscope.options.indexing import SearchOptions

from .all_neurons import AllNeurons
from .reading import NeuronIndex, index_with, open_indexes

log = logging.getLogger(__name__)

MAX_QUERY_CHARACTERS = 200
_RELATIONS = ["fires on", "fires negatively on", "promotes", "suppresses"]
_COLUMNS = ["component", "relation", "token", "examples", "activation", "rank", "logit"]


class Finder(AllNeurons):
    def __init__(self, index: NeuronIndex) -> None:
        super().__init__(index)
        # A neuron that seldom fires has top examples at which it is off. It does not fire on them.
        is_firing = self.activations * np.array([[1], [-1]], np.float32) > 0
        self.offsets = np.where(is_firing, self.offsets, -1)

    def search(self, query: str, exact: bool = False) -> pd.DataFrame:
        check_text("The query", query)
        query = whole_characters(query)
        if not 0 < len(query) <= MAX_QUERY_CHARACTERS:
            raise InputError(f"A query has 1 to {MAX_QUERY_CHARACTERS} characters.")
        exact = exact or query.isspace()
        wanted = query.encode() if exact else query.strip().lower().encode()
        spellings = self._spellings if exact else self._lower_spellings
        # Below zero, only a signed unit says more than that it is off.
        sides = _RELATIONS[: 1 + self.index.is_signed]
        parts = [
            self._firing(side, wanted, spellings, exact).assign(relation=relation)
            for side, relation in enumerate(sides)
        ]
        # A token that only starts the query, such as a character's first byte, starts much else.
        tokens = np.array([(each if exact else each.lstrip()) == wanted for each in spellings])
        if not tokens.any():
            log.info("%s is no single token, so no value promotes it", excerpt(query))
        for side, relation in enumerate(_RELATIONS[2:]):
            parts.append(self._writing(side, tokens).assign(relation=relation))
        table = pd.concat(parts, ignore_index=True).reindex(columns=_COLUMNS)
        if parts[0].empty:
            log.info("No neuron of %s fires most on %s", self.index.result.name, excerpt(query))
        return _ranked(table.astype({"examples": "Int64", "rank": "Int64"}))

    def similar(self, name: str, top: int = 10) -> pd.DataFrame:
        check_range("top", top, 1)
        names = self.neurons["component"]
        row = int(np.argmax(names == str(self.index.find(name))))
        shares = {
            "same_triggers": _overlap(self.own_side(self.tokens), row),
            "same_promoted": _overlap(self.own_side(self.value_ids), row),
        }
        table: pd.DataFrame = pd.DataFrame(
            {"component": names, "similarity": sum(shares.values()) / 2, **shares}
        )
        # Many neurons fire on one common token. Those that do so in the same places come first.
        order = np.lexsort((-_overlap(self.triggers, row), -table["similarity"]))
        table = table.take(order[order != row][:top])
        return table.query("similarity > 0").reset_index(drop=True)

    @cached_property
    def _spellings(self) -> list[bytes]:
        return list(map(self.index.vocabulary.bytes_of, range(self.index.config.vocab_size)))

    @cached_property
    def _lower_spellings(self) -> list[bytes]:
        errors = "surrogateescape"  # a token may be a part of a character
        return [s.decode(errors=errors).lower().encode(errors=errors) for s in self._spellings]

    def _firing(
        self, side: int, wanted: bytes, spellings: list[bytes], exact: bool
    ) -> pd.DataFrame:
        endings = [wanted.endswith(s) or (not exact and s.lstrip() == wanted) for s in spellings]
        rows, ranks = np.array([*endings, False])[self.tokens[:, side]].nonzero()
        offsets, which = np.unique(self.offsets[rows, side, ranks], return_inverse=True)
        places = zip(offsets.tolist(), self.starts_of(offsets).tolist(), strict=True)
        texts = np.array([self._ending(*at, wanted, spellings, exact) for at in places], object)
        hits = pd.DataFrame(
            {
                "component": self.neurons["component"].to_numpy()[rows],
                "token": texts[which],
                "activation": self.activations[rows, side, ranks],
            }
        )
        by_neuron = hits[hits["token"] != ""].groupby("component")
        return by_neuron.first().assign(examples=by_neuron.size()).reset_index()

    def _ending(
        self, offset: int, start: int, wanted: bytes, spellings: list[bytes], exact: bool
    ) -> str:
        """The text of the tokens that end at the offset, if they spell what is wanted."""
        spelled, first = b"", offset + 1
        while first > start and len(spelled) < len(wanted):
            first -= 1
            spelled = spellings[self.ids[first]] + spelled
        if (spelled if exact else spelled.lstrip()) != wanted:
            return ""
        return self.index.vocabulary.text(self.ids[first : offset + 1].tolist())

    def _writing(self, side: int, tokens: Bool[np.ndarray, "vocab"]) -> pd.DataFrame:
        matches = tokens[self.value_ids[:, side]]
        (rows,) = matches.any(axis=1).nonzero()
        ranks = matches[rows].argmax(axis=1)
        found = self.value_ids[rows, side, ranks].tolist()
        return pd.DataFrame(
            {
                "component": self.neurons["component"].to_numpy()[rows],
                "token": [self.index.vocabulary.text([token]) for token in found],
                "rank": ranks + 1,
                "logit": self.value_logits[rows, side, ranks],
            }
        )


def _ranked(matches: pd.DataFrame) -> pd.DataFrame:
    """By relation, and then strongest first."""
    signs = matches["relation"].isin(["fires on", "promotes"]) * 2 - 1
    keys = pd.DataFrame(
        {
            "relation": matches["relation"].map(_RELATIONS.index),
            "examples": -matches["examples"].fillna(0),
            "strength": -signs * matches["activation"].fillna(matches["logit"]).astype(float),
            "component": matches["component"],
        }
    )
    return matches.loc[keys.sort_values(list(keys.columns)).index].reset_index(drop=True)


def _overlap(lists: Int[np.ndarray, "neuron rank"], row: int) -> Float[np.ndarray, "neuron"]:
    """The share of one row's entries that each row has too, counting repeats."""
    own = lists[row][lists[row] >= 0]
    shared, near = np.zeros(len(lists)), np.flatnonzero(np.isin(lists, own).any(axis=1))
    for entry, count in zip(*np.unique(own, return_counts=True), strict=True):
        shared[near] += np.minimum((lists[near] == entry).sum(axis=1), count)
    return shared / max(len(own), 1)


@with_options(SearchOptions)
def search(model: object, options: SearchOptions) -> pd.DataFrame:
    """The neurons whose top examples end in the query, and those that promote or suppress it.

    Letter case and surrounding spaces count only if `exact`. Each layer is searched in the newest
    index that holds it, unless an `index` is named.
    """
    indexes = open_indexes(model, options.index, options.workspace)
    parts: list[pd.DataFrame] = []
    searched: set[Units] = set()
    for stored in indexes:
        if layers := [each for each in stored.layers if stored.units(each) not in searched]:
            if parts:
                log.info("Searching %d other layers in %s", len(layers), stored.result.name)
            parts.append(Finder(stored.narrowed(layers)).search(options.query, options.exact))
            searched.update(map(stored.units, layers))
    table = _ranked(pd.concat(parts, ignore_index=True))
    table.attrs = indexes[0].describe("search", "", options.recorded())
    if len(parts) > 1:
        table.attrs["options"]["index"] = None
    return table


def similar(
    model: object,
    component: str,
    *,
    top: int = 10,
    index: str | None = None,
    workspace: Location = DEFAULT_WORKSPACE,
) -> pd.DataFrame:
    """The neurons that share most of a neuron's trigger tokens and promoted tokens."""
    return Finder(index_with(component, model, index, workspace)).similar(component, top)
