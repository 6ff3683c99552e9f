"""What a policy is."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

from kvevents.router.clock import Clock
from kvevents.router.index.prompt import STRIDE, Hashed, Prompt
from kvevents.router.pool import Pool
from kvevents.router.rank import Books


class Request:
    """What a policy knows of a request. Each rank's hit for it is in that rank's books."""

    __slots__ = ("best_cached_tokens", "costs", "num_queued", "num_tokens", "prompt")

    prompt: Prompt  # empty if only the length is known
    num_tokens: int
    best_cached_tokens: int
    num_queued: int  # how many requests wait in the router
    costs: Any  # what `choose` leaves for `explain`; None before the first choice

    def prefix_keys(self) -> list[int]:
        """A key for the first 32 tokens, the first 64, and so on. They hold for one router."""
        keys = ctypes.c_int64 * (self.prompt.num_tokens // STRIDE + 1)
        return keys.from_address(Hashed.from_address(self.prompt.address).keys)[1:]


class Policy:
    """Override `cost`, or else `choose`. To use the queue, override `hold_until` too.

    An object serves one router, which calls it with its lock held: it must not call the router.
    """

    lookahead = 8  # for each rank, how many waiters may be considered for passing the first
    _turn = 0

    def cost(self, books: Books, request: Request) -> Mapping[str, float]:
        """Named terms. The rank with the least sum wins, and tied ranks take turns."""
        raise NotImplementedError(f"{type(self).__name__} must override cost or choose")

    def choose(self, pool: Pool, request: Request, clock: Clock) -> int:
        """A position in `pool.ranks`. A request that waits is chosen for again and again."""
        return self.cheapest(request, [self.cost(rank.books, request) for rank in pool.ranks])

    def cheapest(self, request: Request, costs: Sequence[Mapping[str, float]]) -> int:
        """For a `choose` that works out all the ranks' terms together."""
        request.costs = costs
        totals = [sum(terms.values()) for terms in costs]
        least = min(totals)
        tied = [position for position, total in enumerate(totals) if total == least]
        self._turn += 1
        return tied[self._turn % len(tied)]

    def hold_until(self, pool: Pool, request: Request, clock: Clock) -> float:
        """Asked right after `choose`, for `acquire`. A time past `clock.now` keeps it waiting.

        It is asked again by then, and whenever the chosen rank has less to do.
        """
        return 0.0

    def priority(self, request: Request, clock: Clock) -> float:
        """Asked once, as a request joins the queue. The lowest goes first."""
        return clock.now

    def explain(self, request: Request) -> Sequence[Mapping[str, float]]:
        """The terms of the last choice, in the order of its pool."""
        return request.costs or ()
