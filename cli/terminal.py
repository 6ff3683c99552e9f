"""What the commands share in facing a person: safe text, figures, and stopping on a signal."""

import errno
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from rich.console import Console


def printable(text: object, limit: int = 500) -> str:
    """Text from the wire on one line, with control characters spelt out."""
    whole = str(text)
    shown = whole if len(whole) <= limit else f"{whole[: limit - 1]}…"
    if shown.isprintable():
        return shown
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in shown)


def note(message: str) -> None:
    click.echo(printable(message), err=True)


def console() -> "Console":
    """For stdout. It reads no markup, as names from the wire pass through it."""
    from rich.console import Console

    class PipeAwareConsole(Console):
        def on_broken_pipe(self) -> None:
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))

    return PipeAwareConsole(markup=False, emoji=False, highlight=False)


def counted(number: int, noun: str) -> str:
    ending = "" if number == 1 else "es" if noun.endswith(("ch", "ss")) else "s"
    return f"{number:,} {noun}{ending}"


def short_number(number: float) -> str:
    """At most five characters wide."""
    for unit, size in ("G", 1e9), ("M", 1e6), ("k", 1e3):
        if number >= 0.9995 * size and number >= 10_000:
            return f"{number / size:.3g}{unit}"
    return f"{number:.0f}"


def short_duration(seconds: float) -> str:
    for unit, size in ("d", 86_400), ("h", 3600), ("m", 60), ("s", 0.5):
        if seconds >= 2 * size:
            return f"{min(seconds / max(size, 1), 999):.0f}{unit}"
    return f"{seconds * 1000:.{1 if seconds < 0.0095 else 0}f}ms"


@contextmanager
def until_stopped() -> Iterator[threading.Event]:
    """An event that Ctrl-C or SIGTERM sets. A closed pipe ends the block quietly."""
    stop, signals = threading.Event(), (signal.SIGINT, signal.SIGTERM)

    def on_signal(*_: object) -> None:
        if stop.is_set():  # the first did not help, perhaps as nobody reads our output
            raise KeyboardInterrupt
        stop.set()
        if os.isatty(2):
            os.write(2, b"\r")  # so that the next line covers the echoed ^C

    on_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, on_signal) for number in signals if on_main_thread}
    try:
        yield stop
    except BrokenPipeError:
        with suppress(OSError):  # or the interpreter's last flush would complain
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
