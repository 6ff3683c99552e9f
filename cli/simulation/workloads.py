"""Made-up traffic, for those who have no trace at hand."""

import math
import random
from collections.abc import Callable
from itertools import accumulate, count, islice

from kvevents.cli.simulation.trace import Session, Trace, Turn

BLOCK_SIZE = 256


class Author:
    """Writes prompts as block ids, each new block with an id of its own."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self._ids = count()

    def about(self, median: float, spread: float = 0.6) -> int:
        return math.ceil(min(6 * median, self.random.lognormvariate(math.log(median), spread)))

    def text(self, num_tokens: int) -> list[int]:
        return list(islice(self._ids, math.ceil(num_tokens / BLOCK_SIZE)))

    def turn(self, prefix: list[int], num_new: int, num_output: int, delay_s: float = 0) -> Turn:
        num_tokens = len(prefix) * BLOCK_SIZE + num_new
        return Turn(num_tokens, num_output, prefix + self.text(num_new), delay_s)

    def conversation(
        self, prefix: list[int], num_turns: int, num_new: int, num_output: int, pause_s: float
    ) -> list[Turn]:
        """Each turn repeats the full blocks of the one before."""
        turns = []
        for _ in range(num_turns):
            delay_s = self.random.expovariate(1 / pause_s)
            turn = self.turn(prefix, self.about(num_new), self.about(num_output), delay_s)
            prefix = turn.block_ids[: turn.num_tokens // BLOCK_SIZE]
            turns.append(turn)
        return turns

    def trace(self, sessions: list[list[Turn]], rate: float) -> Trace:
        """Poisson starts, for `rate` requests a second."""
        gap_s = sum(map(len, sessions)) / len(sessions) / rate
        starts = accumulate((self.random.expovariate(1 / gap_s) for _ in sessions), initial=0.0)
        return Trace(list(map(Session, starts, sessions)), BLOCK_SIZE)


def chat(author: Author) -> Trace:
    """Conversations under a few system prompts, some about a pasted document."""
    systems = [author.text(size) for size in (500, 1000, 2000, 4000)]
    sessions = []
    for _ in range(1000):
        document = author.text(author.about(8000)) if author.random.random() < 0.4 else []
        prefix = author.random.choice(systems) + document
        sessions.append(author.conversation(prefix, author.about(3), 700, 250, pause_s=8))
    return author.trace(sessions, rate=35)


def agents(author: Author) -> Trace:
    """Long tool loops on a growing context, all with one large system prompt."""
    tools = author.text(12_000)
    sessions = [
        author.conversation(
            tools + author.text(author.about(10_000)), author.about(12), 1200, 150, 3
        )
        for _ in range(250)
    ]
    return author.trace(sessions, rate=12)


def documents(author: Author) -> Trace:
    """Single questions about documents, a few of which are very popular."""
    library = [author.text(author.about(10_000)) for _ in range(1000)]
    asked = author.random.choices(library, [1 / (1 + i) for i in range(len(library))], k=4000)
    turns = [author.turn(document, author.about(150), author.about(150)) for document in asked]
    return author.trace([[turn] for turn in turns], rate=30)


def unique(author: Author) -> Trace:
    """Nothing is shared, so only balance counts."""
    turns = [author.turn([], author.about(2500, 1), author.about(200, 1)) for _ in range(4000)]
    return author.trace([[turn] for turn in turns], rate=40)


WORKLOADS: dict[str, Callable[[Author], Trace]] = {
    workload.__name__: workload for workload in (chat, agents, documents, unique)
}
