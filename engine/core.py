"""One data-parallel rank: a scheduler, its workers and its publisher, stepping on a thread."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Protocol

import msgspec

from kvevents.engine.config import EngineConfig
from kvevents.engine.executor.base import Executor
from kvevents.engine.request import Request, RequestOutput
from kvevents.engine.scheduler import Scheduler, SchedulerStats
from kvevents.engine.step import Shard, StepOutput, StepPlan
from kvevents.errors import KVEventsError
from kvevents.events import KVEventBatch
from kvevents.publisher import EventPublisherFactory, KVEventsConfig

# With nothing to compute, empty steps collect the workers' reports and notice their deaths.
_PAUSE_FOR_CLIENT_S = 0.001
_PAUSE_FOR_LEASE_S = 0.02
_PAUSE_WHEN_IDLE_S = 0.5

logger = logging.getLogger(__name__)


class RankUpdate(msgspec.Struct):
    outputs: list[RequestOutput]
    stats: SchedulerStats
    failure: str | None = None  # the rank is dead, and this update is its last


class Rank(Protocol):
    """A core, here or on another machine. Every call is thread-safe."""

    events: KVEventsConfig | None  # with the real addresses
    shards: list[Shard]

    def start(self, deliver: Callable[[RankUpdate], None]) -> None: ...
    def add(self, requests: list[Request]) -> None: ...
    def abort(self, request_ids: list[str]) -> None: ...
    def reset_cache(self) -> Future[bool]: ...
    def close(self) -> None: ...


class EngineCore:
    """Workers never publish, so TP and PP cannot repeat an event."""

    def __init__(
        self,
        config: EngineConfig,
        dp_rank: int,
        start_executor: Callable[[EngineConfig, int], Executor],
    ) -> None:
        self._scheduler = Scheduler(config.scheduler)
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._under_way: deque[tuple[StepPlan, Future[StepOutput]]] = deque()
        self._stats = SchedulerStats()
        self._is_open = True
        with ExitStack() as resources:
            self._publisher = EventPublisherFactory.create(config.events, dp_rank)
            resources.enter_context(self._publisher)
            self._executor = resources.enter_context(start_executor(config, dp_rank))
            self._resources = resources.pop_all()
        self.events = self._publisher.get_publisher_config()
        self.shards = self._executor.shards
        self._thread = threading.Thread(target=self._run, name=f"rank-{dp_rank}", daemon=True)

    def start(self, deliver: Callable[[RankUpdate], None]) -> None:
        """Begin stepping. `deliver` is called on the core's thread."""
        self._deliver = deliver
        self._thread.start()

    def add(self, requests: list[Request]) -> None:
        """They must fit the cache. They enter together, so that siblings share their prompt."""

        def add_all() -> None:
            for request in requests:
                self._scheduler.add(request)

        self._inbox.put(add_all)

    def abort(self, request_ids: list[str]) -> None:
        def abort_all() -> None:
            for request_id in request_ids:
                self._scheduler.abort(request_id)

        self._inbox.put(abort_all)

    def reset_cache(self) -> Future[bool]:
        """False while blocks are in use. The event is out by the time the future is done."""
        outcome: Future[bool] = Future()

        def reset() -> None:
            if outcome.set_running_or_notify_cancel():
                is_cleared = self._scheduler.reset_cache()
                self._publish()
                outcome.set_result(is_cleared)

        self._inbox.put(reset)
        return outcome

    def close(self) -> None:
        self._is_open = False
        self._inbox.put(lambda: None)
        if self._thread.is_alive():
            self._thread.join(timeout=1)
        if self._thread.is_alive():  # in a long step, or waiting for a worker that hangs
            self._executor.shutdown()
            self._thread.join()
        self._resources.close()

    def _run(self) -> None:
        # A dead rank's sockets close too, which tells routers that its cache is gone.
        with self._resources:
            try:
                pause_s = 0.0
                while self._is_open:
                    self._obey(pause_s)
                    pause_s = 0 if self._step() else self._pause_s()
            except Exception as error:
                if self._is_open:
                    is_expected = isinstance(error, KVEventsError)
                    logger.error("A rank stopped: %s", error, exc_info=not is_expected)
                    self._deliver(RankUpdate([], SchedulerStats(), str(error) or repr(error)))

    def _obey(self, pause_s: float) -> None:
        with suppress(queue.Empty):
            self._inbox.get(timeout=pause_s)()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _step(self) -> bool:
        """Returns whether there may be more to compute at once."""
        plan = self._scheduler.schedule()
        if self._scheduler.config.num_stages == 1:
            self._finish(plan, self._executor.execute(plan))
            return bool(plan.chunks)
        if plan.chunks or plan.connector or not self._under_way:
            self._under_way.append((plan, self._executor.submit(plan)))
        if not plan.chunks or len(self._under_way) == self._scheduler.config.num_stages:
            plan, output = self._under_way.popleft()
            self._finish(plan, output.result())
        return bool(plan.chunks or self._under_way)

    def _finish(self, plan: StepPlan, output: StepOutput) -> None:
        outputs = self._scheduler.update(plan, output)
        self._publish()  # first, so that whoever has an answer can rely on its events
        stats = self._scheduler.stats()
        if outputs or stats != self._stats:
            self._stats = stats
            self._deliver(RankUpdate(outputs, stats))

    def _publish(self) -> None:
        if events := self._scheduler.take_events():
            self._publisher.publish(KVEventBatch(time.time(), events))

    def _pause_s(self) -> float:
        if self._scheduler.has_requests or self._scheduler.transfers.is_urgent:
            return _PAUSE_FOR_CLIENT_S
        return _PAUSE_FOR_LEASE_S if self._scheduler.transfers.is_active else _PAUSE_WHEN_IDLE_S
