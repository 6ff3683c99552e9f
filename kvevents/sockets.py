"""The sockets that read one rank: a SUB with its monitor, and a DEALER for replay."""

import ctypes
import os
import selectors
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import zmq

from kvevents.codec import END_OF_REPLAY, MAX_FRAME_BYTES
from kvevents.endpoints import bind_socket, connect_socket
from kvevents.receiving import Receiver
from kvevents.sources import Source

HEARTBEAT_EVERY_MS, HEARTBEAT_TIMEOUT_MS = 1000, 3000
MAX_WAITING = 10_000  # messages; a whole replay buffer, as vLLM drops what a reader leaves waiting
REDIAL_AFTER_S, MAX_REDIAL_AFTER_S = 0.1, 1.0
REDIALS_PER_S = 500  # over all ranks, so that a dead fleet costs little
REUSE_WITHIN_S = 2.0  # a NAT or firewall drops an idle connection without a word
_REST_S = 0.001  # waking costs more than a small batch does, so let a few gather
_NEVER_MS = 2**30
_TURN = 256  # messages that a socket may hand over before the others get their turn
_MAX_TURNS_TO_DRAIN = 2 * MAX_WAITING // _TURN  # a bound socket's other peers go on
_REFUSALS = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)

Socket = zmq.Socket[Any]
Handler = Callable[[list[bytes], float], None]


class Reactor:
    """Hands each socket's messages to its handler, at a cost that idle sockets do not raise."""

    def __init__(self) -> None:
        self._context: zmq.Context[Any] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
        self._selector = selectors.DefaultSelector()
        self._handlers: dict[Socket, tuple[ctypes.c_void_p, Handler]] = {}
        self.receiver = Receiver()
        # ZeroMQ's descriptors signal only changes, so a socket stays here until it is empty.
        self._unread: dict[Socket, None] = {}
        self._was_busy = False
        self.unreachable: set[Socket] = set()

    def open(self, kind: int, source: Source, endpoint: str) -> Socket:
        # An inproc endpoint exists only within its publisher's context.
        context = zmq.Context.instance() if endpoint.startswith("inproc") else self._context
        sock: Socket = context.socket(kind)
        sock.linger = 0
        sock.rcvhwm = MAX_WAITING
        sock.maxmsgsize = MAX_FRAME_BYTES
        if source.keys is not None:
            source.keys.secure(sock)
        return sock

    def watch(self, sock: Socket, handler: Handler) -> None:
        self._selector.register(sock.fileno(), selectors.EVENT_READ, sock)
        self._handlers[sock] = ctypes.c_void_p(sock.underlying), handler
        self.look_at(sock)

    def look_at(self, sock: Socket) -> None:
        self._unread[sock] = None

    def discard(self, sock: Socket) -> None:
        if self._handlers.pop(sock, None) is not None:
            self._selector.unregister(sock.fileno())
        self._unread.pop(sock, None)
        self.unreachable.discard(sock)
        sock.close(linger=0)

    def wait(self, timeout_s: float) -> list[Socket]:
        """The one method that may run while another thread calls the others."""
        if self._was_busy and not self._unread:
            time.sleep(min(_REST_S, timeout_s))
        return [key.data for key, _ in self._selector.select(0 if self._unread else timeout_s)]

    def dispatch(self, signalled: list[Socket], now: float) -> None:
        ready, self._unread = self._unread | dict.fromkeys(signalled), {}
        for sock in ready:
            if self.read(sock, now):
                self.look_at(sock)
        self._was_busy = bool(ready)

    def read(self, sock: Socket, now: float) -> bool:
        """Give the socket a turn, and return whether it may have more."""
        if sock not in self._handlers:
            return False
        (handle, handler), receive = self._handlers[sock], self.receiver.receive
        for _ in range(_TURN):
            if (frames := receive(handle)) is None:
                return False
            handler(frames, now)
            if sock not in self._handlers:  # the handler closed it
                return False
        return True

    def close(self) -> None:
        for sock in list(self._handlers):
            self.discard(sock)
        self._selector.close()
        self.receiver.close()
        self._context.term()


class LiveSocket:
    """A SUB socket that reports its peers' coming and going, by their descriptor."""

    def __init__(
        self,
        reactor: Reactor,
        source: Source,
        on_message: Handler,
        on_connect: Callable[[float], None],
        on_disconnect: Callable[[int, float], None],
    ) -> None:
        assert source.events is not None
        self.refused = False  # something listens there, but not a publisher that admits us
        self._binds, self._is_greeted = source.bind, False
        self._reactor, self._on_connect, self._on_disconnect = reactor, on_connect, on_disconnect
        self._sock = sock = reactor.open(zmq.SUB, source, source.events)
        sock.heartbeat_ivl, sock.heartbeat_timeout = HEARTBEAT_EVERY_MS, HEARTBEAT_TIMEOUT_MS
        # We dial again ourselves. libzmq would not after a refusal or an oversized frame, and it
        # aborts the process if it reconnects to the full queue of a reader that has stalled.
        sock.reconnect_ivl = _NEVER_MS
        self._redial_at: float | None = None
        sock.connect_timeout = HEARTBEAT_TIMEOUT_MS
        sock.handshake_ivl = HEARTBEAT_TIMEOUT_MS
        sock.subscribe(source.topic.encode())
        wanted = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _REFUSALS
        wanted |= zmq.EVENT_CONNECT_RETRIED
        self._monitor = sock.get_monitor_socket(wanted, f"inproc://kvevents-{os.urandom(8).hex()}")
        reactor.watch(self._monitor, self._on_monitor_event)
        reactor.watch(sock, on_message)
        try:
            self.endpoint = (bind_socket if source.bind else connect_socket)(sock, source.events)
        except BaseException:
            self.close()
            raise

    def tick(self, now: float) -> None:
        if self._redial_at is not None and now >= self._redial_at:
            self._redial_at = None
            with suppress(zmq.ZMQError):  # libzmq may have given up on it already
                self._sock.disconnect(self.endpoint)
            self._sock.connect(self.endpoint)
            self._reactor.look_at(self._sock)

    def close(self) -> None:
        # A monitor with no reader would block ZeroMQ's I/O thread.
        self._sock.disable_monitor()
        self._reactor.discard(self._monitor)
        self._reactor.discard(self._sock)

    def _on_monitor_event(self, frames: list[bytes], now: float) -> None:
        event = int.from_bytes(frames[0][:2], sys.byteorder)
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self.refused, self._is_greeted, self._redial_at = False, True, None
            self._reactor.unreachable.discard(self._sock)
            self._on_connect(now)
            return
        if not self._binds:
            self._reactor.unreachable.add(self._sock)
            pause_s = max(REDIAL_AFTER_S, len(self._reactor.unreachable) / REDIALS_PER_S)
            self._redial_at = now + min(pause_s, MAX_REDIAL_AFTER_S)
        if event == zmq.EVENT_DISCONNECTED:
            self.refused, self._is_greeted = not self._is_greeted, False
            # What the old connection brought must not pass for proof of a new one.
            for _ in range(_MAX_TURNS_TO_DRAIN):
                if not self._reactor.read(self._sock, now):
                    break
            self._on_disconnect(int.from_bytes(frames[0][2:], sys.byteorder), now)
        elif event & _REFUSALS:
            self.refused = True


class ReplaySocket:
    """Asks for replays. A socket is used again only soon after an answer was read to its end."""

    def __init__(
        self,
        reactor: Reactor,
        source: Source,
        on_reply: Callable[[int, bytes, bytes, float], None],
        on_end_marker: Callable[[float], None],
    ) -> None:
        assert source.replay is not None
        self.has_topic: bool | None = None
        self._reactor, self._source, self._endpoint = reactor, source, source.replay
        self._on_reply, self._on_end_marker = on_reply, on_end_marker
        self._topic = source.topic.encode()
        self._sock = self._open()
        self._reusable_until = time.monotonic() + REUSE_WITHIN_S

    def ask(self, seq: int) -> None:
        if time.monotonic() > self._reusable_until:
            self.close()
            self._sock = self._open()
        self._reusable_until = 0.0
        # If the request cannot even be queued, it times out like any other.
        with suppress(zmq.Again):
            self._sock.send_multipart([b"", seq.to_bytes(8)], zmq.NOBLOCK)
        self._reactor.look_at(self._sock)

    def close(self) -> None:
        """A further request opens it again."""
        self._reusable_until = 0.0
        self._reactor.discard(self._sock)

    def _open(self) -> Socket:
        sock = self._reactor.open(zmq.DEALER, self._source, self._endpoint)
        try:
            connect_socket(sock, self._endpoint)
        except BaseException:
            sock.close()
            raise
        self._reactor.watch(sock, self._on_frames)
        return sock

    def _on_frames(self, frames: list[bytes], now: float) -> None:
        if len(frames) not in (3, 4) or len(seq := frames[-2]) != 8:
            return
        self.has_topic = len(frames) == 4
        if seq == END_OF_REPLAY:
            self._reusable_until = now + REUSE_WITHIN_S
            self._on_end_marker(now)
            return
        topic = frames[1] if self.has_topic else self._topic
        if topic.startswith(self._topic):
            self._on_reply(int.from_bytes(seq), topic, frames[-1], now)
