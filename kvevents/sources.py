"""Where a rank publishes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kvevents.endpoints import EndpointError, check_ranges, offset_endpoint, validate_endpoint
from kvevents.keys import ClientKeys
from kvevents.settings import check_kind, check_whole

MAX_RANKS = 4096  # of one engine, or behind one bound socket

# Rank 0's address, to which each rank adds its number; or every rank's own address.
Endpoints = str | Sequence[str] | Mapping[int, str]


@dataclass(frozen=True)
class Source:
    engine: str
    rank: int
    events: str | None
    replay: str | None = None
    topic: str = ""
    bind: bool = False
    keys: ClientKeys | None = None


def rank_sources(
    engine: str,
    events: Endpoints | None,
    replay: Endpoints | None = None,
    dp_size: int | None = None,
    *,
    topic: str = "",
    bind: bool = False,
    keys: ClientKeys | None = None,
) -> list[Source]:
    """One source for each rank of an engine. Raises `EndpointError` on an impossible layout."""
    check_kind("an engine's name", engine, str)
    check_kind("topic", topic, str)
    if keys is not None:
        check_kind("keys", keys, ClientKeys)
    if dp_size is not None and dp_size not in range(1, MAX_RANKS + 1):
        raise EndpointError(f"dp_size is {dp_size!r}; it must be from 1 to {MAX_RANKS}")
    if isinstance(events, str) and isinstance(replay, str):
        check_ranges(events, replay, dp_size or 1)
    live = _by_rank(events, range(dp_size or 1))
    replays = _by_rank(replay, list(live) or range(dp_size or 1))
    ranks = list(live or replays or range(dp_size or 1))
    if dp_size is not None and len(ranks) != dp_size:
        raise EndpointError(f"dp_size is {dp_size}, but {len(ranks)} endpoints are listed")
    if replays and set(replays) != set(ranks):
        raise EndpointError("events and replay list different ranks; give each rank both")
    return [
        Source(engine, rank, live.get(rank), replays.get(rank), topic, bind, keys) for rank in ranks
    ]


def _by_rank(endpoints: Endpoints | None, ranks: Sequence[int]) -> dict[int, str]:
    if endpoints is None:
        return {}
    if isinstance(endpoints, str):
        return {rank: offset_endpoint(endpoints, rank) for rank in ranks}
    if not isinstance(endpoints, Mapping | Sequence) or len(endpoints) > MAX_RANKS:
        raise EndpointError(f"give one endpoint, or a list or dict of up to {MAX_RANKS} of them")
    listed = endpoints if isinstance(endpoints, Mapping) else dict(enumerate(endpoints))
    for rank in listed:
        check_whole("a rank", rank, 0)
    return {rank: validate_endpoint(endpoint) for rank, endpoint in listed.items()}
