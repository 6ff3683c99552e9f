"""Telling a set of cached blocks as events."""

import dataclasses
import secrets
from collections.abc import Iterator
from itertools import islice

import msgspec
from msgspec.structs import replace

from kvevents.events import (
    FULL_ATTENTION_KINDS,
    MEDIUM_GPU,
    BlockHash,
    BlockRemoved,
    BlockStored,
    Event,
)

_MAX_RUN_BLOCKS, _MAX_RUN_BYTES = 128, 2**20


class Block(msgspec.Struct, gc=False):
    parent: BlockHash | None
    header: BlockStored  # the store that announced it, less hashes, tokens and keys
    content: bytes | None  # its tokens and extra keys, packed; None if the store did not say
    root: bytes | None  # the content of its first ancestor, which has the salt; None if unknown


@dataclasses.dataclass
class Place:
    """The blocks of one cache group in one medium."""

    header: BlockStored
    header_bytes: int = 0
    block_bytes: int = 0  # no event about a single block is larger
    blocks: dict[BlockHash, Block] = dataclasses.field(default_factory=dict)
    copies: dict[BlockHash, int] = dataclasses.field(default_factory=dict)  # of those cached

    def snapshot_bytes(self) -> int:
        """A bound: a store for each block, a removal for those gone, three events a duplicate."""
        num_duplicates = sum(self.copies.values()) - len(self.copies)
        return self.block_bytes * (2 * len(self.blocks) - len(self.copies) + 3 * num_duplicates)

    @property
    def is_sparse(self) -> bool:
        return self.header.kv_cache_spec_kind not in (None, *FULL_ATTENTION_KINDS)


def retell(places: list[Place]) -> Iterator[tuple[list[Event], int]]:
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
        remembered = iter(place.blocks if len(place.blocks) > len(place.copies) else ())
        while some := list(islice(remembered, _MAX_RUN_BLOCKS)):
            gone = [block_hash for block_hash in some if block_hash not in place.copies]
            yield [_removal_of(place, gone)] if gone else [], len(gone) * place.block_bytes


def _runs(place: Place) -> Iterator[list[BlockHash]]:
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
            if _is_disowned(blocks, blocks[block_hash]):
                continue
            if run and (len(run) >= max_blocks or not _continues(blocks, run[-1], block_hash)):
                yield run
                run = []
            run.append(block_hash)
    if run:
        yield run


def _is_disowned(blocks: dict[BlockHash, Block], block: Block) -> bool:
    """Whether its parent's hash now stands for another prefix, as under another salt in SGLang."""
    parent = blocks.get(block.parent) if block.parent is not None else None
    return bool(parent and parent.root and block.root and parent.root != block.root)


def _continues(blocks: dict[BlockHash, Block], last: BlockHash, following: BlockHash) -> bool:
    before, block = blocks[last], blocks[following]
    described = before.content is not None and block.content is not None
    return described and block.parent == last and block.header == before.header


def _store_of(place: Place, run: list[BlockHash]) -> BlockStored:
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


def _another_copy(place: Place, block_hash: BlockHash) -> list[Event]:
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


def _removal_of(place: Place, hashes: list[BlockHash]) -> BlockRemoved:
    header = place.header
    return BlockRemoved(hashes, header.medium, header.group_idx, header.locality, header.ownership)
