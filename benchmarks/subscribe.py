"""`kvevents subscribe --json` beside a plain pyzmq and msgspec loop that prints the same.

Both read the same batches over loopback TCP and write to the null device. The figure is the
reader's CPU time for a batch, less that of a run which reads a single one.
"""

import argparse
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import zmq

from benchmarks.report import Row, print_rows
from kvevents.events import BlockRemoved, BlockStored, KVEventBatch

BLOCK_SIZE = 16
NUM_ROUNDS = 3
PLAIN_LOOP = """
import sys, msgspec, zmq

sock = zmq.Context().socket(zmq.SUB)
sock.subscribe(b"")
sock.connect(sys.argv[1])
decode, encode = msgspec.msgpack.Decoder().decode, msgspec.json.Encoder().encode
write = sys.stdout.buffer.write
for _ in range(int(sys.argv[-1])):
    topic, seq, payload = sock.recv_multipart()
    ts, events, rank = decode(payload)
    write(encode({"seq": int.from_bytes(seq), "rank": rank, "ts": ts, "events": events}) + b"\\n")
"""
PLAIN = ["-c", PLAIN_LOOP]
OURS = ["-m", "kvevents", "subscribe", "--json", "--show-tokens"]


def measure(peers: Path | None = None) -> list[Row]:
    rows = []
    for num_blocks, num_batches in (1, 100_000), (4, 100_000), (256, 5000):
        payload = _payload(num_blocks)
        rounds = [
            [_cpu_us(reader, payload, num_batches) for reader in (OURS, PLAIN)]
            for _ in range(NUM_ROUNDS)
        ]
        ours, plain = map(min, zip(*rounds, strict=True))
        path = f"subscribe --json, batches of {num_blocks} stored and removed"
        rows.append(Row(path, "us", ours, plain, "plain loop", 1))
    start_s = min(_run(OURS, _payload(1), 1)[1] for _ in range(NUM_ROUNDS))
    return [*rows, Row("subscribe: start, first batch and exit", "ms", start_s * 1000)]


def _payload(num_blocks: int) -> bytes:
    rng = random.Random(0)
    hashes = [rng.getrandbits(64) for _ in range(num_blocks)]
    tokens = [rng.randrange(100_000) for _ in range(num_blocks * BLOCK_SIZE)]
    removals = [BlockRemoved([rng.getrandbits(64)], "GPU") for _ in hashes]
    store = BlockStored(hashes, 1, tokens, BLOCK_SIZE, None, "GPU", None)
    return msgspec.msgpack.encode(KVEventBatch(time.time(), [*removals, store], 0))


def _cpu_us(reader: list[str], payload: bytes, count: int) -> float:
    return (_run(reader, payload, count)[0] - _run(reader, payload, 1)[0]) / count * 1e6


def _run(reader: list[str], payload: bytes, count: int) -> tuple[float, float]:
    """The reader's CPU time, and its time by the clock."""
    with zmq.Context() as context, context.socket(zmq.XPUB) as sock:
        sock.sndhwm, sock.linger, sock.rcvtimeo = 0, 0, 30_000
        sock.bind("tcp://127.0.0.1:0")
        command = [sys.executable, *reader, sock.last_endpoint.decode(), "--count", str(count)]
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        sock.recv()
        for seq in range(count):
            sock.send_multipart([b"", seq.to_bytes(8), payload])
        _, process.returncode, usage = os.wait4(process.pid, 0)
        assert process.returncode == 0
        return usage.ru_utime + usage.ru_stime, time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, help="unused: the peer needs nothing installed")
    print_rows(measure(parser.parse_args().peers))
