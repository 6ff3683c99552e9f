"""A hash table from a random 64-bit word to node numbers. The nodes themselves hold the words.

A bucket is 32 bytes: a head, and six node numbers. The head has a one-byte tag for each of them,
zero if free, and a count of the entries that found this bucket full and went on. All six tags are
compared at once, so there is next to no branch to mispredict, and deleting leaves no tombstone.
"""

from kvevents.router.native import (
    I64,
    Record,
    helper,
    inline,
    load32,
    load64,
    prefetch,
    record,
    store32,
    store64,
    trailing_zeros,
)

BUCKET_BYTES, BUCKET_SLOTS = 32, 6
MAX_TWINS = 8  # full buckets in a row that hold one word
_EACH_TAG = 0x010101010101
_PASSED = 1 << 48  # one more in the head's count


@record
class Table(Record):
    buckets: I64
    size: I64


@inline
def home(table: Table, word: int) -> int:
    """The address of the first bucket to look in."""
    return table.buckets + BUCKET_BYTES * ((word >> 32 & 0xFFFFFFFF) * table.size >> 32)


@inline
def after(table: Table, bucket: int) -> int:
    bucket += BUCKET_BYTES
    return bucket if bucket < table.buckets + BUCKET_BYTES * table.size else table.buckets


@inline
def tag_of(word: int) -> int:
    return max(1, word & 0xFF)


@inline
def slots_tagged(bucket: int, tag: int) -> int:
    """A set of slots, as the top bit of each one's byte."""
    unlike, low = load64(bucket, 0) ^ tag * _EACH_TAG, 0x7F * _EACH_TAG
    return ~((unlike & low) + low | unlike) & 0x80 * _EACH_TAG


@inline
def first_node(bucket: int, slots: int) -> int:
    return load32(bucket + 8, trailing_zeros(slots) >> 3)


@inline
def was_passed(bucket: int) -> bool:
    return load64(bucket, 0) >> 48 != 0


@inline
def expect(table: Table, word: int) -> None:
    """Start fetching a bucket that will be needed shortly."""
    prefetch(home(table, word))


@helper
def _is_crowded(table: Table, word: int) -> bool:
    bucket, num_alike = home(table, word), 0
    while was_passed(bucket) and num_alike < MAX_TWINS and not slots_tagged(bucket, 0):
        num_alike += slots_tagged(bucket, tag_of(word)) != 0
        bucket = after(table, bucket)
    return num_alike >= MAX_TWINS


@inline
def insert(table: Table, word: int, node: int) -> None:
    bucket = home(table, word)
    while not slots_tagged(bucket, 0):
        store64(bucket, 0, load64(bucket, 0) + _PASSED)
        bucket = after(table, bucket)
    slot = trailing_zeros(slots_tagged(bucket, 0)) >> 3
    store64(bucket, 0, load64(bucket, 0) | tag_of(word) << 8 * slot)
    store32(bucket + 8, slot, node)


@inline
def insert_unless_crowded(table: Table, word: int, node: int) -> None:
    """For words that may repeat without end, each of which would have to pass all before it."""
    if slots_tagged(home(table, word), 0) or not _is_crowded(table, word):
        insert(table, word, node)


@inline
def delete(table: Table, word: int, node: int) -> None:
    bucket = passed = home(table, word)
    for _ in range(table.size):
        slots = slots_tagged(bucket, tag_of(word))
        while slots and first_node(bucket, slots) != node:
            slots &= slots - 1
        if slots:
            store64(bucket, 0, load64(bucket, 0) & ~(0xFF << trailing_zeros(slots) - 7))
            while passed != bucket:
                store64(passed, 0, load64(passed, 0) - _PASSED)
                passed = after(table, passed)
        if slots or not was_passed(bucket):
            return
        bucket = after(table, bucket)
