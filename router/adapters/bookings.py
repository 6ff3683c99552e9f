"""What hosts have in common: they name the candidates, and later, perhaps, the end."""

import time
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from kvevents.chat import TokenIds
from kvevents.router import Placement, Router

BOOKING_TTL_S = 600


class Query(NamedTuple):
    token_ids: TokenIds | None = None  # None: by load alone
    lora_name: str | None = None
    cache_salt: str | None = None


class Booking(NamedTuple):
    placement: Placement
    query: Query
    expires_at: float


class Bookings:
    """A router whose placements are kept under the host's own request ids."""

    def __init__(self, ttl_s: float = BOOKING_TTL_S, **router_options: Any) -> None:
        self.router = Router(booking_ttl_s=ttl_s, **router_options)
        self.engines: dict[str, Mapping[str, Any]] = {}
        self._ttl_s = ttl_s
        self._open: OrderedDict[str, Booking] = OrderedDict()

    def follow(self, name: str, **where: Any) -> None:
        """`where` is for `Router.add_engine`. A repeat changes nothing."""
        if self.engines.get(name) != where:
            self.forget(name)
            self.router.add_engine(name, **where)
            self.router.set_available(name, True)  # The host judges health.
            self.engines[name] = where

    def forget(self, name: str) -> None:
        if self.engines.pop(name, None) is not None:
            self.router.remove_engine(name)

    def book(self, request_id: str, candidates: Collection[str], query: Query) -> Placement:
        """Hosts choose again after a rejection, so this replaces the request's last booking."""
        self.release(request_id)
        now = time.monotonic()
        while self._open and next(iter(self._open.values())).expires_at <= now:
            self._open.popitem(last=False)[1].placement.release()
        placement = self.router.place(
            () if query.token_ids is None else query.token_ids,
            query.lora_name,
            query.cache_salt if isinstance(query.cache_salt, str) else None,
            exclude=self.engines.keys() - candidates,
            num_tokens=1,
        )
        self._open[request_id] = Booking(placement, query, now + self._ttl_s)
        return placement

    def get(self, request_id: str) -> Booking | None:
        return self._open.get(request_id)

    def release(self, request_id: str, *, was_served: bool = False) -> None:
        if (booking := self._open.pop(request_id, None)) is not None:
            if was_served:
                booking.placement.served()
            booking.placement.release()
