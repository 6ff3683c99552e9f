"""Workers as threads of this process."""

from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

from kvevents.engine.config import EngineConfig
from kvevents.engine.executor.base import Executor, Results, WorkerError, worker_failure
from kvevents.engine.worker import Worker


class InProcessExecutor(Executor):
    def __init__(self, config: EngineConfig, dp_rank: int = 0) -> None:
        self._workers = {
            Worker(config, dp_rank, rank): ThreadPoolExecutor(1, f"worker-{rank}")
            for rank in range(config.num_workers)
        }
        super().__init__(config.num_workers)

    def _call(self, method: str, *args: object) -> Results:
        calls = [
            thread.submit(getattr(worker, method), *args)
            for worker, thread in self._workers.items()
        ]

        def results(timeout_s: float | None) -> list[Any]:
            done, pending = wait(calls, timeout_s, FIRST_EXCEPTION)
            for call in done:
                if error := call.exception():
                    raise worker_failure(calls.index(call), error)
            if pending:
                raise WorkerError(f"a worker gave no answer in {timeout_s} s")
            return [call.result() for call in calls]

        return results

    def _stop_workers(self) -> None:
        workers, self._workers = self._workers, {}
        for worker, thread in workers.items():
            thread.submit(worker.close)
        for thread in workers.values():
            thread.shutdown()
