"""Stream faults on real sockets, against a publisher that does nothing to help."""

import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from kvevents.codec import MAX_FRAME_BYTES
from kvevents.endpoints import EndpointError
from kvevents.follower import EngineNameError
from kvevents.router import NoRankError, Router
from tests.stock import (
    StockPublisher,
    document,
    payload,
    remove_document,
    removed,
    store_document,
    stored,
)
from tests.support import REPOSITORY, free_endpoint, free_port, wait_until


@pytest.fixture
def router():
    with Router() as router:
        yield router


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(StockPublisher(*args, **options))


def held(router, key=("a", 0), among=range(1, 30)):
    return {number for number in among if router.match([*document(number), 0]).get(key) == 64}


def converges(router, documents, state="live"):
    wait_until(lambda: router.status()[0].state == state and held(router) == set(documents))
    return router.status()[0]


def follow(router, publisher, replay=True, documents=(1, 2)):
    router.add_engine("a", publisher.events, publisher.replay if replay else None)
    publisher.await_subscriber()
    for number in documents:
        publisher.publish(store_document(number))
    converges(router, documents)
    return publisher


@pytest.mark.parametrize("reply_has_topic", [False, True])
def test_a_gap_is_filled_from_replay_and_applied_once(router, start, reply_has_topic):
    publisher = follow(router, start(reply_has_topic=reply_has_topic))
    publisher.publish(remove_document(1), store_document(3), live=False)
    publisher.publish(store_document(4))
    status = converges(router, {2, 3, 4})
    assert (status.counters.batches, status.cached_blocks) == (4, 12)
    assert status.replay_has_topic is reply_has_topic


def test_a_lost_last_batch_is_found_in_silence(router, start):
    follow(router, start()).publish(remove_document(1), live=False)
    converges(router, {2})


@pytest.mark.parametrize("replay", [False, True])
def test_a_batch_that_comes_twice_counts_once(router, start, replay):
    publisher = follow(router, start(), replay)
    copy = payload(stored([1003], document(1)[48:], parent=1002))
    publisher.send(copy)
    publisher.send_frames(b"", (2).to_bytes(8), copy)
    publisher.publish(removed(1003, 1003))
    assert converges(router, {2}).counters.restarts == 0


@pytest.mark.parametrize("sends_marker", [True, False])
def test_joining_late_reads_a_replay_that_drops_replies(router, start, sends_marker):
    to_drop = {0, 3, 4, 900, 1999}
    publisher = start(
        sends_marker=sends_marker,
        drops_reply=lambda seq: seq in to_drop and not to_drop.remove(seq),
    )
    for number in range(1, 2001):
        publisher.publish(store_document(number), remove_document(number - 5), live=False)
    router.add_engine("a", publisher.events, publisher.replay)
    wait_until(lambda: router.status()[0].state == "live")
    assert held(router, among=range(1, 2001)) == set(range(1996, 2001))
    assert router.status()[0].counters.batches == 2000


def test_joining_late_without_replay_is_partial_until_a_request_shows_the_prefix(router, start):
    publisher, prompt = start(), document(1, 100)
    publisher.publish(store_document(1), live=False)
    router.add_engine("a", publisher.events)
    publisher.await_subscriber()
    publisher.publish(stored([7], document(2, 16), parent=1003))
    wait_until(lambda: router.status()[0].index.orphans)
    assert "no replay" in converges(router, (), "partial").reason
    assert router.match(document(2)) == {}
    router.place(prompt).release()
    publisher.publish(stored([8, 9], prompt[64:96], parent=1003))
    wait_until(lambda: router.match(prompt) == {("a", 0): 96})


def test_the_very_first_event_can_teach_a_prefix_after_its_request_has_ended(router, start):
    publisher, prompt = start(), document(1, 100)
    publisher.publish(store_document(1), live=False)
    router.add_engine("a", publisher.events)
    publisher.await_subscriber()
    router.place(prompt).release()
    publisher.publish(stored([8], prompt[64:80], parent=1003))
    wait_until(lambda: router.match(prompt) == {("a", 0): 80})


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("num_unseen", [0, 1, 20])
def test_no_block_survives_a_restart(router, start, replay, num_unseen):
    old = follow(router, start(), replay)
    old.close()
    converges(router, (), "unreachable")
    publisher = start(old.events, old.replay)
    for number in range(3, 3 + num_unseen):
        publisher.publish(store_document(number), live=False)
    publisher.await_subscriber()
    publisher.publish(store_document(29))
    if replay or not num_unseen:
        assert converges(router, {*range(3, 3 + num_unseen), 29}).counters.restarts == 1
    else:
        converges(router, {29}, "partial")


def test_a_restart_followed_by_silence_empties_the_view(router, start):
    old = follow(router, start())
    old.close()
    start(old.events, old.replay)
    wait_until(lambda: router.status()[0].counters.restarts)
    assert converges(router, ()).cached_blocks == 0


@pytest.mark.parametrize("replay", [False, True])
def test_a_reconnect_without_a_restart_keeps_the_view(router, start, replay):
    old = follow(router, start(buffer_steps=1), replay)
    old.close()
    publisher = start(old.events, old.replay, answers=False)
    publisher.seq, publisher.buffer = old.seq, old.buffer
    publisher.await_subscriber()
    converges(router, (), "catching up")
    publisher.answers.set()
    if not replay:
        publisher.publish()
    counters = converges(router, {1, 2}).counters
    assert (counters.disconnects, counters.restarts, counters.losses) == (1, 0, 0)


def test_a_peer_that_freezes_becomes_unreachable_and_returns_with_its_view(router):
    events, replay = free_endpoint(), free_endpoint()
    script = (
        "import sys; from tests.stock import *; p = StockPublisher(*sys.argv[1:]);"
        "p.publish(store_document(1)); sys.stdin.read(); p.close()"
    )
    command = [sys.executable, "-c", script, events, replay]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=REPOSITORY) as engine:
        router.add_engine("a", events, replay)
        converges(router, {1})
        engine.send_signal(signal.SIGSTOP)
        try:
            converges(router, (), "unreachable")
        finally:
            engine.send_signal(signal.SIGCONT)
        assert converges(router, {1}).counters.restarts == 0


def test_a_gap_older_than_the_buffer_drops_the_view_and_says_so(router, start):
    publisher = follow(router, start(buffer_steps=2))
    publisher.answers.clear()
    for event in (remove_document(1), store_document(3), store_document(4)):
        publisher.publish(event, live=False)
    publisher.publish(store_document(5))
    publisher.answers.set()
    assert "batches 2 to 3 are lost" in converges(router, {4, 5}, "partial").reason


@pytest.mark.parametrize("replay", [False, True])
def test_garbage_is_counted_and_costs_nothing(router, start, replay):
    publisher = follow(router, start(), replay)
    two, good = (2).to_bytes(8), payload(store_document(9))
    garbage = [[b""], [b"", two], [b"", b"short", good], [b"", two, good, b"more"]]
    garbage += [[b"", two, good[:-9]], [b"", b"\x7f" * 8, b"\xc1"], [b"", bytes(8), b"{}"]]
    for frames in garbage:
        publisher.send_frames(*frames)
    publisher.publish(store_document(3))
    publisher.send(b"junk in place of a batch")
    publisher.publish(store_document(4))
    counters = converges(router, {1, 2, 3, 4}).counters
    assert counters.garbage > len(garbage)
    assert counters.losses == counters.restarts == 0


def test_a_frame_past_the_limit_is_refused_and_the_stream_goes_on(router, start):
    publisher = follow(router, start())
    publisher.send_frames(b"", (2).to_bytes(8), bytes(MAX_FRAME_BYTES + 1))
    publisher.await_subscriber()
    publisher.publish(store_document(3))
    converges(router, {1, 2, 3})


def test_a_dead_replay_holds_up_no_other_rank_and_is_read_when_it_returns(router, start):
    stuck, other = follow(router, start()), start()
    router.add_engine("b", other.events, other.replay)
    stuck.answers.clear()
    stuck.publish(remove_document(1), live=False)
    stuck.publish(store_document(3))
    other.publish(store_document(7))
    wait_until(lambda: held(router, ("b", 0)) == {7})
    assert "does not answer" in converges(router, {3}, "partial").reason
    stuck.answers.set()
    converges(router, {2, 3})


def test_nothing_of_a_removed_engine_remains_even_with_batches_queued(router, start):
    publisher = follow(router, start())
    for number in range(1000):
        publisher.publish(store_document(number))
    router.remove_engine("a")
    assert (router.status(), held(router)) == ([], set())
    fresh = start()
    fresh.publish(store_document(3))
    router.add_engine("a", fresh.events, fresh.replay)
    assert converges(router, {3}).cached_blocks == 4


def test_ranks_on_several_hosts_with_different_block_sizes_and_hashes(router, start):
    port, tokens = free_port(2), document(1, 130)
    endpoints = [f"tcp://127.0.0.{host}:{port + i}" for host in (1, 2) for i in (0, 1)]
    router.add_engine("a", endpoints)
    stores = {
        0: stored(range(8), tokens[:128]),
        1: stored([b"x" * 32], tokens[:64]),
        3: stored(range(-129, 0), tokens[:129]),
    }
    for rank, event in stores.items():
        publisher = start(endpoints[rank])
        publisher.await_subscriber()
        publisher.publish(event)
    wait_until(lambda: router.match(tokens) == {("a", 0): 128, ("a", 1): 64, ("a", 3): 129})
    assert [rank.state for rank in router.status()] == ["live", "live", "unreachable", "live"]
    with router.place(tokens) as placement:
        assert (placement.engine, placement.rank, placement.cached_tokens) == ("a", 3, 129)


def test_pods_that_connect_to_one_socket_are_told_apart(router, start):
    endpoint = free_endpoint()
    router.add_engine("fleet", endpoint, bind=True, topic="kv@")
    pods = [start(endpoint, connect=True, topic=f"kv@10.0.0.{i}:80@m{i}".encode()) for i in (1, 2)]
    for pod in pods:
        pod.await_subscriber()
    for number in (1, 2, 3, 4):
        pods[number % 2].publish(store_document(number), rank=0)
    keys = [("10.0.0.1:80", 0), ("10.0.0.2:80", 0)]
    wait_until(lambda: [held(router, key) for key in keys] == [{2, 4}, {1, 3}])
    assert router.match(document(1), model="m1") == {}
    assert router.place(document(1), model="m1").engine == "10.0.0.1:80"
    pods[0].close()
    wait_until(lambda: [held(router, key) for key in keys] == [set(), {1, 3}])


def test_an_engine_that_will_connect_gets_requests_before_its_first_event(router, start):
    endpoint = free_endpoint()
    router.add_engine("a", endpoint, bind=True)
    with router.place(document(1)):
        publisher = start(endpoint, connect=True)
        publisher.await_subscriber()
        publisher.publish(store_document(1), rank=0)
        assert converges(router, {1}).in_flight == 1


def test_ranks_that_never_connect_keep_affinity_by_guesses_until_they_do(router, start):
    endpoints, prompt = [free_endpoint(), free_endpoint()], document(1, 1000)
    router.add_engine("a", endpoints)
    with router.place(prompt) as first:
        assert first.has_events
    for _ in range(3):
        with router.place(prompt) as again:
            assert (again.rank, again.cached_tokens) == (first.rank, 960)
    assert router.match(prompt) == {}
    start(endpoints[first.rank])
    wait_until(lambda: router.status()[first.rank].connected)
    assert router.status()[first.rank].cached_blocks == router.place(prompt).cached_tokens == 0


def test_a_gpu_copy_beats_a_cpu_copy_which_beats_none(router, start):
    for name, medium in [("none", None), ("cpu", "CPU"), ("gpu", "GPU")]:
        publisher = start()
        publisher.publish(*[store_document(1, 200, medium=medium)] * bool(medium))
        router.add_engine(name, publisher.events, publisher.replay)
    tokens = document(1, 3201)
    wait_until(lambda: len(router.overlap(tokens)) == 2)
    assert router.match(tokens) == {("gpu", 0): 3200}
    for _ in range(3):
        assert router.place(tokens).engine == "gpu"
        assert router.place(tokens, exclude={"gpu"}).engine == "cpu"


def test_an_engine_whose_stream_broke_gets_requests_only_if_vouched_for(router, start):
    follow(router, start()).close()
    router.add_engine("b")
    converges(router, (), "unreachable")
    placements = [router.place(document(number)) for number in range(10)]
    assert {placement.engine for placement in placements} == {"b"}
    router.set_available("a", True)
    assert router.place(document(11)).engine == "a"


def test_pools_of_different_models_are_kept_apart(router):
    router.add_engine("a", model="one")
    router.add_engine("b", model="two")
    assert [router.place([1], model=model).engine for model in ("one", "two")] == ["a", "b"]
    with pytest.raises(NoRankError, match="no engine serves 'three'"):
        router.place([1], model="three")
    with pytest.raises(NoRankError, match="pass model="):
        router.place([1])


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"events": "10.0.0.1:5557"}, "write tcp://HOST:PORT"),
        ({"events": "tcp://*:5557"}, "name the host"),
        ({"events": "tcp://[::1]:5557", "replay": "tcp://[::1]:5558", "dp_size": 2}, "overlap"),
        ({"events": ["ipc://a", "ipc://b"], "dp_size": 3}, "2 endpoints are listed"),
        ({"dp_size": 0}, "from 1 to"),
        ({"dp_size": "2"}, "from 1 to"),
        ({"events": 5557}, "give one endpoint"),
        ({"url": "127.0.0.1:8000"}, "write http://"),
        ({"url": "http://127.0.0.1:1", "events": "ipc://a"}, "not both"),
    ],
)
def test_an_impossible_engine_is_refused_and_leaves_no_trace(router, options, advice):
    with pytest.raises(EndpointError, match=advice):
        router.add_engine("a", **options)
    assert router.status() == []
    router.add_engine("a")
    with pytest.raises(EngineNameError, match="remove it first"):
        router.add_engine("a")
