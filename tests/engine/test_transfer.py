"""The connector and the aggregator, on real sockets, with the steps driven by hand."""

import socket
from contextlib import ExitStack

import msgspec
import pytest
import zmq

from kvevents.engine.checkpoint import Checkpoint
from kvevents.engine.config import EngineConfig
from kvevents.engine.connector import transfer
from kvevents.engine.executor.aggregator import OutputAggregator
from kvevents.engine.executor.inprocess import InProcessExecutor
from kvevents.engine.request import Request
from kvevents.engine.scheduler import Scheduler, SchedulerConfig
from kvevents.engine.step import EMPTY_OUTPUT, ConnectorOutput, RemotePrefill, Shard, StepOutput
from tests.engine.models import NUM_GOLDEN_TOKENS, tiny_prompts, write_tiny
from tests.support import wait_until

PROMPT = tiny_prompts()[3]


class Side:
    def __init__(self, folder, block_size=8, **options):
        cache = SchedulerConfig(num_blocks=40, block_size=block_size)
        model = Checkpoint.load(folder)
        config = EngineConfig(
            model=model, scheduler=cache, kv_transfer="tcp://127.0.0.1:0", **options
        )
        self.scheduler, self.executor = Scheduler(cache), InProcessExecutor(config)

    def step(self):
        plan = self.scheduler.schedule()
        return self.scheduler.update(plan, self.executor.execute(plan))

    def prefill(self, prompt=PROMPT):
        self.scheduler.add(Request("p", prompt, 1, remote_decode=True))
        [output] = wait_until(self.step)
        return RemotePrefill(output.offer.handle, self.executor.shards)

    def decode(self, source, prompt=PROMPT, **options):
        request = Request("d", prompt, NUM_GOLDEN_TOKENS, remote_prefill=source, **options)
        self.scheduler.add(request)
        self.drain()
        return request.num_cached_tokens, request.output

    def drain(self):
        def is_idle():
            self.step()
            return not (self.scheduler.has_requests or self.scheduler.pool.num_referenced)

        wait_until(is_idle)


@pytest.fixture
def start(tiny):
    with ExitStack() as sides:

        def start(folder=tiny["llama"], **options):
            side = Side(folder, **options)
            sides.enter_context(side.executor)
            return side

        yield start


@pytest.mark.parametrize(
    ("sender", "receiver"),
    [
        ({}, {}),
        ({"tp_size": 2}, {"tp_size": 2}),
        ({"pp_size": 3}, {"pp_size": 3}),
        ({"tp_size": 2, "pp_size": 2}, {"pp_size": 3}),
    ],
)
def test_blocks_move_between_any_two_splits(sender, receiver, start, golden, monkeypatch):
    monkeypatch.setattr(transfer, "_PIECE_BYTES", 3000)
    prefill, decode = start(**sender), start(**receiver)
    decode.decode(None, PROMPT[:20])  # so that only the rest is pulled
    decode.scheduler.take_events()
    assert decode.decode(prefill.prefill()) == (56, golden["llama"][3])
    assert decode.scheduler.take_events()[0].token_ids == PROMPT[16:56]
    prefill.drain()


def test_only_the_holder_of_the_handle_gets_the_blocks_and_only_once(start, golden):
    prefill, decode = start(), start()
    source = prefill.prefill()
    with zmq.Context() as context, context.socket(zmq.REQ) as stranger:
        stranger.connect(source.shards[0].endpoint)
        stranger.send(b"\xc1 not msgpack")
        assert stranger.recv() == b""
    for handle, num_cached in ("a guess", 0), (source.handle, 56), (source.handle, 0):
        assert decode.scheduler.reset_cache()
        assert decode.decode(RemotePrefill(handle, source.shards)) == (
            num_cached,
            golden["llama"][3],
        )


@pytest.mark.parametrize("difference", ["prompt", "salt", "weights", "block size"])
def test_blocks_that_would_give_a_wrong_answer_are_refused(difference, start, golden, tmp_path):
    folder = write_tiny("llama", tmp_path, seed=int(difference == "weights"))
    prefill = start(folder, block_size=4 if difference == "block size" else 8)
    source = prefill.prefill([9, *PROMPT[1:]] if difference == "prompt" else PROMPT)
    salt = "s" if difference == "salt" else None
    assert start().decode(source, cache_salt=salt) == (0, golden["llama"][3])
    prefill.drain()


def test_an_unclaimed_lease_expires(start, golden):
    prefill = start(kv_lease_s=0.05, pp_size=2)
    source = prefill.prefill()
    prefill.drain()
    assert start().decode(source) == (0, golden["llama"][3])


def test_a_pull_that_one_worker_cannot_complete_falls_back(start, golden, monkeypatch):
    monkeypatch.setattr(transfer, "CONNECT_TIMEOUT_S", 0.2)
    source = start(pp_size=2).prefill()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        gone = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        source.shards[1] = msgspec.structs.replace(source.shards[1], endpoint=gone)
        assert start(pp_size=2).decode(source) == (0, golden["llama"][3])
    huge = Shard((0, 10**30), (5, 10**30), gone)
    assert start().decode(RemotePrefill("h", [huge])) == (0, golden["llama"][3])


def test_an_abort_before_the_pull_ends_the_lease(start):
    prefill, decode = start(), start()
    decode.scheduler.add(Request("d", PROMPT, 1, remote_prefill=prefill.prefill()))
    decode.scheduler.abort("d")
    decode.drain()
    prefill.drain()
    assert decode.scheduler.take_events() == []


def report(sent="", received="", failed=""):
    return StepOutput({}, ConnectorOutput(frozenset(sent), frozenset(received), frozenset(failed)))


def test_a_transfer_is_finished_when_the_last_worker_says_so():
    merge = OutputAggregator(3).merge
    assert merge([report("a", "x", failed="x"), EMPTY_OUTPUT, EMPTY_OUTPUT]) is EMPTY_OUTPUT
    tokens = StepOutput({"r": [1]})
    assert merge([report("b"), report("a", "y"), tokens]) == tokens
    assert merge([report("", "y"), report("b", "x"), report("a", "y")]) == report("a", "y")
    assert merge([EMPTY_OUTPUT, EMPTY_OUTPUT, report("b", "x")]) == report("b", "x", failed="x")
    assert merge([EMPTY_OUTPUT] * 3) is EMPTY_OUTPUT
    assert (EMPTY_OUTPUT.token_ids, EMPTY_OUTPUT.connector) == ({}, None)
