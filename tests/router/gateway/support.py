"""A scripted engine that can fail in every way, and a gateway in the test's own event loop."""

import asyncio
import json
from contextlib import AsyncExitStack
from typing import NamedTuple

import aiohttp
from aiohttp import web

from kvevents import BlockStored, KVEventBatch, ZmqEventPublisher
from kvevents.router import Router
from kvevents.router.gateway import EngineAddress, Gateway, Settings
from tests.support import eventually, free_port

BLOCK_SIZE = 4


class Seen(NamedTuple):
    path: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def rank(self):
        return int(self.headers.get("X-data-parallel-rank", 0))


class ScriptedEngine:
    """Speaks vLLM's HTTP. Tests replace `answer`, or close `gate` to hold answers back."""

    def __init__(self, model="m", ranks=1, events=True, adapters=(), host="127.0.0.1", port=None):
        self.host, self.port = host, port or free_port()
        self.url = f"http://{host}:{self.port}"
        self.model, self.root, self.adapters, self.ranks = model, "/absent", list(adapters), ranks
        self.publishers = [self.publisher(rank) for rank in range(ranks if events else 0)]
        self.owner = "vllm"
        self.seen = []
        self.num_running = 0
        self.foreign_load = 0
        self.gate = asyncio.Event()
        self.gate.set()
        self.health = 200
        self.has_metrics = True
        self.api_key = None
        self.tokenize = None  # an async function from a body to tokens
        self.usage = None  # a function from a Seen to its usage

    def publisher(self, rank, host=None):
        endpoint = f"tcp://{host or self.host}:0"
        return ZmqEventPublisher(rank, endpoint, endpoint, bind=True)

    def store(self, token_ids, rank=0, **fields):
        token_ids = token_ids[: len(token_ids) // BLOCK_SIZE * BLOCK_SIZE]
        ends = range(BLOCK_SIZE, len(token_ids) + 1, BLOCK_SIZE)
        hashes = [hash((*token_ids[:end], repr(fields))) % 2**63 for end in ends]
        fields = {"lora_id": None, "medium": "GPU", "lora_name": None} | fields
        event = BlockStored(hashes, None, token_ids, BLOCK_SIZE, **fields)
        self.publishers[rank].publish(KVEventBatch(0.0, [event]))

    async def start(self):
        server = web.Server(self._handle, handler_cancellation=True)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, self.host, self.port, backlog=2048).start()

    async def kill(self):
        for connection in self._runner.server.connections if self._runner.server else ():
            if connection.transport:
                connection.transport.abort()
        await self._runner.cleanup()

    async def close(self):
        await self.kill()
        await asyncio.gather(*(asyncio.to_thread(each.shutdown) for each in self.publishers))

    async def answer(self, request, seen):
        usage = self.usage(seen) if self.usage else None
        if b'"stream": true' not in seen.body:
            await self.gate.wait()
            return web.json_response({"choices": [{"text": "hi"}], "usage": usage})
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(request)
        await stream.write(b'data: {"choices": [{"text": "hi"}]}\n\n')
        await self.gate.wait()
        await stream.write(f"data: {json.dumps({'choices': [], 'usage': usage})}\n\n".encode())
        await stream.write(b"data: [DONE]\n\n")
        return stream

    async def _handle(self, request):
        has_key = request.headers.get("Authorization") == f"Bearer {self.api_key}"
        if request.path.startswith("/v1/") and self.api_key and not has_key:
            return web.json_response({"error": "Unauthorized"}, status=401)
        body = await request.content.read()
        match request.path:
            case "/health":
                while self.health is None:
                    await asyncio.sleep(0.01)
                return web.Response(status=self.health)
            case "/v1/models":
                cards = [{"id": self.model, "root": self.root, "owned_by": self.owner}]
                cards += [{"id": name, "parent": self.model} for name in self.adapters]
                return web.json_response({"data": cards})
            case "/metrics" if self.has_metrics:
                line = 'vllm:num_requests_running{{engine="{}",model_name="m"}} {}.0\n'.format
                load = self.foreign_load + self.num_running // self.ranks
                return web.Response(text="".join(line(rank, load) for rank in range(self.ranks)))
            case "/kv_event_sources" if self.publishers:
                return web.json_response(
                    {
                        rank: {"endpoint": each.endpoint, "replay_endpoint": each.replay_endpoint}
                        for rank, each in enumerate(self.publishers)
                    }
                )
            case "/tokenize" if self.tokenize:
                return web.json_response({"tokens": await self.tokenize(json.loads(body))})
            case "/metrics" | "/kv_event_sources" | "/server_info" | "/tokenize":
                return web.Response(status=404)
        self.seen.append(seen := Seen(request.raw_path, request.headers, body))
        self.num_running += 1
        try:
            return await self.answer(request, seen)
        finally:
            self.num_running -= 1


class Served:
    """A running gateway, and a client for it."""

    def __init__(self, gateway, router, session):
        self.gateway, self.router, self.session = gateway, router, session
        self.port = gateway.settings.port
        self.url = f"http://127.0.0.1:{self.port}"
        self.admin_url = f"http://127.0.0.1:{gateway.settings.admin_port}"

    def open(self, body, path="/v1/completions", **options):
        return self.session.post(self.url + path, json=body, **options)

    async def post(self, body, path="/v1/completions", **options):
        response = await self.open(body, path, **options)
        await response.read()
        return response

    async def admin(self, method, path, body=None, **options):
        response = await self.session.request(method, self.admin_url + path, json=body, **options)
        await response.read()
        return response

    async def status(self):
        return await (await self.admin("GET", "/status")).json()

    def bookings(self):
        return sum(rank.in_flight for rank in self.router.status())

    async def knows(self, token_ids, engine, rank=0, **identity):
        key = (engine.url, rank)
        await eventually(lambda: self.router.match(token_ids, **identity).get(key))

    async def sees(self, engine, state):
        """Wait for the engine's state; None once it is gone."""
        engines = self.gateway.fleet.engines
        await eventually(
            lambda: state == ((seen := engines.get(engine.url)) and seen.status()["state"])
        )


class Stage(AsyncExitStack):
    """Starts engines and gateways, and stops them when the test ends."""

    async def engine(self, **options):
        engine = ScriptedEngine(**options)
        await engine.start()
        self.push_async_callback(engine.close)
        return engine

    async def engines(self, count, **options):
        return [await self.engine(**options) for _ in range(count)]

    async def gateway(self, *engines, prefill=(), router=None, **settings):
        port = free_port(2)
        defaults = {"poll_interval_s": 0.05, "drain_timeout_s": 0.1, "tokenize_timeout_s": 10}
        addresses = [EngineAddress.parse(getattr(each, "url", each)) for each in engines]
        addresses += [EngineAddress(each.url, "prefill") for each in prefill]
        router = self.enter_context(router or Router())
        gateway = Gateway(
            router, addresses, Settings(port=port, admin_port=port + 1, **defaults | settings)
        )
        await self.enter_async_context(gateway)
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        return Served(gateway, router, await self.enter_async_context(session))


def prompt(seed, length=41):
    return list(range(seed * 1000, seed * 1000 + length))


def completion(seed=1, **fields):
    return {"model": "m", "prompt": prompt(seed), **fields}


def placed(response):
    return response.headers["x-kvevents-engine"], int(response.headers["x-kvevents-rank"])


def predicted(response):
    return int(response.headers["x-kvevents-cached-tokens"])
