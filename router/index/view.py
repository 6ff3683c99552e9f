"""What one rank holds, by the word of its events."""

import ctypes
import secrets
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvevents.events import KVCacheEvent
from kvevents.router.index.apply import apply, forget_departed
from kvevents.router.index.inference import AMBIGUOUS, locate, prefix_key, relearn, retract
from kvevents.router.index.parse import MIN_EVENT_BYTES, Batch, Event, parse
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
        self.address = ctypes.addressof(self.batch)
        self.fit(_USUAL_PAYLOAD_BYTES)

    def fit(self, payload_bytes: int) -> None:
        self.payload_bytes = payload_bytes
        # A hash or a token can be as short as one byte.
        self._pages = [
            Pages(ctypes.sizeof(Event) * (payload_bytes // MIN_EVENT_BYTES + 1)),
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
        self.counters = IndexCounters()
        self.tagged_rank: int | None = None
        self.loss = ""  # why blocks were dropped that the engine may still have
        self.readers = readers
        # The prompts from which a missing parent can be relearned. The ended ones are kept
        # because events trail responses.
        self.in_flight: dict[int, Prompt] = {}
        self.just_ended: deque[Prompt] = deque(maxlen=4)
        self.wants_ended_prompts = False  # only where history has been lost
        self.num_removals = 0  # changes whenever a block may have left
        self.max_blocks = max_blocks
        self._parser = parser
        self._contradictions = 0
        self._idle_since, self._removals_then = 0.0, 0

    def ingest(self, payload: bytes) -> bool:
        """Apply one batch. Returns False, with nothing changed, if the payload is none."""
        parser = self._parser
        with parser.lock:
            if len(payload) <= parser.payload_bytes:
                return parse(parser.address, payload) and self._apply(parser.batch)
            parser.fit(len(payload))
            try:
                return self.ingest(payload)
            finally:
                parser.fit(_USUAL_PAYLOAD_BYTES)

    def apply_events(self, events: Sequence[KVCacheEvent]) -> None:
        """Apply events that never crossed a wire. Their token ids may be arrays."""
        self.ingest(_pack((0, events)))

    def clear(self, loss: str = "") -> None:
        with self._parser.lock, self.readers:
            self.storage.clear()
            self.loss, self._contradictions = loss, 0
            self.num_removals += 1
            self.wants_ended_prompts |= bool(loss)

    def tidy(self, now: float) -> None:
        """Let go of the departed once removals have paused, and of the tables once empty."""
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
                self.counters.corrections += 1
                self._contradictions += 1
            if self._contradictions >= MAX_CONTRADICTIONS:
                self.clear("the engine kept missing blocks that its events had announced")

    def gpu_keys(self) -> NDArray[np.int64]:
        """A key for each placed block on the GPU. Equal prefixes have equal keys on every rank."""
        with self._parser.lock:
            nodes = self.storage.nodes()
        on_gpu = (nodes["copies"] >> GPU & MAX_COPIES) > 0
        return np.extract(on_gpu & (nodes["key"] != 0), nodes["key"])

    def _apply(self, batch: Batch) -> bool:
        counters = self.counters
        if batch.clears:
            counters.clears += 1
            self.clear()
        num_stored = batch.num_stored
        counters.stored += num_stored
        if batch.num_removed:
            counters.removed += batch.num_removed
            self.num_removals += 1
        self.tagged_rank = batch.rank if batch.rank >= 0 else None
        if num_stored and not self._make_room(batch):
            return True
        relearn_from = 0 if self.in_flight or self.just_ended else _NEVER
        with self.readers:
            orphan = apply(self.storage.address, self._parser.address, 0, relearn_from)
            while orphan >= 0:
                self._relearn(orphan, 2 * num_stored)
                orphan = apply(self.storage.address, self._parser.address, orphan, orphan + 1)
        if batch.num_malformed or batch.num_unplaced or batch.num_orphans:
            counters.malformed += batch.num_malformed
            counters.unplaced += batch.num_unplaced
            counters.orphans += batch.num_orphans
        return True

    def _make_room(self, batch: Batch) -> bool:
        if self.tree.num_nodes + batch.num_stored > self.max_blocks:
            fits = batch.num_stored <= self.max_blocks
            self.counters.evicted += self.tree.num_nodes + (0 if fits else batch.num_stored)
            self.clear(f"the rank has passed the cap of {self.max_blocks:,} indexed blocks")
            if not fits:
                return False
        self.storage.make_room(2 * batch.num_stored, self.readers)
        return True

    def _relearn(self, orphan: int, reserved: int) -> None:
        found = self._sole_prefix(orphan, [*self.in_flight.values(), *self.just_ended])
        if found is None:
            return
        prompt, length = found
        needed = reserved + length // self.tree.block_size
        if self.tree.num_nodes + needed <= self.max_blocks:
            self.storage.make_room(needed)
            self.counters.relearned += relearn(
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
