"""What a publisher remembers for replay: its latest batches, and the cache before them."""

import threading
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice

from kvevents.compaction import CachedBlocks

# A sequence number and its payload; or None, a pause in long work that lets others have a turn.
Reply = tuple[int, bytes] | None


class History:
    """Thread-safe. The newest batch is kept whatever its size: consumers probe with it."""

    def __init__(self, max_batches: int, max_bytes: int, cached: CachedBlocks | None) -> None:
        self.topic = b""
        self._max_batches = max_batches
        self._max_bytes = max_bytes
        self._cached = cached
        self._lock = threading.Lock()
        self._payloads: deque[bytes] = deque()
        self._num_bytes = 0
        self._first_seq = 0
        self._has_expired = False

    def append(self, payload: bytes) -> None:
        payloads = self._payloads
        with self._lock:
            payloads.append(payload)
            self._num_bytes += len(payload)
            while len(payloads) > self._max_batches or (
                self._num_bytes > self._max_bytes and len(payloads) > 1
            ):
                self._expire_oldest()

    def start_over(self, seq: int) -> None:
        """Forget everything. The next batch has this number."""
        with self._lock:
            self._payloads.clear()
            self._num_bytes = 0
            self._first_seq = seq
            self._has_expired = False
            if self._cached is not None:
                self._cached.clear()

    def since(self, start_seq: int) -> Iterator[Reply]:
        """All from `start_seq` on, as of now, led by a snapshot if that number has expired."""
        with self._lock:
            snapshot = self._snapshot_from(start_seq)
            num_wanted = self._first_seq + len(self._payloads) - max(start_seq, self._first_seq)
            newest_first = list(islice(reversed(self._payloads), max(num_wanted, 0)))
            buffered = enumerate(reversed(newest_first), max(start_seq, self._first_seq))
        return chain(snapshot, buffered)

    def _snapshot_from(self, start_seq: int) -> Iterator[Reply]:
        if self._cached is None or not self._has_expired or start_seq >= self._first_seq:
            return iter(())
        # A consumer ignores numbers below the one it asked for, so a snapshot of several batches
        # may have to take over the numbers of the oldest buffered ones.
        num_lacking = self._cached.num_snapshot_batches() - (self._first_seq - start_seq)
        for _ in range(min(num_lacking, len(self._payloads) - 1)):
            self._expire_oldest()
        return self._cached.snapshot(range(start_seq, self._first_seq))

    def _expire_oldest(self) -> None:
        payload = self._payloads.popleft()
        self._num_bytes -= len(payload)
        self._first_seq += 1
        self._has_expired = True
        if self._cached is not None:
            self._cached.fold(payload)
