"""The memory of a tree, which grows with it."""

import ctypes
import mmap
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvevents.events import MAX_GROUPS
from kvevents.router.index.table import (
    BUCKET_BYTES,
    BUCKET_SLOTS,
    Table,
    insert,
    insert_unless_crowded,
)
from kvevents.router.index.tree import (
    GPU,
    NUM_DEPARTED,
    ROOT,
    Group,
    Node,
    Tree,
    node_at,
    tree_at,
)
from kvevents.router.native import accessor, kernel

NO_LOCK = nullcontext()
_MAX_LOAD = 0.62
_FIRST_ROOM = 230  # both tables then fit in one page
_NODE_BYTES = ctypes.sizeof(Node)


class Pages:
    """Zeroed memory that costs nothing until it is touched, and goes back to the system whole."""

    def __init__(self, num_bytes: int) -> None:
        self.buffer = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.buffer))


class TreeStorage:
    def __init__(self, seed: int) -> None:
        self.tree = Tree(seed=seed)
        self.address = ctypes.addressof(self.tree)
        self.clear()

    def clear(self) -> None:
        """Forget every block and all that was learned, and give back the memory."""
        self._departed = (ctypes.c_uint32 * NUM_DEPARTED)()
        self._groups = (Group * MAX_GROUPS)()
        self._nodes = Pages(_NODE_BYTES * (_FIRST_ROOM + 1))
        # The root counts as held and announced, so that walking upwards always stops there.
        root = Node.from_buffer(self._nodes.buffer, ROOT)
        root.hash, root.copies = 1, 1 << GPU
        empty = Tree(
            seed=self.tree.seed,
            nodes=self._nodes.address,
            num_used=1,
            departed=ctypes.addressof(self._departed),
            main_group=-1,
            groups=ctypes.addressof(self._groups),
        )
        ctypes.memmove(self.address, ctypes.addressof(empty), ctypes.sizeof(Tree))
        self.room = 0
        self._grow(_FIRST_ROOM, NO_LOCK)

    def make_room(self, num_nodes: int, readers: AbstractContextManager[Any] = NO_LOCK) -> None:
        """Make sure that this many more nodes fit. `readers` are shut out only for a swap."""
        if (needed := self.tree.num_nodes + num_nodes) > self.room:
            # Small steps once a table is large, as its empty slots are a good part of the memory.
            self._grow(max(needed, self.room + min(self.room, max(4096, self.room // 3))), readers)

    def nodes(self) -> NDArray[Any]:
        """A copy of the nodes after the root. A free one has no copies."""
        return np.frombuffer(self._nodes.buffer, np.dtype(Node), self.tree.num_used)[1:].copy()

    def _grow(self, room: int, readers: AbstractContextManager[Any]) -> None:
        tree, nodes = self.tree, self._nodes
        if _NODE_BYTES * (room + 1) > len(nodes.buffer):
            nodes = Pages(4 * _NODE_BYTES * room)
            ctypes.memmove(nodes.address, tree.nodes, _NODE_BYTES * tree.num_used)
        size = int(room / _MAX_LOAD / BUCKET_SLOTS) + 1
        buckets = Pages(2 * BUCKET_BYTES * size)
        by_hash, by_key = (Table(buckets.address + i * BUCKET_BYTES * size, size) for i in (0, 1))
        _fill_tables(self.address, ctypes.addressof(by_hash), ctypes.addressof(by_key))
        with readers:
            tree.nodes, tree.by_hash, tree.by_key = nodes.address, by_hash, by_key
        self._nodes, self._buckets, self.room = nodes, buckets, room


_table_at = accessor(Table)


@kernel(nogil=True)
def _fill_tables(tree_address: int, by_hash: int, by_key: int) -> None:
    tree = tree_at(tree_address, 0)
    for number in range(1, tree.num_used):
        node = node_at(tree.nodes, number)
        if node.hash:
            insert(_table_at(by_hash, 0), node.hash, number)
        if node.key:
            insert_unless_crowded(_table_at(by_key, 0), node.key, number)
