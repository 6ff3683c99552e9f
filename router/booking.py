"""A request on its way through the router."""

from collections.abc import Callable

from kvevents.router.fleet import Exclusions
from kvevents.router.index.prompt import Prompt
from kvevents.router.policy import Request
from kvevents.router.pool import Pool
from kvevents.router.rank import Rank


class Booking(Request):
    """It may wait in the queue, then counts as load on a rank, and at last is released."""

    __slots__ = (
        "cached_tokens",
        "confirmed_tokens",
        "error",
        "exclude",
        "held_until",
        "is_prefilling",
        "is_timed",
        "model",
        "node",
        "placed_at",
        "pool",
        "priority",
        "queued_at",
        "rank",
        "removed_then",
        "ticket",
        "wake",
        "work_s",
    )

    # From the last look at the fleet.
    pool: Pool
    rank: Rank
    ticket: int

    # While it waits.
    queued_at: float
    held_until: float
    work_s: float
    wake: Callable[["Booking"], None] | None  # called when it is booked, or has an `error`
    error: Exception | None

    # Once it is booked.
    placed_at: float
    cached_tokens: int
    confirmed_tokens: int
    removed_then: int
    node: int

    def __init__(
        self,
        prompt: Prompt,
        num_tokens: int = 0,
        model: str | None = None,
        exclude: Exclusions = (),
    ) -> None:
        """`num_tokens` stands in for the length of an empty prompt."""
        self.prompt, self.model, self.exclude = prompt, model, exclude
        self.num_tokens = prompt.num_tokens or max(0, int(num_tokens))
        self.costs = self.error = None
        self.priority: tuple[float, int] | None = None  # None unless it is in the queue
        self.is_prefilling = self.is_timed = False
