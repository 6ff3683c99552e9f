"""The demo's fleet: ranks as processes, a router that follows their sockets, and some users."""

import asyncio
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count
from time import monotonic
from typing import IO, TYPE_CHECKING, Self, cast

import msgspec

from kvevents.cli.simulation.results import Outcome
from kvevents.cli.simulation.trace import Session, Trace, Turn
from kvevents.errors import KVEventsError

if TYPE_CHECKING:
    from kvevents.router import Router

Answers = asyncio.Queue[tuple[int, bool]]  # cached tokens, and whether the request has ended


class DemoError(KVEventsError):
    """A rank's process failed."""


class RankProcess:
    def __init__(self, number: int, num_blocks: int, block_size: int) -> None:
        # -P keeps the working directory, which may hold any module, off the path.
        command = [sys.executable, "-P", "-m", "kvevents.cli.simulation.rank_process"]
        command += map(str, (number, num_blocks, block_size))
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._stdin = cast(IO[bytes], self._process.stdin)
        self._answers: dict[str, Answers] = {}
        self._names = map(str, count())

    async def endpoints(self) -> list[str]:
        """Call this first. Returns its live and replay addresses once they are bound."""
        self._reader = asyncio.StreamReader()
        self._pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(self._reader), self._process.stdout
        )
        return msgspec.json.decode(await self._line(), type=list[str])

    def send(self, token_ids: list[int], max_tokens: int) -> Answers:
        name = next(self._names)
        with suppress(BrokenPipeError):  # `listen` says so
            self._stdin.write(msgspec.json.encode([name, token_ids, max_tokens]) + b"\n")
            self._stdin.flush()
        return self._answers.setdefault(name, asyncio.Queue())

    async def listen(self) -> None:
        try:
            while True:
                name, cached_tokens, has_ended = msgspec.json.decode(await self._line())
                self._answers[name].put_nowait((cached_tokens, has_ended))
                if has_ended:
                    del self._answers[name]
        finally:
            self._pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.terminate()
        with suppress(BrokenPipeError):
            self._process.__exit__(None, None, None)

    async def _line(self) -> bytes:
        if not (line := await self._reader.readline()):
            raise DemoError(f"a rank's process has ended with status {self._process.wait()}")
        return line


class LiveFleet:
    def __init__(self, ranks: list[RankProcess], router: "Router") -> None:
        self.outcomes: list[Outcome] = []  # of the last trace's requests that have ended
        self._ranks, self.router = ranks, router

    async def connect(self) -> list[list[str]]:
        """Call this first. Returns each rank's live and replay address."""
        endpoints = [await rank.endpoints() for rank in self._ranks]
        events, replay = zip(*endpoints, strict=True)
        self.router.add_engine("demo", list(events), list(replay))
        return endpoints

    async def play(self, traces: Iterable[Trace], on_answer: Callable[[], None]) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                listeners = [tasks.create_task(rank.listen()) for rank in self._ranks]
                for trace in traces:
                    self.outcomes.clear()
                    await asyncio.gather(*(self._chat(trace, s, on_answer) for s in trace.sessions))
                for listener in listeners:
                    listener.cancel()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _chat(self, trace: Trace, session: Session, on_answer: Callable[[], None]) -> None:
        await asyncio.sleep(session.start_s)
        for turn in session.turns:
            await asyncio.sleep(turn.delay_s)
            self.outcomes.append(await self._ask(trace, turn))
            on_answer()

    async def _ask(self, trace: Trace, turn: Turn) -> Outcome:
        outcome = Outcome(turn.num_tokens, turn.num_output_tokens, monotonic())
        token_ids = trace.tokens(turn)
        with await self.router.acquire(token_ids) as placement:
            outcome.rank = placement.rank
            answers = self._ranks[placement.rank].send(token_ids.tolist(), turn.num_output_tokens)
            outcome.cached_tokens, has_ended = await answers.get()
            outcome.first_token_s = monotonic()
            placement.first_token()
            while not has_ended:
                _, has_ended = await answers.get()
        outcome.ended_s = monotonic()
        return outcome
