"""The replay socket's thread. It serves many readers at once, each at its own pace."""

import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import zmq

from kvevents.codec import END_OF_REPLAY
from kvevents.history import History

MAX_READERS = 64
MAX_REQUESTS_PER_READER = 16
STALL_TIMEOUT_S = 60.0
_QUEUED_REPLIES = 128
_TURN_S = 0.0003  # how long the thread keeps the interpreter from the scheduler

logger = logging.getLogger(__name__)


class _Reader:
    """One peer's requests, and how far the answer to the first has got."""

    def __init__(self, history: History) -> None:
        self.requests: deque[int] = deque()
        self.replies = self._answer(history)
        self.unsent: list[bytes] | None = None
        self.progress_time = time.monotonic()

    def _answer(self, history: History) -> Iterator[list[bytes] | None]:
        while self.requests:
            for reply in history.since(self.requests.popleft()):
                yield None if reply is None else [history.topic, reply[0].to_bytes(8), reply[1]]
            yield [b"", END_OF_REPLAY, b""]


class ReplayServer:
    """Owns a ROUTER socket, prepared by `configure` and bound, until `close`."""

    def __init__(self, sock: zmq.Socket[Any], history: History) -> None:
        self._socket = sock
        self._history = history
        self._readers: dict[bytes, _Reader] = {}
        self._stop_signal, self._stopper = socket.socketpair()
        self._thread = threading.Thread(target=self._serve, name="kvevents-replay", daemon=True)
        self._thread.start()

    @staticmethod
    def configure(sock: zmq.Socket[Any]) -> None:
        # Without this a ROUTER silently drops what a slow reader has no room for.
        sock.router_mandatory = True
        sock.sndhwm = _QUEUED_REPLIES
        sock.rcvhwm = MAX_REQUESTS_PER_READER

    def close(self) -> None:
        self._stopper.send(b"\0")
        self._thread.join()
        self._stopper.close()
        self._stop_signal.close()

    def _serve(self) -> None:
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._stop_signal.fileno(), zmq.POLLIN)
        while self._stop_signal.fileno() not in (ready := dict(poller.poll(self._timeout_ms()))):
            if ready:
                self._take_request(self._socket.recv_multipart())
            for identity, reader in list(self._readers.items()):
                if not self._take_turn(identity, reader):
                    del self._readers[identity]
                time.sleep(0)  # hands the interpreter to a scheduler that waits to publish

    def _timeout_ms(self) -> int | None:
        """A ROUTER cannot say which peer has room again, so full ones are retried, ever later."""
        if not self._readers:
            return None
        if any(reader.unsent is None for reader in self._readers.values()):
            return 0
        latest = max(reader.progress_time for reader in self._readers.values())
        return min(1 + int((time.monotonic() - latest) * 100), 50)

    def _take_request(self, frames: list[bytes]) -> None:
        if len(frames) != 3 or frames[1] or len(frames[2]) != 8:
            logger.debug("ignored a malformed replay request of %d frames", len(frames))
            return
        identity = frames[0]
        if identity not in self._readers:
            if len(self._readers) >= MAX_READERS:
                del self._readers[min(self._readers, key=lambda i: self._readers[i].progress_time)]
            self._readers[identity] = _Reader(self._history)
        requests = self._readers[identity].requests
        if len(requests) < MAX_REQUESTS_PER_READER:
            requests.append(int.from_bytes(frames[2]))

    def _take_turn(self, identity: bytes, reader: _Reader) -> bool:
        """Send the reader a few replies. Returns whether more may follow."""
        turn_end = time.monotonic() + _TURN_S
        while time.monotonic() < turn_end:
            try:
                frames = reader.unsent or next(reader.replies)
                if frames is None:
                    continue
                self._socket.send_multipart([identity, b"", *frames], zmq.DONTWAIT, copy=False)
            except zmq.Again:
                reader.unsent = frames
                return time.monotonic() - reader.progress_time < STALL_TIMEOUT_S
            except (StopIteration, zmq.ZMQError):  # all is sent, or the reader has left
                return False
            reader.unsent, reader.progress_time = None, time.monotonic()
        return True
