"""Reading msgpack in place. Positions are addresses, and nothing at or past `end` is read."""

import numpy as np

from kvevents.router.native import (
    helper,
    inline,
    load8,
    load32_big,
    load64_big,
)

NIL, INTEGER, FLOAT, TEXT, BINARY, ARRAY, MAP, BOOLEAN, EXTENSION, BROKEN = range(10)
FAILED = 2**62  # a position past any end, so that every later read fails too


@helper
def read(position: int, end: int) -> tuple[int, int, int]:
    """The kind of the next item, its value or length, and the position after it.

    The bytes of a text or binary end at that position. The elements of an array or map start there.
    """
    if position >= end:
        return BROKEN, 0, FAILED
    tag = load8(position, 0)
    if tag < 0x80:
        return INTEGER, tag, position + 1
    if tag < 0xA0:
        return (MAP if tag < 0x90 else ARRAY), tag & 15, position + 1
    if tag < 0xC0 and position + (tag & 31) < end:
        return TEXT, tag & 31, position + 1 + (tag & 31)
    if tag == 0xC0:
        return NIL, 0, position + 1
    if tag == 0xCF and position + 8 < end:
        return INTEGER, load64_big(position + 1, 0), position + 9
    return _read_rare(tag, position + 1, end)


# For the tags from 0xC0 to 0xDF: the kind, the width of the number that follows, and how many
# bytes follow besides those that the number counts.
_RARE = (
    [(NIL, 0, 0), (BROKEN, 0, 0), (BOOLEAN, 0, 0), (BOOLEAN, 0, 0)]
    + [(BINARY, width, 0) for width in (1, 2, 4)]
    + [(EXTENSION, width, 1) for width in (1, 2, 4)]
    + [(FLOAT, 0, 4), (FLOAT, 0, 8)]
    + [(INTEGER, width, 0) for width in (1, 2, 4, 8, 1, 2, 4, 8)]
    + [(EXTENSION, 0, 1 + size) for size in (1, 2, 4, 8, 16)]
    + [(TEXT, width, 0) for width in (1, 2, 4)]
    + [(ARRAY, 2, 0), (ARRAY, 4, 0), (MAP, 2, 0), (MAP, 4, 0)]
)
_KINDS, _WIDTHS, _EXTRAS = (np.array(column) for column in zip(*_RARE, strict=True))


@inline
def _big_endian(end: int, width: int) -> int:
    """The number in the bytes before `end`. Even the payload has eight before it: its header."""
    word = load64_big(end - 8, 0)
    return word if width == 8 else word & (1 << 8 * width) - 1


@helper
def _read_rare(tag: int, position: int, end: int) -> tuple[int, int, int]:
    if tag >= 0xE0:
        return INTEGER, tag - 256, position
    if tag < 0xC0 or position + _WIDTHS[tag - 0xC0] > end:
        return BROKEN, 0, FAILED
    kind, width = _KINDS[tag - 0xC0], _WIDTHS[tag - 0xC0]
    value = _big_endian(position + width, width)
    if 0xD0 <= tag <= 0xD2:
        value -= (value >> (8 * width - 1)) << (8 * width)
    position += width + _EXTRAS[tag - 0xC0]
    if kind in (TEXT, BINARY, EXTENSION):
        position += value
    return (BROKEN, 0, FAILED) if kind == BROKEN or position > end else (kind, value, position)


@helper
def skip(position: int, end: int, num_items: int) -> int:
    """Counts items instead of recursing, so any nesting takes constant memory."""
    while num_items and position != FAILED:
        kind, length, position = read(position, end)
        num_items += (length if kind == ARRAY else 2 * length if kind == MAP else 0) - 1
    return position


@inline
def name_code(end: int, length: int) -> int:
    """One word for the name that ends here, so that recognising it takes one comparison."""
    if length >= 8:
        return load64_big(end - length, 0) ^ load64_big(end - 8, 0) >> 1 ^ length
    return _big_endian(end, length) << 8 | length


def code_of(name: str) -> int:
    """What `name_code` gives for this name."""
    text = name.encode()
    if len(text) >= 8:
        return int.from_bytes(text[:8]) ^ int.from_bytes(text[-8:]) >> 1 ^ len(text)
    return int.from_bytes(text) << 8 | len(text)


@inline
def read_token(position: int, end: int) -> tuple[int, int]:
    """A token's width is a coin toss in real text, so the usual ones take no branch on it."""
    if position + 5 <= end:
        tag = load8(position, 0)
        if (tag < 0x80) | (0 <= tag - 0xCC <= 2):
            width = (tag >> 7) << (tag & 3)
            wide = load32_big(position + 1, 0) >> (32 - 8 * width)
            return wide | tag & (tag - 0x80) >> 8, position + 1 + width
    kind, token, position = read(position, end)
    return token, position if kind == INTEGER else FAILED
