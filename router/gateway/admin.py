"""The admin port: status, metrics, changes to the fleet, and queries of the index."""

from collections import defaultdict
from dataclasses import asdict
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.exposition import CONTENT_TYPE_LATEST

from kvevents.router import Overlap, Router
from kvevents.router.gateway import metrics
from kvevents.router.gateway.diagnosis import Diagnosis
from kvevents.router.gateway.fleet import Fleet
from kvevents.router.gateway.ledger import Ledger, Totals
from kvevents.router.gateway.relay import Refusal, json_response
from kvevents.router.gateway.settings import EngineAddress, Role
from kvevents.router.tokenizing import PromptTokenizer

T = TypeVar("T")


class _EngineChange(msgspec.Struct, forbid_unknown_fields=True):
    url: str
    role: Role | None = None


class _Query(msgspec.Struct):
    token_ids: msgspec.Raw
    model_name: str | None = None
    lora_name: str | None = None
    cache_salt: str | None = None


class Admin:
    def __init__(self, router: Router, fleet: Fleet, ledger: Ledger) -> None:
        self._router = router
        self._fleet = fleet
        self._ledger = ledger

    def application(self, max_body_bytes: int) -> web.Application:
        app = web.Application(middlewares=[_guard], client_max_size=max_body_bytes)
        app.router.add_get("/health", self._get_health)
        app.router.add_get("/status", self._get_status)
        app.router.add_get("/metrics", self._get_metrics)
        app.router.add_post("/engines", self._add)
        app.router.add_post("/engines/drain", self._retire)
        app.router.add_delete("/engines", self._retire)
        app.router.add_post("/query", self._query)
        return app

    def status(self) -> dict[str, Any]:
        ledger, tokenizers = self._ledger, self._fleet.tokenizers
        ranks = [
            msgspec.to_builtins(rank)
            | asdict(ledger.totals.get((rank.engine, rank.rank), Totals()))
            for rank in self._router.status()
        ]
        diagnoses = [*_mismatches(tokenizers), *ledger.diagnoses()]
        fallbacks = sum((each.fallbacks for each in tokenizers.values()), ledger.fallbacks)
        return {
            "ranks": ranks,
            "engines": [engine.status() for engine in self._fleet.engines.values()],
            "in_flight": sum(engine.in_flight for engine in self._fleet.engines.values()),
            "queued": self._router.num_queued,
            "tokenizers": [_describe(model, each) for model, each in tokenizers.items()],
            "fallbacks": dict(fallbacks),
            "diagnoses": [diagnosis._asdict() for diagnosis in diagnoses],
            "warnings": [diagnosis.message for diagnosis in diagnoses if diagnosis.is_fault],
        }

    async def _get_health(self, request: web.Request) -> web.Response:
        return web.Response()

    async def _get_status(self, request: web.Request) -> web.Response:
        return json_response(self.status())

    async def _get_metrics(self, request: web.Request) -> web.Response:
        page = metrics.render(self.status(), self._ledger)
        return web.Response(body=page, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _add(self, request: web.Request) -> web.Response:
        change = await _read(request, _EngineChange)
        address = EngineAddress.parse(change.url, change.role or "serve")
        known = self._fleet.engines.get(address.url)
        if known and change.role not in (None, known.address.role):
            raise Refusal(409, f"{known.name} has the role {known.address.role}; DELETE it first")
        self._fleet.add(address)
        return json_response({"engines": self.status()["engines"]}, 202)

    async def _retire(self, request: web.Request) -> web.Response:
        url = EngineAddress.parse((await _read(request, _EngineChange)).url).url
        if not self._fleet.retire(url, "leaving" if request.method == "DELETE" else "draining"):
            raise Refusal(404, f"{url} is not one of the engines; /status lists them")
        return json_response({"engines": self.status()["engines"]}, 202)

    async def _query(self, request: web.Request) -> web.Response:
        """In the shape of Dynamo's standalone indexer, with engines' URLs as instance ids."""
        query = await _read(request, _Query)
        route = self._fleet.route(query.model_name)
        by_engine: defaultdict[str, dict[int, Overlap]] = defaultdict(dict)
        for pool in filter(None, (route.pool, route.prefill_pool)):
            overlaps = self._router.overlap(
                query.token_ids,
                lora_name=query.lora_name or route.lora_name,
                cache_salt=query.cache_salt,
                model=pool,
            )
            for (engine, rank), overlap in overlaps.items():
                by_engine[engine][rank] = overlap
        instances = {engine: _instance(ranks) for engine, ranks in by_engine.items()}
        scores = {engine: instance["dp"] for engine, instance in instances.items()}
        return json_response({"instances": instances, "scores": scores, "frequencies": []})


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        # Any web page can reach loopback, and one that added an engine would be sent prompts.
        if "Origin" in request.headers:
            raise Refusal(403, "the admin port does not answer web pages")
        return await handler(request)
    except Refusal as refusal:
        return refusal.response()
    except (ValueError, RecursionError) as error:
        return Refusal(400, str(error)).response()


async def _read(request: web.Request, shape: type[T]) -> T:
    return msgspec.json.decode(await request.read(), type=shape)


def _instance(ranks: dict[int, Overlap]) -> dict[str, Any]:
    gpu, cpu, disk = map(max, zip(*ranks.values(), strict=True))
    by_rank = {rank: overlap.gpu for rank, overlap in ranks.items()}
    return {"longest_matched": disk, "gpu": gpu, "cpu": cpu, "disk": disk, "dp": by_rank}


def _describe(model: str, tokenizer: PromptTokenizer) -> dict[str, Any]:
    if tokenizer.local is None:
        return {"model": model, "source": "engine", "reason": "no tokenizer is at hand"}
    if tokenizer.mismatched:
        kinds = ", ".join(sorted(tokenizer.mismatched))
        return {"model": model, "source": "engine", "reason": f"ours differs on: {kinds}"}
    return {"model": model, "source": "local", "reason": None}


def _mismatches(tokenizers: dict[str, PromptTokenizer]) -> list[Diagnosis]:
    return [
        Diagnosis(
            "tokenizer_mismatch",
            True,
            f"the local tokenizer or chat template of {model} is not the engine's, so the slower "
            "/tokenize is used; give --tokenizer the right one",
        )
        for model, tokenizer in tokenizers.items()
        if tokenizer.mismatched
    ]
