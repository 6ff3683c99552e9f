"""Reading payloads in every dialect: maps, arrays, and arrays wrapped in a byte string."""

from typing import Any

import msgspec

from kvevents.errors import KVEventsError
from kvevents.events import AllBlocksCleared, BlockRemoved, BlockStored, Event, KVEventBatch

MAX_FRAME_BYTES = 64 * 2**20
END_OF_REPLAY = b"\xff" * 8  # in place of a sequence number


class PayloadError(KVEventsError, ValueError):
    """The bytes are not a batch of events."""


class Decoded(msgspec.Struct, gc=False):
    batch: KVEventBatch
    num_skipped: int  # events of an unknown type, or malformed
    shape: str | None  # "map", "array" or "wrapped"; None if no event could be read


class Envelope(msgspec.Struct, array_like=True, gc=False):
    """A batch whose events are still bytes."""

    ts: float
    events: list[msgspec.Raw]
    data_parallel_rank: int | None = None


class _AnyStored(msgspec.Struct, gc=False):
    """What some engine may send as a store: `BlockStored`, but almost any field can be absent."""

    block_hashes: list[int | bytes]
    parent_block_hash: int | bytes | None = None
    token_ids: list[int | tuple[int, int]] | None = None
    block_size: int | None = None
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[tuple[Any, ...] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None
    locality: str | None = None
    ownership: str | None = None
    session_id: str | None = None
    cache_salt: str | None = None


_envelope = msgspec.msgpack.Decoder(Envelope)
_current = msgspec.msgpack.Decoder(KVEventBatch)
_UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeDecodeError, OverflowError, TypeError)


def read_envelope(payload: bytes) -> Envelope | None:
    try:
        return _envelope.decode(payload)
    except _UNREADABLE:
        return None


def decode_batch(payload: bytes) -> Decoded:
    """Read any engine's payload as vLLM's types. Raises `PayloadError` if it is no batch.

    SGLang's salt becomes the first block's extra key, as in vLLM. Its EAGLE token pairs stay
    pairs. An event that cannot be read is counted and left out.
    """
    if payload.rfind(b"cache_salt") < 0:  # three times as fast as `in`
        try:
            batch = _current.decode(payload)
        except _UNREADABLE:
            pass
        else:
            return Decoded(batch, 0, "map" if batch.events else None)
    envelope = read_envelope(payload)
    if envelope is None:
        raise PayloadError("the payload is not a msgpack array of timestamp, events and rank")
    events: list[Event] = []
    shape = None
    for raw in envelope.events:
        try:
            event, shape = _decode_event(raw)
        except _UNREADABLE:
            continue
        events.append(event)
    batch = KVEventBatch(envelope.ts, events, envelope.data_parallel_rank)
    return Decoded(batch, len(envelope.events) - len(events), shape)


def clears_cache(payload: bytes) -> bool:
    """Whether the batch makes all earlier ones irrelevant."""
    if payload.rfind(b"AllBlocksCleared") < 0 or read_envelope(payload) is None:
        return False
    return any(type(event) is AllBlocksCleared for event in decode_batch(payload).batch.events)


def _decode_event(raw: msgspec.Raw) -> tuple[Event, str]:
    match msgspec.msgpack.decode(raw):
        case bytes(wrapped):
            return _build_event(msgspec.msgpack.decode(wrapped)), "wrapped"
        case value:
            return _build_event(value), "map" if isinstance(value, dict) else "array"


def _build_event(value: object) -> Event:
    match value:
        case {"type": "AllBlocksCleared"} | ["AllBlocksCleared", *_]:
            return AllBlocksCleared()
        case {"type": "BlockStored", **fields}:
            return _build_stored(fields)
        case ["BlockStored", *values]:
            return _build_stored(dict(zip(BlockStored.__struct_fields__, values, strict=False)))
        case {"type": "BlockRemoved", **fields}:
            return _build_removed(fields)
        case ["BlockRemoved", *values]:
            return _build_removed(dict(zip(BlockRemoved.__struct_fields__, values, strict=False)))
    raise msgspec.ValidationError("unknown event")


def _build_removed(fields: dict[Any, Any]) -> BlockRemoved:
    return msgspec.convert({"medium": None} | fields, BlockRemoved, builtin_types=(bytes,))


def _build_stored(fields: dict[Any, Any]) -> BlockStored:
    stored = msgspec.structs.asdict(msgspec.convert(fields, _AnyStored, builtin_types=(bytes,)))
    salt = stored.pop("cache_salt")
    stored["token_ids"] = stored["token_ids"] or []
    stored["block_size"] = stored["block_size"] or 0
    event = BlockStored(**stored)
    if salt and event.parent_block_hash is None and event.block_hashes and not event.extra_keys:
        first = (event.lora_name, salt) if event.lora_name else (salt,)
        event.extra_keys = [first, *[None] * (len(event.block_hashes) - 1)]
    return event
