"""What hosts have in common: they name the candidates, and later, perhaps, the end."""

import time
from collections import OrderedDict
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

from kvevents.chat import TokenIds
from kvevents.router import Placement, Router

BOOKING_TTL_S = 600


class Query(NamedTuple):
    token_ids: TokenIds | None = None  # None: by load alone
    lora_name: str | None = None
    cache_salt: str | None = None


class _Open(NamedTuple):
    placements: list[Placement]
    expires_at: float


class Bookings:
    """A router whose engines are those that a host offers."""

    def __init__(self, ttl_s: float = BOOKING_TTL_S) -> None:
        self.router = Router(booking_ttl_s=ttl_s)
        self.engines: dict[str, Mapping[str, Any]] = {}
        self._ttl_s = ttl_s
        self._open: OrderedDict[Hashable, _Open] = OrderedDict()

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

    def place(self, candidates: Collection[str], query: Query) -> Placement:
        return self.router.place(
            () if query.token_ids is None else query.token_ids,
            query.lora_name,
            query.cache_salt if isinstance(query.cache_salt, str) else None,
            exclude=self.engines.keys() - candidates,
            num_tokens=1,
        )

    def book(self, request_id: Hashable, candidates: Collection[str], query: Query) -> Placement:
        """Place, and keep the placement under the host's own id for it, which may repeat."""
        now = time.monotonic()
        while self._open and next(iter(self._open.values())).expires_at <= now:
            self._open.popitem(last=False)  # The router has let these expire too.
        placement = self.place(candidates, query)
        placements = self._open.pop(request_id).placements if request_id in self._open else []
        placements.append(placement)
        self._open[request_id] = _Open(placements, now + self._ttl_s)
        return placement

    def release(self, request_id: Hashable, *, was_served: bool = False) -> None:
        """End the newest placement under this id, if there is one."""
        if request_id not in self._open:
            return
        placements = self._open[request_id].placements
        placement = placements.pop()
        if not placements:
            del self._open[request_id]
        if was_served:
            placement.served()
        placement.release()
