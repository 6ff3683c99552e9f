"""Getting an answer started: placing a request, sending it, and trying elsewhere if that fails."""

import re
from collections.abc import Set
from time import perf_counter

from aiohttp import web

from kvevents.router import NoRankError, OverloadedError, Placement, Router
from kvevents.router.gateway.engine import Engine
from kvevents.router.gateway.fleet import Fleet
from kvevents.router.gateway.intake import RANK_HEADER, Job
from kvevents.router.gateway.ledger import Ledger
from kvevents.router.gateway.relay import Refusal, headers_of
from kvevents.router.gateway.upstream import Connection, UpstreamError

_BYTES_PER_TOKEN = 4
_MAX_ESTIMATED_TOKENS = 4096  # an image's bytes say nothing about its tokens
_RETRIED_STATUSES = frozenset({429, 500, 502, 503, 504})
# A vLLM whose core dies has already sent status 200, and says so in the stream.
_is_failed_stream = re.compile(rb'data: ?\{"error".*"code": ?5\d\d').match

Excluded = Set[str | tuple[str, int]]


class Leg:
    """A request on one rank. Closing it frees the booking, and stops an unfinished answer."""

    __slots__ = ("_is_sent", "answer", "engine", "is_by_tokens", "placement")
    answer: Connection

    def __init__(self, engine: Engine, placement: Placement, is_by_tokens: bool) -> None:
        self.engine = engine
        self.placement = placement
        self.is_by_tokens = is_by_tokens
        self._is_sent = False
        engine.in_flight += 1

    async def send(self, job: Job, body: bytes) -> bool:
        """True if a good answer has begun."""
        headers = job.headers
        # Rank 0 may stand for all the ranks of an engine that does not say how many it has.
        if self.engine.loads or self.placement.has_events:
            headers += b"%b: %d\r\n" % (RANK_HEADER, self.placement.rank)
        method, path = job.request.method, job.request.rel_url.raw_path_qs
        answer = self.answer = await self.engine.upstream.request(
            method.encode(), path.encode(errors="surrogateescape"), headers, body
        )
        self._is_sent = True
        if answer.status in _RETRIED_STATUSES:
            return False
        return not (answer.parts and _is_failed_stream(answer.parts[0]))

    def headers(self) -> dict[str, str]:
        headers = headers_of(self.answer)
        headers["x-kvevents-engine"] = self.engine.name
        headers["x-kvevents-rank"] = str(self.placement.rank)
        return headers

    def close(self) -> None:
        if self._is_sent:
            self.answer.close()
        self.placement.release()
        self.engine.in_flight -= 1
        if self.engine.wish == "leaving" and self.engine.in_flight == 0:
            self.engine.check_soon()


class Dispatcher:
    def __init__(self, router: Router, fleet: Fleet, ledger: Ledger, max_attempts: int) -> None:
        self._router = router
        self._fleet = fleet
        self._ledger = ledger
        self._max_attempts = max_attempts

    async def start(self, job: Job, pool: str, body: bytes, by_tokens: bool = True) -> Leg:
        """The first leg whose answer begins well. The caller must close it. Raises Refusal."""
        failed: set[tuple[str, int]] = set()
        failure = Refusal(503, "no engine is ready for this model")
        for attempt in range(self._max_attempts):
            if (leg := await self._place_away_from(failed, job, pool, by_tokens)) is None:
                break
            self._ledger.num_retries += attempt > 0
            if job.started_s is not None:
                self._ledger.note_latency(perf_counter() - job.started_s)
                job.started_s = None
            is_answering = False
            try:
                if is_answering := await leg.send(job, body):
                    return leg
                failure = _as_refusal(leg, await leg.answer.whole())
            except UpstreamError as error:
                failure = Refusal(503, f"no engine could answer; {leg.engine.name}: {error}")
            finally:
                if not is_answering:
                    leg.close()
            failed.add((leg.engine.name, leg.placement.rank))
            leg.engine.check_soon()
        raise failure

    async def _place_away_from(
        self, failed: set[tuple[str, int]], job: Job, pool: str, by_tokens: bool
    ) -> Leg | None:
        """An engine's ranks tend to fail together, so another engine comes first."""
        lacking = job.route.lacking
        if not failed:
            return await self._place(job, pool, lacking, by_tokens)
        engines = {engine for engine, _ in failed}
        elsewhere = await self._place(job, pool, lacking | engines, by_tokens)
        return elsewhere or await self._place(job, pool, lacking | failed, by_tokens)

    async def _place(self, job: Job, pool: str, excluded: Excluded, by_tokens: bool) -> Leg | None:
        token_ids = job.token_ids if by_tokens else None
        try:
            if token_ids is not None:
                placement = await self._router.acquire(
                    token_ids,
                    lora_name=job.route.lora_name,
                    cache_salt=job.cache_salt,
                    model=pool,
                    exclude=excluded,
                )
            else:
                estimate = min(len(job.body) // _BYTES_PER_TOKEN, _MAX_ESTIMATED_TOKENS)
                num_tokens = job.num_tokens or estimate or 1
                placement = self._router.place(num_tokens=num_tokens, model=pool, exclude=excluded)
        except NoRankError:
            return None
        except OverloadedError as error:
            raise Refusal(429, str(error)) from None
        except ValueError:
            if token_ids is None:
                raise
            self._ledger.fallbacks["invalid"] += 1  # Not token ids after all: the engine will say.
            job.token_ids = None
            return await self._place(job, pool, excluded, by_tokens)
        if (engine := self._fleet.engines.get(placement.engine)) is None:  # It left meanwhile.
            placement.release()
            return await self._place(job, pool, excluded, by_tokens)
        return Leg(engine, placement, token_ids is not None)


def _as_refusal(leg: Leg, body: bytes) -> Refusal:
    """If no other rank does better, the client sees what the engine said."""
    status = leg.answer.status
    return Refusal(status, "", web.Response(body=body, status=status, headers=leg.headers()))
