"""Kept-alive connections to an engine.

aiohttp's client costs more per request than the rest of the gateway together, and wakes a task
for every streamed chunk. So requests go out through this, on the same parser (llhttp).
"""

import asyncio
import ssl
from collections.abc import Callable
from typing import cast
from urllib.parse import urlsplit

import httptools

_CONNECT_TIMEOUT_S = 3
_MAX_BUFFERED_BYTES = 2**20  # a longer answer is passed on as it arrives
_MAX_SILENT_CHECKS = 3


class UpstreamError(Exception):
    """The engine could not be reached, or broke off its answer."""


class Connection(asyncio.Protocol):
    """Carries one request at a time, and holds what has arrived of its answer."""

    _transport: asyncio.Transport

    def __init__(self, upstream: "Upstream") -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.parts: list[bytes] = []
        self.is_complete = False
        self.num_silent_checks = 0
        # Once set, this is called as parts arrive, and must empty `parts`.
        self.on_parts: Callable[[], None] | None = None
        self._upstream = upstream
        self._is_head_request = False
        self._is_reusable = False
        self._num_bytes = 0
        self._waiter: asyncio.Future[None] | None = None
        self.on_body = self.parts.append  # the parser's callback, with no Python frame
        self._parser = httptools.HttpResponseParser(self)

    @property
    def is_closed(self) -> bool:
        return self._transport.is_closing()

    def send(self, head: bytes, body: bytes) -> None:
        self.status = self._num_bytes = self.num_silent_checks = 0
        self.is_complete = False
        self.headers = {}
        self._is_head_request = head.startswith(b"HEAD ")
        self._transport.writelines((head, body))

    def changed(self) -> asyncio.Future[None]:
        """Done when the answer can be passed on, when it ends, or on `wake`."""
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    async def whole(self) -> bytes:
        while not self.is_complete:
            if self.is_closed:
                raise UpstreamError("the engine broke off its answer")
            await self.changed()
        return b"".join(self.parts)

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def pause(self) -> None:
        self._transport.pause_reading()

    def resume(self) -> None:
        if not self.is_closed:
            self._transport.resume_reading()

    def close(self) -> None:
        """Return it to the pool. Before the answer ends, hang up: that tells an engine to stop."""
        self.on_parts = None
        self.parts.clear()
        self._upstream.busy.discard(self)
        if self.is_complete and self._is_reusable and not self.is_closed:
            self.resume()
            self._upstream.idle[self] = None
        else:
            self.abort()

    def abort(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.num_silent_checks = 0
        if self.is_complete:  # Nothing was asked.
            return self.abort()
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._is_reusable = False
            return self.abort()
        if self.on_parts is not None:
            if self.parts:
                self.on_parts()
            if not self.is_complete:
                return None
        self._num_bytes += len(data)
        # A stream's headers come before its first token: until then it can still be retried.
        is_stream = self.parts and b"content-length" not in self.headers
        if self.is_complete or is_stream or self._num_bytes > _MAX_BUFFERED_BYTES:
            self.wake()
        return None

    def eof_received(self) -> None:
        if self.status and not {b"content-length", b"transfer-encoding"} & self.headers.keys():
            self.is_complete, self._is_reusable = True, False

    def connection_lost(self, exc: Exception | None) -> None:
        self._upstream.idle.pop(self, None)
        self.wake()

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()
        if self._is_head_request:  # The parser would wait for a body.
            self.is_complete, self._is_reusable = True, False

    def on_message_complete(self) -> None:
        if self.status >= 200:
            self.is_complete = True
            self._is_reusable = self._parser.should_keep_alive() and not self._is_head_request


class Upstream:
    """`host` is the Host header, where the URL holds one address of a name."""

    def __init__(self, url: str, host: str) -> None:
        parts = urlsplit(url)
        self.idle: dict[Connection, None] = {}
        self.busy: set[Connection] = set()
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._address = (parts.hostname or "", parts.port or (443 if self._tls else 80))
        self._head = b"%%b %b%%b HTTP/1.1\r\nhost: %b\r\n%%bcontent-length: %%d\r\n\r\n" % (
            parts.path.replace("%", "%%").encode(),
            host.replace("%", "%%").encode(),
        )

    async def request(self, method: bytes, path: bytes, headers: bytes, body: bytes) -> Connection:
        """Returns once the answer is whole, or a stream has begun. The caller must `close` it."""
        head = self._head % (method, path, headers, len(body))
        if self.idle and not (connection := self.idle.popitem()[0]).is_closed:
            if await self._exchange(connection, head, body):
                return connection
            # The engine may have closed it as idle just as we wrote. That calls for a new one.
            if connection.status or connection.num_silent_checks:
                raise UpstreamError("the engine broke off before its answer")
        connection = await self._connect()
        if not connection.is_closed and await self._exchange(connection, head, body):
            return connection
        raise UpstreamError("the engine closed the connection without an answer")

    def note_silence(self) -> None:
        """A health check timed out. Give up on the requests that have been as silent for long."""
        for connection in self.busy:
            connection.num_silent_checks += 1
            if connection.num_silent_checks >= _MAX_SILENT_CHECKS:
                connection.abort()

    def close(self) -> None:
        for connection in [*self.idle, *self.busy]:
            connection.abort()

    async def _connect(self) -> Connection:
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                _, connection = await loop.create_connection(
                    lambda: Connection(self), *self._address, ssl=self._tls
                )
        except OSError as error:
            raise UpstreamError(f"cannot connect: {error.strerror or 'timed out'}") from error
        return connection

    async def _exchange(self, connection: Connection, head: bytes, body: bytes) -> bool:
        self.busy.add(connection)
        has_answer = False
        try:
            connection.send(head, body)
            await connection.changed()
            has_answer = connection.is_complete or not connection.is_closed
        finally:
            if not has_answer:
                connection.close()
        return has_answer
