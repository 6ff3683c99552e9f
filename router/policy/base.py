"""What a policy is."""

from typing import Protocol

from kvevents.router.pool import Pool


class Policy(Protocol):
    def choose(self, pool: Pool, num_tokens: int, now: float) -> int:
        """The position in `pool.ranks` of the rank for a prompt whose hits are in their books."""
