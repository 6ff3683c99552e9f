"""A hash table from a random 64-bit word to node numbers, with linear probing.

A slot holds the word's top half and a node number, or zero. The node has the whole word. The top
half alone fixes a slot's home, so deleting and growing never have to visit a node.
"""

from kvevents.router.native import (
    I64,
    Record,
    helper,
    inline,
    kernel,
    load64,
    prefetch,
    record,
    store64,
)

LOW_HALF = 0xFFFFFFFF


@record
class Table(Record):
    slots: I64
    size: I64


@inline
def home(size: int, word: int) -> int:
    return (word >> 32 & LOW_HALF) * size >> 32


@inline
def after(size: int, slot: int) -> int:
    return slot + 1 if slot + 1 < size else 0


@inline
def may_hold(entry: int, word: int) -> bool:
    return (entry ^ word) >> 32 == 0


@inline
def expect(table: Table, word: int) -> None:
    """Start fetching a slot that will be needed shortly."""
    prefetch(table.slots + 8 * home(table.size, word))


@inline
def _put(slots: int, size: int, entry: int) -> None:
    slot = home(size, entry)
    while load64(slots, slot):
        slot = after(size, slot)
    store64(slots, slot, entry)


@inline
def insert(table: Table, word: int, node: int) -> None:
    _put(table.slots, table.size, word & ~LOW_HALF | node)


@helper
def delete(table: Table, word: int, node: int) -> None:
    """Remove an entry that is there, and close the gap so that no tombstone is left."""
    slots, size = table.slots, table.size
    gap = home(size, word)
    while load64(slots, gap) & LOW_HALF != node:
        gap = after(size, gap)
    slot = after(size, gap)
    distance = 1  # from the gap to the slot
    while load64(slots, slot):
        entry = load64(slots, slot)
        displacement = slot - home(size, entry)
        if displacement + (size if displacement < 0 else 0) >= distance:
            store64(slots, gap, entry)
            gap, distance = slot, 0
        slot, distance = after(size, slot), distance + 1
    store64(slots, gap, 0)


@kernel(nogil=True)
def copy_entries(old_slots: int, old_size: int, slots: int, size: int) -> None:
    for slot in range(old_size):
        if load64(old_slots, slot):
            _put(slots, size, load64(old_slots, slot))
