"""A whole rank on Ray. Its scheduler and publisher live on the node of its first worker."""

import dataclasses
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import msgspec
import ray
from ray.util.placement_group import PlacementGroup

from kvevents.engine.config import EngineConfig
from kvevents.engine.core import EngineCore, RankUpdate
from kvevents.engine.executor.ray_cluster import fetch, on_this_node, reserve, start_actor
from kvevents.engine.executor.ray_executor import RayExecutor
from kvevents.engine.request import Request
from kvevents.engine.scheduler import SchedulerStats
from kvevents.engine.step import Shard
from kvevents.errors import KVEventsError
from kvevents.publisher import KVEventsConfig

_CLOSE_TIMEOUT_S = 5


class CoreActor:
    def load(
        self, config: EngineConfig, dp_rank: int, group: PlacementGroup, server_ip: str
    ) -> tuple[KVEventsConfig | None, list[Shard]]:
        if events := config.events:
            events = dataclasses.replace(
                events,
                endpoint=on_this_node(events.endpoint, "--events", server_ip),
                replay_endpoint=on_this_node(events.replay_endpoint, "--replay", server_ip),
            )
        start_executor = partial(RayExecutor, group=group, server_ip=server_ip)
        self._updates: queue.SimpleQueue[RankUpdate] = queue.SimpleQueue()
        self._core = EngineCore(
            msgspec.structs.replace(config, events=events), dp_rank, start_executor
        )
        self._core.start(self._updates.put)
        return self._core.events, self._core.shards

    def call(self, method: str, *args: object) -> object:
        result = getattr(self._core, method)(*args)
        return result.result() if isinstance(result, Future) else result

    def take_updates(self) -> list[RankUpdate]:
        """Waits for at least one."""
        return [self._updates.get() for _ in range(self._updates.qsize() or 1)]


class RayRank:
    """Stands in for the `EngineCore` that an actor holds."""

    def __init__(self, config: EngineConfig, dp_rank: int) -> None:
        with ExitStack() as resources:
            group = resources.enter_context(reserve(config))
            # One thread each for `take_updates`, for commands and for closing.
            self._actor = start_actor(CoreActor, group, 0, num_cpus=0, max_concurrency=3)
            loading = self._actor.load.remote(
                config, dp_rank, group, ray.util.get_node_ip_address()
            )
            [(self.events, self.shards)] = fetch([loading])
            self._resources = resources.pop_all()
        self._commands = ThreadPoolExecutor(1, "commands")  # a threaded actor keeps no order
        self._updates: threading.Thread | None = None

    def start(self, deliver: Callable[[RankUpdate], None]) -> None:
        self._updates = threading.Thread(target=self._relay, args=(deliver,), daemon=True)
        self._updates.start()

    def add(self, requests: list[Request]) -> None:
        self._command("add", requests)

    def abort(self, request_ids: list[str]) -> None:
        self._command("abort", request_ids)

    def reset_cache(self) -> Future[bool]:
        return self._command("reset_cache")

    def close(self) -> None:
        with self._resources, suppress(KVEventsError):  # it may be dead already
            fetch([self._actor.call.remote("close")], _CLOSE_TIMEOUT_S)
        self._commands.shutdown(cancel_futures=True)
        if self._updates is not None:  # A call after we have left the cluster would start another.
            self._updates.join(_CLOSE_TIMEOUT_S)

    def _command(self, method: str, *args: object) -> Future[Any]:
        return self._commands.submit(lambda: fetch([self._actor.call.remote(method, *args)])[0])

    def _relay(self, deliver: Callable[[RankUpdate], None]) -> None:
        try:
            while True:
                for update in fetch([self._actor.take_updates.remote()])[0]:
                    deliver(update)
        except KVEventsError as error:
            deliver(RankUpdate([], SchedulerStats(), str(error)))
