"""Finding an engine's event sockets through its HTTP server."""

from typing import TypeVar
from urllib.parse import urlsplit

import msgspec

from kvevents.endpoints import EndpointError, bracketed, split_tcp
from kvevents.errors import KVEventsError
from kvevents.keys import ClientKeys
from kvevents.sources import MAX_RANKS, Source, rank_sources
from kvevents.web import UnreachableError, base_url, fetch

# An engine that names one of these means the machine on which it runs.
_OWN_HOSTS = ("*", "0.0.0.0", "[::]", "127.0.0.1", "localhost", "[::1]")

T = TypeVar("T")


class DiscoveryError(KVEventsError):
    """The engine's HTTP server did not answer, or not as vLLM or SGLang would."""


class _VllmSource(msgspec.Struct):
    endpoint: str
    replay_endpoint: str | None = None
    topic: str = ""


class _SglangEvents(msgspec.Struct):
    endpoint_port_base: int
    endpoint_host: str = "*"
    replay_endpoint_port_base: int | None = None
    topic: str = ""
    dp_size: int = 1


class _SglangInfo(msgspec.Struct):
    kv_events: _SglangEvents | None = None


def url_host(url: str) -> str:
    """The URL's host as a ZeroMQ endpoint writes it. Raises unless the URL is http or https."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not parts.hostname:
        raise EndpointError(f"{url!r} is not an engine's URL; write http://HOST:PORT")
    return bracketed(parts.hostname)


def discover(
    url: str,
    engine: str | None = None,
    *,
    keys: ClientKeys | None = None,
    api_key: str | None = None,
    timeout_s: float = 3,
) -> list[Source]:
    """Every rank's sockets, by rank. Empty if the engine answers but advertises none."""
    host, engine = url_host(url), engine or url
    base = base_url(url)
    ranks = _get(f"{base}/kv_event_sources", dict[int, _VllmSource], api_key, timeout_s)
    if ranks is not None:
        if len(ranks) > MAX_RANKS:
            raise DiscoveryError(f"{url} lists more than {MAX_RANKS} ranks")
        return [
            Source(
                engine,
                rank,
                _seen_from_here(found.endpoint, host),
                _seen_from_here(found.replay_endpoint, host),
                found.topic,
                keys=keys,
            )
            for rank, found in sorted(ranks.items())
        ]
    info = _get(f"{base}/server_info", _SglangInfo, api_key, timeout_s)
    if info is None or (events := info.kv_events) is None:
        return []
    live, replay = (
        _seen_from_here(f"tcp://{events.endpoint_host}:{port}", host) if port else None
        for port in (events.endpoint_port_base, events.replay_endpoint_port_base)
    )
    return rank_sources(engine, live, replay, events.dp_size, topic=events.topic, keys=keys)


def _seen_from_here(endpoint: str | None, url_host: str) -> str | None:
    address = split_tcp(endpoint) if endpoint else None
    if address is None or address[0] not in _OWN_HOSTS:
        return endpoint or None
    return f"tcp://{'127.0.0.1' if url_host == 'localhost' else url_host}:{address[1]}"


def _get(url: str, shape: type[T], api_key: str | None, timeout_s: float) -> T | None:
    """The answer, or None if the server has no such page."""
    try:
        answer = fetch(url, api_key, timeout_s)
    except UnreachableError as error:
        raise DiscoveryError(f"{error}; is the engine running?") from error
    if answer.status in (404, 405):
        return None
    found: T | None = answer.json(shape)
    if found is None:
        raise DiscoveryError(f"{url} did not answer as vLLM or SGLang would ({answer.status})")
    return found
