"""Recordings of real engines, sent over ZeroMQ, against the engines' own counts."""

import base64
import json
from contextlib import ExitStack

import pytest

from kvevents.codec import decode_batch
from kvevents.router import Router
from tests.stock import StockPublisher
from tests.support import SHARED, free_port, needs_shared, wait_until

pytestmark = needs_shared
CAPTURES = SHARED / "captures"
SCORED = sorted(path.name.removesuffix(".requests.jsonl") for path in CAPTURES.glob("*.requests.*"))


def read(name):
    return [json.loads(line) for line in (CAPTURES / f"{name}.jsonl").read_text().splitlines()]


def payloads(name):
    return [base64.b64decode(line["payload_b64"]) for line in read(name)]


def wait_for_batches(router, count):
    wait_until(lambda: sum(rank.counters.batches for rank in router.status()) == count)


@pytest.mark.parametrize("name", SCORED)
def test_match_equals_the_engines_cached_tokens(name):
    lines, requests = read(name), read(f"{name}.requests")
    ranks = sorted({request["rank"] for request in requests if request["prompt_token_ids"]})
    rank_of = dict(zip(sorted({line["endpoint"] for line in lines}), ranks, strict=True))
    dp_size = ranks[-1] + 1
    port = free_port(dp_size)
    with ExitStack() as stack:
        router = stack.enter_context(Router())
        router.add_engine("a", events=f"tcp://127.0.0.1:{port}", dp_size=dp_size)
        publishers = {
            rank: stack.enter_context(StockPublisher(f"tcp://127.0.0.1:{port + rank}"))
            for rank in ranks
        }
        for publisher in publishers.values():
            publisher.await_subscriber()
        num_sent, predicted, reported = 0, [], []
        for request in requests:
            if request["prompt_token_ids"] is None or request.get("unpredictable"):
                continue
            for line in lines[num_sent : request["lines_before"]]:
                publisher = publishers[rank_of[line["endpoint"]]]
                publisher.topic = line["topic"].encode()
                publisher.send(base64.b64decode(line["payload_b64"]), line["seq"])
            num_sent = request["lines_before"]
            wait_for_batches(router, num_sent)
            body = request.get("body") or {}
            adapter = body.get("model") if body.get("model") != "smol" else None
            hits = router.match(request["prompt_token_ids"], adapter, body.get("cache_salt"))
            predicted.append(hits.get(("a", request["rank"]), 0))
            reported.append(request["cached_tokens"])
        assert predicted == reported
        assert any(reported)
        assert all(rank.index.malformed == rank.index.orphans == 0 for rank in router.status())


@pytest.mark.parametrize("form", ["described", "placeholder"])
def test_offloaded_chunks_outlive_their_gpu_copies(form):
    batches = payloads(f"classes-vllm-0.32-offload-{form}")
    prompt = [*decode_batch(batches[0]).batch.events[0].token_ids, 7]
    expected = [(128, 128, 128), (128, 128, 128), (0, 128, 128), (0, 64, 64)]
    with StockPublisher() as publisher, Router() as router:
        router.add_engine("a", publisher.events, publisher.replay)
        for count, (batch, overlap) in enumerate(zip(batches, expected, strict=True), 1):
            publisher.send(batch)
            wait_for_batches(router, count)
            wait_until(lambda: router.status()[0].state == "live")
            assert router.overlap(prompt) == {("a", 0): overlap}


def test_a_shared_storage_backend_is_counted_and_takes_no_requests():
    lines = read("classes-llm-d-storage")
    with Router() as router:
        router.add_engine("fleet", "tcp://127.0.0.1:0", bind=True)
        topic = lines[0]["topic"].encode()
        with StockPublisher(router.status()[0].events, connect=True, topic=topic) as publisher:
            publisher.await_subscriber()
            for line in lines:
                publisher.send(base64.b64decode(line["payload_b64"]), line["seq"])
            wait_for_batches(router, len(lines))
        [storage] = router.status()
        assert (storage.engine, storage.disk_blocks) == ("SHARED_STORAGE", 7)
        assert not storage.available
