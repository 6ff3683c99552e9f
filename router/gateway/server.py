"""The gateway as a whole: its two ports, its limits, and how it starts and stops."""

import asyncio
import contextlib
import errno
import hmac
import logging
from collections.abc import Sequence
from types import TracebackType
from typing import Self

from aiohttp import web

from kvevents.chat import ChatTokenizer
from kvevents.errors import KVEventsError
from kvevents.router import Router
from kvevents.router.gateway import intake
from kvevents.router.gateway.admin import Admin
from kvevents.router.gateway.fleet import Fleet
from kvevents.router.gateway.ledger import Ledger
from kvevents.router.gateway.proxy import Proxy
from kvevents.router.gateway.relay import Refusal, json_response
from kvevents.router.gateway.settings import EngineAddress, Settings

logger = logging.getLogger(__name__)

_MAX_STARTUP_S = 10  # Whatever takes longer joins while we serve.
_BACKLOG = 4096
_PORT_FAULTS = errno.EADDRINUSE, errno.EACCES
_CUT_OFF_S = 0.1  # what requests get once draining has timed out


class Gateway:
    """Serves while it is entered, and drains on leaving. The router stays the caller's."""

    def __init__(
        self, router: Router, engines: Sequence[EngineAddress], settings: Settings
    ) -> None:
        tokenizer = ChatTokenizer.load(settings.tokenizer) if settings.tokenizer else None
        self.settings = settings
        self.fleet = Fleet(router, settings, tokenizer)
        self._engines = engines
        self._ledger = Ledger()
        self._admin = Admin(router, self.fleet, self._ledger)
        self._proxy = Proxy(router, self.fleet, self._ledger, settings)
        self.status = self._admin.status
        self._num_requests = 0
        self._bodies = intake.BodyReader(settings)
        self._drained: asyncio.Event | None = None
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        settings = self.settings
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self.fleet.close)
            for address in self._engines:
                self.fleet.add(address)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_MAX_STARTUP_S):
                    await self.fleet.prepared()
            stack.callback(asyncio.create_task(self._keep_house()).cancel)

            app = self._admin.application(settings.max_body_bytes)
            admin = web.AppRunner(app, access_log=None, shutdown_timeout=_CUT_OFF_S)
            admin_site = await _listen(
                stack, admin, settings.admin_host, settings.admin_port, "--admin-"
            )
            # Cancelling the handler is what turns a client's hang-up into the engine's.
            server = web.Server(self._handle, access_log=None, handler_cancellation=True)
            runner = web.ServerRunner(server, shutdown_timeout=_CUT_OFF_S)
            site = await _listen(stack, runner, settings.host, settings.port, "--")
            stack.push_async_callback(self._drain, site)
            self._stack = stack.pop_all()
        logger.info("serving on %s; status on %s/status", site.name, admin_site.name)
        return self

    async def __aexit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await self._stack.aclose()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.path
        if path in ("/health", "/ready"):
            return self._health(needs_engine=path == "/ready")
        self._num_requests += 1
        try:
            response = await self._answer(request, path)
        except Refusal as refusal:
            response = refusal.response()
        finally:
            self._num_requests -= 1
            if self._drained is not None and self._num_requests == 0:
                self._drained.set()
        self._ledger.answers[response.status] += 1
        if self._drained is not None:
            response.force_close()
        return response

    async def _answer(self, request: web.BaseRequest, path: str) -> web.StreamResponse:
        if path not in intake.PROMPT_PATHS:
            intake.check_path(path)
            if path == "/v1/models" and request.method == "GET" and self._may_list(request):
                return json_response({"object": "list", "data": self.fleet.model_cards()})
        if self._num_requests > self.settings.max_requests:
            raise Refusal(429, "the gateway holds as many requests as it may; try again shortly")
        body = await self._bodies.read(request)
        try:
            return await self._proxy.forward(request, body)
        finally:
            self._bodies.forget(body)

    def _may_list(self, request: web.BaseRequest) -> bool:
        """What our key let us read is for those who have it too. Engines judge other keys."""
        given = request.headers.get("Authorization", "").encode(errors="replace")
        key = self.settings.api_key
        return not key or hmac.compare_digest(given, f"Bearer {key}".encode())

    def _health(self, needs_engine: bool) -> web.Response:
        if self._drained is not None:
            return Refusal(503, "the gateway is stopping").response()
        if needs_engine and not any(each.is_available for each in self.fleet.engines.values()):
            return Refusal(503, "no engine is ready").response()
        return web.Response()

    async def _keep_house(self) -> None:
        while True:
            await asyncio.sleep(self.settings.poll_interval_s)
            self._ledger.diagnoses()
            self.fleet.warn_of_unheard()
            self._ledger.keep_only(set(self.fleet.engines))

    async def _drain(self, site: web.TCPSite) -> None:
        self._drained = asyncio.Event()
        await site.stop()
        if self._num_requests:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self.settings.drain_timeout_s):
                    await self._drained.wait()


async def _listen(
    stack: contextlib.AsyncExitStack, runner: web.BaseRunner, host: str, port: int, prefix: str
) -> web.TCPSite:
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    site = web.TCPSite(runner, host, port, backlog=_BACKLOG)
    try:
        await site.start()
    except OSError as error:
        cause = (error.strerror or "").rpartition("): ")[2]  # the loop repeats the address
        option = prefix + ("port" if error.errno in _PORT_FAULTS else "host")
        raise KVEventsError(
            f"cannot listen on {host}:{port}: {cause}; choose another {option}"
        ) from error
    return site
