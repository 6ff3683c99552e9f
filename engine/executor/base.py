"""The one interface to a rank's workers. A subclass says only how a call reaches them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from kvevents.engine.executor.aggregator import OutputAggregator
from kvevents.engine.step import Shard, StepOutput, StepPlan
from kvevents.errors import KVEventsError, first_line

STEP_TIMEOUT_S = 600

# Waits, for at most so many seconds, for every worker's result. Raises at the first failure.
Results = Callable[[float | None], list[Any]]


class WorkerError(KVEventsError, RuntimeError):
    """A worker died, hung or raised. Its executor is of no more use."""


class Executor(ABC):
    """Steps run in the order given, whether they block or not. For one caller at a time."""

    shards: list[Shard]

    def __init__(self, num_workers: int) -> None:
        """Loads the model, so a subclass calls this once its workers exist."""
        self._aggregator = OutputAggregator(num_workers)
        self._collector = ThreadPoolExecutor(1, "collector")
        self._latest: Future[StepOutput] | None = None
        try:
            addresses = self._call("listen")(None)
            self.shards = self._call("load", addresses[0])(None)
        except BaseException:
            self.shutdown()
            raise

    def execute(self, plan: StepPlan) -> StepOutput:
        """Run a step and wait for it. Raises WorkerError."""
        if self._latest:
            self._latest.result()
        return self._collect(self._call("execute", plan))

    def submit(self, plan: StepPlan) -> Future[StepOutput]:
        """Begin a step. The future raises what `execute` would."""
        self._latest = self._collector.submit(self._collect, self._call("execute", plan))
        return self._latest

    def shutdown(self) -> None:
        self._stop_workers()
        self._collector.shutdown(cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()

    def _collect(self, results: Results) -> StepOutput:
        return self._aggregator.merge(results(STEP_TIMEOUT_S))

    @abstractmethod
    def _call(self, method: str, *args: object) -> Results:
        """Begin a call on every worker."""

    @abstractmethod
    def _stop_workers(self) -> None:
        """End them all, whatever state they are in."""


def worker_failure(which: int | str, error: BaseException) -> KVEventsError:
    """What the user can mend keeps its own message."""
    if isinstance(error, KVEventsError):
        return error
    cause = first_line(error)
    return WorkerError(f"worker {which} failed: {type(error).__name__}: {cause}")
