"""The engines behind a gateway, kept in step with the router and the tokenizers."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from typing import Any, Literal
from urllib.parse import urlsplit

from kvevents.chat import ChatTokenizer
from kvevents.router import Router
from kvevents.router.gateway.engine import Engine
from kvevents.router.gateway.names import follow_name, is_name
from kvevents.router.gateway.relay import Refusal
from kvevents.router.gateway.routes import Route, find_routes, pool_name
from kvevents.router.gateway.settings import EngineAddress, Settings
from kvevents.router.tokenizing import PromptTokenizer
from kvevents.streams import State

logger = logging.getLogger(__name__)

_POLLS_PER_LOOKUP = 2
_POLLS_TO_CONNECT = 3
_MAX_CONNECTING_S = 2


class Fleet:
    def __init__(self, router: Router, settings: Settings, tokenizer: ChatTokenizer | None) -> None:
        self.engines: dict[str, Engine] = {}
        self.routes: dict[str, Route] = {}
        self.tokenizers: dict[str, PromptTokenizer] = {}  # by base model
        self._router = router
        self._settings = settings
        self._given_tokenizer = tokenizer
        self._members: dict[str, set[EngineAddress]] = {}  # of each DNS name's URL
        self._watchers: dict[str, asyncio.Task[None]] = {}  # of engines and of names, by URL
        self._preparing: set[asyncio.Task[None]] = set()

    def route(self, model: str | None) -> Route:
        """Raises Refusal. If there is only one base model, its engines judge an unknown name."""
        if (route := self.routes.get(model or "")) is not None:
            return route
        # SGLang answers to any name, so a request for a model that is away must not reach it.
        all_have_answered = all(engine.pool is not None for engine in self.engines.values())
        if self.routes and (not model or (all_have_answered and len(self.tokenizers) == 1)):
            return self.routes[next(iter(self.routes.values())).pool]
        if self.routes and all_have_answered and model not in self.tokenizers:
            raise Refusal(404, f"no engine serves the model {str(model)[:200]!r}")
        raise Refusal(503, "no engine is ready for this model")

    def model_cards(self) -> list[dict[str, Any]]:
        listed = (engine.cards for engine in self.engines.values())
        return list({card["id"]: card for cards in listed for card in cards}.values())

    def add(self, address: EngineAddress) -> None:
        """Adding an engine that is draining or leaving puts it back in service."""
        if not is_name(address):
            self._add_engine(address, address)
        elif address.url in self._members:
            for member in self._members[address.url]:
                self._add_engine(member, address)
        else:
            self._members[address.url] = set()
            resolved = asyncio.Event()
            self._watchers[address.url] = asyncio.create_task(self._follow(address, resolved))
            self._prepare(resolved.wait())

    def retire(self, url: str, wish: Literal["draining", "leaving"]) -> bool:
        """Send it nothing new. One that is leaving goes when its last request ends.

        False if the URL is neither an engine's nor a name's.
        """
        if url not in self._members and url not in self.engines:
            return False
        urls = [member.url for member in self._members[url]] if url in self._members else [url]
        if url in self._members and wish == "leaving":
            del self._members[url]
            self._watchers.pop(url).cancel()
        for engine in filter(None, map(self.engines.get, urls)):
            engine.wish = wish
            self._settle(engine)
        return True

    async def prepared(self) -> None:
        """Wait for first look-ups and health checks, for tokenizers, and for event history."""
        while self._preparing:
            await asyncio.wait(self._preparing)
        # Sockets that do not answer soon are probably firewalled. Serve without them.
        patience_s = time.monotonic() + _MAX_CONNECTING_S
        while True:
            states = {rank.state for rank in self._router.status()}
            is_connecting = State.UNREACHABLE in states and time.monotonic() < patience_s
            if not is_connecting and State.CATCHING_UP not in states:
                return
            await asyncio.sleep(0.01)

    def warn_of_unheard(self) -> None:
        """Call it every poll. Behind a firewall the router only guesses, which shows nowhere."""
        unheard = {r.engine: r for r in self._router.status() if r.state is State.UNREACHABLE}
        for name, engine in self.engines.items():
            is_unheard = engine.is_available and name in unheard
            engine.num_unheard_polls = engine.num_unheard_polls + 1 if is_unheard else 0
            if engine.num_unheard_polls == _POLLS_TO_CONNECT:
                logger.warning(
                    "%s is well, but its events do not arrive (%s); run `kvevents doctor %s`",
                    name,
                    unheard[name].reason,
                    name,
                )

    async def close(self) -> None:
        tasks = [*self._watchers.values(), *self._preparing]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for engine in self.engines.values():
            engine.upstream.close()
        for tokenizer in self.tokenizers.values():
            await tokenizer.close()

    async def _follow(self, name: EngineAddress, resolved: asyncio.Event) -> None:
        async for members in follow_name(name, _POLLS_PER_LOOKUP * self._settings.poll_interval_s):
            before, self._members[name.url] = self._members[name.url], members
            for member in members - before:
                self._add_engine(member, name)
            for member in before - members:
                self.retire(member.url, "leaving")
            resolved.set()

    def _add_engine(self, address: EngineAddress, given: EngineAddress) -> None:
        if (engine := self.engines.get(address.url)) is not None:
            engine.wish = "serving"
            self._settle(engine)
            return
        engine = Engine(address, urlsplit(given.url).netloc, self._settings)
        self.engines[engine.name] = engine
        self._watchers[engine.name] = asyncio.create_task(engine.watch(self._on_checked))
        self._prepare(engine.was_checked.wait())

    def _on_checked(self, engine: Engine) -> None:
        if engine.models is not None and engine.fault is None:
            if pool_name(engine.models.names[0], engine.address.role) != engine.pool:
                self._enter_pool(engine, engine.models.names[0])
            for rank, load in engine.loads.items():
                self._router.report_load(engine.name, rank, **load._asdict())
        self._settle(engine)

    def _enter_pool(self, engine: Engine, model: str) -> None:
        self._leave_pool(engine)  # It may have restarted with another model.
        pool = pool_name(model, engine.address.role)
        events, replay = engine.address.endpoints()
        self._router.add_engine(
            engine.name,
            url=None if events else engine.name,
            events=events,
            replay=replay,
            dp_size=len(engine.loads) or None,
            model=pool,
            api_key=self._settings.api_key,
            keys=self._settings.keys,
        )
        engine.pool = pool

    def _leave_pool(self, engine: Engine) -> None:
        if engine.pool is not None:
            self._router.remove_engine(engine.name)
            engine.pool = engine.is_offered = None

    def _settle(self, engine: Engine) -> None:
        """Bring the router, the tokenizers and the routes in line with the engine's state."""
        if engine.wish == "leaving" and engine.in_flight == 0:
            self._leave_pool(engine)
            self._watchers.pop(engine.name).cancel()
            del self.engines[engine.name]
            engine.was_checked.set()
            engine.upstream.close()
        elif engine.pool is not None and engine.is_offered != engine.is_available:
            engine.is_offered = engine.is_available
            self._router.set_available(engine.name, engine.is_available)
        self._offer_for_tokenizing(engine)
        if engine.routed_as != (current := (engine.pool, engine.models)):
            engine.routed_as = current
            self.routes = find_routes(self.engines.values(), self.tokenizers)

    def _offer_for_tokenizing(self, engine: Engine) -> None:
        if engine.models is None:
            return
        model = engine.models.names[0]
        if model not in self.tokenizers:
            self.tokenizers[model] = PromptTokenizer(
                self._given_tokenizer,
                model=model,
                api_key=self._settings.api_key,
                timeout_s=self._settings.tokenize_timeout_s,
            )
            if self._given_tokenizer is None:
                self._prepare(self.tokenizers[model].find_local(engine.models.source))
        for name, tokenizer in self.tokenizers.items():
            if name != model or not engine.is_available:
                tokenizer.remove_engine(engine.name)
            elif engine.name not in tokenizer.urls:
                self._prepare(tokenizer.add_engine(engine.name))

    def _prepare(self, work: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.create_task(work)
        self._preparing.add(task)
        task.add_done_callback(self._preparing.discard)
