"""Which ranks there are, and which of them a request may use."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakValueDictionary

from kvevents.router.errors import NoRankError
from kvevents.router.index.storage import NO_LOCK
from kvevents.router.index.view import MAX_BLOCKS_PER_RANK, Parser, View
from kvevents.router.pool import Pool
from kvevents.router.rank import Rank

CLOSED = "the router has been closed"

RankKey = tuple[str, int]
Exclusions = Collection[RankKey | str]  # ranks, or whole engines


class Fleet:
    """Not thread-safe: every caller holds `readers`, which the views take as they change."""

    def __init__(
        self, max_blocks: int = MAX_BLOCKS_PER_RANK, readers: AbstractContextManager[Any] = NO_LOCK
    ) -> None:
        self.ranks: dict[RankKey, Rank] = {}
        self.is_closed = False
        self._removed: WeakValueDictionary[RankKey, Rank] = WeakValueDictionary()
        self._parser = Parser()
        self.seed = self._parser.seed
        self._max_blocks, self._readers = max_blocks, readers
        self._available: dict[str, bool] = {}
        self._holders: dict[str | None, Pool] = {}
        self._candidates: dict[str | None, Pool] = {}

    def add_rank(self, engine: str, number: int, model: str | None = None) -> Rank:
        """A rank that comes back while its requests run keeps their bookings, but not its view."""
        view = self.new_view()
        key = engine, number
        rank = self.ranks.get(key) or self._removed.pop(key, None) or Rank(engine, number, view)
        rank.begin(model, view)
        self.ranks[key] = rank
        self.changed()
        return rank

    def new_view(self) -> View:
        return View(self._parser, self._max_blocks, self._readers)

    def remove_rank(self, rank: Rank) -> None:
        if self.ranks.get(rank.key) is rank:
            self._removed[rank.key] = self.ranks.pop(rank.key)
            self.changed()

    def set_available(self, engine: str, available: bool | None) -> None:
        """With None, the state of its event streams decides again."""
        if available is None:
            self._available.pop(engine, None)
        else:
            self._available[engine] = available
        self.changed()

    def is_available(self, engine: str) -> bool:
        return self._available.get(engine, True)

    def changed(self) -> None:
        self._holders.clear()
        self._candidates.clear()

    def holders(self, model: str | None) -> Pool:
        """The ranks of that model and those that name none; for no model, all."""
        pool = self._holders.get(model)
        if pool is None:
            ranks = self.ranks.values()
            pool = Pool(rank for rank in ranks if model is None or rank.model in (model, None))
            if len(self._holders) <= len(ranks):  # names that clients make up must not pile up
                self._holders[model] = pool
        return pool

    def candidates(self, model: str | None, exclude: Exclusions = ()) -> Pool:
        """Where a request may go. Raises `NoRankError` rather than return an empty pool."""
        pool = None if exclude else self._candidates.get(model)
        if pool is None:
            pool = Pool(self._usable(model, exclude))
            if not exclude and model in self._holders:
                self._candidates[model] = pool
        return pool

    def _usable(self, model: str | None, exclude: Exclusions) -> list[Rank]:
        if self.is_closed:
            raise NoRankError(CLOSED)
        ranks = [rank for rank in self.holders(model).ranks if rank.serves_requests]
        if model is None and len(models := {rank.model for rank in ranks} - {None}) > 1:
            ranks = [rank for rank in ranks if rank.model is None]
            if not ranks:
                raise NoRankError(f"the engines serve {len(models)} models; pass model=")
        if not ranks:
            whose = "the router has no engine" if model is None else f"no engine serves {model!r}"
            raise NoRankError(f"{whose}; add one")
        excluded = {exclude} if isinstance(exclude, str) else set(exclude or ())
        ranks = [r for r in ranks if r.key not in excluded and r.engine not in excluded]
        ranks = [r for r in ranks if self.is_available(r.engine)]
        if not ranks:
            raise NoRankError("every rank is unavailable or excluded")
        # An engine whose stream broke has probably died, unless the host says that it is well.
        return [r for r in ranks if not r.is_lost or r.engine in self._available] or ranks
