"""What the reader of one rank's stream is told."""

from enum import StrEnum
from typing import NamedTuple, Protocol

import msgspec


class State(StrEnum):
    LIVE = "live"  # everything since the cache was last empty has been delivered
    CATCHING_UP = "catching up"  # what has been delivered may be out of date
    PARTIAL = "partial"  # up to date, but earlier history is gone
    UNREACHABLE = "unreachable"


class NoticeKind(StrEnum):
    CONNECTED = "connected"
    DISCONNECTED = "disconnected"
    GAP = "gap"  # batches are missing and replay has been asked for them
    LOST = "lost"  # batches are gone for good, so forget what came before
    RESTART = "restart"  # the publisher began anew, so forget what came before


class Counters(msgspec.Struct):
    batches: int = 0
    replayed: int = 0  # of those batches
    duplicates: int = 0
    garbage: int = 0
    gaps: int = 0
    losses: int = 0
    restarts: int = 0
    disconnects: int = 0
    replay_requests: int = 0
    replay_holes: int = 0  # places at which an answer skipped batches
    replay_timeouts: int = 0  # answers that never came, or had no end marker


class Message(NamedTuple):
    seq: int
    topic: bytes
    payload: bytes
    replayed: bool


class StreamStatus(msgspec.Struct, kw_only=True):
    engine: str
    rank: int
    state: State
    reason: str  # why the state is not live, or what is amiss although it is
    events: str | None
    replay: str | None
    connected: bool
    last_seq: int | None
    replay_has_topic: bool | None  # the layout of the replies; None before the first
    counters: Counters


class Listener:
    """Takes one stream, in order. Every call comes from the thread that polls."""

    def on_batch(self, seq: int, topic: bytes, payload: bytes, replayed: bool) -> bool:
        """Return False if the payload turns out not to be a batch."""
        raise NotImplementedError

    def on_notice(self, kind: NoticeKind, detail: str) -> None:
        pass

    def on_state(self, state: State) -> None:
        pass

    def on_close(self) -> None:
        pass


class Ask(Protocol):
    def __call__(self, seq: int, /) -> None:
        """Request a replay from `seq`. Nothing of an earlier answer may arrive afterwards."""
