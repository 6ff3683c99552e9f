"""The events, which encode to the same bytes as those of vLLM 0.32.

Fields stand in wire order. One without a default is always written, even when it is None.
"""

from typing import Any

import msgspec

BlockHash = int | bytes

MEDIUM_GPU = "GPU"
MEDIUM_CPU = "CPU"
MEDIUM_STORAGE = "STORAGE"

MAX_GROUPS = 64  # of a hybrid model's KV cache
FULL_ATTENTION_KINDS = ("full_attention", "mla_attention", "sink_full_attention")


class KVCacheEvent(msgspec.Struct, tag=True, omit_defaults=True, gc=False):
    """A map on the wire, whose key `type` holds the name of the class."""


class BlockStored(KVCacheEvent):
    """A run of blocks entered the cache. Each is the child of the one before it."""

    block_hashes: list[BlockHash]
    parent_block_hash: BlockHash | None  # None at the start of a prompt
    token_ids: list[int]
    block_size: int
    lora_id: int | None
    medium: str | None
    lora_name: str | None
    # For each hash, whatever else tells it apart: adapter name, multimodal items, salt.
    extra_keys: list[tuple[Any, ...] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None
    locality: str | None = None
    ownership: str | None = None
    session_id: str | None = None


class BlockRemoved(KVCacheEvent):
    """One copy of each of these blocks left this medium."""

    block_hashes: list[BlockHash]
    medium: str | None
    group_idx: int | None = None
    locality: str | None = None
    ownership: str | None = None


class AllBlocksCleared(KVCacheEvent):
    """The rank's cache is empty."""


Event = BlockStored | BlockRemoved | AllBlocksCleared


class KVEventBatch(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """The events of one engine step, in the order in which they happened."""

    ts: float
    events: list[Event]
    data_parallel_rank: int | None = None


# How many fields an event's array holds: at least, and at most. Later fields exist only in maps.
_ARRAY_LENGTHS = {"BlockStored": (7, 11), "BlockRemoved": (2, 3), "AllBlocksCleared": (0, 0)}


def as_array(event: Event) -> list[Any]:
    """The event as vLLM wrote it before 0.24: the tag, then the fields by position."""
    tag = type(event).__name__
    least, most = _ARRAY_LENGTHS[tag]
    fields = list(msgspec.structs.astuple(event)[:most])
    while len(fields) > least and fields[-1] is None:
        fields.pop()
    return [tag, *fields]
