"""Keeping a rank's view in step with its stream."""

import logging
import threading

from kvevents.links import pod_and_model
from kvevents.router.fleet import Fleet
from kvevents.sources import Source
from kvevents.streams import Listener, NoticeKind, State

logger = logging.getLogger(__name__)


class Feed(Listener):
    def __init__(
        self, source: Source, model: str | None, fleet: Fleet, lock: threading.Lock
    ) -> None:
        self._fleet, self._lock = fleet, lock
        pod, pod_model = pod_and_model(source.topic) if source.bind else (None, None)
        with lock:
            self._rank = rank = fleet.add_rank(source.engine, source.rank, model or pod_model)
            rank.has_events = source.events is not None or source.replay is not None
            rank.guess_from_now_on()  # until it connects, which a firewall may never let it do
            # llm-d's storage backends connect like pods. A GPU block shows which is which.
            rank.serves_requests = pod is None
        self._view = rank.view

    def on_batch(self, seq: int, topic: bytes, payload: bytes, replayed: bool) -> bool:
        is_batch = self._view.ingest(payload)
        if not self._rank.serves_requests and self._view.tree.block_size:
            with self._lock:
                self._rank.serves_requests = True
                self._fleet.changed()
        return is_batch

    def on_notice(self, kind: NoticeKind, detail: str) -> None:
        rank = self._rank
        if kind in (NoticeKind.LOST, NoticeKind.RESTART):
            logger.info("%r rank %d: %s: %s", rank.engine, rank.rank, kind, detail)
            self._view.clear()
        elif kind in (NoticeKind.CONNECTED, NoticeKind.DISCONNECTED):
            with self._lock:
                if rank.has_events and rank.books.is_guessed:
                    self._stop_guessing()
                rank.is_lost = kind is NoticeKind.DISCONNECTED
                self._fleet.changed()

    def on_state(self, state: State) -> None:
        rank = self._rank
        with self._lock:
            rank.books.is_trusted = state in (State.LIVE, State.PARTIAL)
        if state is State.PARTIAL:
            self._view.expect_orphans()

    def on_close(self) -> None:
        with self._lock:
            if self._rank.view is self._view:  # or else a newer stream has taken the rank over
                self._fleet.remove_rank(self._rank)

    def _stop_guessing(self) -> None:
        rank, self._view = self._rank, self._fleet.new_view()
        self._view.just_ended = rank.view.just_ended
        rank.replace_view(self._view)
        rank.books.is_trusted = False  # until the stream's state says otherwise
