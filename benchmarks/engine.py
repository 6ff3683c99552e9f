"""Our engine beside vLLM's CPU build: one model, dtype, cache and load, through the HTTP API.

vLLM listens on every interface, so run this in a network namespace that has only loopback,
with the model already downloaded and HF_HUB_OFFLINE=1.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.report import Row, print_rows
from kvevents.engine.checkpoint import locate
from tests.support import free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_BLOCKS = "360"
NUM_OUTPUT_TOKENS = 64
NUM_ROUNDS = 3
VLLM_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": str(os.cpu_count()),
}


class Load(NamedTuple):
    name: str
    num_requests: int
    num_clients: int
    num_shared_tokens: int
    num_own_tokens: int
    temperature: float = 0


class Server(NamedTuple):
    url: str
    process_group: int
    ready_s: float


LOADS = [
    Load("12 clients, 512 shared and 32 own tokens in", 24, 12, 512, 32),
    Load("12 clients, 300 own tokens in, sampled", 12, 12, 0, 300, temperature=0.8),
    Load("one client, 64 tokens in", 1, 1, 0, 64),
]


def complete(url: str, temperature: float, prompt: list[int]) -> int:
    body = {"model": "m", "prompt": prompt, "max_tokens": NUM_OUTPUT_TOKENS, "ignore_eos": True}
    data = json.dumps(body | {"temperature": temperature}).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", data, headers)
    with urllib.request.urlopen(request) as response:
        return int(json.load(response)["usage"]["completion_tokens"])


def tokens_per_s(server: Server, load: Load, seed: int) -> float:
    """Each seed has its own prompts, so every round starts cold."""
    draw = partial(random.Random(f"{load.name} {seed}").choices, range(100, 40_000))
    shared = draw(k=load.num_shared_tokens)
    prompts = [shared + draw(k=load.num_own_tokens) for _ in range(load.num_requests)]
    os.killpg(server.process_group, signal.SIGCONT)
    started = time.perf_counter()
    with ThreadPoolExecutor(load.num_clients) as clients:
        num_tokens = sum(clients.map(partial(complete, server.url, load.temperature), prompts))
    elapsed_s = time.perf_counter() - started
    os.killpg(server.process_group, signal.SIGSTOP)
    return num_tokens / elapsed_s


@contextmanager
def serving(command: list[str], env: dict[str, str]) -> Iterator[Server]:
    """Gives the server paused, so that it takes no CPU from the other."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [*command, "--served-model-name", "m", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--dtype", "bfloat16", "--max-model-len", "1024", "--block-size", "32"]
    started = time.perf_counter()
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(
        command, env=os.environ | env, stdout=quiet, stderr=quiet, process_group=0
    )
    try:
        while not is_ready(url):
            if process.poll() is not None:
                raise RuntimeError(f"this exited with {process.returncode}: {' '.join(command)}")
            time.sleep(0.02)
        os.killpg(process.pid, signal.SIGSTOP)
        yield Server(url, process.pid, time.perf_counter() - started)
    finally:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGCONT)
            process.terminate()
            process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def is_ready(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
        return True
    return False


def vllm_command(peers: Path, folder: str) -> list[str]:
    live, replay = (f"tcp://*:{free_port()}" for _ in range(2))
    events = {"enable_kv_cache_events": True, "endpoint": live, "replay_endpoint": replay}
    command = [str(peers / "bin" / "vllm"), "serve", folder, "--enforce-eager"]
    command += ["--kv-cache-memory-bytes", str(2**28), "--num-gpu-blocks-override", NUM_BLOCKS]
    return [*command, "--kv-events-config", json.dumps(events)]


def row(path: str, unit: str, figures: list[float], target: float) -> Row:
    ours, theirs, *_ = *figures, None
    return Row(f"Engine: {path}", unit, ours, theirs, "vLLM", target, unit == "tokens/s")


def measure(peers: Path | None) -> list[Row]:
    """`peers` is a venv that has vLLM. The engines take turns, and each one's best round counts."""
    locate(MODEL, "*.json")
    folder = str(locate(MODEL, "model*.safetensors"))
    ours = [sys.executable, "-m", "kvevents", "engine", "--model", folder]
    with ExitStack() as stack:
        servers = [stack.enter_context(serving([*ours, "--num-blocks", NUM_BLOCKS], {}))]
        if peers is not None:
            servers.append(stack.enter_context(serving(vllm_command(peers, folder), VLLM_ENV)))
        rows = [row("start until ready", "s", [server.ready_s for server in servers], 4)]
        for load in LOADS:
            rounds = [[tokens_per_s(s, load, n) for s in servers] for n in range(NUM_ROUNDS)]
            best = [max(rates) for rates in zip(*rounds, strict=True)]
            rows.append(row(load.name, "tokens/s", best, 2))
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, metavar="VENV_DIR", help="a venv that has vLLM")
    print_rows(measure(parser.parse_args().peers))
