"""A client's request as the parent of `n` sequences, whose outputs it gathers."""

import asyncio
from collections.abc import AsyncIterator, Callable

from kvevents.engine.outputs import ChoiceDelta, Detokenizer
from kvevents.engine.request import RequestOutput
from kvevents.engine.step import Offer
from kvevents.errors import KVEventsError


class EngineDeadError(KVEventsError, RuntimeError):
    """The rank that serves the request has stopped."""


class Generation:
    """Iterating yields all that the choices have gained, one delta a choice, until the last ends.

    Unread outputs are merged, so a slow reader costs only the text itself and holds up no step.
    What concerns the prompt lives here, where no merge can lose it. `close` aborts every child.
    """

    def __init__(
        self, children: dict[str, Detokenizer], abort: Callable[[list[str]], None]
    ) -> None:
        self.num_cached_tokens = 0
        self.num_output_tokens = 0
        self.offer: Offer | None = None
        self._unfinished = children
        self._abort = abort
        self._unread: dict[int, ChoiceDelta] = {}
        self._failure: str | None = None
        self._news = asyncio.Event()

    def receive(self, output: RequestOutput) -> bool:
        """Take in a child's output. Returns whether that child has ended."""
        delta = self._unfinished[output.request_id].feed(output)
        self.num_output_tokens += len(delta.token_ids)
        self.offer = self.offer or output.offer
        if delta.index == 0:  # the hits of the others include the work of the first
            self.num_cached_tokens = output.num_cached_tokens
        if delta.index in self._unread:
            self._unread[delta.index].extend(delta)
        else:
            self._unread[delta.index] = delta
        if delta.finish_reason:
            del self._unfinished[output.request_id]
            if not output.finish_reason:  # a stop string, of which the scheduler knows nothing
                self._abort([output.request_id])
        self._news.set()
        return delta.finish_reason is not None

    def fail(self, reason: str) -> None:
        self._failure = reason
        self._news.set()

    def close(self) -> None:
        if self._unfinished:
            self._abort(list(self._unfinished))
            self._unfinished = {}

    async def __aiter__(self) -> AsyncIterator[list[ChoiceDelta]]:
        while self._unfinished or self._unread:
            await self._news.wait()
            self._news.clear()
            if self._failure:
                raise EngineDeadError(self._failure)
            unread, self._unread = self._unread, {}
            yield [unread[index] for index in sorted(unread)]

    async def result(self) -> list[ChoiceDelta]:
        """Every choice, whole."""
        choices: dict[int, ChoiceDelta] = {}
        async for deltas in self:
            for delta in deltas:
                if choices.setdefault(delta.index, delta) is not delta:
                    choices[delta.index].extend(delta)
        return [choices[index] for index in sorted(choices)]
