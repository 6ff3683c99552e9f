"""All the ranks of an engine, as an event loop sees them."""

import asyncio
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Self

from kvevents.engine.config import EngineConfig
from kvevents.engine.core import EngineCore, Rank, RankUpdate
from kvevents.engine.executor.inprocess import InProcessExecutor
from kvevents.engine.executor.multiprocess import MultiprocessExecutor
from kvevents.engine.fanout import EngineDeadError, Generation
from kvevents.engine.outputs import Detokenizer
from kvevents.engine.request import Request
from kvevents.engine.scheduler import SchedulerStats
from kvevents.errors import KVEventsError

Deliver = Callable[[RankUpdate], None]


class RankClient:
    """Starts a rank, and hands its outputs to the generations that wait for them."""

    def __init__(self, start: Callable[[Deliver], Rank], loop: asyncio.AbstractEventLoop) -> None:
        self.stats = SchedulerStats()
        self.num_output_tokens = 0
        self.failure: str | None = None
        self._parent_of: dict[str, Generation] = {}
        self._failed: asyncio.Future[bool] = loop.create_future()
        self._loop = loop
        self.core = start(self._deliver)

    @property
    def num_in_flight(self) -> int:
        return len(self._parent_of)

    def generate(self, children: dict[Request, Detokenizer]) -> Generation:
        """The caller closes the generation. Raises EngineDeadError."""
        if self.failure:
            raise EngineDeadError(self.failure)
        generation = Generation({child.id: text for child, text in children.items()}, self._abort)
        self._parent_of.update((child.id, generation) for child in children)
        self.core.add(list(children))
        return generation

    async def reset_cache(self) -> bool:
        outcome = asyncio.wrap_future(self.core.reset_cache())
        await asyncio.wait([outcome, self._failed], return_when=asyncio.FIRST_COMPLETED)
        return not self.failure and outcome.result()

    def fail(self, reason: str) -> None:
        if self.failure is None:
            self.failure = reason
            self._failed.set_result(True)
        for generation in self._parent_of.values():
            generation.fail(reason)

    def _abort(self, request_ids: list[str]) -> None:
        for request_id in request_ids:
            del self._parent_of[request_id]
        if not self.failure:
            self.core.abort(request_ids)

    def _deliver(self, update: RankUpdate) -> None:
        with suppress(RuntimeError):  # at shutdown the loop closes first
            self._loop.call_soon_threadsafe(self._receive, update)

    def _receive(self, update: RankUpdate) -> None:
        self.stats = update.stats
        for output in update.outputs:
            self.num_output_tokens += len(output.token_ids)
            generation = self._parent_of.get(output.request_id)
            if generation and generation.receive(output):
                self._parent_of.pop(output.request_id, None)
        if update.failure:
            self.fail(update.failure)


class Engine:
    """Construction blocks until every rank has its model. All else belongs to `loop`."""

    def __init__(self, config: EngineConfig, loop: asyncio.AbstractEventLoop) -> None:
        self.config = config
        self._turns = itertools.count()
        with ExitStack() as resources:
            start = _rank_starter(config, resources)
            with ThreadPoolExecutor(config.dp_size) as threads:
                starts = [
                    threads.submit(RankClient, partial(start, dp_rank), loop)
                    for dp_rank in range(config.dp_size)
                ]
            for started in starts:
                if not started.exception():
                    resources.enter_context(closing(started.result().core))
            self.ranks = [started.result() for started in starts]
            self._resources = resources.pop_all()

    def least_loaded(self) -> RankClient:
        """Ties go round in turn, and dead ranks come last."""
        first = next(self._turns) % len(self.ranks)
        in_turn = self.ranks[first:] + self.ranks[:first]
        return min(in_turn, key=lambda rank: (rank.failure is not None, rank.num_in_flight))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._resources.close()


def _rank_starter(config: EngineConfig, resources: ExitStack) -> Callable[[int, Deliver], Rank]:
    if config.executor == "ray":
        try:
            from kvevents.engine.executor.ray_rank import RayRank, ray_cluster
        except ImportError as error:
            raise KVEventsError(f"{error}: pip install 'kvevents[ray]'") from error
        resources.enter_context(ray_cluster(config))
        return partial(RayRank, config)
    executor = InProcessExecutor if config.executor == "inprocess" else MultiprocessExecutor
    return lambda dp_rank, deliver: EngineCore(config, dp_rank, executor, deliver)
