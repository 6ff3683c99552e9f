"""A payload, in any dialect, to flat arrays of events, hashes and tokens.

`kvevents.codec` reads the same dialects for people. It makes an object of every event and an int
of every token, which alone costs more than everything the index does.
"""

import numpy as np

from kvevents.events import MAX_GROUPS, BlockRemoved, BlockStored
from kvevents.router.index.hashing import (
    ADAPTER,
    ENGINE_HASH,
    MEDIA,
    SALT,
    hash_text,
    marked_token,
    mix,
)
from kvevents.router.index.msgpack import (
    ARRAY,
    BINARY,
    EXTENSION,
    FAILED,
    FLOAT,
    INTEGER,
    MAP,
    NIL,
    TEXT,
    code_of,
    name_code,
    read,
    read_token,
    skip,
)
from kvevents.router.index.tree import CPU, DISK, GPU
from kvevents.router.native import (
    I64,
    Record,
    accessor,
    helper,
    inline,
    load32,
    record,
    store32,
    store64,
)

STORED, REMOVED, CLEARED = map(code_of, ("BlockStored", "BlockRemoved", "AllBlocksCleared"))
MIN_EVENT_BYTES = 14  # a store's tag, in an array, and an empty list of hashes
MAX_BLOCK_SIZE = 2**20
WHOLE_PREFIX = 2**40  # the reach of full attention


@record
class Event(Record):
    kind: I64
    hashes: I64  # an address, as are the tokens
    num_hashes: I64
    place: I64
    group: I64
    parent: I64
    tokens: I64
    num_tokens: I64
    lead: I64
    block_size: I64
    adapter: I64
    salt: I64
    attention: I64
    window: I64
    extra_keys: I64  # where they stand in the payload
    is_repeat: I64  # filled in as it is applied; -1 until then


@record
class Batch(Record):
    """The output. Only what follows the last clear is kept."""

    seed: I64
    events: I64
    hashes: I64
    tokens: I64
    num_events: I64
    num_stored: I64
    num_removed: I64
    num_malformed: I64
    clears: I64
    rank: I64  # as tagged, or -1


event_at, batch_at = accessor(Event), accessor(Batch)

_STORED_FIELDS = np.array([code_of(name) for name in BlockStored.__struct_fields__])
_REMOVED_FIELDS = np.array([code_of(name) for name in BlockRemoved.__struct_fields__])
_TYPE, _SALT = code_of("type"), code_of("cache_salt")
(
    _HASHES,
    _PARENT,
    _TOKENS,
    _BLOCK_SIZE,
    _LORA_ID,
    _MEDIUM,
    _LORA_NAME,
    _EXTRA_KEYS,
    _GROUP,
    _ATTENTION,
    _WINDOW,
    _LOCALITY,
) = _STORED_FIELDS.tolist()[:12]
_KNOWN_FIELDS = (_TYPE, _SALT, *_STORED_FIELDS.tolist()[:12])
_GPU_MEDIA = tuple(map(code_of, ("GPU", "gpu")))
_CPU_MEDIA = tuple(map(code_of, ("CPU", "cpu", "CPU_PINNED")))
_REMOTE = code_of("REMOTE")


@helper
def parse(batch: Batch, start: int, end: int) -> bool:
    """Return whether it is a batch. Each array must have room for all that the payload could be."""
    batch.num_events = batch.num_stored = batch.num_removed = batch.clears = 0
    batch.num_malformed = 0
    kind, num_fields, position = read(start, end)
    time_kind, _, position = read(position, end)
    events_kind, num_events, position = read(position, end)
    if kind != ARRAY or num_fields < 2 or time_kind not in (FLOAT, INTEGER) or events_kind != ARRAY:
        return False
    position = _parse_events(batch, position, end, num_events)
    kind, rank, _ = read(position, end)
    batch.rank = rank if kind == INTEGER and num_fields > 2 else -1
    return skip(position, end, num_fields - 2) == end


@helper
def _parse_events(batch: Batch, position: int, end: int, num_events: int) -> int:
    hashes, tokens = batch.hashes, batch.tokens
    for _ in range(num_events):
        event = event_at(batch.events, batch.num_events)
        event.hashes, event.tokens = hashes, tokens
        start, position = position, _parse_event(batch.seed, event, position, end)
        if position == FAILED:
            batch.num_malformed += 1
            position = skip(start, end, 1)
            if position == FAILED:
                break
        elif event.kind == CLEARED:
            batch.num_events, batch.clears = 0, 1
        else:
            hashes += 8 * event.num_hashes
            tokens += 4 * (event.num_tokens + event.lead)
            _append(batch, event)
    return position


@inline
def _append(batch: Batch, event: Event) -> None:
    if event.kind == STORED:
        batch.num_stored += event.num_hashes
    else:
        batch.num_removed += event.num_hashes
        # vLLM sends an event for each block. In one run, their slots can be fetched ahead.
        last = event_at(batch.events, max(0, batch.num_events - 1))
        alike = last.kind == REMOVED and last.place == event.place and last.group == event.group
        if batch.num_events and alike:
            last.num_hashes += event.num_hashes
            return
    batch.num_events += 1


@helper
def _parse_event(seed: int, event: Event, position: int, end: int) -> int:
    """Return the position after the event, or FAILED if it is unknown or malformed."""
    event.kind = event.group = event.parent = event.num_tokens = event.lead = event.block_size = 0
    event.adapter = event.salt = event.attention = event.window = event.extra_keys = 0
    event.num_hashes, event.is_repeat, event.place = -1, -1, GPU
    shape, length, position = read(position, end)
    is_wrapped = shape == BINARY  # as llm-d sends it
    if is_wrapped:
        end = position
        shape, length, position = read(end - length, end)
    if shape != MAP and shape != ARRAY:
        return FAILED
    for i in range(length):
        if shape == MAP:
            kind, size, position = read(position, end)
            if kind != TEXT:
                return FAILED
            field = name_code(position, size)
        else:
            field = _field_at(event.kind, i)
        position = _parse_field(seed, event, field, position, end)
        if position == FAILED:
            return FAILED
    if is_wrapped and position != end:
        return FAILED
    if event.kind == CLEARED:
        return position
    if (event.kind != STORED and event.kind != REMOVED) or event.num_hashes < 0:
        return FAILED
    if event.extra_keys and is_described(event) and not _fold_extra_keys(seed, event, end):
        return FAILED
    return position


@inline
def is_described(event: Event) -> bool:
    """Whether each hash has its tokens. A sparse group lists all tokens but only some hashes."""
    return event.block_size > 0 and event.num_tokens == event.num_hashes * event.block_size


@inline
def _field_at(event_kind: int, index: int) -> int:
    if index == 0:
        return _TYPE
    if event_kind == STORED and index <= len(_STORED_FIELDS):
        return int(_STORED_FIELDS[index - 1])
    if event_kind == REMOVED and index <= len(_REMOVED_FIELDS):
        return int(_REMOVED_FIELDS[index - 1])
    return 0


@inline
def _parse_field(seed: int, event: Event, field: int, start: int, end: int) -> int:
    kind, value, position = read(start, end)
    if kind == NIL:
        pass
    elif field == _TYPE and kind == TEXT:
        event.kind = name_code(position, value)
    elif field == _HASHES and kind == ARRAY:
        return _parse_hashes(seed, event, value, position, end)
    elif field == _MEDIUM and kind == TEXT:
        medium = name_code(position, value)
        place = GPU if medium in _GPU_MEDIA else CPU if medium in _CPU_MEDIA else DISK
        event.place = max(event.place, place)
    elif field == _GROUP and kind == INTEGER and 0 <= value < MAX_GROUPS:
        event.group = value
    else:
        return _parse_rarer_field(seed, event, field, start, end)
    return position


@helper
def _parse_rarer_field(seed: int, event: Event, field: int, start: int, end: int) -> int:
    kind, value, position = read(start, end)
    if field == _PARENT and kind in (INTEGER, BINARY):
        event.parent = _block_hash(seed, kind, value, position)
    elif field == _TOKENS and kind == ARRAY:
        return _parse_tokens(event, value, position, end)
    elif field == _TOKENS and kind == EXTENSION:  # packed by `View.apply_events`
        event.num_tokens, event.lead = value // 4, 0
        for i in range(event.num_tokens):
            store32(event.tokens, i, load32(position - value, i))
    elif field == _BLOCK_SIZE and kind == INTEGER and 0 <= value <= MAX_BLOCK_SIZE:
        event.block_size = value
    elif field == _LORA_ID and kind == INTEGER:
        # Old engines name no adapter. Their blocks match no request, rather than the wrong ones.
        event.adapter = event.adapter or (mix(seed ^ value) if value else 0)
    elif field == _LORA_NAME and kind == TEXT:
        event.adapter = hash_text(seed, ADAPTER, position - value, value) or event.adapter
    elif field == _SALT and kind == TEXT:
        event.salt = hash_text(seed, SALT, position - value, value)
    elif field == _ATTENTION and kind == TEXT:
        event.attention = name_code(position, value)
    elif field == _WINDOW and kind == INTEGER:
        event.window = min(value, WHOLE_PREFIX)
    elif field == _LOCALITY and kind == TEXT:
        event.place = DISK if name_code(position, value) == _REMOTE else event.place
    elif field == _EXTRA_KEYS and kind == ARRAY:
        event.extra_keys = start
        return skip(position, end, value)
    else:
        return FAILED if field in _KNOWN_FIELDS else skip(start, end, 1)
    return position


@inline
def _block_hash(seed: int, kind: int, value: int, position: int) -> int:
    """Signed and unsigned hashes have the same bits. Mixed, no engine can crowd one slot."""
    if kind == BINARY:
        value = hash_text(seed, ENGINE_HASH, position - value, value)
    return mix(seed ^ value) or 1


@inline
def _parse_hashes(seed: int, event: Event, length: int, position: int, end: int) -> int:
    for i in range(length):
        kind, value, position = read(position, end)
        if kind != INTEGER and kind != BINARY:
            return FAILED
        store64(event.hashes, i, _block_hash(seed, kind, value, position))
    event.num_hashes = length
    return position


@helper
def _parse_tokens(event: Event, length: int, position: int, end: int) -> int:
    """EAGLE's n overlapping pairs become n + 1 tokens."""
    tokens = event.tokens
    event.num_tokens, event.lead = length, length > 0 and read(position, end)[0] == ARRAY
    if not event.lead:
        for i in range(length):
            token, position = read_token(position, end)
            if position == FAILED:
                break
            store32(tokens, i, token)
        return position
    for i in range(length):
        kind, size, position = read(position, end)
        first, position = read_token(position, end)
        second, position = read_token(position, end)
        if kind != ARRAY or size != 2 or position == FAILED:
            return FAILED
        store32(tokens, i, first)
        store32(tokens, i + 1, second)
    return position


@helper
def _fold_extra_keys(seed: int, event: Event, end: int) -> bool:
    """Make whatever else tells a block apart a part of its salt or its tokens.

    The keys are untagged and come in this order: adapter, media items, salt, anything else.
    """
    _, num_blocks, position = read(event.extra_keys, end)
    salt = 0
    for block in range(min(num_blocks, event.num_hashes)):
        kind, num_keys, position = read(position, end)
        if kind != ARRAY and kind != NIL:
            return False
        tokens = event.tokens + 4 * (block * event.block_size + event.lead)
        for i in range(num_keys):
            start, position = position, skip(position, end, 1)
            kind, length, inside = read(start, end)
            text = length if kind == TEXT else 0
            if i == 0 and text and hash_text(seed, ADAPTER, inside - text, text) == event.adapter:
                continue
            if text and block == 0 and not event.parent and not salt:
                event.salt = salt = hash_text(seed, SALT, inside - text, text)
            else:
                _mark_block(seed, tokens, event.block_size, start, position)
    return True


@helper
def _mark_block(seed: int, tokens: int, block_size: int, start: int, end: int) -> None:
    """Mark the first token of a media item; for a key of any other shape, that of the block."""
    kind, length, position = read(start, end)
    name_kind, name_length, name_end = read(position, end)
    offset_kind, offset, _ = read(name_end, end)
    is_item = kind == ARRAY and length == 2 and name_kind == TEXT and offset_kind == INTEGER
    if is_item and offset < block_size:
        mark = hash_text(seed, MEDIA, name_end - name_length, name_length)
    else:
        offset, mark = 0, hash_text(seed, MEDIA, start, end - start)
    if offset >= 0:  # otherwise it began in an ancestor, which bears the mark
        store32(tokens, offset, marked_token(load32(tokens, offset), mark))
