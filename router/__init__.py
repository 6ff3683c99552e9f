"""A cache-aware router that follows every rank of a fleet."""

from kvevents.router.errors import NoRankError, OverloadedError
from kvevents.router.index.prompt import TokenIdsError
from kvevents.router.placement import Placement
from kvevents.router.policy import Policy, PolicyError
from kvevents.router.router import Overlap, Router
from kvevents.router.status import RankStatus

__all__ = [
    "NoRankError",
    "Overlap",
    "OverloadedError",
    "Placement",
    "Policy",
    "PolicyError",
    "RankStatus",
    "Router",
    "TokenIdsError",
]
