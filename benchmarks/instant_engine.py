"""Engines that answer at once, so that what is measured is the gateway in front of them."""

import asyncio
import json
import random
from functools import partial
from typing import cast

import httptools
import uvloop

from kvevents import BlockStored, KVEventBatch, ZmqEventPublisher

NUM_ENGINES = 2
NUM_PROMPTS = 32  # of each length; engine `i % NUM_ENGINES` holds prompt `i`
PROMPT_LENGTHS = (256, 12_000)
BLOCK_SIZE = 16
NUM_CHUNKS = 200
STEP_S = 0.005

_HEAD = b"HTTP/1.1 200 OK\r\nserver: uvicorn\r\nx-engine: %d\r\ncontent-type: %b\r\n%b\r\n\r\n"
_CHOICE = {"index": 0, "text": " the", "logprobs": None, "finish_reason": None}
_ANSWER = {"id": "cmpl-0123456789abcdef", "object": "text_completion", "created": 1, "model": "m"}
_EVENT = b"data: %b\n\n" % json.dumps(_ANSWER | {"choices": [_CHOICE]}).encode()


def prompts(length: int) -> list[list[int]]:
    rng = random.Random(length)
    return [rng.choices(range(50_000), k=length) for _ in range(NUM_PROMPTS)]


class Engine:
    """Serves on `port`, and publishes on the next two."""

    def __init__(self, number: int, port: int) -> None:
        self.number = number
        events, replay = (f"tcp://127.0.0.1:{port + offset}" for offset in (1, 2))
        self.publisher = ZmqEventPublisher(0, events, replay, bind=True)
        self.streams: dict[asyncio.Transport, int] = {}  # to the chunks that it still gets
        self.pages = {
            b"/v1/models": {"data": [{"id": "m"}]},
            b"/kv_event_sources": {"0": {"endpoint": events, "replay_endpoint": replay}},
        }

    def announce(self) -> None:
        for length in PROMPT_LENGTHS:
            for number, prompt in list(enumerate(prompts(length)))[self.number :: NUM_ENGINES]:
                first = (length * NUM_PROMPTS + number) << 20
                hashes = list(range(first, first + length // BLOCK_SIZE))
                stored = BlockStored(hashes, None, prompt, BLOCK_SIZE, None, "GPU", None)
                self.publisher.publish(KVEventBatch(0.0, [stored]))

    def answer(self, transport: asyncio.Transport, path: bytes, body: bytes) -> None:
        if body.startswith(b'{"stream": true'):
            chunked = b"transfer-encoding: chunked"
            transport.write(_HEAD % (self.number, b"text/event-stream", chunked))
            self.streams[transport] = NUM_CHUNKS
            return
        if path == b"/announce":
            self.announce()
        page = self.pages.get(path, {})
        if path == b"/v1/completions":
            length = PROMPT_LENGTHS[len(body) > 10_000]
            details = {"cached_tokens": length - BLOCK_SIZE}
            usage = {"prompt_tokens": length, "prompt_tokens_details": details}
            page = _ANSWER | {"choices": [_CHOICE], "usage": usage}
        text = json.dumps(page).encode()
        size = b"content-length: %d" % len(text)
        transport.write(_HEAD % (self.number, b"application/json", size) + text)

    def step(self) -> None:
        """One token for every stream, as a decode step gives."""
        for transport, num_left in list(self.streams.items()):
            ending = b"" if num_left > 1 else b"0\r\n\r\n"
            transport.write(b"%x\r\n%b\r\n%b" % (len(_EVENT), _EVENT, ending))
            self.streams[transport] -= 1
            if ending:
                del self.streams[transport]


class _Connection(asyncio.Protocol):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._parts: list[bytes] = []
        self.on_body = self._parts.append
        self.data_received = httptools.HttpRequestParser(self).feed_data

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def on_url(self, url: bytes) -> None:
        self._path = url

    def on_message_complete(self) -> None:
        self._engine.answer(self._transport, self._path, b"".join(self._parts))
        self._parts.clear()


def serve(ports: list[int]) -> None:
    async def run() -> None:
        engines = [Engine(number, port) for number, port in enumerate(ports)]
        for engine, port in zip(engines, ports, strict=True):
            await asyncio.get_running_loop().create_server(
                partial(_Connection, engine), "127.0.0.1", port
            )
        while True:
            await asyncio.sleep(STEP_S)
            for engine in engines:
                engine.step()

    uvloop.run(run())
