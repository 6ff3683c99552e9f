"""Reading the batches of many ranks in a loop."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Self

import msgspec

from kvevents.codec import decode_batch, read_envelope
from kvevents.events import KVEventBatch
from kvevents.follower import TICK_S, Follower, PollingThread
from kvevents.forking import is_inherited, refuse_after_fork
from kvevents.keys import ClientKeys
from kvevents.sources import Endpoints, Source
from kvevents.streams import Listener, NoticeKind, StreamStatus

MAX_QUEUED_BYTES = 256 * 2**20  # beyond this, messages wait in ZeroMQ and then in replay
_ITEM_OVERHEAD_BYTES = 256


class Received(msgspec.Struct, gc=False):
    """One batch, as it came over the wire."""

    source: Source
    seq: int
    topic: bytes
    payload: bytes
    replayed: bool
    received_at: float  # Unix time

    @property
    def rank(self) -> int:
        return self.source.rank

    @property
    def batch(self) -> KVEventBatch:
        return decode_batch(self.payload).batch

    def __repr__(self) -> str:
        """Leaves out the payload, which holds prompts."""
        return f"Received(engine={self.source.engine!r}, rank={self.rank}, seq={self.seq})"


class Notice(msgspec.Struct, gc=False):
    """Something happened to a stream, at this place among its batches."""

    source: Source
    kind: NoticeKind
    detail: str

    @property
    def rank(self) -> int:
        return self.source.rank


Item = Received | Notice


class Forwarder(Listener):
    """Passes a stream on as items."""

    def __init__(self, source: Source, put: Callable[[Item], None]) -> None:
        self._source, self._put = source, put

    def on_batch(self, seq: int, topic: bytes, payload: bytes, replayed: bool) -> bool:
        if read_envelope(payload) is None:
            return False
        self._put(Received(self._source, seq, topic, payload, replayed, time.time()))
        return True

    def on_notice(self, kind: NoticeKind, detail: str) -> None:
        self._put(Notice(self._source, kind, detail))


class Subscriber:
    """Yields each batch once, in order for its rank, among notices of gaps, loss and restart.

    Use it with `for` or `async for`; either ends when it is closed. The arguments are those of
    `add_engine`, for a first engine.
    """

    def __init__(
        self,
        source: Endpoints | None = None,
        replay: Endpoints | None = None,
        dp_size: int | None = None,
        *,
        topic: str = "",
        bind: bool = False,
        keys: ClientKeys | None = None,
        from_seq: int | None = 0,
    ) -> None:
        self._items: deque[Item] = deque()
        self._queued_bytes = 0
        self._changed = threading.Condition()
        refuse_after_fork(self, "_changed")
        self._wakers: set[Callable[[], object]] = set()
        self._last_sources: dict[str, dict[int, Source]] = {}  # by engine and rank
        self._closed = False
        self._follower = Follower()
        self._thread = PollingThread(self._step, "kvevents-subscriber")
        if source is None:
            return
        try:
            self.add_engine(
                source, replay, dp_size, topic=topic, bind=bind, keys=keys, from_seq=from_seq
            )
        except BaseException:
            self.close()
            raise

    def add_engine(
        self,
        source: Endpoints | None,
        replay: Endpoints | None = None,
        dp_size: int | None = None,
        *,
        name: str | None = None,
        topic: str = "",
        bind: bool = False,
        keys: ClientKeys | None = None,
        from_seq: int | None = 0,
    ) -> None:
        """Follow an engine, given its URL, rank 0's endpoint, or each rank's endpoint.

        Reading starts at `from_seq`, through replay; with None, at the first live batch. With no
        source, replay alone is read. The name defaults to the source.
        """
        url = source if isinstance(source, str) and source.startswith("http") else None
        self._follower.add_engine(
            name or str(source or replay),
            self._listen,
            events=None if url else source,
            replay=replay,
            dp_size=dp_size,
            url=url,
            topic=topic,
            bind=bind,
            keys=keys,
            from_seq=from_seq,
        )

    def remove_engine(self, name: str) -> None:
        """Its items that have not been read yet go with it."""
        self._follower.remove_engine(name)
        with self._changed:
            self._items = deque(item for item in self._items if item.source.engine != name)
            self._queued_bytes = sum(map(_size, self._items))
            self._last_sources.pop(name, None)

    def status(self) -> list[StreamStatus]:
        return self._follower.status()

    def get(self, timeout_s: float | None = None) -> Item | None:
        """The next item; None if the time runs out or the subscriber is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._items or self._closed, timeout_s)
            if not self._items:
                return None
            item = self._items.popleft()
            self._queued_bytes -= _size(item)
            return item

    def close(self) -> None:
        if is_inherited(self._changed):
            return
        self._thread.stop()
        self._follower.close()
        self._closed = True
        self._wake_readers()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        if (item := self.get()) is None:
            raise StopIteration
        return item

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        import asyncio

        while (item := self.get(0)) is None:
            if self._closed:
                raise StopAsyncIteration
            loop, arrived = asyncio.get_running_loop(), asyncio.Event()
            waker = partial(loop.call_soon_threadsafe, arrived.set)
            self._wakers.add(waker)
            try:
                if not self._items and not self._closed:
                    await arrived.wait()
            finally:
                self._wakers.discard(waker)
        return item

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def _listen(self, source: Source) -> Listener:
        if source.events is None and source.replay is None:
            return Listener()
        if not source.bind:
            ranks = self._last_sources.setdefault(source.engine, {})
            if ranks.get(source.rank, source) != source:
                self._put(Notice(source, NoticeKind.RESTART, "its sockets have moved"))
            ranks[source.rank] = source
        return Forwarder(source, self._put)

    def _put(self, item: Item) -> None:
        with self._changed:
            self._items.append(item)
            self._queued_bytes += _size(item)

    def _step(self) -> None:
        if self._queued_bytes > MAX_QUEUED_BYTES:
            time.sleep(TICK_S)
            return
        self._follower.poll()
        if self._items:
            self._wake_readers()

    def _wake_readers(self) -> None:
        with self._changed:
            self._changed.notify_all()
        for waker in self._wakers.copy():
            with suppress(RuntimeError):  # its event loop has ended
                waker()


def _size(item: Item) -> int:
    return _ITEM_OVERHEAD_BYTES + (len(item.payload) if isinstance(item, Received) else 0)
