"""The publisher beside vLLM's: CPU for a batch, and how soon an idle one answers a replay request.

Each publisher runs in a process of its own, with replay on and a subscriber reading over loopback
TCP. The CPU time is that of the whole process, less the time taken to build the batches.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import zmq

if TYPE_CHECKING:
    from benchmarks.report import Row

BLOCK_SIZE = 16
BLOCKS_PER_BATCH = 4
CACHED_BLOCKS = 32_768
BUFFER_STEPS = 10_000
NUM_BATCHES = 30_000
NUM_PACED_BATCHES = 2_000
NUM_ROUNDS = 3


def measure(peers: Path | None) -> "list[Row]":
    """`peers` is a venv that has vLLM, or has such a venv named `vllm` beside it."""
    from benchmarks.report import Row

    ours = _measure_one(sys.executable, "plain")
    compacting = _measure_one(sys.executable, "compacting")
    python = _vllm_python(peers)
    stock = _measure_one(python, "vllm") if python else {}

    def beside_vllm(path: str, unit: str, key: str, target: float | None = None) -> Row:
        return Row(path, unit, ours[key], stock.get(key), "vLLM", target)

    return [
        beside_vllm("Publisher CPU per batch of 4 blocks", "us", "cpu_us", 2),
        beside_vllm("  at one batch a millisecond", "us", "paced_cpu_us"),
        Row("  with compaction, 4 blocks stored and 4 removed", "us", compacting["cpu_us"]),
        beside_vllm("First replay reply when idle", "ms", "reply_ms", 20),
    ]


def _vllm_python(peers: Path | None) -> str | None:
    for venv in (peers, peers.parent / "vllm") if peers else ():
        if any(venv.glob("lib/*/site-packages/vllm/distributed/kv_events.py")):
            return str(venv / "bin" / "python")
    return None


def _measure_one(python: str, kind: str) -> dict[str, float]:
    with zmq.Context() as context, _publisher_process(python, kind) as process:
        live, replay = context.socket(zmq.SUB), context.socket(zmq.DEALER)
        with live, replay:
            live_endpoint, replay_endpoint = _answer(process)
            live.rcvhwm, live.rcvtimeo, replay.rcvtimeo = 0, 30_000, 30_000
            live.subscribe(b"")
            live.connect(live_endpoint)
            replay.connect(replay_endpoint)
            time.sleep(0.5)

            def cpu_us(num_batches: int, pause_s: float = 0) -> float:
                """ZeroMQ's thread takes the batches meanwhile; they are counted afterwards."""
                print(num_batches, pause_s, file=process.stdin, flush=True)
                cpu_s = _answer(process)
                for _ in range(num_batches):
                    live.recv_multipart()
                return float(cpu_s) / num_batches * 1e6

            cpu_us(2 * BUFFER_STEPS)  # fills the buffer and the cache
            return {
                "cpu_us": statistics.median(cpu_us(NUM_BATCHES) for _ in range(NUM_ROUNDS)),
                "paced_cpu_us": cpu_us(NUM_PACED_BATCHES, 0.001),
                "reply_ms": statistics.median(_reply_ms(replay) for _ in range(25)),
            }


def _reply_ms(replay: zmq.Socket[Any]) -> float:
    last_seq = 2 * BUFFER_STEPS + NUM_ROUNDS * NUM_BATCHES + NUM_PACED_BATCHES - 1
    time.sleep(random.uniform(0, 0.1))
    start = time.perf_counter()
    replay.send_multipart([b"", last_seq.to_bytes(8)])
    assert replay.recv_multipart()[-2] == last_seq.to_bytes(8)
    elapsed_s = time.perf_counter() - start
    replay.recv_multipart()
    return elapsed_s * 1000


@contextmanager
def _publisher_process(python: str, kind: str) -> Iterator[subprocess.Popen[str]]:
    command = [python, "-P", __file__, "--serve", kind]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def _answer(process: subprocess.Popen[str]) -> Any:
    """vLLM logs to stdout too, so answers are marked."""
    assert process.stdout is not None
    return next(json.loads(line[1:]) for line in process.stdout if line.startswith("="))


def _serve(kind: str) -> None:
    """In the publisher's process: publish as many batches as each line of stdin asks for."""
    import gc

    if kind == "vllm":
        from vllm.distributed import kv_events as events

        class Publisher(events.ZmqEventPublisher):
            _is_bind_endpoint = staticmethod(lambda endpoint: True)  # stay on loopback

        publisher = Publisher(0, "tcp://127.0.0.1:0", "tcp://127.0.0.1:0")
        endpoints = [sock.last_endpoint.decode() for sock in (publisher._pub, publisher._replay)]
        flush = publisher._event_queue.join
    else:
        from kvevents import events
        from kvevents.publisher import ZmqEventPublisher

        publisher = ZmqEventPublisher(
            0, "tcp://127.0.0.1:0", "tcp://127.0.0.1:0", compact=kind == "compacting"
        )
        endpoints, flush = [publisher.endpoint, publisher.replay_endpoint], lambda: None
    print(f"={json.dumps(endpoints)}", flush=True)
    stream = _batches(events, evict=kind == "compacting")
    for line in sys.stdin:
        count, pause_s = int(line.split()[0]), float(line.split()[1])
        batches = [next(stream) for _ in range(count)]
        gc.collect()
        cpu_s = _cpu_s(publisher.publish, batches, pause_s, flush)
        print(f"={cpu_s - _cpu_s(id, batches, pause_s, flush)}", flush=True)


def _cpu_s(publish: Any, batches: list[Any], pause_s: float, flush: Any) -> float:
    start = time.process_time()
    for batch in batches:
        publish(batch)
        if pause_s:
            time.sleep(pause_s)
    flush()
    time.sleep(0.2)  # for ZeroMQ's thread to finish
    return time.process_time() - start


def _batches(events: Any, evict: bool) -> Iterator[Any]:
    """Prompts of 64 blocks. With `evict`, a full cache drops the oldest prompt from its tail."""
    rng = random.Random(0)
    tokens = [rng.randrange(100_000) for _ in range(BLOCKS_PER_BATCH * BLOCK_SIZE)]

    def block_hash(number: int) -> int:
        return number * 0x9E3779B97F4A7C15 % 2**64

    for first in range(0, sys.maxsize, BLOCKS_PER_BATCH):
        numbers = range(first, first + BLOCKS_PER_BATCH)
        parent = block_hash(first - 1) if first % 64 else None
        hashes = [block_hash(number) for number in numbers]
        batch = [events.BlockStored(hashes, parent, tokens, BLOCK_SIZE, None, "GPU", None)]
        if evict and first >= CACHED_BLOCKS:
            batch += [
                events.BlockRemoved([block_hash((number - CACHED_BLOCKS) ^ 63)], "GPU")
                for number in numbers
            ]
        yield events.KVEventBatch(time.time(), batch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, help="a venv that has vLLM")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        _serve(arguments.serve)
    else:
        from benchmarks.report import print_rows

        print_rows(measure(arguments.peers))
