"""Traffic as lengths, times and block ids, and the Mooncake format in which it is shared."""

import codecs
import dataclasses
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvevents.errors import KVEventsError

MAX_TOKENS = 2**24
_Length = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
_Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=1e16)]


class TraceError(KVEventsError, ValueError):
    """The trace cannot be played."""


class Turn(NamedTuple):
    num_tokens: int
    num_output_tokens: int
    block_ids: list[int]  # equal ids mean equal prefixes; the last block may be partial
    delay_s: float = 0.0  # after the session's previous turn has ended


class Session(NamedTuple):
    start_s: float
    turns: list[Turn]


@dataclasses.dataclass(frozen=True)
class Trace:
    sessions: list[Session]  # by start, the first at 0
    block_size: int
    tick_s: float = 0.0  # the step of its clock, if that is so coarse that arrivals come in heaps

    @property
    def num_requests(self) -> int:
        return sum(len(session.turns) for session in self.sessions)

    @property
    def rate(self) -> float | None:
        """Requests a second, over the time in which sessions start. None if all start at once."""
        span_s = self.sessions[-1].start_s + self.tick_s
        return self.num_requests / span_s if span_s else None

    def tokens(self, turn: Turn) -> NDArray[np.int32]:
        return np.array(turn.block_ids, np.int32).repeat(self.block_size)[: turn.num_tokens]

    def paced(self, rate: float | None, seed: int) -> "Trace":
        """With each tick's arrivals spread over it, and starts squeezed to the rate."""
        squeeze = 1.0
        if rate is not None:
            if self.rate is None:
                raise TraceError("all requests have one timestamp, so there is no rate to change")
            squeeze = self.rate / rate
        uniform = random.Random(seed).random
        starts = sorted(session.start_s + self.tick_s * uniform() for session in self.sessions)
        sessions = [
            Session(start_s * squeeze, session.turns)
            for start_s, session in zip(starts, self.sessions, strict=True)
        ]
        return Trace(sessions, self.block_size)

    def repeated(self, num_copies: int) -> "Trace":
        """The trace over and over, each time with prompts that share nothing with the last."""
        turns = (turn for session in self.sessions for turn in session.turns)
        num_ids = 1 + max(max(turn.block_ids) for turn in turns)
        span_s = self.sessions[-1].start_s + self.tick_s
        sessions = list(self.sessions)
        for copy in range(1, num_copies):
            shift = (copy * num_ids).__add__
            for start_s, originals in self.sessions:
                copies = [t._replace(block_ids=list(map(shift, t.block_ids))) for t in originals]
                sessions.append(Session(start_s + copy * span_s, copies))
        return dataclasses.replace(self, sessions=sessions)

    def within(self, max_tokens: int) -> "Trace":
        """Without the requests that an engine of this size would refuse."""
        sessions = [
            Session(start_s, kept)
            for start_s, turns in self.sessions
            if (kept := [t for t in turns if t.num_tokens + t.num_output_tokens <= max_tokens])
        ]
        if not sessions:
            raise TraceError(f"no request fits in {max_tokens:,} tokens; raise --cache-tokens")
        return dataclasses.replace(self, sessions=sessions)


class _Line(msgspec.Struct):
    input_length: Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)]
    output_length: _Length
    hash_ids: list[int | str]
    timestamp: _Milliseconds | None = None
    delay: _Milliseconds | None = None
    session_id: str | int | None = None


def read_trace(lines: Iterable[bytes], block_size: int) -> Trace:
    sessions: list[Session] = []
    turns_of: dict[str | int | None, list[Turn]] = {}
    numbers: dict[object, int] = {}  # the trace's ids may be too large to serve as tokens
    for number, line in _decoded(lines):
        num_full, partial = divmod(line.input_length, block_size)
        num_blocks = num_full + bool(partial)
        if not num_full <= len(line.hash_ids) <= num_blocks:
            raise TraceError(
                f"line {number}: {line.input_length} tokens in blocks of {block_size} need "
                f"{num_blocks} hash_ids, not {len(line.hash_ids)}; check --block-size"
            )
        names = [*line.hash_ids, ("unnamed tail", number)][:num_blocks]
        block_ids = [numbers.setdefault(name, len(numbers)) for name in names]
        turn = Turn(line.input_length, max(1, line.output_length), block_ids)
        if line.delay is not None and line.session_id is not None and line.session_id in turns_of:
            turns_of[line.session_id].append(turn._replace(delay_s=line.delay / 1000))
        elif line.timestamp is not None:
            turns = turns_of[line.session_id] = [turn]
            sessions.append(Session(line.timestamp / 1000, turns))
        else:
            raise TraceError(
                f"line {number}: it needs a timestamp, or a delay and an earlier line's session_id"
            )
    if not sessions:
        raise TraceError("the trace has no requests")
    sessions.sort(key=lambda session: session.start_s)
    sessions = [Session(start_s - sessions[0].start_s, turns) for start_s, turns in sessions]
    return Trace(sessions, block_size, _tick_s([session.start_s for session in sessions]))


def _decoded(lines: Iterable[bytes]) -> Iterator[tuple[int, _Line]]:
    decoder = msgspec.json.Decoder(_Line, strict=False)
    for number, line in enumerate(lines, 1):
        if text := line.removeprefix(codecs.BOM_UTF8).strip():
            try:
                yield number, decoder.decode(text)
            except msgspec.ValidationError as error:
                raise TraceError(f"line {number}: {error}") from None
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise TraceError(f"line {number}: not one JSON object in UTF-8: {error}") from None


def _tick_s(starts: list[float]) -> float:
    """A clock is coarse if most arrivals share their time, and those times are evenly spaced."""
    gaps = Counter(round(after - before, 2) for before, after in pairwise(starts) if after > before)
    if not 10 <= gaps.total() <= len(starts) / 2:
        return 0.0
    tick_s, count = gaps.most_common(1)[0]
    return tick_s if 2 * count >= gaps.total() else 0.0
