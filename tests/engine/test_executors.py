"""One suite for the three executors, and then whole engines on those that use processes."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
import ray

from kvevents import Received, Subscriber
from kvevents.engine.config import EngineConfig, Simulation
from kvevents.engine.executor.base import WorkerError
from kvevents.engine.executor.inprocess import InProcessExecutor
from kvevents.engine.executor.multiprocess import MultiprocessExecutor
from kvevents.engine.executor.ray_cluster import on_this_node, ray_cluster, reserve
from kvevents.engine.executor.ray_executor import RayExecutor, order_by_node
from kvevents.engine.scheduler import SchedulerConfig
from kvevents.engine.step import (
    Chunk,
    ConnectorMetadata,
    ConnectorOutput,
    Offer,
    Pull,
    RemotePrefill,
    Sampling,
    StepPlan,
)
from kvevents.errors import KVEventsError
from tests.engine.models import NUM_GOLDEN_TOKENS, tiny_prompts
from tests.engines import EngineProcess
from tests.support import free_endpoint, wait_until

ANY_PORT = "tcp://127.0.0.1:0"
CONFIG = EngineConfig(
    model=Simulation(list(range(50)), speedup=100),
    scheduler=SchedulerConfig(num_blocks=8),
    pp_size=3,
    kv_transfer=ANY_PORT,
)


@pytest.fixture(scope="module")
def ray_env():
    """The environment in which an engine joins this module's cluster."""
    with ray_cluster(num_cpus=8):
        yield os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}


@contextmanager
def start_executor(kind):
    if kind != "ray":
        with (InProcessExecutor if kind == "inprocess" else MultiprocessExecutor)(
            CONFIG
        ) as executor:
            yield executor
        return
    with reserve(CONFIG) as group, RayExecutor(CONFIG, 0, group, "127.0.0.1") as executor:
        yield executor


def decode_step(num_generated):
    return StepPlan([Chunk("r", 0, [0], [1], Sampling(), num_generated)])


def descendants(pid):
    found = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            found += map(int, path.read_text().split())
    return found + [grandchild for child in found for grandchild in descendants(child)]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


needs_proc = pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="needs /proc")


@pytest.mark.parametrize("kind", ["inprocess", "multiprocess", "ray"])
class TestEveryExecutor:
    @pytest.fixture(scope="class")
    @staticmethod
    def executors(ray_env):
        with ExitStack() as stack:
            kinds = "inprocess", "multiprocess", "ray"
            yield {kind: stack.enter_context(start_executor(kind)) for kind in kinds}

    def test_blocking_and_future_steps_keep_their_order(self, kind, executors):
        executor = executors[kind]
        futures = [executor.submit(decode_step(n)) for n in range(5)]
        last = executor.execute(decode_step(5))
        assert all(future.done() for future in futures)
        outputs = [future.result() for future in futures] + [last]
        assert [output.token_ids for output in outputs] == [{"r": [n]} for n in range(6)]
        assert all(output.connector is None for output in outputs)

    @pytest.mark.parametrize("is_blocking", [True, False])
    def test_a_transfer_is_reported_once_for_all_stages(self, kind, is_blocking, executors):
        executor = executors[kind]
        run = executor.execute if is_blocking else lambda plan: executor.submit(plan).result()
        assert run(StepPlan([], 1, ConnectorMetadata([Offer("h", [1], b"")]))).connector is None
        pull = Pull(RemotePrefill("h", executor.shards), 0, [2], b"")
        reports = [run(StepPlan([], 1, ConnectorMetadata(pulls=[pull]))).connector]

        def reported(field):
            return [handle for report in reports if report for handle in getattr(report, field)]

        while not (reported("finished_sending") and reported("finished_recving")):
            reports.append(run(StepPlan([])).connector)
        reports += [run(decode_step(0)).connector for _ in range(3)]
        assert [reported(field) for field in ConnectorOutput.__struct_fields__] == [
            ["h"],
            ["h"],
            [],
        ]

    def test_a_worker_that_raises_fails_the_step(self, kind, executors):
        with pytest.raises(WorkerError, match="TypeError"):
            executors[kind].submit(decode_step("many")).result()


def test_a_dead_ray_worker_fails_the_step(ray_env):
    with start_executor("ray") as executor:
        ray.kill(executor.actors[1])
        with pytest.raises(WorkerError, match="ActorDied"):
            wait_until(lambda: not executor.execute(decode_step(0)))


def test_ray_workers_are_ordered_by_node():
    nodes = ["b", "a", "c", "b", "a"]
    assert [nodes[index] for index in order_by_node(nodes, first="b")] == list("bbaac")


def test_a_rank_on_another_node_listens_on_its_real_address(monkeypatch):
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "192.0.2.2")
    assert on_this_node("tcp://*:5557", "--events", "192.0.2.1") == "tcp://192.0.2.2:5557"
    assert on_this_node(ANY_PORT, "--events", "192.0.2.2") == ANY_PORT
    with pytest.raises(KVEventsError, match=r"pass --events 'tcp://\*:0'"):
        on_this_node(ANY_PORT, "--events", "192.0.2.1")


def generate(engine, prompt, rank=None, **fields):
    answer = engine.complete(prompt, rank, max_tokens=NUM_GOLDEN_TOKENS, **fields)
    hit = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
    return answer["choices"][0]["token_ids"], hit


def hand_over(engine, prompt):
    params = engine.complete(prompt, kv_transfer_params={"do_remote_decode": True})
    return params["kv_transfer_params"]


@needs_proc
def test_two_ranks_of_two_workers_publish_once_each_and_a_dead_worker_is_told(tiny, golden):
    events, prompts = free_endpoint(2), tiny_prompts()
    with (
        EngineProcess(model=tiny["llama"], dp_size=2, tp_size=2, events=events) as engine,
        Subscriber(engine.url) as subscriber,
    ):
        for rank in 0, 1:
            assert generate(engine, prompts[2 + rank], rank) == (golden["llama"][2 + rank], 0)
        engine.call("/reset_prefix_cache", {})
        stored, cleared = {0: [], 1: []}, set()
        for item in subscriber:
            if isinstance(item, Received):
                assert item.batch.data_parallel_rank == item.rank
                for event in item.batch.events:
                    stored[item.rank] += getattr(event, "token_ids", [])
                    cleared |= set() if hasattr(event, "token_ids") else {item.rank}
            if len(cleared) == 2:
                break
        assert stored[0] == (prompts[2] + golden["llama"][2])[:64]
        assert stored[1] == (prompts[3] + golden["llama"][3])[:80]

        workers = descendants(engine.process.pid)
        assert len(workers) == 4
        body = {"prompt": [1], "max_tokens": 1000, "n": 8, "stream": True}
        streams = [engine.open("/v1/completions", body, rank) for rank in (0, 1)]
        for stream in streams:
            stream.readline()
        os.kill(workers[0], signal.SIGKILL)
        wait_until(lambda: engine.open("/health").status == 503)
        [dead] = [
            n for n in (0, 1) if engine.open("/v1/completions", {"prompt": [1]}, n).status == 503
        ]
        last_chunk = streams[dead].read().split(b"data: ")[-2]
        assert json.loads(last_chunk)["error"]["code"] == 503
        streams[1 - dead].close()
        assert generate(engine, prompts[1])[0] == golden["llama"][1]
        engine.process.kill()
        wait_until(lambda: not any(map(is_running, workers)))


@pytest.mark.parametrize("executor", ["multiprocess", "ray"])
def test_prefill_and_decode_with_tp_and_with_pp(executor, tiny, golden, ray_env):
    options = {
        "model": tiny["llama"],
        "executor": executor,
        "kv_transfer": ANY_PORT,
        "env": ray_env,
    }
    engines = EngineProcess(tp_size=2, **options), EngineProcess(pp_size=2, **options)
    prompts = tiny_prompts()
    with engines[0] as split, engines[1] as staged, ThreadPoolExecutor(len(prompts)) as threads:
        for prefill, decode in (split, staged), (staged, split):

            def disaggregate(prompt, prefill=prefill, decode=decode):
                return generate(decode, prompt, kv_transfer_params=hand_over(prefill, prompt))

            outputs, hits = zip(*threads.map(disaggregate, prompts), strict=True)
            assert list(outputs) == golden["llama"]
            assert list(hits) == [(len(prompt) - 1) // 16 * 16 for prompt in prompts]
            for engine in engines:
                wait_until(lambda e=engine: e.call("/reset_prefix_cache", {})["success"])

        # Clients hang up before, during and after the transfer.
        for lines, prompt in enumerate(prompts):
            body = {"prompt": prompt, "max_tokens": 700, "n": 3, "stream": True}
            body["kv_transfer_params"] = hand_over(split, prompt)
            with staged.open("/v1/completions", body) as stream:
                for _ in range(lines // 2):
                    stream.readline()
        for engine in engines:
            wait_until(lambda e=engine: e.metric("kv_cache_usage_perc") == 0)
        assert staged.metric("generation_tokens_total") < 3 * 700
        assert [engine.stop() for engine in engines] == [0, 0]
    if executor == "ray":
        wait_until(lambda: ray.available_resources().get("CPU") == 8)
