"""Running a server from the command line until it is told to stop."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
from contextlib import AbstractAsyncContextManager
from typing import Any

import uvloop


def serve_until_signalled(server: AbstractAsyncContextManager[Any]) -> None:
    """Enter `server` on uvloop, and leave it on SIGTERM or Ctrl-C. A second signal hurries that."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("kvevents").setLevel(logging.INFO)
    _allow_all_open_files()
    with contextlib.suppress(asyncio.CancelledError, KeyboardInterrupt):
        uvloop.run(_hold(server))


async def _hold(server: AbstractAsyncContextManager[Any]) -> None:
    if (task := asyncio.current_task()) is not None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    async with server:
        gc.freeze()  # Each full collection would otherwise walk every imported module, mid-stream.
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Future()


def _allow_all_open_files() -> None:
    """The usual soft limit, 1,024, is reached by a few hundred streams."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):  # macOS refuses its own "unlimited"
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
