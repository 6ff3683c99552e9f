import pickle
import threading
from contextlib import ExitStack

import msgspec
import pytest
import zmq

from kvevents import compaction, replay_server
from kvevents.codec import decode_batch
from kvevents.events import AllBlocksCleared
from kvevents.publisher import ZmqEventPublisher
from kvevents.streams import State
from kvevents.subscriber import Received, Subscriber
from tests.support import wait_until
from tests.wire.publishing import (
    ANY_PORT,
    END,
    answers,
    ask,
    batch,
    beliefs,
    peer,
    removed,
    replay_of,
    stored,
)

SLOW = {"rcvhwm": 1, "rcvbuf": 65_536}


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield lambda **more: stack.enter_context(ZmqEventPublisher(0, ANY_PORT, ANY_PORT, **more))


def fill(publisher, count, size=10):
    for number in range(count):
        publisher.publish_payload(number.to_bytes(size))


def churn(step):
    """Grows chains of ten blocks, and evicts the tail half of an older one."""
    events = [stored([step + 1], step if step % 10 else None)]
    if step >= 100 and step % 10 < 5:
        events.append(removed(step // 10 * 10 - 90 - step % 10))
    return batch(*events)


def test_replies_have_the_layout_of_vllm(start):
    publisher = start(topic="kv")
    fill(publisher, 3, size=1)
    with peer(zmq.DEALER, publisher.replay_endpoint) as dealer:
        ask(dealer, 2)
        ask(dealer, 2**64 - 1)
        assert [dealer.recv_multipart() for _ in range(3)] == [
            [b"", b"kv", (2).to_bytes(8), b"\2"],
            [b"", b"", END, b""],
            [b"", b"", END, b""],
        ]


def test_a_slow_reader_gets_a_whole_buffer_while_everything_else_goes_on(start):
    publisher = start(compact=False)
    fill(publisher, 10_000, size=3000)
    with (
        peer(zmq.DEALER, publisher.replay_endpoint, **SLOW) as slow,
        peer(zmq.SUB, publisher.endpoint) as live,
    ):
        ask(slow, 0)
        assert slow.poll(20_000)
        fill(publisher, 10_000)  # pushes all that it asked for out of the buffer
        assert len(replay_of(publisher.replay_endpoint, 19_000)) == 1000
        while not live.poll(10):
            publisher.publish(batch())
        assert list(answers(slow)) == [(seq, seq.to_bytes(3000)) for seq in range(10_000)]


@pytest.mark.parametrize(
    ("limit", "kept"),
    [({"buffer_steps": 3}, [7, 8, 9]), ({"buffer_bytes": 25}, [8, 9]), ({"buffer_bytes": 1}, [9])],
)
def test_the_buffer_is_bounded_but_keeps_the_newest_batch(start, limit, kept):
    publisher = start(compact=False, **limit)
    fill(publisher, 10)
    assert [seq for seq, _ in replay_of(publisher.replay_endpoint)] == kept


def test_malformed_and_oversized_requests_harm_nobody(start, tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    publisher = start()
    fill(publisher, 2)
    with peer(zmq.DEALER, publisher.replay_endpoint) as dealer:
        for frames in [b""], [bytes(8)], [b"", b"\0"], [b"", pickle.dumps(Trap())], [b""] * 9:
            dealer.send_multipart(frames)
        ask(dealer, 1)
        assert [seq for seq, _ in answers(dealer)] == [1]
        dealer.send_multipart([b"", bytes(2**20)])
        assert len(replay_of(publisher.replay_endpoint)) == 2
    assert not (tmp_path / "sprung").exists()


def test_readers_that_never_read_make_way_for_one_that_does(start, monkeypatch):
    monkeypatch.setattr(replay_server, "MAX_READERS", 2)
    publisher = start()
    fill(publisher, 1000, size=30_000)
    with ExitStack() as stack:
        stuck = [
            stack.enter_context(peer(zmq.DEALER, publisher.replay_endpoint, **SLOW)) for _ in "abc"
        ]
        for dealer in stuck:
            ask(dealer, 0)
            assert dealer.poll(20_000)
        assert len(replay_of(publisher.replay_endpoint)) == 1000
        stuck[0].rcvtimeo = 300
        with pytest.raises(zmq.Again):  # it was dropped, so its answer has no end
            list(answers(stuck[0]))


@pytest.mark.parametrize("asked", [0, 500, 991])
def test_an_expired_number_is_answered_with_a_snapshot_that_ends_before_the_buffer(start, asked):
    publisher = start(buffer_steps=8)
    for step in range(1000):
        publisher.publish(churn(step))
    seqs, payloads = zip(*replay_of(publisher.replay_endpoint, asked), strict=True)
    assert seqs == tuple(range(991, 1000))
    assert decode_batch(payloads[0]).batch.events[0] == AllBlocksCleared()
    assert beliefs(payloads) == beliefs(msgspec.msgpack.encode(churn(n)) for n in range(1000))


def test_a_large_snapshot_is_split_and_never_numbered_below_the_request(start, monkeypatch):
    monkeypatch.setattr(compaction, "_TARGET_BATCH_BYTES", 20_000)
    publisher = start(buffer_steps=100)
    for step in range(1000):
        publisher.publish(churn(step))
    seqs, payloads = zip(*replay_of(publisher.replay_endpoint, 899), strict=True)
    assert seqs == tuple(range(seqs[0], 1000)) and seqs[0] >= 899
    assert sum(len(payload) > 1000 for payload in payloads) > 3
    assert max(map(len, payloads)) < 20_000
    assert beliefs(payloads) == beliefs(msgspec.msgpack.encode(churn(n)) for n in range(1000))


def test_a_snapshot_is_of_one_moment_and_live_messages_pass_it(start):
    publisher = start(buffer_steps=1)
    for step in range(600):
        publisher.publish(batch(stored([step], tokens=[2**20] * 8000, size=8000)))
    with (
        peer(zmq.DEALER, publisher.replay_endpoint, **SLOW) as slow,
        peer(zmq.SUB, publisher.endpoint) as live,
    ):
        ask(slow, 0)
        assert slow.poll(20_000)
        publisher.publish(batch(AllBlocksCleared()))
        while not live.poll(10):
            publisher.publish(batch())
        assert len(beliefs(payload for _, payload in answers(slow))) == 600


@pytest.mark.parametrize(("compact", "state"), [(True, State.LIVE), (False, State.PARTIAL)])
def test_a_subscriber_that_joins_late_under_traffic_learns_the_whole_cache(start, compact, state):
    publisher = start(buffer_steps=8, compact=compact)
    for step in range(1000):
        publisher.publish(churn(step))

    def go_on():
        for step in range(1000, 1300):
            publisher.publish(churn(step))
            threading.Event().wait(0.0005)

    traffic = threading.Thread(target=go_on)
    traffic.start()
    payloads = []
    with Subscriber(publisher.endpoint, publisher.replay_endpoint) as subscriber:
        for item in subscriber:
            if isinstance(item, Received):
                payloads.append(item.payload)
                if item.seq == 1299:
                    break
        wait_until(lambda: subscriber.status()[0].state is state)
    traffic.join()
    truth = beliefs(msgspec.msgpack.encode(churn(step)) for step in range(1300))
    assert (beliefs(payloads) == truth) is compact
