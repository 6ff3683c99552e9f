import subprocess
import sys
import threading
from contextlib import ExitStack
from itertools import islice

import msgspec
import pytest
import zmq

from kvevents.codec import decode_batch
from kvevents.endpoints import DEFAULT_ENDPOINT, EndpointError, bind_socket, offset_endpoint
from kvevents.events import KVEventBatch
from kvevents.publisher import (
    EventPublisherFactory,
    KVEventsConfig,
    NullEventPublisher,
    PublisherError,
    ZmqEventPublisher,
)
from kvevents.subscriber import Received, Subscriber
from tests.support import free_endpoint, free_port
from tests.wire.publishing import ANY_PORT, batch, join, peer, replay_of, stored

RANK_PROCESS = """
import sys
from kvevents.events import BlockRemoved, KVEventBatch
from kvevents.publisher import EventPublisherFactory, KVEventsConfig

rank, events, replay = int(sys.argv[1]), *sys.argv[2:]
config = KVEventsConfig(True, endpoint=events, replay_endpoint=replay, bind=True)
publisher = EventPublisherFactory.create(config, rank)
for step in range(50):
    publisher.publish(KVEventBatch(0.0, [BlockRemoved([1000 * rank + step], "GPU")]))
sys.stdin.read()
"""


def test_a_message_is_topic_number_and_batch_with_the_rank_stamped_on():
    with (
        ZmqEventPublisher(3, ANY_PORT, topic="kv") as publisher,
        peer(zmq.SUB, publisher.endpoint) as sub,
    ):
        seq = join(publisher, sub)
        publisher.publish(batch(stored([1])))
        publisher.publish(KVEventBatch(1.5, [], 0))
        payload = msgspec.msgpack.encode(KVEventBatch(1.5, [stored([1])], 3))
        assert sub.recv_multipart() == [b"kv", seq.to_bytes(8), payload]
        assert msgspec.msgpack.decode(sub.recv_multipart()[2]) == [1.5, [], 0]


def test_two_ranks_in_their_own_processes_reach_one_subscriber():
    port = free_port(4)
    events, replay = f"tcp://127.0.0.1:{port}", f"tcp://127.0.0.1:{port + 2}"
    with ExitStack() as stack:
        for rank in "01":
            command = [sys.executable, "-c", RANK_PROCESS, rank, events, replay]
            stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
        subscriber = stack.enter_context(Subscriber(events, replay, dp_size=2))
        items = list(islice((item for item in subscriber if isinstance(item, Received)), 100))
    for rank in 0, 1:
        own = [item.batch for item in items if item.source.events == offset_endpoint(events, rank)]
        assert [b.events[0].block_hashes[0] for b in own] == [1000 * rank + n for n in range(50)]
        assert {b.data_parallel_rank for b in own} == {rank}


@pytest.mark.parametrize("base", [ANY_PORT, "tcp://[::1]:0", "ipc://{}/kv", "inproc://{}"])
def test_four_ranks_report_eight_addresses_that_work(base, tmp_path_factory):
    live = base.format(tmp_path_factory.mktemp("ipc"))
    replay = live if live.startswith("tcp") else f"{live}-replay"
    with ExitStack() as stack:
        ranks = [stack.enter_context(ZmqEventPublisher(r, live, replay)) for r in range(4)]
        configs = [publisher.get_publisher_config() for publisher in ranks]
        assert len({c.endpoint for c in configs} | {c.replay_endpoint for c in configs}) == 8
        for rank, config in enumerate(configs):
            join(ranks[rank], stack.enter_context(peer(zmq.SUB, config.endpoint)))
            _, payload = replay_of(config.replay_endpoint)[0]
            assert decode_batch(payload).batch.data_parallel_rank == rank


def test_without_an_endpoint_it_listens_on_loopback():
    rank = free_port() - 5557  # moves the default to a port that is ours
    with ZmqEventPublisher(rank) as publisher, peer(zmq.SUB, publisher.endpoint) as sub:
        assert publisher.endpoint == offset_endpoint(DEFAULT_ENDPOINT, rank)
        assert publisher.endpoint.startswith("tcp://127.0.0.1:") and join(publisher, sub)


def test_a_plain_host_connects_as_in_vllm():
    with zmq.Context.instance().socket(zmq.SUB) as sub:
        sub.subscribe(b"")
        with ZmqEventPublisher(0, bind_socket(sub, ANY_PORT)) as publisher:
            assert join(publisher, sub)


@pytest.mark.parametrize(("rank", "dp_size"), [(1, None), (0, 2)])
def test_ranges_that_overlap_are_refused_with_a_fix(rank, dp_size):
    port = free_port(3)
    live, replay = f"tcp://127.0.0.1:{port}", f"tcp://127.0.0.1:{port + 1}"
    with pytest.raises(EndpointError, match=f"move the replay endpoint to .*:{port + 1000}"):
        ZmqEventPublisher(rank, live, replay, bind=True, dp_size=dp_size)


def test_a_port_in_use_is_named_and_the_other_port_is_given_back():
    replay = free_endpoint()
    with ZmqEventPublisher(0, ANY_PORT) as first:
        with pytest.raises(EndpointError, match=f"{first.endpoint}: it is in use"):
            ZmqEventPublisher(0, first.endpoint, replay, bind=True)
        ZmqEventPublisher(0, ANY_PORT, replay).shutdown()


@pytest.mark.parametrize("settings", [{"buffer_steps": 0}, {"hwm": -1}, {"dp_size": 0}])
def test_impossible_settings_are_refused(settings):
    with pytest.raises(PublisherError):
        ZmqEventPublisher(0, ANY_PORT, **settings)


def test_shutdown_flushes_frees_the_port_and_may_be_repeated():
    with (
        ZmqEventPublisher(0, ANY_PORT) as publisher,
        peer(zmq.SUB, publisher.endpoint, rcvhwm=0) as sub,
    ):
        first = join(publisher, sub)
        for _ in range(2000):
            publisher.publish(batch(stored(range(500, 1000))))
        publisher.shutdown()
        ZmqEventPublisher(0, publisher.endpoint, bind=True).shutdown()
        seqs = [int.from_bytes(sub.recv_multipart()[1]) for _ in range(2000)]
    assert seqs == list(range(first, first + 2000))
    with pytest.raises(RuntimeError, match="shut down"):
        publisher.publish(batch())


def test_a_subscriber_that_never_reads_holds_up_nobody():
    with (
        ZmqEventPublisher(0, ANY_PORT, hwm=200) as publisher,
        peer(zmq.SUB, publisher.endpoint, rcvhwm=1, rcvbuf=4096) as stuck,
        peer(zmq.SUB, publisher.endpoint) as reading,
    ):
        while not (stuck.poll(5) and reading.poll(5)):
            publisher.publish(batch())
        for number in range(500):  # 50 MB, more than every buffer on the way holds
            publisher.publish_payload(payload := number.to_bytes(100_000))
            while reading.recv_multipart()[2] != payload:
                pass
        stuck.close()


def test_threads_can_share_a_publisher():
    def publish_many(name):
        for step in range(500):
            publisher.publish(batch(stored([step], name)))

    with ZmqEventPublisher(0, ANY_PORT, ANY_PORT) as publisher:
        threads = [threading.Thread(target=publish_many, args=(name,)) for name in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        events = [decode_batch(p).batch.events[0] for _, p in replay_of(publisher.replay_endpoint)]
    for name in range(4):
        assert [e.block_hashes[0] for e in events if e.parent_block_hash == name] == [*range(500)]


def test_array_events_are_arrays_in_the_snapshot_too():
    with ZmqEventPublisher(0, ANY_PORT, ANY_PORT, 1, array_events=True) as publisher:
        for block_hash in 1, 2:
            publisher.publish(batch(stored([block_hash])))
        replies = replay_of(publisher.replay_endpoint)
    assert [decode_batch(payload).shape for _, payload in replies] == ["array", "array"]


@pytest.mark.parametrize("config", [None, KVEventsConfig(), KVEventsConfig(True, "null")])
def test_the_factory_gives_a_null_publisher_unless_events_are_on(config):
    assert isinstance(EventPublisherFactory.create(config), NullEventPublisher)


def test_a_registered_publisher_gets_the_rank_and_only_the_settings_that_vllm_has(monkeypatch):
    monkeypatch.setattr(EventPublisherFactory, "_constructors", {})
    config = KVEventsConfig(True, "mine", topic="kv")
    with pytest.raises(ValueError, match="register it first"):
        EventPublisherFactory.create(config)
    EventPublisherFactory.register_publisher("mine", dict)
    assert EventPublisherFactory.create(config, data_parallel_rank=2) == {
        "data_parallel_rank": 2,
        "endpoint": None,
        "replay_endpoint": None,
        "buffer_steps": 10_000,
        "hwm": 100_000,
        "max_queue_size": 100_000,
        "topic": "kv",
    }
    with pytest.raises(KeyError, match="already registered"):
        EventPublisherFactory.register_publisher("mine", dict)
