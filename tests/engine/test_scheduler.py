import json
import math
import random

import numpy as np
import pytest

from kvevents.engine.request import Request, RequestError
from kvevents.engine.runner.simulated import Reciter, StepTimes
from kvevents.engine.scheduler import Scheduler, SchedulerConfig
from kvevents.engine.step import ConnectorOutput, RemotePrefill, StepOutput
from kvevents.engine.virtual import VirtualRank
from kvevents.events import AllBlocksCleared, BlockRemoved, BlockStored
from tests.support import SHARED, needs_shared


def make(num_blocks=9, block_size=4, **options):
    return Scheduler(SchedulerConfig(num_blocks=num_blocks, block_size=block_size, **options))


def step(scheduler, connector=None):
    plan = scheduler.schedule()
    return scheduler.update(plan, StepOutput(Reciter().generate(plan).token_ids, connector))


def serve(scheduler, *requests):
    for request in requests:
        scheduler.add(request)
    while scheduler.has_requests:
        step(scheduler)
    return [request.num_cached_tokens for request in requests]


def random_request(rng, name):
    prompt = [rng.randrange(3)] * rng.randint(0, 12) + rng.choices(range(2), k=rng.randint(1, 9))
    return Request(str(name), prompt, rng.randint(1, 11), cache_salt=rng.choice([None, "a"]))


@needs_shared
@pytest.mark.parametrize(("name", "num_blocks"), [("eviction", 64), ("chat", 64), ("salt", 64)])
def test_cached_tokens_equal_vllms(name, num_blocks):
    scheduler = make(num_blocks, 32)
    path = SHARED / "captures" / f"vllm-0.32-{name}.requests.jsonl"
    for line in map(json.loads, path.read_text().splitlines()):
        if line["prompt_token_ids"] is None:
            assert scheduler.reset_cache()
            continue
        [reply] = line["output_token_ids"]
        salt = line["body"].get("cache_salt")
        request = Request("r", line["prompt_token_ids"], len(reply), cache_salt=salt)
        scheduler.add(request)
        while scheduler.has_requests:
            plan = scheduler.schedule()
            scheduler.update(plan, Reciter(reply).generate(plan))
        assert request.num_cached_tokens == line["cached_tokens"]


def test_the_last_token_is_always_computed_and_its_second_copy_is_silent():
    scheduler = make()
    assert serve(scheduler, Request("a", range(8), 1)) == [0]
    [stored] = scheduler.take_events()
    assert (stored.token_ids, stored.parent_block_hash) == (list(range(8)), None)
    assert serve(scheduler, Request("b", range(8), 1)) == [4]
    assert scheduler.take_events() == []


def test_chains_are_evicted_from_the_tail_one_block_an_event():
    scheduler = make(num_blocks=5)
    serve(scheduler, Request("a", range(13), 1))
    [stored] = scheduler.take_events()
    serve(scheduler, Request("b", range(100, 109), 1))
    removed = [event.block_hashes for event in scheduler.take_events()[:-1]]
    assert removed == [[stored.block_hashes[2]], [stored.block_hashes[1]]]
    assert scheduler.cached_tokens(range(13)) == 4


def test_a_salt_parts_caches_and_shows_on_the_first_block_only():
    scheduler = make(max_num_batched_tokens=8)
    serve(scheduler, Request("a", range(13), 1, cache_salt="s"))
    assert [event.extra_keys for event in scheduler.take_events()] == [[("s",), None], [None]]
    assert scheduler.cached_tokens(range(13), "s") == 12
    assert scheduler.cached_tokens(range(13)) == 0


def test_requests_of_one_step_share_their_prefix():
    assert serve(make(), Request("a", range(10), 2), Request("b", range(10), 2)) == [0, 8]


def test_reset_is_refused_while_blocks_are_in_use():
    scheduler = make()
    scheduler.add(Request("a", range(9), 5))
    step(scheduler)
    assert not scheduler.reset_cache()
    scheduler.abort("a")
    assert scheduler.reset_cache()
    assert scheduler.take_events()[-1] == AllBlocksCleared()
    assert scheduler.cached_tokens(range(9)) == 0


def test_what_can_never_fit_is_refused_and_what_just_fits_is_served():
    with pytest.raises(RequestError, match="do not fit"):
        make().add(Request("a", range(30), 4))
    assert serve(make(), Request("a", range(30), 3)) == [0]


@pytest.mark.parametrize("num_stages", [1, 3])
@pytest.mark.parametrize("seed", range(5))
def test_events_mirror_the_cache_and_no_block_leaks(seed, num_stages):
    rng = random.Random(seed)
    scheduler = make(12, max_num_batched_tokens=10, num_stages=num_stages)
    parent_of, requests, aborted, under_way = {}, [], set(), []
    for turn in range(2000):
        if turn < 1200 and rng.random() < 0.2:
            requests.append(random_request(rng, turn))
            scheduler.add(requests[-1])
        if requests and rng.random() < 0.03:
            aborted.add(victim := rng.choice(requests[-4:]).id)
            scheduler.abort(victim)
        if rng.random() < 0.02:
            scheduler.reset_cache()
        under_way.append(scheduler.schedule())
        if len(under_way) == num_stages:
            plan = under_way.pop(0)
            scheduler.update(plan, Reciter().generate(plan))
        for event in scheduler.take_events():
            if isinstance(event, BlockStored):
                assert event.parent_block_hash in {None, *parent_of}
                assert parent_of.keys().isdisjoint(event.block_hashes)
                parents = [event.parent_block_hash, *event.block_hashes]
                parent_of.update(zip(event.block_hashes, parents, strict=False))
            elif isinstance(event, BlockRemoved):
                del parent_of[event.block_hashes[0]]
                assert event.block_hashes[0] not in parent_of.values()
            else:
                parent_of.clear()
        assert len(parent_of) == scheduler.pool.num_cached
    assert scheduler.stats().num_preemptions > 0
    assert not scheduler.has_requests
    assert scheduler.pool.num_referenced == 0
    for request in requests:
        length = len(request.output) if request.id in aborted else request.max_tokens
        assert request.output == list(range(100, 100 + length))


def test_a_stray_connector_output_is_ignored():
    scheduler = make()
    scheduler.add(Request("a", range(5), 1))
    stray = ConnectorOutput(frozenset("x"), frozenset("ay"), frozenset("y"))
    assert [output.finish_reason for output in step(scheduler, stray)] == ["length"]


@pytest.mark.parametrize("has_failed", [False, True])
def test_siblings_share_one_pull_whose_blocks_outlast_an_abort(has_failed):
    scheduler = make()
    source = RemotePrefill("h", [])
    requests = [Request(name, range(10), 1, remote_prefill=source) for name in "ab"]
    for request in requests:
        scheduler.add(request)
    [pull] = scheduler.schedule().connector.pulls
    scheduler.abort("a")
    assert scheduler.pool.num_referenced == len(pull.block_ids) == 2
    assert scheduler.schedule().connector is None
    failed = frozenset("h" if has_failed else "")
    step(scheduler, ConnectorOutput(finished_recving=frozenset("h"), failed_recving=failed))
    assert len(scheduler.take_events()) == (0 if has_failed else 1)
    serve(scheduler)
    assert requests[1].num_cached_tokens == (0 if has_failed else 8)
    assert scheduler.pool.num_referenced == 0


@pytest.mark.parametrize("seed", range(4))
def test_a_virtual_rank_that_skips_steps_equals_one_that_takes_each(seed, monkeypatch):
    def play():
        rng = random.Random(seed)
        config = SchedulerConfig(num_blocks=14, block_size=32, max_num_batched_tokens=64)
        rank = VirtualRank(config, StepTimes(decode_kv_token_s=1e-5))
        times, happenings, num_calls = [], [], 0
        arrivals = np.cumsum([rng.expovariate(4) for _ in range(60)])
        for name, now_s in enumerate([*arrivals, math.inf]):
            while rank.due_s < now_s:
                due_s, num_calls = rank.due_s, num_calls + 1
                outputs, events = rank.advance()
                ended = [output.request_id for output in outputs if output.finish_reason]
                if ended or events:
                    times.append(due_s)
                    happenings.append((ended, [event.block_hashes for event in events]))
            if now_s < math.inf:
                prompt = [rng.randrange(5)] * rng.randint(1, 150)
                rank.add(Request(str(name), prompt, rng.randint(1, 150)), now_s)
        return times, happenings, num_calls

    times, happenings, num_calls = play()
    monkeypatch.setattr(Scheduler, "_max_repeats", lambda self: 1)
    slow_times, slow_happenings, num_steps = play()
    assert happenings == slow_happenings
    assert times == pytest.approx(slow_times)
    assert num_calls < num_steps / 2
