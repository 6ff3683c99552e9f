"""Measuring ranks for `top`: each has an index of its own, and a few running figures."""

import statistics
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kvevents.cli.admin import GatewayRank
from kvevents.cli.printing import seconds_of
from kvevents.codec import decode_batch
from kvevents.events import MEDIUM_GPU, AllBlocksCleared, BlockHash, BlockStored
from kvevents.router.index.view import Parser, View
from kvevents.sources import Source
from kvevents.streams import Listener, NoticeKind, State, StreamStatus

RATE_WINDOW_S = 10
_NUM_AGES = 1000  # the latest evictions, whose median age is shown
_MAX_TIMED_BLOCKS = 8192  # of a rank; of a larger cache, a sample is timed
_MAX_COMPARED_KEYS = 200_000


@dataclass
class RankRow:
    engine: str
    rank: int
    state: State
    reason: str
    num_gpu: int
    num_cpu: int
    num_disk: int
    num_gaps: int
    num_restarts: int
    stored_per_s: float | None = None
    evicted_per_s: float | None = None
    lag_s: float | None = None
    age_s: float | None = None
    gateway: GatewayRank | None = None


class RankMeter(Listener):
    def __init__(self, parser: Parser, arrival_time: Callable[[float], float]) -> None:
        self.view = View(parser)
        self.lag_s: float | None = None
        self._arrival_time = arrival_time
        self._totals: deque[tuple[float, int, int]] = deque()  # second, stored, removed
        self._stored_at: dict[BlockHash, float] = {}
        self._sample_mask = 0
        self._snapshot_time: float | None = None
        self._ages_s: deque[float] = deque(maxlen=_NUM_AGES)

    def on_batch(self, seq: int, topic: bytes, payload: bytes, replayed: bool) -> bool:
        before = self.view.counters
        if not self.view.ingest(payload):
            return False
        try:
            sent = self._time_blocks(payload, replayed)
        except ValueError:
            return True
        if not replayed:  # catching up says nothing about the engine's pace
            arrived = self._arrival_time(sent)
            self.lag_s = max(arrived - sent, 0) if arrived != sent else None
            after = self.view.counters
            stored, removed = after.stored - before.stored, after.removed - before.removed
            if self._totals and arrived - self._totals[-1][0] < 0.1:
                arrived, more_stored, more_removed = self._totals.pop()
                stored, removed = stored + more_stored, removed + more_removed
            self._totals.append((arrived, stored, removed))
        return True

    def on_notice(self, kind: NoticeKind, detail: str) -> None:
        if kind in (NoticeKind.LOST, NoticeKind.RESTART):
            self.view.clear()
            self._stored_at.clear()

    def rates(self, start: float, end: float) -> tuple[float, float]:
        """Blocks stored and removed a second. Forgets what came before `start`."""
        while self._totals and self._totals[0][0] < start:
            self._totals.popleft()
        span_s = max(end - start, 0.1)
        return sum(t[1] for t in self._totals) / span_s, sum(t[2] for t in self._totals) / span_s

    @property
    def age_s(self) -> float | None:
        return max(statistics.median(self._ages_s), 0) if self._ages_s else None

    def _time_blocks(self, payload: bytes, replayed: bool) -> float:
        """Note when blocks entered and left the GPU, by the engine's clock. Returns that time."""
        batch = decode_batch(payload).batch
        sent, stored_at, mask = seconds_of(batch.ts), self._stored_at, self._sample_mask
        if not 0 <= sent < 1e11:
            raise ValueError("no timestamp")
        for event in batch.events:
            if isinstance(event, AllBlocksCleared):
                stored_at.clear()
                self._snapshot_time = sent if replayed else None
            elif event.medium not in (None, MEDIUM_GPU):
                continue
            elif isinstance(event, BlockStored):
                if sent != self._snapshot_time:  # a snapshot's blocks are older than it says
                    stored_at.update((h, sent) for h in event.block_hashes if not hash(h) & mask)
            else:
                self._ages_s.extend(
                    sent - stored_at.pop(h) for h in event.block_hashes if h in stored_at
                )
        if len(stored_at) > _MAX_TIMED_BLOCKS:
            self._sample_mask = mask = 2 * mask + 1
            self._stored_at = {h: at for h, at in stored_at.items() if not hash(h) & mask}
        return sent


class FleetMeter:
    def __init__(self) -> None:
        self.arrival_time: Callable[[float], float] = lambda sent: time.time()
        # A rank that takes free ports restarts as a new stream, whose counters cannot say so.
        self.num_moves: Counter[tuple[str, int]] = Counter()
        self._endpoints: dict[tuple[str, int], str] = {}
        self._parser = Parser()
        self._ranks: dict[tuple[str, int], RankMeter] = {}

    def listen(self, source: Source) -> Listener:
        meter = RankMeter(self._parser, lambda sent: self.arrival_time(sent))
        self._ranks[key := (source.engine, source.rank)] = meter
        if source.events is not None:
            self.num_moves[key] += self._endpoints.get(key, source.events) != source.events
            self._endpoints[key] = source.events
        return meter

    def rows(self, statuses: list[StreamStatus], start: float, end: float) -> list[RankRow]:
        """Rates are means from `start` to `end`."""
        rows = []
        for status in statuses:
            meter = self._ranks.get((status.engine, status.rank))
            tree, counters = meter.view.tree if meter else None, status.counters
            blocks = (tree.num_gpu, tree.num_cpu, tree.num_disk) if tree else (0, 0, 0)
            who = status.engine, status.rank, status.state, status.reason
            num_restarts = counters.restarts + self.num_moves[status.engine, status.rank]
            row = RankRow(*who, *blocks, counters.gaps, num_restarts)
            if meter is not None and status.connected:
                row.stored_per_s, row.evicted_per_s = meter.rates(start, end)
                row.lag_s, row.age_s = meter.lag_s, meter.age_s
            rows.append(row)
        return rows

    def forget(self, engine: str) -> None:
        self._ranks = {key: meter for key, meter in self._ranks.items() if key[0] != engine}

    def duplicated_share(self, statuses: list[StreamStatus]) -> float | None:
        """How much of the fleet's GPU cache repeats what another rank holds."""
        meters = [self._ranks.get((s.engine, s.rank)) for s in statuses if s.connected]
        views = [meter.view for meter in meters if meter is not None]
        # Keys are random and agree between ranks, so a slice of them is a fair sample.
        step = 1 + sum(view.tree.num_gpu for view in views) // _MAX_COMPARED_KEYS
        held = [np.unique(keys[keys % step == 0]) for keys in (view.gpu_keys() for view in views)]
        num_held = sum(map(len, held))
        return 1 - len(np.unique(np.concatenate(held))) / num_held if num_held else None
