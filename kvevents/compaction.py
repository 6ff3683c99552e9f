"""Folding a stream into the blocks that are still cached, and telling those again as events.

A consumer names a block by its whole prefix. So a block that has gone is remembered for as long
as a descendant, or a copy in another tier or group, depends on it. A snapshot stores such a block
and removes it again.
"""

import logging
import math
import secrets
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from kvevents.codec import MAX_FRAME_BYTES, PayloadError, decode_batch
from kvevents.events import (
    MEDIUM_GPU,
    AllBlocksCleared,
    BlockHash,
    BlockRemoved,
    BlockStored,
    Event,
    as_array,
)

MAX_BLOCKS = 8_000_000
MAX_PLACES = 256
_TARGET_BATCH_BYTES = 4 * 2**20
_MAX_BATCH_BYTES = MAX_FRAME_BYTES * 3 // 4
_MAX_RUN_BLOCKS, _MAX_RUN_BYTES = 128, 2**20
_HASHES_BYTES = 128  # a bound on what a block's hash, its parent's and their keys take
# An offloaded copy may be announced, by hash alone, just after its original has gone.
_NUM_RECENTLY_GONE = 4096

logger = logging.getLogger(__name__)
_encode = msgspec.msgpack.Encoder().encode


class _Block(msgspec.Struct, gc=False):
    parent: BlockHash | None
    header: BlockStored  # the store that announced it, less hashes, tokens and keys
    content: bytes | None  # its tokens and extra keys, packed; None if the store did not say


@dataclass
class _Place:
    """The blocks of one cache group in one medium."""

    header: BlockStored
    header_bytes: int
    block_bytes: int = 0  # no event about a single block is larger
    blocks: dict[BlockHash, _Block] = field(default_factory=dict)
    copies: dict[BlockHash, int] = field(default_factory=dict)  # only of those still cached

    def snapshot_bytes(self) -> int:
        """A bound: a store for each block, a removal for those gone, three events a duplicate."""
        num_duplicates = sum(self.copies.values()) - len(self.copies)
        return self.block_bytes * (2 * len(self.blocks) - len(self.copies) + 3 * num_duplicates)

    @property
    def is_sparse(self) -> bool:
        return self.header.kv_cache_spec_kind not in (None, "full_attention", "mla_attention")


class CachedBlocks:
    """What a consumer that had read every folded batch would believe to be cached."""

    def __init__(self, array_events: bool = False) -> None:
        self._array_events = array_events
        self._places: dict[tuple[str | None, int | None], _Place] = {}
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
        for event in batch.events:
            if isinstance(event, BlockRemoved):
                self._remove(event)
            elif isinstance(event, BlockStored):
                self._store(event)
            else:
                self.clear()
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
            frozen._places[key] = _Place(
                place.header, 0, place.block_bytes, place.blocks.copy(), place.copies.copy()
            )
        return frozen._batches(free_seqs)

    def _store(self, event: BlockStored) -> None:
        if (place := self._place_for(event)) is None:
            return
        hashes, parent, size = event.block_hashes, event.parent_block_hash, event.block_size
        blocks, copies, num_children = place.blocks, place.copies, self._num_children
        if parent is None and all(block_hash in copies for block_hash in hashes):
            return  # a reused prefix, announced again: no removal will answer it
        tokens, keys = event.token_ids, event.extra_keys or ()
        described = size > 0 and len(tokens) == size * len(hashes)
        longest = 0
        for index, block_hash in enumerate(hashes):
            copies[block_hash] = num_copies = copies.get(block_hash, 0) + 1
            known = blocks.get(block_hash)
            if known is None or (described and (num_copies == 1 or known.content is None)):
                content = None
                if described:
                    own_keys = keys[index] if index < len(keys) else None
                    content = _encode((tokens[index * size : (index + 1) * size], own_keys))
                    longest = max(longest, len(content))
                blocks[block_hash] = _Block(parent, place.header, content)
                if parent is not None:
                    num_children[parent] = num_children.get(parent, 0) + 1
                if known is not None and known.parent is not None:
                    self._lose_child(known.parent)
                    self._gone.append(known.parent)
            if described:
                parent = block_hash
        place.block_bytes = max(place.block_bytes, place.header_bytes + longest)
        if len(self) > MAX_BLOCKS:
            logger.warning("over %d blocks are cached; snapshots start over from here", MAX_BLOCKS)
            self.clear()

    def _place_for(self, event: BlockStored) -> _Place | None:
        header = replace(
            event, block_hashes=[], parent_block_hash=None, token_ids=[], extra_keys=None
        )
        key = event.medium, event.group_idx
        if (place := self._places.get(key)) is None:
            if len(self._places) >= MAX_PLACES:
                return None
            place = self._places[key] = _Place(header, 0)
        if header != place.header or not place.header_bytes:
            place.header, place.header_bytes = header, len(_encode(header)) + _HASHES_BYTES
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
            if len(self._gone) % _MAX_RUN_BLOCKS == 0:
                yield None
        seqs = deque(free_seqs[-self.num_snapshot_batches() :])
        share_bytes = math.ceil(self._snapshot_bytes() / len(seqs))
        events, filled_bytes = [self._pack(AllBlocksCleared())], 0
        for step, bound_bytes in _retell(list(self._places.values())):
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


def _retell(places: list[_Place]) -> Iterator[tuple[list[Event], int]]:
    """Events that must share a batch, and a bound on their size."""
    # Other tiers and sparse groups name their blocks by hashes that GPU attention explains.
    places.sort(key=lambda place: (place.header.medium not in (None, MEDIUM_GPU), place.is_sparse))
    for place in places:
        if place.is_sparse:
            yield [place.header], 0
        for run in _runs(place):
            yield [_store_of(place, run)], len(run) * place.block_bytes
            for block_hash in run:
                for _ in range(1, place.copies.get(block_hash, 0)):
                    yield _another_copy(place, block_hash), 3 * place.block_bytes
    for place in places:
        gone = list(place.blocks.keys() - place.copies.keys())
        for start in range(0, len(gone), _MAX_RUN_BLOCKS):
            hashes = gone[start : start + _MAX_RUN_BLOCKS]
            yield [_removal_of(place, hashes)], len(hashes) * place.block_bytes


def _runs(place: _Place) -> Iterator[list[BlockHash]]:
    """Every block once, parents first, in chains that one store can announce."""
    blocks, told = place.blocks, set[BlockHash]()
    max_blocks = min(_MAX_RUN_BLOCKS, _MAX_RUN_BYTES // max(place.block_bytes, 1))
    run: list[BlockHash] = []
    for leaf in blocks:
        lineage: list[BlockHash] = []
        ancestor: BlockHash | None = leaf
        while ancestor is not None and ancestor in blocks and ancestor not in told:
            told.add(ancestor)
            lineage.append(ancestor)
            ancestor = blocks[ancestor].parent
        for block_hash in reversed(lineage):
            if run and (len(run) >= max_blocks or not _continues(blocks, run[-1], block_hash)):
                yield run
                run = []
            run.append(block_hash)
    if run:
        yield run


def _continues(blocks: dict[BlockHash, _Block], last: BlockHash, following: BlockHash) -> bool:
    before, block = blocks[last], blocks[following]
    described = before.content is not None and block.content is not None
    return described and block.parent == last and block.header == before.header


def _store_of(place: _Place, run: list[BlockHash]) -> BlockStored:
    blocks = [place.blocks[block_hash] for block_hash in run]
    tokens, keys = [], []
    for block in blocks:
        if block.content is not None:
            own_tokens, own_keys = msgspec.msgpack.decode(block.content)
            tokens += own_tokens
            keys.append(own_keys)
    return replace(
        blocks[0].header,
        block_hashes=run,
        parent_block_hash=blocks[0].parent,
        token_ids=tokens,
        extra_keys=keys if any(keys) else None,
    )


def _another_copy(place: _Place, block_hash: BlockHash) -> list[Event]:
    if place.blocks[block_hash].parent is not None:
        return [_store_of(place, [block_hash])]
    # Repeated alone, a first block would pass for a reused prefix. So it brings a child along,
    # which goes at once.
    child = (
        secrets.token_bytes(len(block_hash))
        if isinstance(block_hash, bytes)
        else secrets.randbits(63)
    )
    store = replace(_store_of(place, [block_hash, block_hash]), block_hashes=[block_hash, child])
    return [store, _removal_of(place, [child])]


def _removal_of(place: _Place, hashes: list[BlockHash]) -> BlockRemoved:
    header = place.header
    return BlockRemoved(hashes, header.medium, header.group_idx, header.locality, header.ownership)
