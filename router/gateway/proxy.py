"""A request's way through the gateway."""

from contextlib import closing
from time import perf_counter

from aiohttp import web

from kvevents.router import Router
from kvevents.router.gateway import bodies, intake
from kvevents.router.gateway.dispatch import Dispatcher, Leg
from kvevents.router.gateway.fleet import Fleet
from kvevents.router.gateway.intake import Job
from kvevents.router.gateway.ledger import Ledger
from kvevents.router.gateway.relay import Refusal, relay_stream
from kvevents.router.gateway.settings import Settings
from kvevents.router.gateway.upstream import UpstreamError

_CACHED_HEADER = "x-kvevents-cached-tokens"


class Proxy:
    def __init__(self, router: Router, fleet: Fleet, ledger: Ledger, settings: Settings) -> None:
        self._fleet = fleet
        self._ledger = ledger
        self._client_timeout_s = settings.client_timeout_s
        self._dispatcher = Dispatcher(router, fleet, ledger, settings.max_attempts)

    async def forward(self, request: web.BaseRequest, body: bytes) -> web.StreamResponse:
        """Raises Refusal. Cancelling it, as a client's hang-up does, leaves nothing behind."""
        job = intake.job_of(request, body, self._fleet, perf_counter())
        if request.path in intake.PROMPT_PATHS:
            await intake.find_tokens(job)
        prefill_headers = None
        if job.route.prefill_pool is not None and _can_be_split(job):
            prefill_headers = await self._prefill(job, job.route.prefill_pool)
            if prefill_headers is None:
                self._ledger.fallbacks["no_prefill"] += 1
        leg = await self._dispatcher.start(job, job.route.pool, job.body, not prefill_headers)
        with closing(leg):
            return await self._respond(job, leg, prefill_headers or {})

    async def _prefill(self, job: Job, pool: str) -> dict[str, str] | None:
        """Have a prefill engine compute the prompt, and put its handle in the job's body.

        Returns the headers that name it. None if that failed: the decode engine can prefill too.
        """
        try:
            leg = await self._dispatcher.start(job, pool, bodies.prefill_body(job.fields))
            with closing(leg):
                answer = await leg.answer.whole()
                handle = bodies.value_of(bodies.fields_of(answer) or {}, "kv_transfer_params")
                if leg.answer.status != 200 or handle is None:
                    return None
                leg.placement.first_token()
                self._account(job, leg, answer)
        except UpstreamError:
            return None
        except Refusal as refusal:
            if refusal.status == 429:
                raise
            return None
        job.body = bodies.body_of(job.fields | {"kv_transfer_params": handle})
        job.num_tokens = leg.placement.num_tokens
        return {
            "x-kvevents-prefill-engine": leg.engine.name,
            "x-kvevents-prefill-rank": str(leg.placement.rank),
            _CACHED_HEADER: str(leg.placement.cached_tokens),
        }

    async def _respond(self, job: Job, leg: Leg, extra: dict[str, str]) -> web.StreamResponse:
        answer, placement, headers = leg.answer, leg.placement, leg.headers()
        # Only for good answers: a client that the engine turns away must not probe the cache.
        if is_served := answer.status == 200:
            headers[_CACHED_HEADER] = str(placement.cached_tokens)
            headers |= extra
            if answer.is_complete or b"content-length" in answer.headers:
                placement.served()
            else:
                placement.first_token()
        ending = b""
        try:
            if answer.is_complete:
                ending = b"".join(answer.parts)
                return web.Response(body=ending, status=answer.status, headers=headers)
            stream = web.StreamResponse(status=answer.status, headers=headers)
            ending = await relay_stream(job.request, stream, answer, self._client_timeout_s)
            return stream
        finally:
            if is_served:
                self._account(job, leg, ending)

    def _account(self, job: Job, leg: Leg, ending: bytes) -> None:
        if not leg.is_by_tokens:
            return
        usage = bodies.usage_of(ending) if job.usage_is_comparable() else None
        if usage is not None:
            if usage.cached_tokens is not None:
                leg.engine.paths_with_hits.add(job.request.path)
            elif job.request.path in leg.engine.paths_with_hits:
                usage = usage._replace(cached_tokens=0)
        self._ledger.note_answer(leg.placement, usage)


def _can_be_split(job: Job) -> bool:
    """A prefill engine's handle serves one sequence."""
    return job.request.path in intake.PREFILLED_PATHS and (
        bodies.value_of(job.fields, "n") in (None, 1)
    )
