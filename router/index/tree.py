"""One rank's blocks as a tree, found by the engine's hash or by our key.

A node lives while something holds a copy of it or refers to it. Three kinds are irregular:

- With no key, its place is unknown: an orphan, or a block announced without tokens.
- With no hash, it is *assumed*: no event will remove it, so it goes with its last held child.
- A *hole* is not on the GPU although a child is. While a tree has none, every ancestor of a held
  node is held too, and a prompt's hit can be found by bisection.
"""

from kvevents.router.index.table import (
    Table,
    after,
    delete,
    expect,
    first_node,
    home,
    insert,
    insert_unless_crowded,
    slots_tagged,
    tag_of,
    was_passed,
)
from kvevents.router.native import (
    I32,
    I64,
    U32,
    Record,
    accessor,
    helper,
    inline,
    load32,
    record,
    store32,
)

# Where a copy can be: the bit at which its count starts in `Node.copies`.
GPU, CPU, DISK, SIDE_GROUP = 0, 8, 16, 24
MAX_COPIES = 255  # a count that sticks here runs out early, which costs a miss and no phantom
ROOT = 0  # also stands for "none found"
NUM_DEPARTED = 512


@record
class Node(Record):
    key: I64
    hash: I64
    parent: I32  # in a free node, the next free one
    end: I32  # how many tokens the key covers
    references: I32
    held_children: I32
    copies: U32


@record
class Group(Record):
    """A KV-cache group of a hybrid model, other than the main one."""

    reach: I64  # how many tokens before the end of a hit it must hold; 0 if it has no say
    block_size: I64


@record
class Tree(Record):
    seed: I64
    nodes: I64
    num_nodes: I64
    num_used: I64  # nodes beyond this were never touched, and so take no memory
    free: I64
    by_hash: Table
    by_key: Table
    num_holes: I64
    num_gpu: I64
    num_cpu: I64
    num_disk: I64
    # A ring of the nodes that last left the GPU. A store without tokens may yet name them.
    departed: I64
    num_departed: I64
    # What the events have taught about the engine.
    block_size: I64
    unit: I64  # the finest step at which a hit can end
    lead: I64  # 1 if blocks hold token pairs, so that each key covers one token more
    chunk: I64  # tokens that one copy in a lower tier stands for
    main_group: I64  # the full-attention group, or -1
    groups: I64
    num_groups: I64


node_at, group_at, tree_at = accessor(Node), accessor(Group), accessor(Tree)


@inline
def copies(node: Node, place: int) -> int:
    return int(node.copies) >> place & MAX_COPIES


@inline
def _find(tree: Tree, table: Table, word: int, is_key: bool) -> int:
    bucket, found = home(table, word), ROOT
    for _ in range(table.size):
        slots = slots_tagged(bucket, tag_of(word))
        while slots:
            number = first_node(bucket, slots)
            node = node_at(tree.nodes, number)
            if (node.key if is_key else node.hash) == word:
                # An engine may split equal prefixes by something that it does not publish.
                if not is_key or copies(node, GPU):
                    return number
                found = number if node.copies or not found else found
            slots &= slots - 1
        if not was_passed(bucket):
            break
        bucket = after(table, bucket)
    return found


@inline
def find_hash(tree: Tree, hash: int) -> int:
    return _find(tree, tree.by_hash, hash, False)


@inline
def find_key(tree: Tree, key: int) -> int:
    """Of several nodes with this key, the one that is best held."""
    return _find(tree, tree.by_key, key, True)


@inline
def add_node(tree: Tree, parent: int, hash: int) -> int:
    """A node with no key and no copies. The caller has made room for it."""
    number = tree.free
    if number:
        tree.free = node_at(tree.nodes, number).parent
    else:
        number = tree.num_used
        tree.num_used += 1
    tree.num_nodes += 1
    node = node_at(tree.nodes, number)
    node.key = node.end = node.references = node.held_children = node.copies = 0
    node.parent, node.hash = parent, hash
    node_at(tree.nodes, parent).references += 1
    if hash:
        insert(tree.by_hash, hash, number)
    return number


@inline
def set_key(tree: Tree, number: int, key: int, end: int) -> None:
    node = node_at(tree.nodes, number)
    node.key, node.end = key, end
    insert_unless_crowded(tree.by_key, key, number)


@helper
def adopt(tree: Tree, number: int, parent: int) -> None:
    """Move a node that has no key from under the root to its true parent."""
    node, root = node_at(tree.nodes, number), node_at(tree.nodes, ROOT)
    node.parent = parent
    root.references -= 1
    node_at(tree.nodes, parent).references += 1
    if copies(node, GPU):
        root.held_children -= 1
        _gain_held_child(tree, node_at(tree.nodes, parent))


@inline
def hold(tree: Tree, number: int, place: int) -> None:
    node = node_at(tree.nodes, number)
    count = copies(node, place)
    if count < MAX_COPIES:
        node.copies += 1 << place
    if count == 0:
        _tally(tree, place, 1)
        if place == GPU:
            tree.num_holes -= node.held_children > 0
            _gain_held_child(tree, node_at(tree.nodes, node.parent))


@helper
def drop(tree: Tree, number: int, place: int) -> None:
    """Take away one copy, if there is one. The node stays until it is pruned."""
    node = node_at(tree.nodes, number)
    while copies(node, place):
        node.copies -= 1 << place
        if copies(node, place):
            return
        _tally(tree, place, -1)
        if place != GPU:
            return
        tree.num_holes += node.held_children > 0
        node = node_at(tree.nodes, node.parent)
        node.held_children -= 1
        if node.held_children:
            return
        tree.num_holes -= copies(node, GPU) == 0
        if node.hash:
            return


@helper
def prune(tree: Tree, number: int) -> None:
    """Free the node if nothing needs it, and likewise its ancestors."""
    node = node_at(tree.nodes, number)
    while node.copies == 0 and node.references == 0:
        if node.hash:
            delete(tree.by_hash, node.hash, number)
        if node.key:
            delete(tree.by_key, node.key, number)
        parent, node.hash, node.key = int(node.parent), 0, 0
        node.parent, tree.free = tree.free, number
        tree.num_nodes -= 1
        number, node = parent, node_at(tree.nodes, parent)
        node.references -= 1


@inline
def release(tree: Tree, number: int) -> None:
    """Give up a reference."""
    node = node_at(tree.nodes, number)
    node.references -= 1
    if node.references == 0 and node.copies == 0:
        prune(tree, number)


@inline
def prune_later(tree: Tree, number: int) -> None:
    """Keep the node in the ring of the departed, in place of the oldest."""
    slot = tree.num_departed & (NUM_DEPARTED - 1)
    oldest = load32(tree.departed, slot)
    store32(tree.departed, slot, number)
    tree.num_departed += 1
    node_at(tree.nodes, number).references += number != ROOT
    if oldest:
        release(tree, oldest)


@inline
def expect_pruning(tree: Tree, count: int) -> None:
    """Start fetching what that many calls of `prune_later` will need."""
    for i in range(min(count, NUM_DEPARTED)):
        node = node_at(tree.nodes, load32(tree.departed, (tree.num_departed + i) % NUM_DEPARTED))
        expect(tree.by_hash, node.hash)
        expect(tree.by_key, node.key)


@inline
def _gain_held_child(tree: Tree, parent: Node) -> None:
    tree.num_holes += parent.held_children == 0 and copies(parent, GPU) == 0
    parent.held_children += 1


@inline
def _tally(tree: Tree, place: int, change: int) -> None:
    if place == GPU:
        tree.num_gpu += change
    elif place == CPU:
        tree.num_cpu += change
    elif place == DISK:
        tree.num_disk += change
