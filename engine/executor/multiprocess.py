"""Workers as child processes, each behind a private socket pair that has no address."""

import os
import socket
import subprocess
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from kvevents.engine.config import EngineConfig
from kvevents.engine.executor.base import Executor, Results, WorkerError, worker_failure
from kvevents.engine.worker import Worker
from kvevents.errors import KVEventsError


class MultiprocessExecutor(Executor):
    def __init__(self, config: EngineConfig, dp_rank: int = 0) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []
        self._pipes: list[Connection] = []
        for rank in range(config.num_workers):
            ours, theirs = socket.socketpair()
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            with theirs:
                # In a group of its own, so that Ctrl-C reaches only the server, which stops it.
                process = subprocess.Popen(command, pass_fds=[theirs.fileno()], process_group=0)
            self.processes.append(process)
            self._pipes.append(Connection(ours.detach()))
            self._pipes[rank].send((config, dp_rank, rank))
        super().__init__(config.num_workers)

    def _call(self, method: str, *args: object) -> Results:
        for pipe in self._pipes:
            with suppress(OSError):  # reading its answer tells of a dead worker
                pipe.send((method, args))
        return self._read_answers

    def _read_answers(self, timeout_s: float | None) -> list[Any]:
        answers: dict[Connection, Any] = {}
        while pending := [pipe for pipe in self._pipes if pipe not in answers]:
            if not (ready := wait(pending, timeout_s)):
                raise WorkerError(f"a worker gave no answer in {timeout_s} s")
            pipe = next(pipe for pipe in pending if pipe in ready)
            try:
                answers[pipe] = pipe.recv()
            except (EOFError, OSError):
                raise WorkerError(f"worker {self._pipes.index(pipe)} died") from None
            if isinstance(answers[pipe], KVEventsError):
                raise answers[pipe]
        return [answers[pipe] for pipe in self._pipes]

    def _stop_workers(self) -> None:
        for process in self.processes:
            process.kill()  # a worker has nothing to save
        for process in self.processes:
            process.wait()

    def shutdown(self) -> None:
        super().shutdown()
        for pipe in self._pipes:
            pipe.close()


def _serve(pipe: Connection) -> None:
    """Answer calls until one fails or the parent is gone."""
    config, dp_rank, rank = pipe.recv()
    worker = Worker(config, dp_rank, rank)
    while True:
        method, args = pipe.recv()
        try:
            answer = getattr(worker, method)(*args)
        except Exception as error:
            if not isinstance(error, KVEventsError):
                traceback.print_exc()
            pipe.send(worker_failure(rank, error))
            return
        pipe.send(answer)


if __name__ == "__main__":
    with suppress(EOFError, OSError):
        _serve(Connection(int(sys.argv[1])))
    os._exit(0)  # without waiting for threads that are in the middle of a transfer
