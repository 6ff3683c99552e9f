import asyncio

import pytest

from kvevents import BlockStored, KVEventBatch, ZmqEventPublisher
from tests.support import wait_until

ray = pytest.importorskip("ray")
serve = pytest.importorskip("ray.serve")


@pytest.fixture(scope="module")
def cluster():
    from kvevents.engine.executor.ray_cluster import private_to_this_machine

    with private_to_this_machine():
        ray.init("local", num_cpus=1, include_dashboard=False, log_to_driver=False)
        try:
            serve.start(proxy_location="Disabled")
            yield
        finally:
            serve.shutdown()  # Its threads would end the process if they found Ray gone.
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
            while "gate" in body and not body["gate"].exists():
                await asyncio.sleep(0.01)
            return self.name

    return serve.run(Engine.bind(), route_prefix=None)


@pytest.fixture(scope="module")
def handle(cluster):
    handle = deploy()
    handle.remote({"prompt": [99] * 513}).result()
    return handle


@pytest.fixture
def router(handle):
    """It must end every test with no booking."""
    router = handle._router._asyncio_router.request_router.bookings.router
    wait_until(lambda: [rank.state for rank in router.status()] == ["live"] * 2)
    yield router
    wait_until(lambda: in_flight(router) == [0, 0])


def in_flight(router):
    return [rank.in_flight for rank in router.status()]


def cache(handle, router, numbers):
    """Serve a prompt for each number. Returns the prompts, and the replicas that hold them."""
    prompts = [[number] * 513 for number in numbers]
    names = [handle.remote({"prompt": prompt}).result() for prompt in prompts]
    assert len(set(names)) == 2
    for prompt, name in zip(prompts, names, strict=True):
        wait_until(lambda prompt=prompt, name=name: router.match(prompt) == {(name, 0): 512})
    wait_until(lambda: in_flight(router) == [0, 0])
    return prompts, names


def test_requests_return_to_the_replica_that_cached_them(handle, router):
    prompts, names = cache(handle, router, range(10))
    for i in [0, 2, 4, 6, 1, 3, 9, 8, 7, 5]:
        assert handle.remote({"prompt": prompts[i]}).result() == names[i]


def test_a_full_replica_is_passed_over_and_the_booking_follows(handle, router, tmp_path):
    gate = tmp_path / "gate"
    crowd = [handle.remote({"prompt": [10] * 513, "gate": gate}) for _ in range(4)]
    wait_until(lambda: in_flight(router) == [2, 2])
    crowd += [handle.remote({"prompt": [10] * 513}) for _ in range(8)]
    gate.touch()
    assert len({response.result() for response in crowd}) == 2


def test_calls_for_one_parent_request_are_each_placed_and_booked(handle, router, tmp_path):
    prompts, names = cache(handle, router, range(20, 30))
    held, gate = dict(zip(names, prompts, strict=True)), tmp_path / "gate"
    ray.serve.context._set_request_context(_internal_request_id="parent")
    try:
        calls = [handle.remote({"prompt": prompt, "gate": gate}) for prompt in held.values()]
    finally:
        ray.serve.context._unset_request_context()
    wait_until(lambda: in_flight(router) == [1, 1])
    gate.touch()
    assert [call.result(timeout_s=20) for call in calls] == list(held)


def test_a_call_cancelled_at_any_moment_leaves_no_booking(handle, router):
    from ray.serve._private.default_impl import get_request_metadata

    inner = handle._router._asyncio_router

    async def cancel_after(num_turns):
        """Cancel a call after so many turns of the loop that Serve routes on."""
        metadata = get_request_metadata(handle.init_options, handle.handle_options)
        call = asyncio.create_task(inner.assign_request(metadata, {"prompt": [30] * 513}))
        for _ in range(num_turns):
            await asyncio.sleep(0)
        call.cancel()
        await asyncio.wait([call])

    for num_turns in range(12):
        handle.remote({"prompt": [30] * 513}).result()  # so that Serve need not probe
        asyncio.run_coroutine_threadsafe(cancel_after(num_turns), inner._event_loop).result()
        wait_until(lambda: in_flight(router) == [0, 0])


async def test_a_replica_chosen_first_and_dispatched_to_later(handle, router):
    prompts, names = await asyncio.to_thread(cache, handle, router, range(40, 50))
    for prompt, name in zip(prompts, names, strict=True):
        async with handle.choose_replica({"prompt": prompt}) as selection:
            assert await handle.dispatch(selection, {"prompt": prompt}) == name
