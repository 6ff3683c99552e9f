"""All the ranks of an engine, as an event loop sees them."""

import asyncio
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

from kvevents.engine.config import EngineConfig
from kvevents.engine.core import EngineCore, Rank, RankUpdate
from kvevents.engine.executor.inprocess import InProcessExecutor
from kvevents.engine.executor.multiprocess import MultiprocessExecutor
from kvevents.engine.fanout import EngineDeadError, Generation
from kvevents.engine.outputs import Detokenizer
from kvevents.engine.request import Request
from kvevents.engine.scheduler import SchedulerStats
from kvevents.errors import KVEventsError


class RankClient:
    """Hands a rank's outputs to the generations that wait for them."""

    def __init__(self, core: Rank) -> None:
        self.core = core
        self.stats = SchedulerStats()
        self.num_output_tokens = 0
        self.failure: str | None = None
        self._parent_of: dict[str, Generation] = {}
        self._loop = asyncio.get_running_loop()
        self._failed: asyncio.Future[bool] = self._loop.create_future()
        core.start(self._deliver)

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
    """Sets loaded ranks going, for the running loop."""

    def __init__(self, config: EngineConfig, cores: list[Rank]) -> None:
        self.config = config
        self.ranks = [RankClient(core) for core in cores]
        self._turns = itertools.count()

    def least_loaded(self) -> RankClient:
        """Ties go round in turn, and dead ranks come last."""
        first = next(self._turns) % len(self.ranks)
        in_turn = self.ranks[first:] + self.ranks[:first]
        return min(in_turn, key=lambda rank: (rank.failure is not None, rank.num_in_flight))


@contextmanager
def load_ranks(config: EngineConfig) -> Iterator[list[Rank]]:
    """Blocks until every rank has its model. Leaving closes them."""
    with ExitStack() as resources:
        load = _rank_loader(config, resources)
        with ThreadPoolExecutor(config.dp_size) as threads:
            loads = [threads.submit(load, dp_rank) for dp_rank in range(config.dp_size)]
        for loaded in loads:
            if not loaded.exception():
                resources.enter_context(closing(loaded.result()))
        yield [loaded.result() for loaded in loads]


def _rank_loader(config: EngineConfig, resources: ExitStack) -> Callable[[int], Rank]:
    if config.executor == "ray":
        try:
            from kvevents.engine.executor.ray_cluster import ray_cluster
            from kvevents.engine.executor.ray_rank import RayRank
        except ImportError as error:
            raise KVEventsError(f"{error}: pip install 'kvevents[ray]'") from error
        resources.enter_context(ray_cluster(num_cpus=config.dp_size * config.num_workers))
        return partial(RayRank, config)
    executor = InProcessExecutor if config.executor == "inprocess" else MultiprocessExecutor
    return partial(EngineCore, config, start_executor=executor)
