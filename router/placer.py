"""Placing requests and keeping the books on them. Owns no thread or clock."""

from collections.abc import Collection

from kvevents.router.fleet import Fleet, RankKey
from kvevents.router.index.prompt import Prompt
from kvevents.router.policy.base import Policy
from kvevents.router.policy.default import prefill_s
from kvevents.router.pool import survey
from kvevents.router.rank import Rank


class Booking:
    """A request that was sent to a rank."""

    __slots__ = (
        "best_cached_tokens",
        "cached_tokens",
        "confirmed_tokens",
        "is_prefilling",
        "node",
        "num_tokens",
        "placed_at",
        "prompt",
        "rank",
        "removed_then",
        "ticket",
    )

    def __init__(
        self, ticket: int, rank: Rank, prompt: Prompt, num_tokens: int, best: int, now: float
    ) -> None:
        self.ticket, self.rank, self.prompt, self.num_tokens = ticket, rank, prompt, num_tokens
        self.placed_at = now
        self.cached_tokens = cached = rank.books.cached_tokens
        self.confirmed_tokens = rank.books.confirmed_tokens
        self.best_cached_tokens = best
        self.removed_then = rank.view.num_removals
        self.is_prefilling = True
        self.node = rank.book(ticket, prompt, num_tokens, prefill_s(cached, num_tokens), now)


class Placer:
    def __init__(self, fleet: Fleet, policy: Policy) -> None:
        self.fleet, self.policy = fleet, policy
        self._bookings: dict[int, Booking] = {}  # oldest first
        self._last_ticket = 0

    def place(
        self,
        prompt: Prompt,
        num_tokens: int,
        now: float,
        model: str | None = None,
        exclude: Collection[RankKey] = (),
    ) -> Booking:
        """`num_tokens` exceeds the prompt's if only the request's length is known."""
        pool = self.fleet.candidates(model, exclude)
        best = survey(pool.address, pool.size, prompt.address)
        rank = pool.ranks[self.policy.choose(pool, num_tokens, now)]
        self._last_ticket = ticket = self._last_ticket + 1
        booking = self._bookings[ticket] = Booking(ticket, rank, prompt, num_tokens, best, now)
        return booking

    def first_token(self, booking: Booking, now: float) -> None:
        if booking.is_prefilling:
            booking.is_prefilling = False
            booking.rank.end_prefill(booking.ticket, now)

    def release(self, booking: Booking, now: float) -> None:
        if self._bookings.pop(booking.ticket, None) is not None:
            booking.is_prefilling = False
            booking.rank.unbook(booking.ticket, booking.node, booking.num_tokens, now)

    def release_older_than(self, age_s: float, now: float) -> None:
        while self._bookings:
            oldest = next(iter(self._bookings.values()))
            if now - oldest.placed_at < age_s:
                return
            self.release(oldest, now)
