"""What the gateway costs, beside vllm-router: `python -m benchmarks.gateway [--peers VENV_DIR]`.

Each runs as its users start it, in front of two engines that answer at once and hold every
prompt. CPU is that of the whole process. The gateways take turns, and each one's best round counts.
"""

import argparse
import asyncio
import json
import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics

import uvloop

from benchmarks import instant_engine
from benchmarks.instant_engine import NUM_CHUNKS, NUM_ENGINES, prompts
from benchmarks.report import Row, print_rows
from kvevents.chat import ChatTokenizer, TokenizerError
from kvevents.router.gateway.upstream import Upstream, UpstreamError
from tests.support import free_port

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_ROUNDS = 3
NUM_CLIENTS = 16
NUM_STREAMS = 64


class Server:
    def __init__(self, port: int, pid: int = 0) -> None:
        self.upstream = Upstream(f"http://127.0.0.1:{port}", "localhost")
        self._cpu_clock = ~pid << 3 | 2  # Linux's clock_getcpuclockid

    def cpu_s(self) -> float:
        return time.clock_gettime(self._cpu_clock)

    async def call(self, path: bytes, body: bytes = b"") -> int:
        """Returns the number of the engine that answered."""
        headers = b"content-type: application/json\r\naccept: */*\r\nuser-agent: benchmark\r\n"
        answer = await self.upstream.request(b"POST" if body else b"GET", path, headers, body)
        with closing(answer):
            text = await answer.whole()
            if answer.status != 200:
                raise UpstreamError(f"status {answer.status}: {text!r}")
            return int(answer.headers.get(b"x-engine", -1))

    async def time_s(self, path: bytes, body: bytes) -> float:
        start_s = time.perf_counter()
        await self.call(path, body)
        return time.perf_counter() - start_s

    async def ready(self) -> None:
        async with asyncio.timeout(120):
            while True:
                try:
                    await self.call(b"/health")
                    return
                except UpstreamError:
                    await asyncio.sleep(0.1)

    async def cpu_us_per_call(self, bodies: list[bytes], num_calls: int, num_clients: int) -> float:
        async def client(first: int) -> None:
            for number in range(first, num_calls, num_clients):
                await self.call(b"/v1/completions", bodies[number % len(bodies)])

        before_s = self.cpu_s()
        await asyncio.gather(*map(client, range(num_clients)))
        return (self.cpu_s() - before_s) / num_calls * 1e6

    async def follows_the_cache(self, bodies: list[bytes]) -> None:
        """Both must be doing the work that they are timed for."""
        holders = [number % NUM_ENGINES for number in reversed(range(len(bodies)))]
        async with asyncio.timeout(20):
            while [await self.call(b"/v1/completions", body) for body in bodies[::-1]] != holders:
                await asyncio.sleep(0.1)


def completions(length: int, stream: bool = False) -> list[bytes]:
    fields = {"stream": stream, "model": "m", "max_tokens": NUM_CHUNKS}
    return [json.dumps(fields | {"prompt": prompt}).encode() for prompt in prompts(length)]


def chats(tokenizer: ChatTokenizer, num_tokens: int) -> Iterator[bytes]:
    """Conversations of 300 tokens a turn, cut from Python's own manual."""
    token_ids = tokenizer.encode(" ".join(" ".join(topics.values()).split())).tolist()
    turns = [tokenizer.decode(token_ids[at : at + 300]) for at in range(0, len(token_ids), 300)]
    for first in range(len(turns)):
        texts = islice(cycle(turns), first, first + num_tokens // 300)
        roles = cycle(["assistant", "user"])
        messages = [{"role": r, "content": text} for r, text in zip(roles, texts, strict=False)]
        yield json.dumps({"model": "m", "messages": messages}).encode()


async def added_latency_ms(gateway: Server, engine: Server, bodies: list[bytes]) -> float:
    path = b"/v1/chat/completions"
    added = [await gateway.time_s(path, body) - await engine.time_s(path, body) for body in bodies]
    return statistics.median(added) * 1e3


async def delay_by_long_chats_ms(gateway: Server, long_chat: bytes) -> float:
    """The 99th percentile of a short request's time, while long chats arrive 20 a second."""

    async def send_long_chats() -> None:
        for _ in range(60):
            await asyncio.gather(
                gateway.call(b"/v1/chat/completions", long_chat), asyncio.sleep(0.05)
            )

    times_s, [short, *_] = [], completions(256)
    sending = asyncio.create_task(send_long_chats())
    while not sending.done():
        times_s.append(await gateway.time_s(b"/v1/completions", short))
        await asyncio.sleep(0.002)
    await sending
    return statistics.quantiles(times_s, n=100)[-1] * 1e3


async def compare(gateways: list[Server], engines: list[Server]) -> list[Row]:
    for server in [*engines, *gateways]:
        await server.ready()
    await asyncio.sleep(1)  # vllm-router answers before it has subscribed.
    for engine in engines:
        await engine.call(b"/announce")
    for gateway in gateways:
        await gateway.follows_the_cache(completions(256))
    rows = []
    for path, bodies, num_calls, num_clients, units_a_call, target in [
        ("request, 12,000 token ids", completions(12_000), 1000, NUM_CLIENTS, 1, 2),
        ("request, 256 token ids", completions(256), 8000, NUM_CLIENTS, 1, 0.4),
        ("streamed chunk", completions(256, True), NUM_STREAMS, NUM_STREAMS, NUM_CHUNKS, 0.4),
    ]:
        rounds = [
            [await gateway.cpu_us_per_call(bodies, num_calls, num_clients) for gateway in gateways]
            for _ in range(NUM_ROUNDS)
        ]
        ours, *peer = (min(figures) / units_a_call for figures in zip(*rounds, strict=True))
        peer_us = peer[0] if peer else None
        rows.append(Row(f"Gateway CPU per {path}", "us", ours, peer_us, "vllm-router", target))
    return rows


@contextmanager
def running(command: list[str], port: int) -> Iterator[Server]:
    with subprocess.Popen([*command, "--port", str(port)], stdout=subprocess.DEVNULL) as process:
        try:
            yield Server(port, process.pid)
        finally:
            process.kill()


def vllm_router(peers: Path, ports: list[int]) -> list[str]:
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    command = [str(peers / "bin/vllm-router"), "--worker-urls", *urls, "--policy", "kv_aware"]
    for url, port in zip(urls, ports, strict=True):
        command += ["--kv-event-source", f"{url}=tcp://127.0.0.1:{port + 1}"]
        command += ["--kv-event-replay-source", f"{url}=tcp://127.0.0.1:{port + 2}"]
    command += ["--kv-event-model", "m", "--host", "127.0.0.1", "--log-level", "error"]
    return [*command, "--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]


async def run(peers: Path | None, tokenizer: ChatTokenizer | None, ports: list[int]) -> list[Row]:
    engines = [Server(port) for port in ports]
    for engine in engines:
        await engine.ready()
    ours = [sys.executable, "-m", "kvevents", "gateway"]
    ours += [f"--engine=http://127.0.0.1:{port}" for port in ports]
    commands = [[*ours, "--tokenizer", TOKENIZER] if tokenizer else ours]
    if peers is not None:
        commands.append(vllm_router(peers, ports))
    with ExitStack() as stack:
        gateways = [stack.enter_context(running(command, free_port(2))) for command in commands]
        rows = await compare(gateways, engines)
        if tokenizer is not None:
            added_ms = await added_latency_ms(gateways[0], engines[0], [*chats(tokenizer, 12_000)])
            path = "Latency that the gateway adds to a 12,000-token chat"
            rows.append(Row(path, "ms", added_ms, 2, "(the limit we set)", 1))
            delay_ms = await delay_by_long_chats_ms(gateways[0], next(chats(tokenizer, 100_000)))
            rows.append(Row("  p99 of a short request amid 100,000-token chats", "ms", delay_ms))
    return rows


def measure(peers: Path | None) -> list[Row]:
    try:
        tokenizer = ChatTokenizer.load(TOKENIZER)
    except TokenizerError as error:
        print(f"leaving out the chat: {error}", file=sys.stderr)
        tokenizer = None
    ports = [free_port(3) for _ in range(NUM_ENGINES)]
    engines = multiprocessing.get_context("spawn").Process(
        target=instant_engine.serve, args=[ports]
    )
    engines.start()
    try:
        return uvloop.run(run(peers, tokenizer, ports))
    finally:
        engines.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, metavar="VENV_DIR")
    print_rows(measure(parser.parse_args().peers))
