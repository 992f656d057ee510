"""`search` and `similar`: finding neurons by what they fire on and by what they promote."""

import logging
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from ...models.errors import InputError, check_range, excerpt
from ..defaults import DEFAULT_WORKSPACE
from ..results.workspace import Location, Model
from .reading import open_index
from .survey import Survey

log = logging.getLogger(__name__)

MAX_QUERY_CHARACTERS = 200
_COLUMNS = ["component", "relation", "token", "examples", "activation", "rank", "logit"]


class Finder(Survey):
    def search(self, query: str, exact: bool = False) -> pd.DataFrame:
        if not 0 < len(query) <= MAX_QUERY_CHARACTERS:
            raise InputError(f"A query has 1 to {MAX_QUERY_CHARACTERS} characters.")
        exact = exact or query.isspace()
        wanted = query.encode() if exact else query.strip().lower().encode()
        spellings = self._spellings if exact else self._lower_spellings
        # Below zero, only a gated neuron says more than that it is off.
        sides = ["fires on", "fires negatively on"][: 1 + self.index.config.gated]
        parts = [
            self._firing(side, wanted, spellings, exact).assign(relation=relation)
            for side, relation in enumerate(sides)
        ]
        tokens = self._first_tokens(wanted, spellings, exact)
        for side, relation in enumerate(("promotes", "suppresses")):
            parts.append(self._writing(side, tokens).assign(relation=relation))
        table = pd.concat(parts, ignore_index=True).reindex(columns=_COLUMNS)
        if table.empty:
            log.info("No neuron's top examples or value tokens include %s", excerpt(query))
        elif parts[0].empty:
            log.info("No neuron's top examples in this corpus end in %s", excerpt(query))
        return table.astype({"examples": "Int64", "rank": "Int64"})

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
        table = by_neuron.first().assign(examples=by_neuron.size()).reset_index()
        return table.sort_values(["examples", "activation"], ascending=[False, bool(side)])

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

    def _first_tokens(
        self, wanted: bytes, spellings: list[bytes], exact: bool
    ) -> Bool[np.ndarray, "vocab"]:
        """A value promotes single tokens, so a longer word goes by its longest beginning."""
        bare = spellings if exact else [spelling.lstrip() for spelling in spellings]
        lengths = np.array([len(each) * wanted.startswith(each) for each in bare])
        starts_word = np.array([each.startswith(b" ") for each in spellings])
        if not exact and lengths.max() < len(wanted) and lengths[starts_word].any():
            lengths *= starts_word  # the same letters without a space end other words
        longest = lengths.max()
        if 0 < longest < len(wanted):
            beginning = wanted[:longest].decode(errors="backslashreplace")
            log.info("That is no single token. Values are searched for its start, %r.", beginning)
        return np.asarray(lengths == max(longest, 1))

    def _writing(self, side: int, tokens: Bool[np.ndarray, "vocab"]) -> pd.DataFrame:
        matches = tokens[self.value_ids[:, side]]
        (rows,) = matches.any(axis=1).nonzero()
        ranks = matches[rows].argmax(axis=1)
        found = self.value_ids[rows, side, ranks].tolist()
        table = pd.DataFrame(
            {
                "component": self.neurons["component"].to_numpy()[rows],
                "token": [self.index.vocabulary.text([token]) for token in found],
                "rank": ranks + 1,
                "logit": self.value_logits[rows, side, ranks],
            }
        )
        return table.sort_values("logit", ascending=bool(side))


def _overlap(lists: Int[np.ndarray, "neuron rank"], row: int) -> Float[np.ndarray, "neuron"]:
    """The share of one row's entries that each row has too, counting repeats."""
    own = lists[row][lists[row] >= 0]
    shared, near = np.zeros(len(lists)), np.flatnonzero(np.isin(lists, own).any(axis=1))
    for entry, count in zip(*np.unique(own, return_counts=True), strict=True):
        shared[near] += np.minimum((lists[near] == entry).sum(axis=1), count)
    return shared / max(len(own), 1)


def search(
    model: Model | Location,
    query: str,
    *,
    exact: bool = False,
    index: str | None = None,
    workspace: Location = DEFAULT_WORKSPACE,
) -> pd.DataFrame:
    """The neurons whose top examples end in the query, and those that promote or suppress it.

    Letter case and surrounding spaces count only if `exact`.
    """
    stored = open_index(model, index=index, workspace=workspace)
    table = Finder(stored).search(query, exact)
    table.attrs = stored.describe("search", "", {"query": query, "exact": exact})
    return table


def similar(
    model: Model | Location,
    component: str,
    *,
    top: int = 10,
    index: str | None = None,
    workspace: Location = DEFAULT_WORKSPACE,
) -> pd.DataFrame:
    """The neurons that share most of a neuron's trigger tokens and promoted tokens."""
    return Finder(open_index(model, index=index, workspace=workspace)).similar(component, top)
