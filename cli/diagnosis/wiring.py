"""Whether the right socket is at each address."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from kvevents.cli.diagnosis.findings import Finding, fail
from kvevents.cli.diagnosis.peers import Peer, listens_everywhere, peer_at, publisher_dials
from kvevents.endpoints import split_tcp
from kvevents.sources import Source

ENABLE_EVENTS = (
    "start the engine with --kv-events-config '{"
    '"enable_kv_cache_events":true,"publisher":"zmq",'
    '"endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:6557"}\''
)
ENABLE_REPLAY = (
    'put "replay_endpoint":"tcp://*:6557" in the engine\'s --kv-events-config, '
    "or run `kvevents relay` beside it"
)
_SWAP = "give the live endpoint as the source, and the other with --replay"


class Wiring:
    """What answers at the addresses of some ranks, all asked at once."""

    def __init__(self, sources: list[Source], advertised_wildcards: bool = False) -> None:
        self._sources, self._advertised_wildcards = sources, advertised_wildcards
        live = [source.events for source in sources if source.events and not source.bind]
        endpoints = list({*live, *(source.replay for source in sources if source.replay)})
        with ThreadPoolExecutor(64) as pool:
            self._peers = dict(zip(endpoints, pool.map(peer_at, endpoints), strict=True))
            free = [endpoint for endpoint in live if self._peers[endpoint] is Peer.NOBODY]
            self._dialled = dict(zip(free, pool.map(publisher_dials, free), strict=True))

    def has_live(self, source: Source) -> bool:
        return source.bind or self._is(source.events, Peer.PUBLISHER, source)

    def has_replay(self, source: Source) -> bool:
        return self._is(source.replay, Peer.REPLAY, source)

    def findings(self, source: Source) -> Iterator[Finding]:
        assert source.events is not None
        live, replay = self._peers.get(source.events), self._peers.get(source.replay or "")
        if not self.has_live(source):
            yield self._wrong_live(source, source.events)
        # Whatever is wrong with both is said once.
        is_told = not self.has_live(source) and (replay is live or live is Peer.REPLAY)
        if source.replay is not None and not self.has_replay(source) and not is_told:
            yield self._wrong_replay(source, source.replay)
        for endpoint in source.events, source.replay:
            if endpoint and self._is_exposed(endpoint):
                yield Finding(
                    "warn",
                    "exposed",
                    endpoint,
                    "prompts are exposed: the port is open on all interfaces, with no key",
                    "firewall it, or publish on loopback and serve others through "
                    "`kvevents relay --serve-keys`",
                )

    def _is(self, endpoint: str | None, wanted: Peer, source: Source) -> bool:
        return self._peers.get(endpoint or "") is (Peer.ENCRYPTED if source.keys else wanted)

    def _is_exposed(self, endpoint: str) -> bool:
        if self._peers.get(endpoint) not in (Peer.PUBLISHER, Peer.REPLAY):
            return False
        return self._advertised_wildcards or listens_everywhere(endpoint)

    def _wrong_live(self, source: Source, endpoint: str) -> Finding:
        peer = self._peers[endpoint]
        if peer is Peer.REPLAY:
            cause = "this is a replay socket, so the live and replay ports are swapped"
            return fail("ports-swapped", endpoint, cause, _SWAP)
        if peer is not Peer.NOBODY:
            return _wrong_peer(peer, endpoint, source)
        port = (split_tcp(endpoint) or ("", "PORT"))[1]
        bind_it = (
            f'set its "endpoint" to "tcp://*:{port}" (vLLM connects to any other host, '
            "0.0.0.0 too), or listen for it with --bind"
        )
        if self._dialled[endpoint]:
            cause = "the engine connects to this address and does not bind it"
            return fail("engine-connects", endpoint, cause, bind_it)
        if self.has_replay(source):
            cause = (
                "nothing listens here, though replay does: "
                "the engine connects and does not bind, or the port is another"
            )
            return fail("engine-connects", endpoint, cause, bind_it)
        if any(self.has_live(other) for other in self._sources if other.engine == source.engine):
            return fail(
                "missing-rank",
                f"rank {source.rank} at {endpoint}",
                "this rank is missing: nothing listens here, though other ranks publish",
                "check the number of ranks, this one's log, and whether it is on another host",
            )
        fix = f"check host and port; if events are off, {ENABLE_EVENTS}"
        return fail("nothing-listening", endpoint, "nothing is listening", fix)

    def _wrong_replay(self, source: Source, endpoint: str) -> Finding:
        peer = self._peers[endpoint]
        if peer is Peer.PUBLISHER and source.keys is None:
            cause = "this is a live socket and no replay: the ports are swapped, or ranges overlap"
            return fail("ports-swapped", endpoint, cause, _SWAP)
        if peer is Peer.NOBODY:
            cause = "replay is switched off, or on another port"
            return fail("replay-off", endpoint, cause, ENABLE_REPLAY)
        return _wrong_peer(peer, endpoint, source)


def _wrong_peer(peer: Peer, endpoint: str, source: Source) -> Finding:
    match peer:
        case Peer.UNREACHABLE:
            cause = "the host is unknown, or lets no connection through"
            return fail("unreachable", endpoint, cause, "check the name, the route and firewalls")
        case Peer.NOT_ZEROMQ:
            cause = "what listens here does not speak ZeroMQ"
            return fail("not-zeromq", endpoint, cause, "for an HTTP port, write http://HOST:PORT")
        case Peer.ENCRYPTED:
            cause = "the socket is encrypted, so a key is needed"
            return fail("key-needed", endpoint, cause, "pass --keys FOLDER from `kvevents keygen`")
        case Peer.PUBLISHER | Peer.REPLAY if source.keys is not None:
            cause = "the socket is not encrypted, but keys were given"
            return fail("key-unused", endpoint, cause, "give the publisher keys, or drop --keys")
        case Peer.SUBSCRIBER:
            cause = "a consumer has bound this port, for engines to connect to"
            return fail("wrong-socket", endpoint, cause, "stop it and use --bind, or ask replay")
    cause = "this ZeroMQ socket serves something other than KV events"
    return fail("wrong-socket", endpoint, cause, "take the port from the engine's event config")
