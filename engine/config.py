"""Everything that an engine's ranks and workers need to know."""

from typing import Literal

import msgspec

from kvevents.engine.checkpoint import Checkpoint
from kvevents.engine.runner.simulated import StepTimes
from kvevents.engine.scheduler import SchedulerConfig
from kvevents.publisher import KVEventsConfig


class Simulation(msgspec.Struct, frozen=True):
    reply: list[int]
    speedup: float = 1.0
    times: StepTimes = StepTimes()


class EngineConfig(msgspec.Struct, frozen=True, kw_only=True):
    model: Checkpoint | Simulation
    scheduler: SchedulerConfig
    events: KVEventsConfig | None = None
    dtype: str = "float32"
    device: Literal["cpu", "cuda"] = "cpu"
    executor: Literal["inprocess", "multiprocess", "ray"] = "inprocess"
    dp_size: int = 1
    tp_size: int = 1
    pp_size: int = 1
    kv_transfer: str | None = None  # the first worker's endpoint; each adds its number
    kv_lease_s: float = 30.0

    @property
    def num_workers(self) -> int:
        """Of one data-parallel rank."""
        return self.tp_size * self.pp_size
