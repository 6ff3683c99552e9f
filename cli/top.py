"""`kvevents top`."""

import os
import select
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count as count_from
from typing import TYPE_CHECKING

import click
from rich.console import Console

from kvevents.cli.inputs import Inputs, Number, takes_inputs
from kvevents.cli.terminal import console, until_stopped

if TYPE_CHECKING:
    from kvevents.cli.watching import Watch

MAX_CATCH_UP_S = 10  # before a table is printed anyway


@click.command()
@takes_inputs()
@click.option(
    "--interval",
    "interval_s",
    type=Number(0.05, 3600),
    metavar="S",
    default=1,
    help="Seconds between updates.  [default: 1]",
)
@click.option(
    "--count",
    type=click.IntRange(0),
    metavar="N",
    help="Print N plain tables, or with 0 go on.  [default: 1 unless on a terminal]",
)
def top(inputs: Inputs, interval_s: float, count: int | None) -> None:
    """Watch every rank's cache and stream health.

    SOURCE is a ZeroMQ endpoint, an engine's URL, a gateway's admin URL, or a recording.

    \b
    Columns:
      gpu, cpu, disk  blocks held in each tier
      in/s, out/s     blocks stored and evicted a second
      age             how long the blocks last evicted had been cached (median)
      lag             from the engine's timestamp to arrival, clock skew included
      gaps, restarts  of the stream, since it was first read
      load            a gateway's requests in flight
      pred, got       the hit rate that it predicted, and that the engine delivered

    \b
    Examples:
      kvevents top http://127.0.0.1:8081
      kvevents top http://gpu-1:8000 http://gpu-2:8000
      kvevents top bug.jsonl
    """
    out = console()
    with Console(stderr=True).status("Starting (the index compiles on its first run)"):
        from kvevents.cli.dashboard import draw
        from kvevents.cli.watching import watch
    with until_stopped() as stop, watch(inputs) as fleet:
        if fleet.is_recording:
            while not fleet.is_settled() and not stop.is_set():
                fleet.poll()
            count = 1
        elif count is None and sys.stdout.isatty() and not out.is_dumb_terminal:
            _run_screen(fleet, interval_s, stop)
            return
        for number in count_from() if count == 0 else range(count or 1):
            if not fleet.is_recording:
                _poll_until(fleet, stop.is_set, interval_s)
            if number == 0:
                _poll_until(fleet, lambda: stop.is_set() or fleet.is_settled(), MAX_CATCH_UP_S)
            if stop.is_set():
                return
            table = draw(fleet.picture(), out.width if out.is_terminal else 120, None)
            out.print("\n" if number else "", table, sep="", soft_wrap=True)


def _poll_until(fleet: "Watch", condition: Callable[[], object], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline and not condition():
        fleet.poll()


def _run_screen(fleet: "Watch", interval_s: float, stop: threading.Event) -> None:
    from kvevents.cli.dashboard import draw

    out, page, wait_s = console(), 0, min(interval_s, 0.2)
    with out.screen() as screen, _keyboard() as has_key:
        while not stop.is_set():
            _poll_until(fleet, lambda: stop.is_set() or has_key(), wait_s)
            wait_s, keys = interval_s, os.read(sys.stdin.fileno(), 64) if has_key() else None
            if keys is not None and (not keys or b"q" in keys):
                return
            page += (keys or b"").count(b" ")
            screen.update(draw(fleet.picture(), out.width, out.height, page))


@contextmanager
def _keyboard() -> Iterator[Callable[[], bool]]:
    """Lets keys through one by one. Yields a function that says whether one is waiting."""
    import termios
    import tty

    with ExitStack() as stack:
        if not sys.stdin.isatty():
            yield lambda: False
            return
        stack.enter_context(suppress(termios.error))  # the terminal may be gone by the end
        stack.callback(
            termios.tcsetattr, sys.stdin, termios.TCSAFLUSH, termios.tcgetattr(sys.stdin)
        )
        tty.setcbreak(sys.stdin, termios.TCSANOW)
        yield lambda: bool(select.select([sys.stdin], [], [], 0)[0])
