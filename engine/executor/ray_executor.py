"""Workers as Ray actors, which may be on several machines."""

from collections import Counter
from functools import partial

import msgspec
import ray
from ray.util.placement_group import PlacementGroup

from kvevents.engine.config import EngineConfig
from kvevents.engine.executor.base import Executor, Results
from kvevents.engine.executor.ray_cluster import fetch, on_this_node, resource_of, start_actor
from kvevents.engine.worker import LOOPBACK, Worker


class WorkerActor:
    """Learns its rank only once Ray has placed it."""

    def locate(self) -> str:
        return str(ray.util.get_node_ip_address())

    def become(self, config: EngineConfig, dp_rank: int, rank: int, host: str, server: str) -> None:
        kv_transfer = on_this_node(config.kv_transfer, "--kv-transfer", server)
        config = msgspec.structs.replace(config, kv_transfer=kv_transfer)
        self._worker = Worker(config, dp_rank, rank, host)

    def call(self, method: str, *args: object) -> object:
        return getattr(self._worker, method)(*args)


class RayExecutor(Executor):
    """Removing `group` ends the workers too."""

    def __init__(
        self, config: EngineConfig, dp_rank: int, group: PlacementGroup, server_ip: str
    ) -> None:
        needs = {"num_gpus": 1, "num_cpus": 0} if resource_of(config) == "GPU" else {"num_cpus": 1}
        actors = [start_actor(WorkerActor, group, n, **needs) for n in range(config.num_workers)]
        nodes = fetch([actor.locate.remote() for actor in actors])
        order = order_by_node(nodes, first=ray.util.get_node_ip_address())
        self.actors = [actors[index] for index in order]
        hosts = [nodes[index] if len(set(nodes)) > 1 else LOOPBACK for index in order]
        fetch(
            [
                actor.become.remote(config, dp_rank, rank, hosts[rank], server_ip)
                for rank, actor in enumerate(self.actors)
            ]
        )
        super().__init__(config.num_workers)

    def _call(self, method: str, *args: object) -> Results:
        return partial(fetch, [actor.call.remote(method, *args) for actor in self.actors])

    def _stop_workers(self) -> None:
        for actor in self.actors:
            ray.kill(actor)


def order_by_node(nodes: list[str], first: str) -> list[int]:
    """Indices into `nodes`, with each node's together, so that TP's heavy traffic stays on one."""
    sizes = Counter(nodes)
    return sorted(range(len(nodes)), key=lambda i: (-sizes[nodes[i]], nodes[i] != first, nodes[i]))
