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
from contextlib import contextmanager, suppress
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


def tokens_per_s(url: str, load: Load, seed: int) -> float:
    """Each seed has its own prompts, so every round starts cold."""
    draw = partial(random.Random(f"{load.name} {seed}").choices, range(100, 40_000))
    shared = draw(k=load.num_shared_tokens)
    prompts = [shared + draw(k=load.num_own_tokens) for _ in range(load.num_requests)]
    started = time.perf_counter()
    with ThreadPoolExecutor(load.num_clients) as clients:
        num_tokens = sum(clients.map(partial(complete, url, load.temperature), prompts))
    return num_tokens / (time.perf_counter() - started)


@contextmanager
def serving(command: list[str], env: dict[str, str]) -> Iterator[tuple[str, float]]:
    """The server's URL, and how long it took to answer /health."""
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
        yield url, time.perf_counter() - started
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def is_ready(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
        return True
    return False


def figures(command: list[str], env: dict[str, str]) -> list[float]:
    with serving(command, env) as (url, ready_s):
        rates = [max(tokens_per_s(url, load, n) for n in range(NUM_ROUNDS)) for load in LOADS]
    return [ready_s, *rates]


def measure(peers: Path | None) -> list[Row]:
    """`peers` is a venv that has vLLM. Both engines publish their events."""
    locate(MODEL, "*.json")
    folder = str(locate(MODEL, "model*.safetensors"))
    command = [sys.executable, "-m", "kvevents", "engine", "--model", folder]
    ours = figures([*command, "--num-blocks", NUM_BLOCKS], {})
    theirs: list[float] | list[None] = [None] * len(ours)
    if peers is not None:
        live, replay = (f"tcp://*:{free_port()}" for _ in range(2))
        events = {"enable_kv_cache_events": True, "endpoint": live, "replay_endpoint": replay}
        command = [str(peers / "bin" / "vllm"), "serve", folder, "--enforce-eager"]
        command += ["--kv-cache-memory-bytes", str(2**28), "--num-gpu-blocks-override", NUM_BLOCKS]
        theirs = figures([*command, "--kv-events-config", json.dumps(events)], VLLM_ENV)
    rows = [Row("Engine: start until ready", "s", ours[0], theirs[0], "vLLM", 4)]
    for load, our_rate, their_rate in zip(LOADS, ours[1:], theirs[1:], strict=True):
        rows.append(Row(f"Engine: {load.name}", "tokens/s", our_rate, their_rate, "vLLM", 2, True))
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, metavar="VENV_DIR", help="a venv that has vLLM")
    print_rows(measure(parser.parse_args().peers))
