"""Joining or starting a Ray cluster, and reserving room in it."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, cast
from unittest import mock

import ray
from ray._private import node, ray_constants, services
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from kvevents.endpoints import EndpointError, split_tcp
from kvevents.engine.config import EngineConfig
from kvevents.engine.executor.base import WorkerError, worker_failure
from kvevents.engine.worker import LOOPBACK, at_host

PLACEMENT_TIMEOUT_S = 60


@contextmanager
def ray_cluster(num_cpus: int) -> Iterator[None]:
    """The cluster of this process, of RAY_ADDRESS or of `ray start`; failing those, a new one."""
    if ray.is_initialized():
        yield
        return
    try:
        if address := services.get_ray_address_from_environment(cast(str, None), None):
            # Ray would otherwise dial this machine's outer address in place of loopback.
            is_loopback = address.startswith((f"{LOOPBACK}:", "localhost:"))
            with private_to_this_machine() if is_loopback else nullcontext():
                ray.init(address, logging_level=logging.WARNING)
        else:
            with private_to_this_machine():
                ray.init(
                    "local",
                    num_cpus=num_cpus,
                    include_dashboard=False,
                    logging_level=logging.WARNING,
                )
    except (OSError, ValueError) as error:
        raise WorkerError(f"cannot join Ray: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def private_to_this_machine() -> Iterator[None]:
    """A cluster started in here listens on loopback, and calls nobody.

    Ray has no public switch for either. By default anyone who can reach the machine may run code
    on it, and Ray's API server queries the clouds' metadata services even with reporting off.
    """
    settings = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        mock.patch.dict(os.environ, settings),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(node.Node, "start_api_server"),
    ):
        yield


@contextmanager
def reserve(config: EngineConfig) -> Iterator[PlacementGroup]:
    """Room for one rank's workers, on as few nodes as will do."""
    resource = resource_of(config)
    needed, present = config.dp_size * config.num_workers, ray.cluster_resources().get(resource, 0)
    group = placement_group([{resource: 1}] * config.num_workers, strategy="PACK")
    try:
        if not group.wait(PLACEMENT_TIMEOUT_S):
            raise WorkerError(
                f"the engine needs {needed} free {resource}(s), which the Ray cluster, with "
                f"{present:g} in all, did not give in {PLACEMENT_TIMEOUT_S} s"
            )
        yield group
    finally:
        remove_placement_group(group)


def resource_of(config: EngineConfig) -> str:
    return "GPU" if config.device == "cuda" else "CPU"


def start_actor(kind: type, group: PlacementGroup, bundle: int, **options: Any) -> Any:
    strategy = PlacementGroupSchedulingStrategy(group, bundle)
    actor_class: Any = ray.remote(kind)
    return actor_class.options(scheduling_strategy=strategy, **options).remote()


def fetch(references: list[Any], timeout_s: float | None = None) -> list[Any]:
    """Raises the first failure as one of our errors."""
    try:
        return ray.get(references, timeout=timeout_s)
    except ray.exceptions.RayTaskError as error:
        raise worker_failure("on Ray", error.cause) from None
    except ray.exceptions.RayError as error:
        raise worker_failure("on Ray", error) from None


def on_this_node(endpoint: str | None, option: str, server_ip: str) -> str | None:
    """An endpoint to bind, with this node's address in place of a wildcard."""
    node_ip = ray.util.get_node_ip_address()
    if endpoint is None or node_ip == LOOPBACK:
        return endpoint
    address = split_tcp(endpoint)
    if node_ip != server_ip and (not address or address[0] in (LOOPBACK, "localhost", "[::1]")):
        raise EndpointError(
            f"Ray placed a rank on {node_ip}, where nobody could reach {endpoint}; "
            f"pass {option} 'tcp://*:0' to listen on each node's own address"
        )
    return at_host(endpoint, node_ip)
