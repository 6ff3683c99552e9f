"""A worker's device, and its links to the other workers of its rank.

The process groups are objects of our own, never torch's global one, so workers may share a process.
"""

import os
import socket
from datetime import timedelta
from typing import Any

import numba
import torch

from kvevents.engine.checkpoint import ModelError
from kvevents.engine.config import EngineConfig
from kvevents.engine.executor.base import STEP_TIMEOUT_S

dist: Any = torch.distributed  # which names it has depends on the build
_TIMEOUT = timedelta(seconds=STEP_TIMEOUT_S)


def pick_device(config: EngineConfig, number: int) -> torch.device:
    """`number` counts through the workers of all ranks. On a CPU, this claims a share of cores."""
    num_workers = config.dp_size * config.num_workers
    if config.device == "cpu":
        if num_workers > 1 and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(numba.config.NUMBA_DEFAULT_NUM_THREADS // num_workers, 1))
        return torch.device("cpu")
    if config.executor == "ray":  # which shows each worker its own GPU only
        number, num_workers = 0, 1
    if (count := torch.cuda.device_count()) < num_workers:
        raise ModelError(f"--device cuda needs {num_workers} GPU(s) here, but torch sees {count}")
    torch.cuda.set_device(number)
    return torch.device("cuda", number)


class Peers:
    """Waits for all the workers. The one that listens at the meeting point hosts the meeting."""

    def __init__(
        self,
        config: EngineConfig,
        rank: int,
        device: torch.device,
        meeting_point: tuple[str, int],
        listener: socket.socket,
    ) -> None:
        self.tp_size, self.num_stages = config.tp_size, config.pp_size
        self.stage, self.tp_rank = divmod(rank, config.tp_size)
        if config.num_workers == 1:
            return
        address = listener.getsockname()[:2]
        is_host = address == meeting_point
        # Left to itself, the store would listen on every interface.
        self._store = dist.TCPStore(
            *meeting_point,
            is_master=is_host,
            timeout=_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=os.dup(listener.fileno()) if is_host else None,
        )

        def join(name: str, place: int, size: int) -> Any:
            store = dist.PrefixStore(name, self._store)
            if device.type == "cuda":
                return dist.ProcessGroupNCCL(store, place, size)
            gloo = dist.ProcessGroupGloo
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname=address[0])]
            options._timeout = _TIMEOUT
            return gloo(store, place, size, options)

        if device.type == "cuda" and address[0] == "127.0.0.1":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        self._layer_group = join(f"stage-{self.stage}", self.tp_rank, self.tp_size)
        self._pipeline = join(f"pipeline-{self.tp_rank}", self.stage, self.num_stages)

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.num_stages - 1

    def sum_shares(self, share: torch.Tensor) -> torch.Tensor:
        if self.tp_size > 1:
            self._layer_group.allreduce([share]).wait()
        return share

    def pass_on(self, hidden: torch.Tensor) -> None:
        self._pipeline.send([hidden], self.stage + 1, 0).wait()

    def take_over(self, hidden: torch.Tensor) -> torch.Tensor:
        self._pipeline.recv([hidden], self.stage - 1, 0).wait()
        return hidden

    def close(self) -> None:
        """Dropping the groups cuts their links, which wakes every worker waiting for this one."""
        self._layer_group = self._pipeline = self._store = None
