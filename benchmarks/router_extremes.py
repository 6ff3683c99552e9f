"""The router away from the usual case, beside Dynamo: other dialects, sizes and callers."""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.report import Row
from benchmarks.router import Contender, Workload, compare
from benchmarks.streams import Fleet
from kvevents.router import Router

DIALECTS = {
    "one-block batches": (Fleet(num_blocks=2048, blocks_per_batch=1), 150_000, 50_000),
    "page size 1": (Fleet(block_size=1, blocks_per_batch=8192), 1_500_000, 500_000),
    "byte hashes": (Fleet(num_blocks=8192, byte_hashes=True), 800_000, 500_000),
    "array events": (Fleet(num_blocks=8192, arrays=True), 800_000, 500_000),
    "hybrid model": (Fleet(num_blocks=8192, hybrid=True), 800_000, 500_000),
    "2 ranks": (Fleet(num_ranks=2), 800_000, 500_000),
    "512 ranks": (Fleet(num_ranks=512, num_blocks=1024), 1_200_000, 500_000),
}


def measure(peers: Path | None, trace: Path | None = None) -> list[Row]:
    rows = [row for name in DIALECTS for row in _dialect(name, peers, trace)]
    return rows + _callers(peers, trace) + _ten_times(peers, trace) + _queues() + _start()


def _dialect(name: str, peers: Path | None, trace: Path | None) -> list[Row]:
    fleet, num_blocks, blocks_per_s = DIALECTS[name]
    workload = Workload(fleet, trace, num_blocks)

    def trial(router: Contender) -> list[Row]:
        cpu_ns, _ = router.ingest(workload.phases[0], blocks_per_s)
        router.load_prompts()
        return [
            Row(f"{name}: CPU per block", "ns", cpu_ns),
            Row(f"{name}: place a list", "us", router.place_us(None, True, 500)),
        ]

    return compare(peers, workload, trial)


def _callers(peers: Path | None, trace: Path | None) -> list[Row]:
    workload = Workload(Fleet(), trace, 500_000)

    def trial(router: Contender) -> list[Row]:
        router.ingest(workload.phases[0])
        router.load_prompts()
        threaded_us = router.call("place_in_threads", 8, 2000) * 1e6
        return [
            Row("16 tokens: place a list", "us", router.place_us(16, True)),
            Row("1,000,000 tokens: place a list", "us", router.place_us(1_000_000, True, 9)),
            Row("8 threads, 512 tokens: wall time a placement", "us", threaded_us),
        ]

    return compare(peers, workload, trial)


def _ten_times(peers: Path | None, trace: Path | None) -> list[Row]:
    workload = Workload(Fleet(num_ranks=160), trace, 3_000_000, 5_000_000)
    first, growing = workload.phases

    def trial(router: Contender) -> list[Row]:
        cpu_ns, num_bytes = router.ingest(first)
        router.load_prompts()
        times_us = router.place_while_ingesting_us(growing)
        size = f"160 ranks, {growing.num_cached / 1e6:.1f}M blocks"
        return [
            Row("160 ranks, filling: CPU per block", "ns", cpu_ns),
            Row("160 ranks, filling: memory per block", "B", num_bytes),
            Row("160 ranks, filling: slowest placement", "us", times_us.max()),
            Row(f"{size}: place a list", "us", router.place_us(None, True, 500)),
        ]

    return compare(peers, workload, trial)


def _queues() -> list[Row]:
    return [
        Row(f"acquire with {size:,} waiting: CPU a request", "us", asyncio.run(_drain(size)) * 1e6)
        for size in (100, 10_000)
    ]


async def _drain(num_requests: int) -> float:
    """All arrive at once at 16 ranks. Each is booked in its turn, and then ends."""

    async def request(number: int) -> None:
        with await router.acquire(np.arange(8192) + number):
            await asyncio.sleep(0)

    with Router(max_wait_s=10**6) as router:
        router.add_engine("a", events="inproc://silent", dp_size=16)
        start = time.process_time()
        await asyncio.gather(*map(request, range(num_requests)))
        return (time.process_time() - start) / num_requests


def _start() -> list[Row]:
    script = "import kvevents.router as k; r = k.Router(); r.add_engine('a'); r.place([1])"
    command = [sys.executable, "-P", "-c", script]
    rows = []
    with tempfile.TemporaryDirectory() as cache:
        for state in ("empty", "filled"):
            start = time.perf_counter()
            subprocess.run(command, env=os.environ | {"NUMBA_CACHE_DIR": cache}, check=True)
            rows.append(Row(f"Start, {state} numba cache", "s", time.perf_counter() - start))
    return rows
