"""Following many engines on one thread. The subscriber and the router are both built on this."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from kvevents.discovery import discover, url_host
from kvevents.endpoints import EndpointError
from kvevents.errors import KVEventsError
from kvevents.forking import refuse_after_fork
from kvevents.keys import ClientKeys
from kvevents.limits import allow_open_files
from kvevents.links import RankLink, Reading, SharedLink
from kvevents.settings import check_kind, check_whole
from kvevents.sockets import Reactor
from kvevents.sources import Endpoints, Source, rank_sources
from kvevents.streams import Listener, State, StreamStatus

TICK_S = 0.05
LOOK_AGAIN_S = 0.5  # while some rank cannot be reached
LOOK_FOR_EVENTS_S = 10  # at an engine that advertised none
NO_EVENTS = "the engine advertises no events"
_FILES_PER_RANK = 16  # half of them for the host

logger = logging.getLogger(__name__)


class EngineNameError(KVEventsError, ValueError):
    """An engine's name is taken, or unknown."""


@dataclass
class _Engine:
    reading: Reading
    find: Callable[[], list[Source]] | None = None
    placeholders: list[Source] = field(default_factory=list)  # its ranks, while none is found
    links: dict[Source, RankLink | SharedLink] = field(default_factory=dict)
    error: str = ""  # of the last search
    may_have_moved: bool = True  # no search has succeeded since a rank was last unreachable
    searching: bool = False
    search_at: float = 0.0


class Follower:
    """Gives each stream to a listener. One thread calls `poll`; any thread may call the rest."""

    def __init__(self, *, rebuild: bool = False) -> None:
        self._rebuild = rebuild
        self._reactor = Reactor()
        self._engines: dict[str, _Engine] = {}
        self._lock = threading.RLock()
        refuse_after_fork(self, "_lock")
        self._tick_at = 0.0
        self._closed = False

    def add_engine(
        self,
        name: str,
        listen: Callable[[Source], Listener],
        *,
        events: Endpoints | None = None,
        replay: Endpoints | None = None,
        dp_size: int | None = None,
        url: str | None = None,
        topic: str = "",
        bind: bool = False,
        keys: ClientKeys | None = None,
        api_key: str | None = None,
        from_seq: int | None = 0,
    ) -> None:
        """Follow the given endpoints, or those that the engine at `url` names, now and later.

        `listen` is called for each stream. Until a URL has yielded sockets, the engine counts as
        `dp_size` ranks without any.
        """
        check_whole("from_seq", from_seq or 0, 0)
        sources = rank_sources(name, events, replay, dp_size, topic=topic, bind=bind, keys=keys)
        engine = _Engine(Reading(listen, from_seq, self._rebuild))
        if url is not None:
            check_kind("url", url, str)
            check_kind("api_key", api_key or "", str)
            url_host(url)
            if events is not None or replay is not None or bind:
                raise EndpointError("give either the engine's URL or its endpoints, not both")
            engine.find = partial(discover, url, name, keys=keys, api_key=api_key)
            engine.placeholders, engine.error = sources, f"asking {url} for its sockets"
        with self._lock:
            if self._closed:
                raise RuntimeError("cannot add an engine after close()")
            if name in self._engines:
                raise EngineNameError(f"an engine named {name!r} exists; remove it first")
            try:
                self._relink(engine, sources)
            except BaseException:
                self._relink(engine, [])
                raise
            self._engines[name] = engine

    def remove_engine(self, name: str) -> None:
        """Once this returns, nothing more of the engine is delivered."""
        with self._lock:
            if name not in self._engines:
                raise EngineNameError(f"no engine is named {name!r}")
            self._relink(self._engines.pop(name), [])

    def status(self) -> list[StreamStatus]:
        with self._lock:
            return [
                _explain(status, engine)
                for engine in self._engines.values()
                for link in engine.links.values()
                for status in link.status()
            ]

    def poll(self, timeout_s: float = TICK_S) -> None:
        """Wait briefly for messages, and deliver those that have come."""
        signalled = self._reactor.wait(min(timeout_s, TICK_S))
        with self._lock:
            now = time.monotonic()
            self._reactor.dispatch(signalled, now)
            if now >= self._tick_at:
                self._tick_at = now + TICK_S
                for engine in self._engines.values():
                    self._tick(engine, now)

    def close(self) -> None:
        """Call this when no thread is in `poll` any more."""
        with self._lock:
            if not self._closed:
                self._closed = True
                for name in list(self._engines):
                    self.remove_engine(name)
                self._reactor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _tick(self, engine: _Engine, now: float) -> None:
        for link in engine.links.values():
            link.tick(now)
        if engine.find is None:
            return
        # A restarted engine opens its sockets long before its HTTP server can name them all.
        if not all(link.connected and link.source.events for link in engine.links.values()):
            engine.may_have_moved = True
        if engine.may_have_moved and not engine.searching and now >= engine.search_at:
            engine.searching = True
            threading.Thread(target=self._search, args=(engine, engine.find), daemon=True).start()

    def _search(self, engine: _Engine, find: Callable[[], list[Source]]) -> None:
        pause_s = LOOK_AGAIN_S
        try:
            sources = find()
            with self._lock:
                if any(engine is other for other in self._engines.values()):
                    self._relink(engine, sources or engine.placeholders)
                engine.error, engine.may_have_moved = "", False
            pause_s = LOOK_AGAIN_S if sources else LOOK_FOR_EVENTS_S
        except KVEventsError as error:
            engine.error = str(error)
        finally:
            engine.search_at, engine.searching = time.monotonic() + pause_s, False

    def _relink(self, engine: _Engine, sources: list[Source]) -> None:
        """Open the missing links first, so that the engine is at no moment without ranks."""
        num_links = sum(len(other.links) for other in self._engines.values())
        allow_open_files(_FILES_PER_RANK * (num_links + len(sources)))
        for source in sources:
            if source in engine.links:
                continue
            if source.bind and source.replay is None and source.events is not None:
                engine.links[source] = SharedLink(self._reactor, source, engine.reading)
            else:
                now = time.monotonic()
                engine.links[source] = RankLink(self._reactor, source, engine.reading, now)
        for source in engine.links.keys() - set(sources):
            engine.links.pop(source).close()


class PollingThread:
    """Calls `step` over and over until stopped. A fault in one step does not end the others."""

    def __init__(self, step: Callable[[], None], name: str) -> None:
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(step,), name=name, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self, step: Callable[[], None]) -> None:
        while not self._stopping.is_set():
            try:
                step()
            except Exception:
                logger.exception("following the event streams failed; trying on")
                self._stopping.wait(TICK_S)


def _explain(status: StreamStatus, engine: _Engine) -> StreamStatus:
    if status.events is None and status.replay is None:
        status.connected = False
        status.state = State.UNREACHABLE if engine.error else State.PARTIAL
        status.reason = engine.error or NO_EVENTS
    return status
