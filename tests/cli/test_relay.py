import signal

import pytest

from kvevents.keys import ClientKeys
from kvevents.publisher import ZmqEventPublisher
from kvevents.router import Router
from kvevents.streams import State
from tests.cli.commands import Running, pages, run, traffic
from tests.stock import StockPublisher, document, remove_document, store_document
from tests.support import free_endpoint, wait_until
from tests.wire.publishing import batch, stored


def test_a_late_router_gets_a_stock_engines_whole_cache_and_sees_it_die_and_restart(tmp_path):
    keys, events, replay = tmp_path / "keys", free_endpoint(), free_endpoint()
    assert len(run("keygen", keys).stdout.splitlines()) == 4
    serve = "--serve-events", events, "--serve-replay", replay, "--serve-keys", keys

    def hit(number):
        return router.match([*document(number), 0]).get(("a", 0), 0)

    with (
        StockPublisher(buffer_steps=4, topic=b"kv") as engine,
        Running(
            "relay", engine.events, "--replay", engine.replay, *serve, "--buffer-steps", 4
        ) as relay,
        Router() as router,
    ):
        engine.await_subscriber()
        for number in range(1, 101):
            engine.publish(store_document(number))
        engine.publish(remove_document(2))
        run("subscribe", events, "--replay", replay, "--keys", keys, "--from", 100, "--count", 1)

        router.add_engine("a", events=events, replay=replay, topic="kv", keys=ClientKeys.load(keys))
        wait_until(lambda: router.status()[0].last_seq == 100)
        wait_until(lambda: router.status()[0].state is State.LIVE)
        assert [hit(number) for number in range(1, 101)] == [64, 0, *[64] * 98]

        engine.close()
        wait_until(lambda: router.status()[0].state is State.UNREACHABLE)
        with StockPublisher(engine.events, engine.replay, topic=b"kv") as reborn:
            reborn.publish(store_document(500))
            wait_until(lambda: hit(500))
            assert hit(1) == 0
        assert relay.stop(signal.SIGTERM) == 0


def test_a_port_in_use_ends_a_relay_that_found_its_engine_by_url():
    with StockPublisher() as engine:
        serve = "--serve-events", engine.replay, "--serve-replay", free_endpoint()
        with pages({"/kv_event_sources": {"0": {"endpoint": engine.events}}}) as url:
            assert "it is in use" in run("relay", url, *serve, status=1).stderr


def test_keygen_adds_clients_and_replaces_nothing(tmp_path):
    run("keygen", tmp_path)
    assert "already has" in run("keygen", tmp_path, status=1).stderr
    assert "cannot name a key" in run("keygen", tmp_path, "--client", "../x", status=1).stderr
    run("keygen", tmp_path, "--client", "second")
    assert ClientKeys.load(tmp_path / "second.key_secret") != ClientKeys.load(tmp_path)


@pytest.mark.parametrize("topic", ["", "kv@pod-1@model"])
def test_an_engine_that_connects_is_relayed_whatever_its_topic(topic):
    source, events, replay = free_endpoint(), free_endpoint(), free_endpoint()
    serve = "--serve-events", events, "--serve-replay", replay
    with (
        Running("relay", source, "--bind", *serve) as relay,
        ZmqEventPublisher(0, source, topic=topic, bind=False) as engine,
        traffic(lambda: engine.publish(batch(stored([1])))),
        Running("subscribe", events, "--replay", replay, "--json") as consumer,
    ):
        consumer.expect("BlockStored", "stdout")
        assert "moved" not in relay.read("stderr")
