"""Publishers, one for each data-parallel rank. Their interface is that of vLLM 0.32."""

import dataclasses
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar, Self

import msgspec
import zmq

from kvevents.compaction import CachedBlocks
from kvevents.endpoints import (
    DEFAULT_ENDPOINT,
    bind_socket,
    binds_by_default,
    check_ranges,
    connect_socket,
    offset_endpoint,
)
from kvevents.errors import KVEventsError
from kvevents.events import KVEventBatch, as_array
from kvevents.forking import is_inherited, refuse_after_fork
from kvevents.history import History
from kvevents.keys import ServerKeys
from kvevents.replay_server import STALL_TIMEOUT_S, ReplayServer

FLUSH_TIMEOUT_S = 2.0
_MAX_INBOUND_BYTES = 64 * 1024  # peers send only subscriptions and sequence numbers
_MORE = int(zmq.SNDMORE)


class PublisherError(KVEventsError, ValueError):
    """A publisher's settings cannot work."""


@dataclasses.dataclass
class KVEventsConfig:
    """vLLM's settings, then ours. `ZmqEventPublisher` explains them."""

    enable_kv_cache_events: bool = False
    publisher: str | None = None  # "zmq" when events are enabled, else "null"
    endpoint: str | None = None
    replay_endpoint: str | None = None
    buffer_steps: int = 10_000
    hwm: int = 100_000
    max_queue_size: int = 100_000
    topic: str = ""
    _: dataclasses.KW_ONLY
    bind: bool | None = None
    dp_size: int | None = None
    buffer_bytes: int = 256 * 2**20
    compact: bool = True
    array_events: bool = False
    keys: ServerKeys | str | Path | None = None

    def __post_init__(self) -> None:
        if self.publisher is None:
            self.publisher = "zmq" if self.enable_kv_cache_events else "null"


class EventPublisher(ABC):
    """Sends one rank's batches, and tags them with that rank so that its scheduler need not."""

    def __init__(self, data_parallel_rank: int = 0) -> None:
        self._data_parallel_rank = data_parallel_rank

    @abstractmethod
    def publish(self, events: KVEventBatch) -> None:
        """Send a batch. Batches arrive in the order of the calls."""

    @abstractmethod
    def shutdown(self) -> None:
        """Flush what is pending and release everything."""

    def get_publisher_config(self) -> KVEventsConfig | None:
        """The settings in effect, with this rank's real addresses."""
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()


class NullEventPublisher(EventPublisher):
    """Discards every batch."""

    def publish(self, events: KVEventBatch) -> None:
        pass

    def shutdown(self) -> None:
        pass


class ZmqEventPublisher(EventPublisher):
    """A PUB socket for live batches and, if asked for, a ROUTER socket that replays them.

    `publish` is thread-safe and never waits for a reader. The attributes `endpoint` and
    `replay_endpoint` hold this rank's real addresses.

    Args:
        endpoint: Rank 0's live address; the rank is added to its port. Without one, the publisher
            binds loopback port 5557.
        replay_endpoint: Rank 0's replay address, which always binds.
        buffer_steps, buffer_bytes: How much the replay buffer holds.
        hwm: How many batches may wait for one subscriber, which misses any further ones.
        max_queue_size: Has no effect: batches go straight to the socket, through no queue.
        bind: Whether `endpoint` binds or connects. By default vLLM's rule decides.
        dp_size: The number of ranks, so that even rank 0 can refuse port ranges that overlap.
        compact: Whether replay stands in for expired batches with a snapshot of the cache.
        array_events: Write events as arrays, for consumers made for vLLM before 0.24.
        keys: Encrypt both sockets and admit only known clients; or the folder of such keys.
    """

    def __init__(
        self,
        data_parallel_rank: int = 0,
        endpoint: str | None = None,
        replay_endpoint: str | None = None,
        buffer_steps: int = KVEventsConfig.buffer_steps,
        hwm: int = KVEventsConfig.hwm,
        max_queue_size: int = KVEventsConfig.max_queue_size,
        topic: str = "",
        *,
        bind: bool | None = None,
        dp_size: int | None = None,
        buffer_bytes: int = KVEventsConfig.buffer_bytes,
        compact: bool = True,
        array_events: bool = False,
        keys: ServerKeys | str | Path | None = None,
    ) -> None:
        super().__init__(data_parallel_rank)
        if endpoint is None:
            endpoint, bind = DEFAULT_ENDPOINT, bind is not False
        self._config = KVEventsConfig(
            *(True, "zmq", endpoint, replay_endpoint, buffer_steps, hwm, max_queue_size, topic),
            bind=binds_by_default(endpoint) if bind is None else bind,
            dp_size=dp_size,
            buffer_bytes=buffer_bytes,
            compact=compact,
            array_events=array_events,
            keys=keys,
        )
        _check(self._config, data_parallel_rank)
        check_ranges(endpoint, replay_endpoint, dp_size or data_parallel_rank + 1)
        self.endpoint = offset_endpoint(endpoint, data_parallel_rank)
        self.replay_endpoint = self.offset_endpoint_port(replay_endpoint, data_parallel_rank)
        self._array_events = array_events
        self._encode = msgspec.msgpack.Encoder().encode
        self._lock = threading.Lock()
        refuse_after_fork(self, "_lock")
        self._next_seq = 0
        self._history = None
        if replay_endpoint is not None:
            cached = CachedBlocks(array_events) if compact else None
            self._history = History(buffer_steps, buffer_bytes, cached)
        self.set_topic(topic.encode())
        self._is_shut_down = False
        self._send: Callable[..., object] | None = None
        self.resume()

    def publish(self, events: KVEventBatch) -> None:
        if events.data_parallel_rank is None:
            events.data_parallel_rank = self._data_parallel_rank
        if self._array_events:
            arrays = [as_array(event) for event in events.events]
            self.publish_payload(self._encode((events.ts, arrays, events.data_parallel_rank)))
        else:
            self.publish_payload(self._encode(events))

    def publish_payload(self, payload: bytes, seq: int | None = None) -> None:
        """Send an encoded batch as it is. A `seq` out of turn makes replay start over there."""
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError("the publisher has been shut down")
            history, send = self._history, self._send
            if seq is None:
                seq = self._next_seq
            elif seq != self._next_seq and history is not None:
                history.start_over(seq)
            self._next_seq = seq + 1
            # First, so that replay holds whatever a subscriber has seen.
            if history is not None:
                history.append(payload)
            if send is not None:
                send(self._topic, _MORE)
                send(seq.to_bytes(8), _MORE)
                send(payload)

    def set_topic(self, topic: bytes) -> None:
        self._topic = topic
        if self._history is not None:
            self._history.topic = topic

    def suspend(self) -> None:
        """Close the sockets but keep the history, so that consumers see this rank as down."""
        with self._lock:
            self._send = None
            self._close_sockets()

    def resume(self) -> None:
        """Open the sockets, on the addresses that they had."""
        with self._lock, ExitStack() as resources:
            if self._send is None and not self._is_shut_down:
                live = self._open_sockets(resources)
                # Also flushes a publisher that is still open when the interpreter exits.
                self._close_sockets = weakref.finalize(
                    self, _close, resources.pop_all(), os.getpid()
                )
                # The compiled method: pyzmq's Python wrapper would double the cost of a frame.
                self._send = super(zmq.Socket, live).send

    def shutdown(self) -> None:
        """Give subscribers up to `FLUSH_TIMEOUT_S` to take what is pending, and free the ports."""
        self._is_shut_down = True
        if not is_inherited(self._lock):
            self.suspend()

    def get_publisher_config(self) -> KVEventsConfig:
        """Leaves out the keys, since engines serve this over HTTP."""
        return dataclasses.replace(
            self._config, endpoint=self.endpoint, replay_endpoint=self.replay_endpoint, keys=None
        )

    @staticmethod
    def offset_endpoint_port(endpoint: str | None, data_parallel_rank: int) -> str | None:
        return None if endpoint is None else offset_endpoint(endpoint, data_parallel_rank)

    def _open_sockets(self, resources: ExitStack) -> zmq.Socket[Any]:
        config = self._config
        keys = ServerKeys.load(config.keys) if isinstance(config.keys, str | Path) else config.keys
        context: zmq.Context[Any]
        if keys is not None:
            context = resources.enter_context(keys.guarded_context())
        elif _uses_inproc(config):
            context = zmq.Context.instance()  # inproc names exist within one context only
        else:
            context = resources.enter_context(zmq.Context())  # ending it is what flushes

        def open_socket(kind: int, linger_s: float) -> zmq.Socket[Any]:
            sock: zmq.Socket[Any] = resources.enter_context(context.socket(kind))
            sock.linger = int(linger_s * 1000)
            sock.maxmsgsize = _MAX_INBOUND_BYTES
            if keys is not None:
                keys.secure(sock)
            return sock

        live = open_socket(zmq.PUB, FLUSH_TIMEOUT_S)
        live.sndhwm = config.hwm
        if self.replay_endpoint is not None and self._history is not None:
            # Cut off a subscriber that has stopped reading, and free its queue: it can replay.
            live.tcp_maxrt = int(STALL_TIMEOUT_S * 1000)
            replay = open_socket(zmq.ROUTER, 0)
            ReplayServer.configure(replay)
            self.replay_endpoint = bind_socket(replay, self.replay_endpoint)
            resources.callback(ReplayServer(replay, self._history).close)
        self.endpoint = (bind_socket if config.bind else connect_socket)(live, self.endpoint)
        return live


def _close(resources: ExitStack, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child that exits runs its parent's finalizers
        resources.close()


def _uses_inproc(config: KVEventsConfig) -> bool:
    return any(str(e).startswith("inproc://") for e in (config.endpoint, config.replay_endpoint))


def _check(config: KVEventsConfig, rank: int) -> None:
    for name, least in ("buffer_steps", 1), ("buffer_bytes", 1), ("hwm", 0):
        if (value := getattr(config, name)) < least:
            raise PublisherError(f"{name} is {value}; it must be at least {least}")
    if rank < 0 or (config.dp_size is not None and rank >= config.dp_size):
        raise PublisherError(f"there is no rank {rank}; ranks run from 0 to dp_size - 1")
    if config.keys is not None and _uses_inproc(config):
        raise PublisherError("keys cannot guard an inproc endpoint; use tcp or ipc, or no keys")


class EventPublisherFactory:
    """Builds the publisher that a config names."""

    _constructors: ClassVar[dict[str, Callable[..., EventPublisher]]] = {
        "null": NullEventPublisher,
        "zmq": ZmqEventPublisher,
    }

    @classmethod
    def register_publisher(cls, name: str, ctor: Callable[..., EventPublisher]) -> None:
        """`ctor` gets the rank and vLLM's settings as keywords, and ours where they were set."""
        if name in cls._constructors:
            raise KeyError(f"a publisher named {name!r} is already registered")
        cls._constructors[name] = ctor

    @classmethod
    def create(cls, config: KVEventsConfig | None, data_parallel_rank: int = 0) -> EventPublisher:
        if config is None or not config.enable_kv_cache_events or config.publisher == "null":
            return NullEventPublisher(data_parallel_rank)
        if config.publisher not in cls._constructors:
            raise PublisherError(
                f"there is no publisher named {config.publisher!r}; "
                f"choose from {', '.join(cls._constructors)}, or register it first"
            )
        settings = {
            field.name: getattr(config, field.name)
            for field in dataclasses.fields(config)
            if not field.kw_only or getattr(config, field.name) != field.default
        }
        del settings["enable_kv_cache_events"], settings["publisher"]
        constructor = cls._constructors[config.publisher]
        return constructor(data_parallel_rank=data_parallel_rank, **settings)
