"""What most tests need: free ports, waiting on a condition, and the outside data."""

import asyncio
import random
import socket
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[1]
SHARED = REPOSITORY.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the outside data is absent")

_ports = random.SystemRandom()
_given = set()  # A port may not be bound yet when the next is picked.


def free_port(count=1):
    """The first of `count` free consecutive ports, below the range the kernel hands out."""
    while True:
        base = _ports.randrange(10_000, 32_000)
        if not _given.isdisjoint(ports := range(base, base + count)):
            continue
        try:
            with ExitStack() as stack:
                for port in ports:
                    stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
        except OSError:
            continue
        _given.update(ports)
        return base


def free_endpoint(count=1):
    return f"tcp://127.0.0.1:{free_port(count)}"


def wait_until(condition, timeout_s=20):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)
    return value


async def eventually(condition, timeout_s=20):
    """`wait_until`, leaving the event loop free."""
    return await asyncio.to_thread(wait_until, condition, timeout_s)
