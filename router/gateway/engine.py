"""One engine as the gateway sees it: its health, its models and its load."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable
from typing import Any, Literal

from kvevents.errors import KVEventsError
from kvevents.router.gateway.scrape import Load, Models, parse_loads, parse_models, parse_tokenizer
from kvevents.router.gateway.settings import EngineAddress, Settings
from kvevents.router.gateway.upstream import Upstream, UpstreamError

logger = logging.getLogger(__name__)

_POLLS_PER_MODEL_LIST = 3
_MAX_TIMEOUTS = 2  # in a row. A busy engine may be late once; a refusal ejects at once.


class Engine:
    def __init__(self, address: EngineAddress, host: str, settings: Settings) -> None:
        self.name = address.url
        self.address = address
        self.upstream = Upstream(address.url, host)
        self.wish: Literal["serving", "draining", "leaving"] = "serving"
        self.fault: str | None = "not checked yet"
        self.models: Models | None = None
        self.cards: list[dict[str, Any]] = []
        self.loads: dict[int, Load] = {}
        self.pool: str | None = None  # set once the router knows it
        self.is_offered: bool | None = None  # what the router was last told
        self.routed_as: object = None  # what the routes were last built from
        self.in_flight = 0
        self.num_unheard_polls = 0  # in a row, at which it was well but its events were cut off
        # Where it has reported cached tokens. There, older engines leave out a count of 0.
        self.paths_with_hits: set[str] = set()
        self.was_checked = asyncio.Event()
        self._settings = settings
        self._headers = b""
        if settings.api_key:
            self._headers = f"authorization: Bearer {settings.api_key}\r\n".encode()
        self._is_suspect = asyncio.Event()
        self._num_timeouts = 0

    @property
    def is_available(self) -> bool:
        return self.fault is None and self.wish == "serving"

    def status(self) -> dict[str, Any]:
        health = "ready" if self.fault is None else "ejected" if self.models else "starting"
        return {
            "name": self.name,
            "url": self.name,
            "role": self.address.role,
            "state": health if self.wish == "serving" else self.wish,
            "reason": self.fault,
            "models": [*self.models.names, *sorted(self.models.adapters)] if self.models else [],
            "in_flight": self.in_flight,
        }

    def check_soon(self) -> None:
        self._is_suspect.set()

    async def watch(self, on_checked: Callable[["Engine"], None]) -> None:
        for poll in itertools.count():
            self._is_suspect.clear()
            await self._check(list_models=poll % _POLLS_PER_MODEL_LIST == 0)
            try:
                on_checked(self)
            except (KVEventsError, OSError) as error:  # Its sockets cannot be followed.
                self._set_fault(str(error))
            self.was_checked.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._settings.poll_interval_s):
                    # An engine that sheds load must not be checked once for every refusal.
                    await asyncio.sleep(self._settings.poll_interval_s / 10)
                    await self._is_suspect.wait()

    async def _check(self, list_models: bool) -> None:
        # A count that cannot be renewed is forgotten, or it would stand for ever.
        loads = {rank: load._replace(num_requests=0) for rank, load in self.loads.items()}
        try:
            status, _ = await self._get(b"/health")
            if status >= 500:
                raise UpstreamError(f"/health gave status {status}")
            with contextlib.suppress(TimeoutError, UpstreamError, ValueError, OverflowError):
                loads = parse_loads((await self._get(b"/metrics"))[1])
            if list_models or self.fault is not None:
                await self._list_models()
        except TimeoutError:
            self.upstream.note_silence()
            self._num_timeouts += 1
            if self._num_timeouts >= _MAX_TIMEOUTS:
                self._set_fault("it does not answer health checks")
        except (UpstreamError, ValueError) as error:
            self._set_fault(str(error))
        else:
            self._num_timeouts = 0
            self._set_fault(None)
        self.loads = loads

    async def _list_models(self) -> None:
        status, page = await self._get(b"/v1/models")
        if status in (401, 403):
            raise UpstreamError("it wants an API key; set KVEVENTS_API_KEY to one that it accepts")
        models, self.cards = parse_models(page)
        if self.cards[0].get("owned_by") == "sglang":  # whose `root` is only the served name
            with contextlib.suppress(ValueError):
                models = models._replace(
                    source=parse_tokenizer((await self._get(b"/model_info"))[1])
                )
        self.models = models

    async def _get(self, path: bytes) -> tuple[int, bytes]:
        async with asyncio.timeout(self._settings.health_timeout_s):
            answer = await self.upstream.request(b"GET", path, self._headers, b"")
            with contextlib.closing(answer):
                return answer.status, await answer.whole()

    def _set_fault(self, fault: str | None) -> None:
        if fault is None and self.fault is not None:
            logger.info("%s is ready", self.name)
        elif fault != self.fault:
            logger.warning("%s gets no requests: %s", self.name, fault)
        self.fault = fault
