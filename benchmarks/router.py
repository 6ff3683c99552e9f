"""The router beside Dynamo's `SelectionService`, each fed over TCP from this process."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import zmq

from benchmarks.report import Row
from benchmarks.streams import VOCABULARY, Announcer, Fleet, Tokens, prompts
from kvevents.limits import allow_open_files

BLOCKS_PER_S = 500_000


@dataclass
class Phase:
    messages: list[tuple[int, bytes]]
    marker: list[int]
    num_blocks: int  # stored or removed
    num_cached: int  # at its end


class Workload:
    """Streams in phases of so many blocks each, and the prompts that come after the first."""

    def __init__(self, fleet: Fleet, trace: Path | None, *phase_blocks: int) -> None:
        self.fleet, self.phases = fleet, []
        announcer, source = Announcer(fleet), _endless(trace)
        for num_blocks in phase_blocks:
            messages, before = [], announcer.num_announced
            while announcer.num_announced - before < num_blocks:
                messages += announcer.serve(next(source))
            marker = np.full(fleet.block_size + 1, VOCABULARY + len(self.phases))
            for rank in range(fleet.num_ranks):
                messages += announcer.serve(marker[:-1], rank)
            announced = announcer.num_announced - before
            self.phases.append(Phase(messages, marker.tolist(), announced, announcer.num_cached))
            if len(self.phases) == 1:
                self.prompts = list(islice(source, 500))


def _endless(trace: Path | None) -> Iterator[Tokens]:
    for turn in range(VOCABULARY):
        for prompt in prompts(trace):
            yield (prompt + turn) % VOCABULARY


class Contender:
    def __init__(self, process: "subprocess.Popen[str]", workload: Workload) -> None:
        self._process, self._workload = process, workload
        self.hits = 0  # of all the prompts
        self.context = zmq.Context()
        self._sockets = [self.context.socket(zmq.XPUB) for _ in range(workload.fleet.num_ranks)]
        self._next_seq = [0] * len(self._sockets)
        for sock in self._sockets:
            sock.sndhwm, sock.rcvtimeo = 0, 120_000
            sock.bind("tcp://127.0.0.1:0")
        endpoints = [sock.last_endpoint.decode() for sock in self._sockets]
        self.call("follow", endpoints, workload.fleet.block_size)
        for sock in self._sockets:
            sock.recv()  # its subscription

    def begin(self, *request: Any) -> None:
        print(json.dumps(request), file=self._process.stdin, flush=True)

    def result(self) -> Any:
        assert self._process.stdout is not None
        return json.loads(self._process.stdout.readline())

    def call(self, *request: Any) -> Any:
        self.begin(*request)
        return self.result()

    def send(self, phase: Phase, blocks_per_s: float) -> None:
        start, interval_s = time.monotonic(), phase.num_blocks / blocks_per_s / len(phase.messages)
        for i, (rank, payload) in enumerate(phase.messages):
            if (ahead_s := start + i * interval_s - time.monotonic()) > 0.001:
                time.sleep(ahead_s)
            self._sockets[rank].send_multipart([b"", self._next_seq[rank].to_bytes(8), payload])
            self._next_seq[rank] += 1

    def ingest(self, phase: Phase, blocks_per_s: float = BLOCKS_PER_S) -> tuple[float, float]:
        """Nanoseconds of CPU for each block announced, and bytes for each block cached."""
        cpu_before, bytes_before = self.call("usage")
        self.send(phase, blocks_per_s)
        cpu_after, bytes_after = self.await_end(phase)
        cpu_ns = (cpu_after - cpu_before) / phase.num_blocks * 1e9
        return cpu_ns, (bytes_after - bytes_before) / phase.num_cached

    def await_end(self, phase: Phase) -> Any:
        if (usage := self.call("await_marker", phase.marker, len(self._sockets))) is None:
            raise TimeoutError(f"the last store never showed, with {self._workload.fleet}")
        return usage

    def load_prompts(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            np.savez(path := f"{folder}/prompts.npz", *self._workload.prompts)
            self.hits = self.call("load_prompts", path)

    def place_us(self, length: int | None, as_list: bool, count: int = 2000) -> float:
        return float(np.median(self.call("place", length, as_list, count)) * 1e6)

    def place_while_ingesting_us(self, phase: Phase) -> Any:
        """About one placement a millisecond, for most of the time that the phase takes."""
        self.begin("place", None, True, int(phase.num_blocks / BLOCKS_PER_S * 500), 0.001)
        self.send(phase, BLOCKS_PER_S)
        times = np.array(self.result()) * 1e6
        self.await_end(phase)
        return times


@contextmanager
def contender(peers: Path | None, workload: Workload) -> Iterator[Contender]:
    """Dynamo from that venv, or else ours."""
    allow_open_files()
    python, name = (peers / "bin/python", "dynamo") if peers else (sys.executable, "ours")
    command = [python, "-P", Path(__file__).with_name("contender.py"), name]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        running = Contender(process, workload)
        try:
            yield running
        finally:
            running.context.destroy(linger=0)


def compare(
    peers: Path | None, workload: Workload, trial: Callable[[Contender], list[Row]]
) -> list[Row]:
    """Run the trial on ours and then on Dynamo."""
    with contender(None, workload) as ours:
        rows = trial(ours)
    if peers is None:
        return rows
    with contender(peers, workload) as dynamo:
        try:
            theirs = trial(dynamo)
        except TimeoutError as error:
            print(f"Leaving Dynamo out: {error}", file=sys.stderr)
            return rows
    if ours.hits != dynamo.hits and not workload.fleet.hybrid:
        raise AssertionError(f"we find {ours.hits} cached tokens and Dynamo {dynamo.hits}")
    return [
        row._replace(peer=peer.ours, peer_name="Dynamo")
        for row, peer in zip(rows, theirs, strict=True)
    ]


def measure(peers: Path | None, trace: Path | None = None) -> list[Row]:
    workload = Workload(Fleet(), trace, 3_000_000, 2_000_000)
    first, second = workload.phases

    def trial(router: Contender) -> list[Row]:
        cpu_ns, num_bytes = router.ingest(first)
        router.load_prompts()
        rows = [
            Row("Ingest over ZMQ, CPU per block", "ns", cpu_ns, target=3),
            Row("Resident memory per cached block", "B", num_bytes, target=2),
        ]
        for form, target in (("list", 4), ("array", 10)):
            for length, size in ((None, "trace-sized"), (512, "512 tokens")):
                time_us = router.place_us(length, form == "list")
                path = f"Place, first token, release: {form}, {size}"
                rows.append(Row(path, "us", time_us, target=target))
        p99_us = np.percentile(router.place_while_ingesting_us(second), 99)
        return [*rows, Row("p99 of that while ingesting 500,000 blocks/s", "us", p99_us, target=1)]

    return compare(peers, workload, trial)
