"""What one rank holds, by the word of its events."""

import secrets
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from ctypes import addressof, sizeof
from functools import partial
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from kvevents.events import KVCacheEvent
from kvevents.router.index.apply import (
    DONE,
    FROM_PAYLOAD,
    NEEDS_MEMORY,
    NODES_PER_BLOCK,
    UNREADABLE,
    Tally,
    forget_departed,
    ingest,
)
from kvevents.router.index.inference import AMBIGUOUS, locate, prefix_key, relearn, retract
from kvevents.router.index.parse import MIN_EVENT_BYTES, Batch, Event
from kvevents.router.index.prompt import Prompt
from kvevents.router.index.storage import NO_LOCK, Pages, TreeStorage
from kvevents.router.index.tree import GPU, MAX_COPIES

MAX_BLOCKS_PER_RANK = 2**23
MAX_CONTRADICTIONS = 3  # in a row, before the whole view is dropped
KEEP_DEPARTED_S = 3
_USUAL_PAYLOAD_BYTES = 2**20
_NEVER = 2**62

_pack = msgspec.msgpack.Encoder(
    enc_hook=lambda tokens: msgspec.msgpack.Ext(0, np.asarray(tokens, np.uint32).tobytes())
).encode


class Parser:
    """Scratch memory for one payload at a time, and the seed of all views that it serves."""

    def __init__(self) -> None:
        self.seed = secrets.randbits(63)
        self.lock = threading.RLock()  # held by whoever changes one of those views
        self.batch = Batch(seed=self.seed)
        self.address = addressof(self.batch)
        self._fit(_USUAL_PAYLOAD_BYTES)

    @contextmanager
    def enlarged(self, payload_bytes: int) -> Iterator[None]:
        self._fit(payload_bytes)
        try:
            yield
        finally:
            self._fit(_USUAL_PAYLOAD_BYTES)

    def _fit(self, payload_bytes: int) -> None:
        self.payload_bytes = payload_bytes
        # A hash or a token can be as short as one byte.
        self._pages = [
            Pages(sizeof(Event) * (payload_bytes // MIN_EVENT_BYTES + 1)),
            Pages(8 * payload_bytes),
            Pages(4 * payload_bytes),
        ]
        self.batch.events, self.batch.hashes, self.batch.tokens = (p.address for p in self._pages)


class IndexCounters(msgspec.Struct):
    stored: int = 0  # blocks
    removed: int = 0
    clears: int = 0
    malformed: int = 0  # events, of an unknown type too
    unplaced: int = 0  # stores whose tokens and hashes do not pair up
    orphans: int = 0  # blocks whose parent is unknown
    relearned: int = 0  # prefixes
    corrections: int = 0  # hits that the events promised and the engine did not deliver
    evicted: int = 0  # blocks forgotten at the cap


class View:
    def __init__(
        self,
        parser: Parser,
        max_blocks: int = MAX_BLOCKS_PER_RANK,
        readers: AbstractContextManager[Any] = NO_LOCK,
    ) -> None:
        """`readers` is the lock under which other threads search the tree."""
        self.storage = TreeStorage(parser.seed)
        self.tree = self.storage.tree
        self.loss = ""  # why blocks were dropped that the engine may still have
        self.readers = readers
        # The prompts from which a missing parent can be relearned. The ended ones are kept
        # because events trail responses.
        self.in_flight: dict[int, Prompt] = {}
        self.just_ended: deque[Prompt] = deque(maxlen=4)
        self._ended_long_ago: tuple[Prompt, ...] = ()
        self._has_gaps = False
        self.max_blocks = max_blocks
        self._parser = parser
        self._counters, self._tally = IndexCounters(), Tally(tagged_rank=-1)
        self._run = partial(ingest, self.storage.address, addressof(self._tally), parser.address)
        self._num_wipes = self._contradictions = 0
        self._idle_since, self._removals_then = 0.0, 0

    @property
    def counters(self) -> IndexCounters:
        tallied = ("stored", "removed", "malformed", "unplaced", "orphans")
        return replace(self._counters, **{name: getattr(self._tally, name) for name in tallied})

    @property
    def tagged_rank(self) -> int | None:
        return self._tally.tagged_rank if self._tally.tagged_rank >= 0 else None

    @property
    def num_removals(self) -> int:
        """Changes whenever a block may have left."""
        return self._tally.removed + self._num_wipes

    @property
    def wants_ended_prompts(self) -> bool:
        """Until its first store, nothing shows whether a rank has a history that we missed."""
        return self._has_gaps or not self._tally.stored

    def expect_orphans(self) -> None:
        self._has_gaps = True

    def ingest(self, payload: bytes) -> bool:
        """Apply one batch. Returns False, with nothing changed, if the payload is none."""
        parser = self._parser
        with parser.lock:
            if len(payload) > parser.payload_bytes:
                with parser.enlarged(len(payload)):
                    return self.ingest(payload)
            relearn_from = 0 if self.in_flight or self.just_ended else _NEVER
            room = min(self.storage.room, self.max_blocks)
            with self.readers:
                outcome = self._run(payload, FROM_PAYLOAD, relearn_from, room)
            if outcome != DONE and outcome != UNREADABLE:
                self._finish(outcome, relearn_from)
            return outcome != UNREADABLE

    def apply_events(self, events: Sequence[KVCacheEvent]) -> None:
        """Apply events that never crossed a wire. Their token ids may be arrays."""
        self.ingest(_pack((0, events)))

    def clear(self, loss: str = "") -> None:
        with self._parser.lock, self.readers:
            self.storage.clear()
            self.loss, self._contradictions = loss, 0
            self._num_wipes += 1
            self._has_gaps |= bool(loss)

    def tidy(self, now: float) -> None:
        """Call every few seconds, to let go of old prompts, departed blocks and empty tables."""
        with self.readers:
            while self.just_ended and self.just_ended[0] in self._ended_long_ago:
                self.just_ended.popleft()
            self._ended_long_ago = tuple(self.just_ended)
        if self.num_removals != self._removals_then:
            self._idle_since, self._removals_then = now, self.num_removals
        elif self.tree.num_departed and now - self._idle_since >= KEEP_DEPARTED_S:
            with self._parser.lock, self.readers:
                forget_departed(self.storage.address)
                self.tree.num_departed = 0
                if self.tree.num_nodes == 0:
                    self.storage.clear()

    def correct(self, prompt: Prompt, promised: int, delivered: int, removed_then: int) -> None:
        """Weigh the engine's own count against the hit that this view promised for the prompt."""
        # With speculative decoding, vLLM gives up the last block of each hit.
        if promised - delivered <= self.tree.block_size:
            if delivered:
                self._contradictions = 0
            return
        with self._parser.lock:
            # Evictions since the promise may explain the miss. Then only a block that was stored
            # anew without having been removed is shown to be wrong.
            excused = self.num_removals != removed_then
            with self.readers:
                retract(self.storage.address, prompt.address, delivered, promised, int(excused))
            if not excused:
                self._counters.corrections += 1
                self._contradictions += 1
            if self._contradictions >= MAX_CONTRADICTIONS:
                self.clear("the engine kept missing blocks that its events had announced")

    def gpu_keys(self) -> NDArray[np.int64]:
        """A key for each placed block on the GPU. Equal prefixes have equal keys on every rank."""
        with self._parser.lock:
            nodes = self.storage.nodes()
        on_gpu = (nodes["copies"] >> GPU & MAX_COPIES) > 0
        return np.extract(on_gpu & (nodes["key"] != 0), nodes["key"])

    def _finish(self, outcome: int, relearn_from: int) -> None:
        """See to what the kernel stopped for, until the batch is through."""
        batch = self._parser.batch
        if batch.clears:
            self._counters.clears += 1
            self.clear()
        if outcome == NEEDS_MEMORY and not self._make_room(batch):
            return
        with self.readers:
            orphan = self._run(b"", 0, relearn_from, 0) if outcome == NEEDS_MEMORY else outcome
            while orphan != DONE:
                self._relearn(orphan, NODES_PER_BLOCK * batch.num_stored)
                orphan = self._run(b"", orphan, orphan + 1, 0)

    def _make_room(self, batch: Batch) -> bool:
        if self.tree.num_nodes + batch.num_stored > self.max_blocks:
            fits = batch.num_stored <= self.max_blocks
            self._counters.evicted += self.tree.num_nodes + (0 if fits else batch.num_stored)
            self.clear(f"the rank has passed the cap of {self.max_blocks:,} indexed blocks")
            if not fits:
                return False
        self.storage.make_room(NODES_PER_BLOCK * batch.num_stored, self.readers)
        return True

    def _relearn(self, orphan: int, reserved: int) -> None:
        found = self._sole_prefix(orphan, [*self.in_flight.values(), *self.just_ended])
        if found is None:
            return
        prompt, length = found
        needed = reserved + length // self.tree.block_size
        if self.tree.num_nodes + needed <= self.max_blocks:
            self.storage.make_room(needed)
            self._counters.relearned += relearn(
                self.storage.address, self._parser.address, orphan, prompt.address, length
            )

    def _sole_prefix(self, orphan: int, prompts: Iterable[Prompt]) -> tuple[Prompt, int] | None:
        """The prefix that the orphan continues, unless there are several."""
        prefixes = {}
        for prompt in prompts:
            length = locate(self.storage.address, self._parser.address, orphan, prompt.address)
            if length == AMBIGUOUS:
                return None
            if length:
                prefixes[prefix_key(self.storage.address, prompt.address, length)] = prompt, length
        return prefixes.popitem()[1] if len(prefixes) == 1 else None
