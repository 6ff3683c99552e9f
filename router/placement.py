"""A request's claim on a rank."""

import asyncio
import threading
from collections import deque
from collections.abc import Mapping
from time import monotonic
from typing import Self

from kvevents.router.booking import Booking
from kvevents.router.fleet import RankKey
from kvevents.router.placer import Placer


class Desk:
    """A placer as threads share it."""

    def __init__(self, placer: Placer, lock: threading.Lock) -> None:
        self.placer, self.lock = placer, lock
        # A finalizer can run in a thread that holds the lock, so it only leaves a note here.
        self.abandoned: deque[Booking] = deque()

    def release_abandoned(self) -> None:
        """Call with the lock held."""
        while self.abandoned:
            self.placer.release(self.abandoned.popleft(), monotonic())

    def wake(self, loop: asyncio.AbstractEventLoop, woken: asyncio.Event, booking: Booking) -> None:
        try:
            loop.call_soon_threadsafe(woken.set)
        except RuntimeError:  # the loop was closed with the waiter still in it
            self.abandoned.append(booking)


class Explanation(dict[RankKey, Mapping[str, float]]):
    """The terms of each rank's cost, the cheapest rank first. It prints as a table."""

    def __str__(self) -> str:
        rows = [["engine", "rank", *next(iter(self.values()), ()), "cost"]]
        for (engine, rank), terms in self.items():
            figures = [*terms.values(), sum(terms.values())]
            rows.append([engine, str(rank), *(f"{figure:.3f}" for figure in figures)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=False)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


class Placement:
    """Counts as load on its rank until it is released, dropped, or too old."""

    __slots__ = ("_booking", "_desk", "_is_released", "cached_tokens", "engine", "rank")

    def __init__(self, desk: Desk, booking: Booking) -> None:
        self._desk, self._booking, self._is_released = desk, booking, False
        self.engine, self.rank = booking.rank.key
        self.cached_tokens = booking.cached_tokens

    @property
    def num_tokens(self) -> int:
        return self._booking.num_tokens

    @property
    def best_cached_tokens(self) -> int:
        """The largest hit that any candidate offered."""
        return self._booking.best_cached_tokens

    @property
    def has_events(self) -> bool:
        """False if the engine publishes none, so that its ranks and their caches are guesses."""
        return self._booking.rank.has_events

    def explain(self) -> Explanation:
        """What each candidate would have cost, as the policy saw it when it chose."""
        booking = self._booking
        keys = [rank.key for rank in booking.pool.ranks]
        costs = zip(keys, self._desk.placer.policy.explain(booking), strict=False)
        chosen = booking.rank.key
        return Explanation(sorted(costs, key=lambda row: (row[0] != chosen, sum(row[1].values()))))

    def first_token(self) -> None:
        """Say that the prefill has just ended. From this the router learns the fleet's speed."""
        desk = self._desk
        with desk.lock:
            desk.placer.first_token(self._booking, monotonic())

    def served(self) -> None:
        """Say that the prefill has ended at some time, as an answer that is not streamed shows."""
        desk = self._desk
        with desk.lock:
            desk.placer.first_token(self._booking, monotonic(), is_timed=False)

    def delivered(self, cached_tokens: int) -> None:
        """Give the engine's own count. If it falls short of its events, the view is corrected."""
        booking = self._booking
        booking.rank.view.correct(
            booking.prompt, booking.confirmed_tokens, max(0, cached_tokens), booking.removed_then
        )

    def release(self) -> None:
        """Say that the request has ended, well or not. Further calls do nothing."""
        desk = self._desk
        with desk.lock:
            desk.placer.release(self._booking, monotonic())
        self._is_released = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        if kind is None and self._booking.is_prefilling:
            self.served()
        self.release()

    def __del__(self) -> None:
        if not self._is_released:
            self._desk.abandoned.append(self._booking)

    def __repr__(self) -> str:
        return f"Placement({self.engine!r}, rank={self.rank}, cached_tokens={self.cached_tokens})"
