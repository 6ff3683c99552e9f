import asyncio
import threading
from functools import partial

import pytest

from kvevents import (
    BlockRemoved,
    KVEventBatch,
    Notice,
    NoticeKind,
    Received,
    Subscriber,
    ZmqEventPublisher,
    sockets,
)
from kvevents import subscriber as subscriber_module
from kvevents.follower import Follower
from kvevents.links import RankLink, Reading
from kvevents.sources import Source
from kvevents.streams import Listener
from kvevents.subscriber import Forwarder
from tests.stock import StockPublisher, removed, store_document
from tests.support import free_endpoint, wait_until


def read(subscriber, count):
    """The next `count` batches, and the kinds of the notices among them."""
    batches, notices = [], []
    while len(batches) < count:
        item = subscriber.get(20)
        assert item is not None
        if isinstance(item, Notice):
            notices.append(item.kind)
        else:
            batches.append(item)
    return batches, notices


def test_several_engines_and_ranks_each_come_once_and_in_order():
    with StockPublisher() as a0, StockPublisher() as a1, StockPublisher(topic=b"t") as b:
        for publisher in (a0, a1, b):
            publisher.publish(removed(0))
        with Subscriber() as subscriber:
            subscriber.add_engine([a0.events, a1.events], [a0.replay, a1.replay], name="a")
            subscriber.add_engine(b.events, b.replay, name="b")
            for seq in range(1, 500):
                for publisher in (a0, a1, b):
                    publisher.publish(removed(seq), live=seq % 7 != 0)
            batches, notices = read(subscriber, 1500)
    for key in [("a", 0), ("a", 1), ("b", 0)]:
        own = [item for item in batches if (item.source.engine, item.rank) == key]
        assert [item.batch.events[0].block_hashes[0] for item in own] == list(range(500))
    assert NoticeKind.LOST not in notices


def test_a_removed_engine_takes_its_unread_batches_along():
    with StockPublisher() as a, StockPublisher() as b, Subscriber() as subscriber:
        for name, publisher in ("a", a), ("b", b):
            publisher.publish(removed(0))
            subscriber.add_engine(publisher.events, publisher.replay, name=name)
        wait_until(lambda: [stream.last_seq for stream in subscriber.status()] == [0, 0])
        subscriber.remove_engine("a")
        assert {item.source.engine for item in iter(lambda: subscriber.get(0), None)} == {"b"}


def test_a_gap_is_filled_although_the_idle_replay_connection_has_died(monkeypatch):
    monkeypatch.setattr(sockets, "REUSE_WITHIN_S", 0)
    with StockPublisher() as publisher, Subscriber(publisher.events, publisher.replay) as reader:
        publisher.await_subscriber()
        publisher.publish(removed(0))
        read(reader, 1)
        wait_until(lambda: reader.status()[0].replay_has_topic)
        publisher.cut_off |= publisher.clients
        publisher.publish(removed(1), live=False)
        publisher.publish(removed(2))
        assert read(reader, 2)[1] == [NoticeKind.GAP]


def test_a_dead_fleet_is_dialled_at_leisure_and_only_at_its_live_ports(monkeypatch):
    monkeypatch.setattr(sockets, "REDIALS_PER_S", 1)
    monkeypatch.setattr(sockets, "MAX_REDIAL_AFTER_S", 3600)
    reactor, source = sockets.Reactor(), Source("a", 0, free_endpoint(), free_endpoint())
    links = [RankLink(reactor, source, Reading(lambda _: Listener()), 0) for _ in range(8)]
    wait_until(lambda: reactor.dispatch(reactor.wait(0.01), 0) or len(reactor.unreachable) == 8)
    assert sorted(link._live._redial_at for link in links) == list(range(1, 9))
    assert all(link._replay._sock.closed for link in links)
    for link in links:
        link.close()
    assert not reactor.unreachable
    reactor.close()


def test_loss_and_restart_are_announced_where_they_happen():
    with StockPublisher() as publisher, Subscriber(publisher.events) as subscriber:
        publisher.await_subscriber()
        for seq in (0, 3, 0):
            publisher.seq = seq
            publisher.publish()
        items = [subscriber.get(20) for _ in range(6)]
    told = [item.seq if isinstance(item, Received) else item.kind for item in items]
    assert told == ["connected", 0, "lost", 3, "restart", 0]
    assert "batches 1 to 2" in items[2].detail


@pytest.mark.parametrize(("from_seq", "first"), [(0, 0), (3, 3), (6, 6), (None, 5)])
def test_reading_starts_where_asked(from_seq, first):
    with StockPublisher() as publisher:
        for _ in range(5):
            publisher.publish()
        with Subscriber(publisher.events, publisher.replay, from_seq=from_seq) as subscriber:
            publisher.await_subscriber()
            for _ in range(3):
                publisher.publish()
            batches, notices = read(subscriber, 8 - first)
    assert [item.seq for item in batches] == list(range(first, 8))
    assert notices == [NoticeKind.CONNECTED]


def test_a_reader_that_falls_behind_bounds_its_queue_and_misses_nothing(monkeypatch):
    monkeypatch.setattr(subscriber_module, "MAX_QUEUED_BYTES", 10_000)
    with StockPublisher() as publisher, Subscriber(publisher.events) as subscriber:
        publisher.await_subscriber()
        for _ in range(3000):
            publisher.publish(store_document(1))
        wait_until(lambda: subscriber.status()[0].counters.batches)
        assert subscriber.status()[0].counters.batches < 600
        monkeypatch.undo()
        assert [item.seq for item in read(subscriber, 3000)[0]] == list(range(3000))


def test_a_reader_that_stalls_past_the_heartbeat_loses_nothing(monkeypatch):
    monkeypatch.setattr(sockets, "MAX_WAITING", 50)
    monkeypatch.setattr(sockets, "HEARTBEAT_EVERY_MS", 50)
    monkeypatch.setattr(sockets, "HEARTBEAT_TIMEOUT_MS", 200)
    items = []
    with StockPublisher() as publisher, Follower() as follower:
        listen = partial(Forwarder, put=items.append)
        follower.add_engine("a", listen, events=publisher.events, replay=publisher.replay)
        publisher.await_subscriber()
        wait_until(lambda: follower.poll() or follower.status()[0].state == "live")
        for _ in range(500):
            publisher.publish(store_document(1))
        publisher.await_subscriber(leaving=True)
        wait_until(lambda: follower.poll() or follower.status()[0].last_seq == 499)
    assert [item.seq for item in items if isinstance(item, Received)] == list(range(500))


def test_what_an_engine_sent_before_it_ended_still_arrives():
    with StockPublisher() as publisher, Subscriber(publisher.events) as subscriber:
        publisher.await_subscriber()
        for _ in range(5000):
            publisher.publish(store_document(1))
        publisher.close()
        assert read(subscriber, 5000)[1] == [NoticeKind.CONNECTED]


@pytest.mark.parametrize("transport", ["tcp", "ipc", "inproc"])
async def test_async_iteration_over_each_transport_ends_at_close(transport, tmp_path):
    events, replay = (
        {"tcp": free_endpoint(), "ipc": f"ipc://{tmp_path}/{name}", "inproc": f"inproc://{name}"}[
            transport
        ]
        for name in ("events", "replay")
    )
    batch, received = KVEventBatch(1.0, [BlockRemoved([5], "GPU")], 0), []
    with ZmqEventPublisher(0, events, replay, bind=True) as publisher:
        async with Subscriber(events, replay) as subscriber:
            asyncio.get_running_loop().call_soon(publisher.publish, batch)
            async for item in subscriber:
                if isinstance(item, Received):
                    received.append(item.batch)
                    threading.Thread(target=subscriber.close).start()
    assert received == [batch]


def test_a_subscriber_can_bind_and_keeps_prompts_out_of_its_reprs():
    endpoint = free_endpoint()
    with (
        Subscriber(endpoint, bind=True) as subscriber,
        StockPublisher(endpoint, connect=True) as publisher,
    ):
        publisher.await_subscriber()
        publisher.publish(store_document(1, cache_salt="secret"), rank=2)
        [item], _ = read(subscriber, 1)
    assert (item.rank, item.batch.events[0].extra_keys[0]) == (2, ("secret",))
    assert "secret" not in repr(item)
