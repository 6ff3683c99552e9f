"""Running a server from the command line until it is told to stop."""

import asyncio
import contextlib
import gc
import logging
import signal
from contextlib import AbstractAsyncContextManager
from typing import Any

import uvloop

from kvevents.limits import allow_open_files


def serve_until_signalled(server: AbstractAsyncContextManager[Any]) -> None:
    """Enter `server` on uvloop, and leave it on SIGTERM or Ctrl-C. A second signal hurries that."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("kvevents").setLevel(logging.INFO)
    allow_open_files()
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
