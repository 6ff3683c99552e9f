import asyncio

import pytest

from kvevents import BlockStored, KVEventBatch, ZmqEventPublisher
from tests.support import wait_until

ray = pytest.importorskip("ray")
serve = pytest.importorskip("ray.serve")


@pytest.fixture
def cluster():
    from kvevents.engine.executor.ray_cluster import private_to_this_machine

    with private_to_this_machine():
        ray.init("local", num_cpus=1, include_dashboard=False, log_to_driver=False)
        try:
            serve.start(proxy_location="Disabled")
            yield
        finally:
            ray.shutdown()


def deploy():
    from ray.serve.config import RequestRouterConfig

    routing = RequestRouterConfig(
        request_router_class="kvevents.router.adapters.ray_serve.CacheAwareRouter",
        request_routing_stats_period_s=0.2,
    )

    @serve.deployment(
        num_replicas=2,
        max_ongoing_requests=2,
        request_router_config=routing,
        ray_actor_options={"num_cpus": 0},
    )
    class Engine:
        def __init__(self):
            self.publisher = ZmqEventPublisher(
                0, "tcp://127.0.0.1:0", "tcp://127.0.0.1:0", bind=True
            )
            self.name = serve.get_replica_context().replica_id.unique_id

        def record_routing_stats(self):
            sockets = {"endpoint": self.publisher.endpoint}
            return {
                "kv_event_metadata": sockets | {"replay_endpoint": self.publisher.replay_endpoint}
            }

        async def __call__(self, body):
            prompt = body["prompt"][:-1]
            stored = BlockStored([prompt[0]], None, prompt, len(prompt), None, "GPU", None)
            self.publisher.publish(KVEventBatch(0.0, [stored]))
            await asyncio.sleep(body.get("seconds", 0))
            return self.name

    return serve.run(Engine.bind(), route_prefix=None)


def test_requests_return_to_the_replica_that_cached_them(cluster):
    handle = deploy()
    prompts = [[number] * 513 for number in range(10)]
    handle.remote({"prompt": [99] * 513}).result()
    router = handle._router._asyncio_router.request_router.bookings.router
    wait_until(lambda: [rank.state for rank in router.status()] == ["live"] * 2)

    first = [handle.remote({"prompt": prompt}).result() for prompt in prompts]
    assert len(set(first)) == 2
    for prompt, name in zip(prompts, first, strict=True):
        wait_until(lambda prompt=prompt, name=name: router.match(prompt) == {(name, 0): 512})
    order = [0, 2, 4, 6, 1, 3, 9, 8, 7, 5]
    assert [handle.remote({"prompt": prompts[i]}).result() for i in order] == [
        first[i] for i in order
    ]

    # More than both replicas may hold, so that Serve overrules the choice, and asks again.
    crowd = [handle.remote({"prompt": prompts[0], "seconds": 0.1}) for _ in range(12)]
    crowd.pop().cancel()
    assert {response.result() for response in crowd} == set(first)
    wait_until(lambda: not any(rank.in_flight for rank in router.status()))
