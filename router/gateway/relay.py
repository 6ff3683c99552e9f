"""Passing an engine's answer on to the client."""

import asyncio
from collections import deque
from typing import Any

from aiohttp import HttpVersion11, web
from msgspec.json import encode

from kvevents.router.gateway.upstream import Connection

# They describe one connection, so each hop writes its own.
HOP_HEADERS = frozenset(
    {
        b"connection",
        b"content-length",
        b"keep-alive",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"trailer",
        b"transfer-encoding",
        b"upgrade",
    }
)
_NOT_RELAYED = HOP_HEADERS | {b"date", b"server"}
_MAX_UNSENT_BYTES = 2**17  # above asyncio's own high-water mark, so that `drain` waits
_NUM_LAST_READS = 4  # usage comes just before the end, perhaps split between reads


def json_response(document: Any, status: int = 200) -> web.Response:
    return web.Response(body=encode(document), status=status, content_type="application/json")


class Refusal(Exception):
    """Ends a request with an error in OpenAI's shape, or with the response that is given."""

    def __init__(self, status: int, message: str, given: web.Response | None = None) -> None:
        super().__init__(message)
        self.status = status
        self._given = given

    def response(self) -> web.Response:
        if self._given is not None:
            return self._given
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": str(self), "type": kind, "param": None, "code": self.status}
        response = json_response({"error": error}, self.status)
        if self.status in (429, 503):
            response.headers["Retry-After"] = "1"
        return response


def headers_of(answer: Connection) -> dict[str, str]:
    return {
        name.decode(): value.decode(errors="replace")
        for name, value in answer.headers.items()
        if name not in _NOT_RELAYED
    }


async def relay_stream(
    request: web.BaseRequest, response: web.StreamResponse, answer: Connection, timeout_s: float
) -> bytes:
    """Send the answer on as it arrives, and return its last bytes; none if it was cut short.

    Chunks go from one socket to the other inside the engine connection's callback. This task
    only wakes when the client falls behind, and then holds the engine back until it catches up.
    """
    transport, parts = request.transport, answer.parts
    if transport is None or transport.is_closing():
        return b""
    if not (is_chunked := request.version >= HttpVersion11):
        response.force_close()  # HTTP/1.0, nginx's default, has no other way to end a stream.
    writer = await response.prepare(request)
    last_reads: deque[bytes] = deque(maxlen=_NUM_LAST_READS)

    def forward() -> None:
        data = b"".join(parts)
        parts.clear()
        last_reads.append(data)
        if not transport.is_closing():
            transport.write(b"%x\r\n%b\r\n" % (len(data), data) if is_chunked else data)
            if transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:
                answer.pause()
                answer.wake()

    answer.on_parts = forward
    if parts:
        forward()
    try:
        while not (answer.is_complete or answer.is_closed):
            if writer is not None and transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:
                async with asyncio.timeout(timeout_s):
                    await writer.drain()
            else:
                answer.resume()
                await answer.changed()
    except (TimeoutError, ConnectionError):
        pass
    if answer.is_complete:
        return b"".join(last_reads)
    transport.abort()  # A proper ending would pass half an answer off as a whole one.
    return b""
