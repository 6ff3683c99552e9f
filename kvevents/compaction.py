"""Folding a stream into the blocks that are still cached, of which a snapshot can be taken.

A consumer names a block by its whole prefix. So a block that has gone is remembered for as long
as a descendant, or a copy in another tier or group, depends on it. A snapshot stores such a block
and removes it again.
"""

import dataclasses
import logging
import math
from collections import deque
from collections.abc import Iterator
from itertools import chain, repeat

import msgspec
from msgspec.structs import replace

from kvevents.codec import MAX_FRAME_BYTES, PayloadError, decode_batch
from kvevents.events import (
    MAX_GROUPS,
    AllBlocksCleared,
    BlockHash,
    BlockRemoved,
    BlockStored,
    Event,
    as_array,
)
from kvevents.snapshot import Block, Place, retell

MAX_BLOCKS = 2**23  # of one group in one medium
MAX_PLACES = 256
_TARGET_BATCH_BYTES = 4 * 2**20
_MAX_BATCH_BYTES = MAX_FRAME_BYTES * 3 // 4
_HASHES_BYTES = 128  # a bound on what a block's hash, its parent's and their keys take
# An offloaded copy may be announced, by hash alone, just after its original has gone.
_NUM_RECENTLY_GONE = 4096

logger = logging.getLogger(__name__)
_encode = msgspec.msgpack.Encoder().encode


class CachedBlocks:
    """What a consumer that had read every folded batch would believe to be cached."""

    def __init__(self, array_events: bool = False) -> None:
        self._array_events = array_events
        self._places: dict[tuple[str | None, int | None], Place] = {}
        self._num_children: dict[BlockHash, int] = {}
        self._gone: deque[BlockHash] = deque()
        self._ts = 0.0
        self._rank: int | None = None

    def __len__(self) -> int:
        """The blocks remembered, cached or not."""
        return sum(len(place.blocks) for place in self._places.values())

    def clear(self) -> None:
        # The places stay: that a model has a sparse group is worth knowing even when it is empty.
        for place in self._places.values():
            place.blocks, place.copies = {}, {}
        self._num_children, self._gone = {}, deque()

    def fold(self, payload: bytes) -> None:
        try:
            batch = decode_batch(payload).batch
        except PayloadError:
            return
        self._ts, self._rank = batch.ts, batch.data_parallel_rank
        events, judged_until, is_repeat = batch.events, 0, False
        for index, event in enumerate(events):
            if isinstance(event, BlockRemoved):
                self._remove(event)
            elif not isinstance(event, BlockStored):
                self.clear()
            elif event.parent_block_hash is not None:
                self._store(event)
            else:
                if index >= judged_until:
                    stores = _same_prefix_in_each_group(
                        event, events[index + 1 : index + MAX_GROUPS]
                    )
                    judged_until = index + len(stores)
                    is_repeat = all(map(self._looks_repeated, stores))
                if not is_repeat:
                    self._store(event)
        while len(self._gone) > _NUM_RECENTLY_GONE:
            self._forget(self._gone.popleft())

    def num_snapshot_batches(self) -> int:
        """How many sequence numbers a snapshot would like. It can make do with a twelfth."""
        return 1 + self._snapshot_bytes() // _TARGET_BATCH_BYTES

    def snapshot(self, free_seqs: range) -> Iterator[tuple[int, bytes] | None]:
        """The present state as batches that take the last of `free_seqs`; none if too few.

        Only a shallow copy is made now. The work is done as the result is read, with a None
        after each small step.
        """
        if self._snapshot_bytes() > len(free_seqs) * _MAX_BATCH_BYTES:
            return iter(())
        frozen = CachedBlocks(self._array_events)
        frozen._ts, frozen._rank = self._ts, self._rank
        frozen._num_children, frozen._gone = self._num_children.copy(), self._gone.copy()
        for key, place in self._places.items():
            frozen._places[key] = dataclasses.replace(
                place, blocks=place.blocks.copy(), copies=place.copies.copy()
            )
        return frozen._batches(free_seqs)

    def _looks_repeated(self, event: BlockStored) -> bool:
        """vLLM can announce a reused prefix again, unmarked, and no removal will answer that."""
        if (place := self._places.get((event.medium, event.group_idx))) is None:
            return False
        if place.is_sparse:  # a repeat lists all blocks, of which such a group may hold only one
            return _is_described(event) and event.block_hashes[-1] in place.copies
        return all(map(place.copies.__contains__, event.block_hashes))

    def _store(self, event: BlockStored) -> None:
        if (place := self._place_for(event)) is None:
            return
        blocks, copies, num_children = place.blocks, place.copies, self._num_children
        parent, contents = event.parent_block_hash, _contents(event)
        if parent is None:
            root = contents[0] if contents else None
        else:
            root = blocks[parent].root if parent in blocks else None
        for block_hash, content in zip(event.block_hashes, contents, strict=True):
            known = blocks.get(block_hash)
            if known is None or (content and (known.content, known.root) != (content, root)):
                blocks[block_hash] = Block(parent, place.header, content, root)
                if parent is not None:
                    num_children[parent] = num_children.get(parent, 0) + 1
                if known is not None:
                    self._supersede(place, block_hash, known)
            copies[block_hash] = copies.get(block_hash, 0) + 1
            if content:
                parent = block_hash
                place.block_bytes = max(place.block_bytes, place.header_bytes + len(content))
        if len(blocks) > MAX_BLOCKS:
            logger.warning("over %d blocks are cached; snapshots start over from here", MAX_BLOCKS)
            self.clear()

    def _supersede(self, place: Place, block_hash: BlockHash, old: Block) -> None:
        if old.content and old.root and place.blocks[block_hash].root:
            place.copies.pop(block_hash, None)  # the hash has changed its meaning
        if old.parent is not None:
            self._lose_child(old.parent)
            self._gone.append(old.parent)

    def _place_for(self, event: BlockStored) -> Place | None:
        header = replace(
            event, block_hashes=[], parent_block_hash=None, token_ids=[], extra_keys=None
        )
        key = event.medium, event.group_idx
        if (place := self._places.get(key)) is None:
            if len(self._places) >= MAX_PLACES:
                return None
            place = self._places[key] = Place(header)
        elif header == place.header:
            return place
        place.header, place.header_bytes = header, len(_encode(header)) + _HASHES_BYTES
        place.block_bytes = max(place.block_bytes, place.header_bytes)
        return place

    def _remove(self, event: BlockRemoved) -> None:
        if (place := self._places.get((event.medium, event.group_idx))) is None:
            return
        copies = place.copies
        for block_hash in event.block_hashes:
            num_copies = copies.pop(block_hash, 0)
            if num_copies > 1:
                copies[block_hash] = num_copies - 1
            elif num_copies:
                self._gone.append(block_hash)

    def _forget(self, block_hash: BlockHash) -> None:
        """Drop the block if nothing depends on it, and then likewise its ancestors."""
        places, candidates = self._places.values(), [block_hash]
        for candidate in candidates:
            if candidate in self._num_children:
                continue
            for place in places:
                if candidate in place.copies:
                    break
            else:
                for place in places:
                    block = place.blocks.pop(candidate, None)
                    if block is not None and block.parent is not None:
                        self._lose_child(block.parent)
                        candidates.append(block.parent)

    def _lose_child(self, parent: BlockHash) -> None:
        if (num_left := self._num_children.pop(parent) - 1) > 0:
            self._num_children[parent] = num_left

    def _snapshot_bytes(self) -> int:
        return sum(place.snapshot_bytes() for place in self._places.values())

    def _batches(self, free_seqs: range) -> Iterator[tuple[int, bytes] | None]:
        while self._gone:
            self._forget(self._gone.popleft())
            if len(self._gone) % 128 == 0:
                yield None
        seqs = deque(free_seqs[-self.num_snapshot_batches() :])
        share_bytes = math.ceil(self._snapshot_bytes() / len(seqs))
        events, filled_bytes = [self._pack(AllBlocksCleared())], 0
        for step, bound_bytes in retell(list(self._places.values())):
            if filled_bytes >= share_bytes and len(seqs) > 1:
                yield seqs.popleft(), _encode((self._ts, events, self._rank))
                events, filled_bytes = [], filled_bytes - share_bytes
            events += map(self._pack, step)
            filled_bytes += bound_bytes
            yield None
        for seq in seqs:
            yield seq, _encode((self._ts, events, self._rank))
            events = []

    def _pack(self, event: Event) -> msgspec.Raw:
        return msgspec.Raw(_encode(as_array(event) if self._array_events else event))


def _same_prefix_in_each_group(first: BlockStored, following: list[Event]) -> list[BlockStored]:
    """A hybrid model announces a prefix once for each group, in their order."""
    stores = [first]
    for event in following:
        if not isinstance(event, BlockStored) or event.parent_block_hash is not None:
            break
        if event.medium != first.medium or (event.group_idx or 0) <= (stores[-1].group_idx or 0):
            break
        stores.append(event)
    return stores


def _is_described(event: BlockStored) -> bool:
    """Whether tokens and hashes pair up. Sparse groups and some tiers send other numbers."""
    return 0 < len(event.token_ids) == event.block_size * len(event.block_hashes)


def _contents(event: BlockStored) -> list[bytes] | list[None]:
    if not _is_described(event):
        return [None] * len(event.block_hashes)
    tokens, size = event.token_ids, event.block_size
    keys = chain(event.extra_keys or (), repeat(None))
    return [_encode((tokens[i : i + size], next(keys))) for i in range(0, len(tokens), size)]
