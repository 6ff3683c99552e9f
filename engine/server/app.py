"""The routes."""

import asyncio
import time
import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, generate_latest

from kvevents.chat import TokenIds
from kvevents.engine.fanout import EngineDeadError, Generation
from kvevents.engine.frontend import Engine, RankClient
from kvevents.engine.request import RequestError
from kvevents.engine.server.metrics import EngineMetrics
from kvevents.engine.server.model import ServedModel
from kvevents.engine.server.replies import END_OF_STREAM, Json, Reply, error_body, server_sent
from kvevents.engine.server.schemas import Options, TransferParams, parse_body, parse_options
from kvevents.engine.step import Shard
from kvevents.engine.worker import LOOPBACK, at_host
from kvevents.errors import KVEventsError

MAX_BODY_BYTES = 16 * 2**20
_INLINE_BODY_BYTES = 64 * 1024  # larger bodies are tokenized on a thread
_SOURCE_FIELDS = (
    *("enable_kv_cache_events", "publisher", "endpoint", "replay_endpoint"),
    *("buffer_steps", "hwm", "max_queue_size", "topic"),
)


def build_app(engine: Engine, model: ServedModel) -> web.Application:
    """Run it with `handler_cancellation=True`, so that hanging up aborts a request."""
    routes = Routes(engine, model)
    app = web.Application(middlewares=[_errors_as_json], client_max_size=MAX_BODY_BYTES)
    app.router.add_post("/v1/completions", partial(routes.complete, is_chat=False))
    app.router.add_post("/v1/chat/completions", partial(routes.complete, is_chat=True))
    app.router.add_post("/tokenize", routes.tokenize)
    app.router.add_post("/reset_prefix_cache", routes.reset_prefix_cache)
    app.router.add_get("/v1/models", routes.models)
    app.router.add_get("/health", routes.health)
    app.router.add_get("/metrics", routes.metrics)
    app.router.add_get("/kv_event_sources", routes.kv_event_sources)
    app.on_shutdown.append(routes.end_requests)
    return app


class Routes:
    def __init__(self, engine: Engine, model: ServedModel) -> None:
        self._engine = engine
        self._model = model
        self._engine_id = uuid.uuid4().hex
        self._started = int(time.time())
        self._registry = CollectorRegistry()
        self._registry.register(EngineMetrics(engine, model.name))

    async def complete(self, request: web.Request, is_chat: bool) -> web.StreamResponse:
        body = await self._read_body(request)
        options = parse_options(body)
        prompt = await self._tokenize(request, body, is_chat)
        request_id = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        can_transfer = self._engine.config.kv_transfer is not None
        children = self._model.children(request_id, prompt, options, is_chat, can_transfer)
        rank = self._choose_rank(request)
        with closing(rank.generate(children)) as generation:
            reply = Reply(request_id, self._model.name, prompt, options, is_chat, generation)
            handoff = partial(self._handoff, request, rank, generation)
            if options.stream:
                return await _stream(request, options, generation, reply, handoff)
            return _json(reply.body(await generation.result()) | handoff())

    async def tokenize(self, request: web.Request) -> web.Response:
        body = await self._read_body(request)
        tokens = (await self._tokenize(request, body, "messages" in body)).tolist()
        limit = self._model.max_model_len
        return _json({"count": len(tokens), "max_model_len": limit, "tokens": tokens})

    async def reset_prefix_cache(self, request: web.Request) -> web.Response:
        outcomes = await asyncio.gather(*(rank.reset_cache() for rank in self._engine.ranks))
        return _json({"success": all(outcomes)})

    async def models(self, request: web.Request) -> web.Response:
        card = {
            "id": self._model.name,
            "object": "model",
            "created": self._started,
            "owned_by": "kvevents",
            "root": self._model.root,
            "parent": None,
            "max_model_len": self._model.max_model_len,
        }
        return _json({"object": "list", "data": [card]})

    async def health(self, request: web.Request) -> web.Response:
        for number, rank in enumerate(self._engine.ranks):
            if rank.failure:
                raise EngineDeadError(f"rank {number}: {rank.failure}")
        return web.Response()

    async def metrics(self, request: web.Request) -> web.Response:
        text = generate_latest(self._registry)
        return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4"})

    async def kv_event_sources(self, request: web.Request) -> web.Response:
        return _json(
            {
                str(number): {field: getattr(rank.core.events, field) for field in _SOURCE_FIELDS}
                for number, rank in enumerate(self._engine.ranks)
                if rank.core.events
            }
        )

    async def end_requests(self, app: web.Application) -> None:
        for rank in self._engine.ranks:
            rank.fail("the engine is shutting down")

    async def _read_body(self, request: web.Request) -> dict[str, Any]:
        body = parse_body(await request.read())
        if (body.get("model") or self._model.name) != self._model.name:
            raise web.HTTPNotFound(text=f"that model does not exist; this is {self._model.name}")
        return body

    async def _tokenize(self, request: web.Request, body: Json, is_chat: bool) -> TokenIds:
        if request.content.total_bytes <= _INLINE_BODY_BYTES:
            return self._model.tokenize(body, is_chat)
        return await asyncio.to_thread(self._model.tokenize, body, is_chat)

    def _choose_rank(self, request: web.Request) -> RankClient:
        try:
            number = int(request.headers["X-data-parallel-rank"])
        except (KeyError, ValueError):  # vLLM ignores what is not a number
            return self._engine.least_loaded()
        if number not in range(count := len(self._engine.ranks)):
            raise RequestError(f"X-data-parallel-rank must be from 0 to {count - 1}")
        return self._engine.ranks[number]

    def _handoff(self, request: web.Request, rank: RankClient, generation: Generation) -> Json:
        """What a decode engine needs, if the request left its blocks under a lease."""
        if generation.offer is None:
            return {}
        host = request.get_extra_info("sockname", (LOOPBACK,))[0]
        shards = [Shard(s.layers, s.heads, at_host(s.endpoint, host)) for s in rank.core.shards]
        tp_size = self._engine.config.tp_size
        params = TransferParams.of_offer(generation.offer, self._engine_id, shards, tp_size)
        return {"kv_transfer_params": params}


async def _stream(
    request: web.Request,
    options: Options,
    generation: Generation,
    reply: Reply,
    handoff: Callable[[], Json],
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    with suppress(ConnectionError):  # the client hung up
        await response.prepare(request)
        try:
            async for deltas in generation:
                chunks = [server_sent(reply.body([delta]) | handoff()) for delta in deltas]
                await response.write(b"".join(chunks))
            last = server_sent(reply.usage_chunk()) if options.stream_options.include_usage else b""
        except EngineDeadError as error:
            last = server_sent(error_body(str(error), 503))
        await response.write_eof(last + END_OF_STREAM)
    return response


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPError as error:
        message, status = error.text or error.reason, error.status
    except KVEventsError as error:
        message, status = str(error), 503 if isinstance(error, EngineDeadError) else 400
    return _json(error_body(message, status), status)


def _json(body: Json, status: int = 200) -> web.Response:
    encoded = msgspec.json.encode(body)
    return web.Response(body=encoded, status=status, content_type="application/json")
