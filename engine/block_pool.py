"""The blocks of one rank: reference counts, the prefix cache, eviction and their events.

As in vLLM, equal blocks computed twice stay two copies. Unlike vLLM, a hash is announced with
its first copy and removed with its last, so a consumer may keep a set or a count.
"""

from collections import OrderedDict
from typing import cast

import numpy as np

from kvevents.engine.request import Request
from kvevents.events import MEDIUM_GPU, AllBlocksCleared, BlockRemoved, BlockStored, Event


class BlockPool:
    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.block_size = block_size
        self.capacity = num_blocks - 1  # block 0 is reserved, as in vLLM
        self.events: list[Event] = []  # tokens are still arrays here
        self._references = [0] * num_blocks
        self._hash_of: dict[int, bytes] = {}
        self._copies: dict[bytes, list[int]] = {}
        self._blank = list(range(self.capacity, 0, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently freed first

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._evictable)

    @property
    def num_referenced(self) -> int:
        return self.capacity - self.num_free

    @property
    def num_cached(self) -> int:
        """Distinct hashes, which is what a consumer of the events counts."""
        return len(self._copies)

    def find_prefix(self, request: Request) -> list[int]:
        """The cached blocks that the request could start from. Changes nothing."""
        found = []
        for block_hash in request.reusable_hashes(self.block_size):
            if (copies := self._copies.get(block_hash)) is None:
                break
            found.append(copies[0])
        return found

    def attach_prefix(self, request: Request) -> bool:
        """Give a request its cached prefix, unless the rest of its tokens would not fit."""
        prefix = self.find_prefix(request)
        num_new = -(-request.num_tokens // self.block_size) - len(prefix)
        revived = [block for block in prefix if not self._references[block]]
        if num_new + len(revived) > self.num_free:
            return False
        for block in revived:
            del self._evictable[block]
        for block in prefix:
            self._references[block] += 1
        request.block_ids = prefix
        request.num_cached_blocks = len(prefix)
        request.num_computed_tokens = len(prefix) * self.block_size
        return True

    def grow(self, request: Request, num_tokens: int) -> bool:
        """Make room for the request's first `num_tokens`, or change nothing and return False."""
        num_new = -(-num_tokens // self.block_size) - len(request.block_ids)
        if num_new > self.num_free:
            return False
        for _ in range(num_new):
            block = self._blank.pop() if self._blank else self._evict()
            self._references[block] = 1
            request.block_ids.append(block)
        return True

    def cache(self, request: Request, num_blocks: int) -> None:
        """Enter the request's first `num_blocks`, all full, into the prefix cache."""
        hashes = request.block_hashes(self.block_size)
        first_new = request.num_cached_blocks
        for index in range(request.num_cached_blocks, num_blocks):
            block = request.block_ids[index]
            self._hash_of[block] = hashes[index]
            copies = self._copies.setdefault(hashes[index], [])
            if copies:  # a block outlives its children, so second copies come before new blocks
                first_new = index + 1
            copies.append(block)
        request.num_cached_blocks = num_blocks
        if first_new < num_blocks:
            self.events.append(self._stored(request, first_new, num_blocks))

    def release(self, request: Request) -> None:
        """Drop the request's references, tail first, so that a chain is evicted from its end."""
        for block in reversed(request.block_ids):
            self._references[block] -= 1
            if self._references[block]:
                continue
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._blank.append(block)
        request.block_ids = []
        request.num_cached_blocks = request.num_computed_tokens = 0

    def reset(self) -> bool:
        """Forget every cached block. Refused, as in vLLM, while any block is in use."""
        if self.num_referenced:
            return False
        self._blank.extend(self._evictable)
        self._evictable.clear()
        self._hash_of.clear()
        self._copies.clear()
        self.events.append(AllBlocksCleared())
        return True

    def take_events(self, tokens_as_arrays: bool = False) -> list[Event]:
        """Arrays spare a consumer in this process the Python ints, but cannot be published."""
        events, self.events = self.events, []
        for event in events:
            if isinstance(event, BlockStored) and not tokens_as_arrays:
                event.token_ids = np.asarray(event.token_ids).tolist()
        return events

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        block_hash = self._hash_of.pop(block)
        copies = self._copies[block_hash]
        copies.remove(block)
        if not copies:
            del self._copies[block_hash]
            self.events.append(BlockRemoved([_on_wire(block_hash)], MEDIUM_GPU, group_idx=0))
        return block

    def _stored(self, request: Request, first: int, stop: int) -> BlockStored:
        size = self.block_size
        hashes = request.block_hashes(size)
        tokens = np.asarray(request.tokens(first * size, stop * size), dtype=np.int32)
        salt = (request.cache_salt,) if request.cache_salt and first == 0 else None
        return BlockStored(
            block_hashes=[_on_wire(block_hash) for block_hash in hashes[first:stop]],
            parent_block_hash=_on_wire(hashes[first - 1]) if first else None,
            token_ids=cast(list[int], tokens),
            block_size=size,
            lora_id=None,
            medium=MEDIUM_GPU,
            lora_name=None,
            extra_keys=[salt] + [None] * (stop - first - 1),
            group_idx=0,
            kv_cache_spec_kind="full_attention",
        )


def _on_wire(block_hash: bytes) -> int:
    return int.from_bytes(block_hash[-8:])
