import random
import signal

import pytest
import zmq

from kvevents.publisher import ZmqEventPublisher
from tests.cli.commands import Running, json_lines, run, traffic
from tests.stock import StockPublisher, removed, store_document
from tests.support import free_endpoint, free_port
from tests.wire.publishing import batch, stored


def fill(engine, count):
    for number in range(count):
        engine.publish(store_document(number))


def seqs(result):
    return [line["seq"] for line in json_lines(result.stdout)]


@pytest.mark.parametrize(("has_topic", "layout"), [(True, "topic, seq"), (False, "(no topic)")])
def test_both_layouts_are_read_and_named(has_topic, layout):
    with StockPublisher(reply_has_topic=has_topic) as engine:
        fill(engine, 50)
        result = run("replay", engine.replay, "--json")
        size = sum(len(data) for _, data in engine.buffer)
    assert seqs(result) == list(range(50))
    for fact in layout, f"0 to 49: 50 batches, {size:,} bytes", "map events", "ms to the first":
        assert fact in result.stderr


def test_it_is_whole_although_the_server_drops_replies():
    rng = random.Random(1)
    with StockPublisher(drops_reply=lambda seq: rng.random() < 0.05) as engine:
        fill(engine, 300)
        result = run("replay", engine.replay, "--json")
    assert seqs(result) == list(range(300))
    assert "filled by asking again" in result.stderr


def test_it_is_whole_although_the_last_replies_are_dropped_before_the_marker():
    dropped = {8, 9}
    with StockPublisher(
        drops_reply=lambda seq: seq in dropped and not dropped.remove(seq)
    ) as engine:
        fill(engine, 10)
        assert seqs(run("replay", engine.replay, "--json")) == list(range(10))


def test_a_batch_that_never_comes_is_a_failure():
    with StockPublisher(drops_reply=lambda seq: seq == 3) as engine:
        fill(engine, 6)
        result = run("replay", engine.replay, "--json", status=1)
    assert seqs(result) == [0, 1, 2, 4, 5] and "1 batch never came" in result.stderr


def test_from_and_to_include_both_ends_and_expired_history_is_told():
    with StockPublisher(buffer_steps=10) as engine:
        fill(engine, 30)
        assert seqs(run("replay", engine.replay, "--json", "--from", 22, "--to", 24)) == [
            22,
            23,
            24,
        ]
        assert "before 20 have expired" in run("replay", engine.replay, "--summary").stdout
        assert "no batch from 99 on" in run("replay", engine.replay, "--from", 99).stdout


def test_each_rank_is_read_and_a_snapshot_is_told():
    base = f"tcp://127.0.0.1:{free_port(2)}"
    with (
        ZmqEventPublisher(0, "tcp://127.0.0.1:0", base) as first,
        ZmqEventPublisher(1, "tcp://127.0.0.1:0", base, buffer_steps=1) as second,
    ):
        for number in range(3):
            first.publish(batch(stored([number])))
            second.publish(batch(stored([number])))
        result = run("replay", base, "--dp-size", 2, "--json")
    lines = sorted((line["rank"], line["seq"]) for line in json_lines(result.stdout))
    assert lines == [(0, 0), (0, 1), (0, 2), (1, 1), (1, 2)]
    assert "a snapshot" in result.stderr


def test_no_answer_is_a_failure():
    assert "does not answer" in run("replay", free_endpoint(), status=1).stderr


def test_check_tells_the_own_replay_from_another_ranks():
    def publish():
        engine.publish(removed(1))
        other.publish(removed(2))

    with StockPublisher() as engine, StockPublisher() as other, traffic(publish):
        check = "--check", engine.events, "--wait", 0.4, "--summary"
        assert "batches are the same" in run("replay", engine.replay, *check).stdout
        assert "has other bytes" in run("replay", other.replay, *check, status=1).stderr


def test_one_signal_ends_a_check_that_is_listening():
    with zmq.Context() as context, context.socket(zmq.XPUB) as live:
        live.bind(endpoint := free_endpoint())
        with Running("replay", free_endpoint(), "--check", endpoint, "--wait", 600) as command:
            assert live.poll(30_000)  # it has subscribed
            assert command.stop(signal.SIGTERM) == 0
