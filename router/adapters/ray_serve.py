"""A Ray Serve request router that sends each request to the replica that holds its prefix."""

import asyncio
import uuid
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from kvevents.chat import ChatTokenizer
from kvevents.router import Placement
from kvevents.router.adapters.bookings import BOOKING_TTL_S, Bookings, Query
from kvevents.router.tokenizing import PromptTokenizer


class _Try(NamedTuple):
    query: Query
    placement: Placement


@cache
def _shared(deployment: str, name: str | None, ttl_s: float) -> tuple[Bookings, PromptTokenizer]:
    """Serve makes a request router for every handle. A process needs one index."""
    return Bookings(ttl_s), PromptTokenizer(ChatTokenizer.load(name) if name else None)


class CacheAwareRouter(RequestRouter):
    """A replica names its sockets as `kv_event_metadata` in `record_routing_stats()`.

    The request is the call's first argument: an OpenAI body, as a dict or an object.
    """

    def initialize_state(
        self, tokenizer: str | None = None, booking_ttl_s: float = BOOKING_TTL_S, **unknown: Any
    ) -> None:
        if unknown:
            raise TypeError(f"unknown request_router_kwargs: {', '.join(unknown)}")
        self.bookings, self.tokenizer = _shared(str(self._deployment_id), tokenizer, booking_ttl_s)
        # By the request's future, which is the one part of it that can be a key.
        self._last_tries: WeakKeyDictionary[asyncio.Future[Any], _Try] = WeakKeyDictionary()

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        current = {replica.replica_id.unique_id: replica for replica in replicas}
        for name in self.bookings.engines.keys() - current:
            self.bookings.forget(name)
        for replica in replicas:
            self._follow(replica)
        super().update_replicas(replicas)

    def on_replica_actor_died(self, replica_id: ReplicaID) -> None:
        self.bookings.forget(replica_id.unique_id)
        super().on_replica_actor_died(replica_id)

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        # Otherwise Serve asks again without a pause while every replica is full.
        pending_request.routing_context.should_backoff = True
        query = await self._query_of(pending_request)
        others = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        if pending_request.future.done() or self.bookings.engines.keys().isdisjoint(others):
            return [candidate_replicas]
        request_id = pending_request.metadata.internal_request_id
        self.bookings.release(request_id)  # of the last round, in which every replica was full
        chosen = others.pop(self.bookings.book(request_id, others, query).engine)
        return [[chosen], list(others.values())]

    async def _choose_replica_for_request(
        self, pending_request: PendingRequest, *, is_retry: bool = False
    ) -> RunningReplica:
        """Wraps the rounds of `choose_replicas`: no public hook sees every cancellation.

        Serve routes a stand-in with an id of its own. Calls made for one parent request share
        theirs, and Serve would never answer more than the first of those.
        """
        if rejected := self._last_tries.pop(pending_request.future, None):
            rejected.placement.release()
        query = rejected.query if rejected else await self._query_of(pending_request)
        metadata = pending_request.metadata
        stand_in = replace(
            pending_request,
            args=[query],
            metadata=replace(metadata, internal_request_id=uuid.uuid4().hex),
            future=asyncio.Future(),
        )
        try:
            replica = await super()._choose_replica_for_request(stand_in, is_retry=is_retry)
        finally:
            self.bookings.release(stand_in.metadata.internal_request_id)
        # If our choice was full, this is another replica.
        if (name := replica.replica_id.unique_id) in self.bookings.engines:
            placement = self.bookings.book((name, metadata.internal_request_id), [name], query)
            self._last_tries[pending_request.future] = _Try(query, placement)
        return replica

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self.bookings.release((replica_id.unique_id, internal_request_id), was_served=True)

    def _follow(self, replica: RunningReplica) -> None:
        sockets = (replica.routing_stats or {}).get("kv_event_metadata") or {}
        self.bookings.follow(
            replica.replica_id.unique_id,
            events=sockets.get("endpoint"),
            replay=sockets.get("replay_endpoint"),
        )

    async def _query_of(self, pending_request: PendingRequest) -> Query:
        request = next(iter([*pending_request.args, *pending_request.kwargs.values()]), None)
        if isinstance(request, Query):
            return request
        if hasattr(request, "model_dump"):
            request = request.model_dump(exclude_unset=True)  # type: ignore[union-attr]
        body = request if isinstance(request, Mapping) else getattr(request, "__dict__", {})
        lora_name = pending_request.metadata.multiplexed_model_id or None
        return Query(await self.tokenizer.token_ids(body), lora_name, body.get("cache_salt"))
