"""The three things that `top` can watch: live ranks, a recording, and a gateway."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kvevents.cli.admin import GatewayRank, GatewayStatus, gateway_status
from kvevents.cli.dashboard import Picture
from kvevents.cli.inputs import Inputs, is_url
from kvevents.cli.meters import RATE_WINDOW_S, FleetMeter, RankRow
from kvevents.cli.terminal import short_duration
from kvevents.errors import KVEventsError
from kvevents.follower import Follower
from kvevents.playback import Playback
from kvevents.streams import State
from kvevents.web import UnreachableError


class Watch:
    is_recording = False

    def __init__(self, inputs: Inputs, feed: Follower | Playback, meter: FleetMeter) -> None:
        self.poll = feed.poll
        self._inputs, self._feed, self._meter = inputs, feed, meter
        self._started = time.time()

    def is_settled(self) -> bool:
        return all(status.state is not State.CATCHING_UP for status in self._feed.status())

    def picture(self) -> Picture:
        statuses, (start, end) = self._feed.status(), self._period()
        rows = self._meter.rows(statuses, start, end)
        return Picture(" ".join(self._inputs.sources), rows, self._meter.duplicated_share(statuses))

    def _period(self) -> tuple[float, float]:
        now = time.time()
        return max(self._started, now - RATE_WINDOW_S), now


class _RecordingWatch(Watch):
    """Shows the state at the end, and the mean rates."""

    is_recording = True

    def __init__(self, inputs: Inputs, feed: Playback, meter: FleetMeter) -> None:
        super().__init__(inputs, feed, meter)
        self._playback, self._first, self._last = feed, math.inf, -math.inf
        meter.arrival_time = self._arrival_time

    def is_settled(self) -> bool:
        return self._playback.has_ended

    def picture(self) -> Picture:
        picture = super().picture()
        picture.title += f", at its end after {short_duration(max(self._last - self._first, 0))}"
        return picture

    def _arrival_time(self, sent: float) -> float:
        arrived = (self._playback.message and self._playback.message.received_at) or sent
        self._first, self._last = min(self._first, arrived), max(self._last, arrived)
        return arrived

    def _period(self) -> tuple[float, float]:
        return self._first, self._last


class _GatewayWatch(Watch):
    """State, blocks and load are the gateway's word. The rest comes from the ranks' own streams."""

    def __init__(
        self, inputs: Inputs, follower: Follower, meter: FleetMeter, status: GatewayStatus
    ) -> None:
        super().__init__(inputs, follower, meter)
        self._follower, self._status = follower, status
        self._followed: dict[str, list[tuple[int, str | None, str | None]]] = {}
        self._follow_engines()

    def picture(self) -> Picture:
        (url,) = self._inputs.sources
        remarks = []
        try:
            self._status = gateway_status(url, timeout_s=1) or self._status
        except KVEventsError:
            remarks.append("the gateway does not answer; these are its last figures")
        self._follow_engines()
        picture = super().picture()
        measured = {(row.engine, row.rank): row for row in picture.rows}
        picture.title = f"gateway {url}"
        picture.rows = [self._row(r, measured.get((r.engine, r.rank))) for r in self._status.ranks]
        picture.remarks = remarks + [d.message for d in self._status.diagnoses if d.is_fault]
        return picture

    def _follow_engines(self) -> None:
        wanted: dict[str, list[tuple[int, str | None, str | None]]] = {}
        for rank in self._status.ranks:
            if rank.events is not None:
                wanted.setdefault(rank.engine, []).append((rank.rank, rank.events, rank.replay))
        for engine, ranks in self._followed.items():
            if wanted.get(engine) != ranks:
                with suppress(KVEventsError):
                    self._follower.remove_engine(engine)
                self._meter.forget(engine)
        for engine, ranks in wanted.items():
            if self._followed.get(engine) != ranks:
                with suppress(KVEventsError):  # the gateway's own columns need no sockets
                    self._follower.add_engine(
                        engine,
                        self._meter.listen,
                        events={rank: events for rank, events, _ in ranks if events},
                        replay={rank: replay for rank, _, replay in ranks if replay},
                        keys=self._inputs.keys,
                    )
        self._followed = wanted

    def _row(self, rank: GatewayRank, measured: RankRow | None) -> RankRow:
        who = rank.engine, rank.rank, rank.state, rank.reason
        blocks = rank.cached_blocks, rank.cpu_blocks, rank.disk_blocks
        num_restarts = rank.counters.restarts + self._meter.num_moves[rank.engine, rank.rank]
        row = RankRow(*who, *blocks, rank.counters.gaps, num_restarts, gateway=rank)
        if measured is not None:
            row.stored_per_s, row.evicted_per_s = measured.stored_per_s, measured.evicted_per_s
            row.lag_s, row.age_s = measured.lag_s, measured.age_s
        return row


@contextmanager
def watch(inputs: Inputs) -> Iterator[Watch]:
    meter, status = FleetMeter(), None
    if len(inputs.sources) == 1 and is_url(inputs.sources[0]):
        with suppress(UnreachableError):  # then it is taken for an engine that has yet to start
            status = gateway_status(inputs.sources[0])
    if status is not None:
        with Follower(rebuild=True) as follower:
            yield _GatewayWatch(inputs, follower, meter, status)
        return
    with inputs.open(meter.listen, rebuild=True) as feed:
        if isinstance(feed, Playback):
            yield _RecordingWatch(inputs, feed, meter)
        else:
            yield Watch(inputs, feed, meter)
