"""One share of the model. Every worker runs this same code, under every executor."""

import os
import socket
from contextlib import ExitStack

import msgspec

from kvevents.endpoints import bracketed, family_of, is_wildcard, offset_endpoint
from kvevents.engine.checkpoint import ModelError
from kvevents.engine.config import EngineConfig, Simulation
from kvevents.engine.connector.transfer import Connector
from kvevents.engine.runner.base import ModelRunner
from kvevents.engine.runner.simulated import SimulatedRunner
from kvevents.engine.step import Shard, StepOutput, StepPlan

LOOPBACK = "127.0.0.1"


class Worker:
    """Its executor calls `listen`, `load`, and then `execute` for every step.

    Workers are numbered stage by stage, so that those of one tensor-parallel group are neighbours.
    """

    _runner: ModelRunner

    def __init__(self, config: EngineConfig, dp_rank: int, rank: int, host: str = LOOPBACK) -> None:
        self._config = config
        self._rank = rank
        self._number = dp_rank * config.num_workers + rank
        self._host = host
        self._listener: socket.socket | None = None
        self._resources = ExitStack()

    def listen(self) -> tuple[str, int]:
        """Offer an address at which the workers could meet."""
        self._listener = socket.create_server((self._host, 0), family=family_of(self._host))
        return self._host, self._listener.getsockname()[1]

    def load(self, meeting_point: tuple[str, int]) -> Shard:
        """Join the others at the first worker's address, and load this share of the model."""
        assert self._listener
        with self._listener:
            self._runner = runner = self._build_runner(meeting_point, self._listener)
        if self._config.kv_transfer is None:
            return runner.shard
        endpoint = offset_endpoint(self._config.kv_transfer, self._number)
        runner.connector = Connector(runner, endpoint, self._config.kv_lease_s)
        self._resources.callback(runner.connector.close)
        return msgspec.structs.replace(runner.shard, endpoint=runner.connector.endpoint)

    def execute(self, plan: StepPlan) -> StepOutput:
        return self._runner.execute(plan)

    def close(self) -> None:
        self._resources.close()

    def _build_runner(self, meeting_point: tuple[str, int], listener: socket.socket) -> ModelRunner:
        config, model = self._config, self._config.model
        if isinstance(model, Simulation):
            stage, tp_rank = divmod(self._rank, config.tp_size)
            shard = Shard(layers=(stage, stage + 1), heads=(tp_rank, tp_rank + 1))
            return SimulatedRunner(model.reply, model.times, model.speedup, shard)
        # By default OpenMP's idle threads spin for milliseconds, which is ruinous on shared cores.
        os.environ.setdefault("GOMP_SPINCOUNT", "5000")
        try:
            from kvevents.engine.runner.parallel import Peers, pick_device
            from kvevents.engine.runner.torch_runner import TorchRunner
        except ImportError as error:
            raise ModelError(f"{error}: pip install 'kvevents[engine]'") from error
        device = pick_device(config, self._number)
        peers = Peers(config, self._rank, device, meeting_point, listener)
        self._resources.callback(peers.close)
        return TorchRunner(config, model, peers, device)


def at_host(endpoint: str, host: str) -> str:
    """An endpoint bound on every interface, as others reach it through `host`."""
    if not is_wildcard(endpoint):
        return endpoint
    return f"tcp://{bracketed(host)}:{endpoint.rpartition(':')[2]}"
