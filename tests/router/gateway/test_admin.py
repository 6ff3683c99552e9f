import asyncio
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvevents.router import Router
from kvevents.router.gateway import names
from kvevents.router.gateway.scrape import Load, parse_loads
from tests.router.gateway.support import completion, placed, predicted, prompt
from tests.support import eventually, free_port


def reporting(cached_tokens, extra_tokens=0):
    return lambda seen: {
        "prompt_tokens": len(seen.json["prompt"]) + extra_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }


async def metrics_of(served):
    """Each metric's samples, summed."""
    sums = {}
    for family in text_string_to_metric_families(
        await (await served.admin("GET", "/metrics")).text()
    ):
        for sample in family.samples:
            sums[sample.name] = sums.get(sample.name, 0) + sample.value
    return sums


async def codes_of(served):
    return [diagnosis["code"] for diagnosis in (await served.status())["diagnoses"]]


async def warm(stage, engine, seeds, *others, **options):
    for seed in seeds:
        engine.store(prompt(seed))
    served = await stage.gateway(engine, *others, **options)
    await served.knows(prompt(seeds[-1]), engine)
    return served


async def test_metrics_account_for_best_predicted_and_delivered_tokens(stage):
    engine = await stage.engine()
    served = await warm(stage, engine, [1])
    await served.post(completion(1))
    engine.usage = reporting(40)
    await served.post(completion(1))
    await served.post(completion(1, stream=True))
    metrics = await metrics_of(served)
    kinds = ["best", "predicted", "checked", "delivered"]
    assert [metrics[f"kvevents_{kind}_cached_tokens_total"] for kind in kinds] == [120, 120, 80, 80]
    assert metrics["kvevents_added_latency_seconds_count"] == 3
    assert metrics["kvevents_stream_state"] == 1
    assert metrics["kvevents_cached_blocks"] == 10


async def test_a_reported_miss_corrects_the_view_after_a_lost_reset(stage):
    engine = await stage.engine()
    served = await warm(stage, engine, [2, 1])
    engine.usage = reporting(0)
    await served.post(completion(1, prompt_logprobs=0))
    assert served.router.match(prompt(1)), "a request that skips the cache proves nothing"
    assert predicted(await served.post(completion(1))) == 40
    assert not any(served.router.match(prompt(1)).values())


async def test_lost_evictions_are_diagnosed_and_logged_once(stage, caplog):
    engine = await stage.engine()
    served = await warm(stage, engine, range(6))
    engine.usage = reporting(0)
    for seed in range(6):
        await served.post(completion(seed))
        await served.status()
    assert await codes_of(served) == ["stale_view"]
    assert "evictions" in (await served.status())["warnings"][0]
    assert caplog.text.count("stale_view") == 1


async def test_a_wrong_token_count_is_diagnosed_and_leaves_the_view_alone(stage):
    engine = await stage.engine()
    served = await warm(stage, engine, [1])
    engine.usage = reporting(0, extra_tokens=5)
    for _ in range(3):
        await served.post(completion(1))
    assert await codes_of(served) == ["wrong_tokens"]
    assert served.router.match(prompt(1)) == {(engine.url, 0): 40}


@pytest.mark.parametrize(("delivered", "code"), [(0, "cold_workload"), (40, "blind_view")])
async def test_unique_prompts_are_told_from_missing_events(stage, delivered, code):
    engine = await stage.engine()
    engine.usage = reporting(delivered)
    served = await stage.gateway(engine)
    for seed in range(20):
        await served.post(completion(seed))
    assert await codes_of(served) == [code]


async def test_a_spill_under_load_is_diagnosed(stage):
    busy, idle = await stage.engines(2)
    busy.foreign_load = 200
    served = await warm(stage, busy, range(20), idle, router=Router(policy="least-loaded"))
    for seed in range(20):
        await served.post(completion(seed))
    assert await codes_of(served) == ["load_spill"]


async def test_load_sent_by_a_replica_counts_until_that_replica_dies(stage):
    shared, spare = await stage.engines(2)
    shared.gate.clear()
    doomed, survivor = await stage.gateway(shared), await stage.gateway(shared, spare)
    streams = [await doomed.open(completion(seed, stream=True)) for seed in range(30)]
    seen = survivor.gateway.fleet.engines[shared.url]
    await eventually(lambda: seen.loads[0].num_requests == 30)
    for seed in range(40, 46):
        assert placed(await survivor.post(completion(seed)))[0] == spare.url
    await doomed.gateway.__aexit__(None, None, None)
    await eventually(lambda: seen.loads[0].num_requests == 0)
    spare.gate.clear()
    streams = [await survivor.open(completion(seed, stream=True)) for seed in range(50, 56)]
    assert {placed(stream)[0] for stream in streams} == {shared.url, spare.url}


async def test_engines_are_added_drained_and_removed(stage):
    old, new = await stage.engines(2)
    served = await stage.gateway(old)
    old.gate.clear()
    stream = await served.open(completion(1, stream=True))
    assert (await served.admin("POST", "/engines", {"url": new.url})).status == 202
    await served.sees(new, "ready")
    await served.admin("POST", "/engines/drain", {"url": old.url})
    assert placed(await served.post(completion(1)))[0] == new.url
    await served.admin("DELETE", "/engines", {"url": old.url})
    old.gate.set()
    assert (await stream.read()).endswith(b"[DONE]\n\n")
    await served.sees(old, None)
    assert {rank["engine"] for rank in (await served.status())["ranks"]} == {new.url}


async def test_bad_admin_requests_are_refused(stage):
    engine = await stage.engine()
    served = await stage.gateway(engine)
    for path, body, status in [
        ("/engines", {"url": "gpu-1:8000"}, 400),
        ("/engines", {"url": engine.url, "role": "boss"}, 400),
        ("/engines", {"url": engine.url, "role": "prefill"}, 409),
        ("/engines/drain", {"url": f"{engine.url}/other"}, 404),
        ("/query", {"token_ids": ["x"]}, 400),
        ("/query", {}, 400),
    ]:
        assert (await served.admin("POST", path, body)).status == status, (path, body)
    from_page = {"Origin": "http://example.test"}
    assert (await served.admin("GET", "/status", headers=from_page)).status == 403
    assert (await served.session.get(f"{served.url}/status")).status == 404


async def test_query_answers_in_dynamos_shape(stage):
    engine = await stage.engine(ranks=2)
    engine.store(prompt(1, 8), rank=1)
    engine.store(prompt(1), rank=0, medium="CPU")
    engine.store(prompt(1, 4), rank=0)
    served = await stage.gateway(engine)
    for rank in (0, 1):
        await served.knows(prompt(1), engine, rank)
    response = await served.admin("POST", "/query", {"model_name": "m", "token_ids": prompt(1)})
    ranks = {"0": 4, "1": 8}
    instance = {"longest_matched": 40, "gpu": 8, "cpu": 40, "disk": 40, "dp": ranks}
    assert await response.json() == {
        "instances": {engine.url: instance},
        "scores": {engine.url: ranks},
        "frequencies": [],
    }


async def test_a_name_with_several_addresses_is_a_set_of_engines_that_changes(stage, monkeypatch):
    port = free_port()
    pods = [await stage.engine(host=f"127.0.0.{last}", port=port) for last in (1, 2, 3)]
    listed = pods[:2]

    async def resolve(host):
        if host != "pods.test" or not listed:
            raise socket.gaierror("no such name")
        return {pod.host for pod in listed}

    monkeypatch.setattr(names, "resolve", resolve)
    served = await stage.gateway(f"http://pods.test:{port}")
    assert set(served.gateway.fleet.engines) == {pods[0].url, pods[1].url}
    listed = pods[1:]
    await served.sees(pods[2], "ready")
    await served.sees(pods[0], None)
    await served.post(completion())
    assert (pods[1].seen + pods[2].seen)[0].headers["Host"] == f"pods.test:{port}"
    await served.admin("DELETE", "/engines", {"url": f"http://pods.test:{port}"})
    assert served.gateway.fleet.engines == {}


async def test_a_dual_stack_name_is_one_engine():
    assert await names.resolve("localhost") == {"127.0.0.1"}


def test_loads_are_read_in_both_dialects():
    vllm = b"""# HELP vllm:num_requests_running Running.
vllm:num_requests_running{engine="1",model_name="m"} 3.0
vllm:num_requests_waiting{engine="1",model_name="m"} 1e+01
vllm:num_requests_waiting_by_reason{engine="1",reason="capacity"} 10.0
vllm:cache_config_info{block_size="8",engine="1",kv_cache_size_tokens="160",num_gpu_blocks="40"} 1
vllm:num_requests_running{engine="0",model_name="m"} 0.0
"""
    sglang = b"""sglang:num_running_reqs{dp_rank="2",tp_rank="0"} 4.0
sglang:num_running_reqs{dp_rank="2",tp_rank="1"} 4.0
sglang:num_queue_reqs{dp_rank="2",tp_rank="0"} 1.0
sglang:max_total_num_tokens{dp_rank="2",tp_rank="0"} 500.0
"""
    assert parse_loads(vllm) == {0: Load(0, None), 1: Load(13, 160)}
    older = b'vllm:cache_config_info{block_size="16",mamba_block_size="4",num_gpu_blocks="5"} 1.0'
    assert parse_loads(older) == {0: Load(0, 80)}
    assert parse_loads(sglang) == {2: Load(5, 500)}
    assert parse_loads(b"<html>") == {}


async def test_events_that_do_not_arrive_are_logged_once(stage, caplog):
    heard, unheard = await stage.engines(2)
    served = await stage.gateway(heard, unheard)
    await asyncio.to_thread(unheard.publishers[0].shutdown)
    await eventually(lambda: served.gateway.fleet.engines[unheard.url].num_unheard_polls > 6)
    [warning] = [line for line in caplog.messages if "do not arrive" in line]
    assert warning.endswith(f"`kvevents doctor {unheard.url}`")
