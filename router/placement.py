"""A request's claim on a rank."""

import threading
from collections import deque
from time import monotonic
from typing import Self

from kvevents.router.placer import Booking, Placer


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


class Placement:
    """Counts as load on its rank until it is released, dropped, or too old."""

    __slots__ = ("_booking", "_desk", "_is_released", "cached_tokens", "engine", "rank")

    def __init__(self, desk: Desk, booking: Booking) -> None:
        self._desk, self._booking, self._is_released = desk, booking, False
        self.engine, self.rank = booking.rank.key
        self.cached_tokens = booking.cached_tokens

    @property
    def best_cached_tokens(self) -> int:
        """The largest hit that any candidate offered."""
        return self._booking.best_cached_tokens

    def first_token(self) -> None:
        """Say that the prefill is over."""
        desk = self._desk
        with desk.lock:
            desk.placer.first_token(self._booking, monotonic())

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

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __del__(self) -> None:
        if not self._is_released:
            self._desk.abandoned.append(self._booking)

    def __repr__(self) -> str:
        return f"Placement({self.engine!r}, rank={self.rank}, cached_tokens={self.cached_tokens})"
