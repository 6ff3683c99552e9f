"""What each event means for a rank's tree."""

from math import gcd

from numba import int64

from kvevents.events import FULL_ATTENTION_KINDS
from kvevents.router.index.hashing import hash_tokens, mix
from kvevents.router.index.msgpack import code_of
from kvevents.router.index.parse import (
    STORED,
    WHOLE_PREFIX,
    Batch,
    Event,
    batch_at,
    event_at,
    is_described,
    parse,
)
from kvevents.router.index.table import delete, expect
from kvevents.router.index.tree import (
    GPU,
    NUM_DEPARTED,
    ROOT,
    SIDE_GROUP,
    Tree,
    add_node,
    adopt,
    copies,
    drop,
    expect_pruning,
    find_hash,
    group_at,
    hold,
    node_at,
    prune,
    prune_later,
    release,
    set_key,
    tree_at,
)
from kvevents.router.native import (
    BYTES,
    I64,
    Record,
    accessor,
    address_of,
    helper,
    inline,
    kernel,
    load64,
    record,
)

FROM_PAYLOAD = -1
DONE, UNREADABLE, NEEDS_MEMORY = -1, -2, -3
NODES_PER_BLOCK = 2  # at most: one for its place, and one for a copy in a side group
_MAX_END = 2**30
_FULL = (0, *map(code_of, FULL_ATTENTION_KINDS))
_SLIDING = tuple(map(code_of, ("sliding_window", "sliding_window_mla")))
_NOT_PREFIX_CACHED = tuple(map(code_of, ("encoder_only_attention", "cross_attention")))


@record
class Tally(Record):
    """The kernel's share of a view's counters."""

    stored: I64
    removed: I64
    malformed: I64
    unplaced: I64
    orphans: I64
    tagged_rank: I64  # of the last batch, or -1


_tally_at = accessor(Tally)


@inline
def side_hash(hash: int, group: int) -> int:
    """Groups share hash values, so a copy in a side group is a node of its own, by this name."""
    return mix(hash ^ (group + 1)) or 1


@inline
def _is_side(tree: Tree, event: Event) -> bool:
    return event.group != tree.main_group and group_at(tree.groups, event.group).block_size > 0


@helper
def _learn_layout(tree: Tree, event: Event) -> None:
    size = event.block_size
    if event.attention in _FULL and tree.main_group in (-1, event.group):
        if tree.main_group < 0:
            tree.main_group, tree.block_size, tree.unit = event.group, 0, 0
    else:
        group = group_at(tree.groups, event.group)
        group.block_size = max(group.block_size, size)
        if event.attention in _FULL:
            group.reach = WHOLE_PREFIX
        elif event.attention in _SLIDING and event.window > 1:
            group.reach = -((1 - event.window) // group.block_size) * group.block_size
        elif event.attention not in _NOT_PREFIX_CACHED:
            group.reach = 1  # Mamba resumes from the state at the end of the hit
        tree.num_groups = max(tree.num_groups, event.group + 1)
    if event.num_tokens and tree.main_group in (-1, event.group):
        # A smaller size than usual announces the filled part of a block.
        tree.block_size, tree.unit = max(tree.block_size, size), gcd(tree.unit, size)
        tree.lead = event.lead


@helper
def _looks_repeated(tree: Tree, event: Event) -> bool:
    if _is_side(tree, event):
        # A repeat lists every block, also those that the group never kept. It does keep the last.
        if not is_described(event) or event.num_hashes == 0:
            return False
        last = load64(event.hashes, event.num_hashes - 1)
        number = find_hash(tree, side_hash(last, event.group))
        return number != 0 and copies(node_at(tree.nodes, number), SIDE_GROUP) > 0
    for i in range(event.num_hashes):
        number = find_hash(tree, load64(event.hashes, i))
        if not number or not copies(node_at(tree.nodes, number), event.place):
            return False
    return True


@helper
def _judge_repeat(tree: Tree, batch: Batch, first: int) -> None:
    """vLLM can announce a reused prefix again, from its start and with no removal to match.

    Nothing marks that but its blocks being held. A hybrid model sends one event for each group,
    and they are a repeat only if each looks like one: otherwise the prefix was computed anew.
    """
    event, last = event_at(batch.events, first), first
    is_repeat = _looks_repeated(tree, event)
    while last + 1 < batch.num_events:
        sibling = event_at(batch.events, last + 1)
        if sibling.kind != STORED or sibling.parent or sibling.place != event.place:
            break
        if sibling.group <= event_at(batch.events, last).group:
            break
        is_repeat, last = is_repeat and _looks_repeated(tree, sibling), last + 1
    for i in range(first, last + 1):
        event_at(batch.events, i).is_repeat = is_repeat


@helper
def _disown(tree: Tree, number: int) -> None:
    """The engine now uses this node's hash for other tokens."""
    node = node_at(tree.nodes, number)
    for place in range(GPU, SIDE_GROUP, 8):
        while copies(node, place):
            drop(tree, number, place)
    delete(tree.by_hash, node.hash, number)
    node.hash = 0
    prune(tree, number)


@inline
def _name_block(tree: Tree, parent: int, hash: int, key: int, end: int, is_final: bool) -> int:
    """A lower tier omits salts and media keys, so only the GPU's word on a key `is_final`."""
    number = find_hash(tree, hash)
    if number and is_final and node_at(tree.nodes, number).key not in (0, key):
        _disown(tree, number)
        number = ROOT
    if not number:
        number = add_node(tree, parent, hash)
        set_key(tree, number, key, end)
    elif not node_at(tree.nodes, number).key:
        adopt(tree, number, parent)
        set_key(tree, number, key, end)
    return number


@helper
def _hold_in_side_group(tree: Tree, hash: int, group: int, block: int) -> None:
    """With no main group, only being the parent of this copy keeps `block` in the tree."""
    name = side_hash(hash, group)
    hold(tree, find_hash(tree, name) or add_node(tree, block, name), SIDE_GROUP)


@helper
def _name_blocks(tree: Tree, event: Event, parent: int, place: int, counts: bool) -> None:
    """Give each block its node under `parent`, and if it `counts`, a copy in `place`."""
    key, end = node_at(tree.nodes, parent).key, int(node_at(tree.nodes, parent).end)
    tokens, size = event.tokens + 4 * event.lead, event.block_size
    if parent == ROOT:
        key = event.adapter ^ event.salt ^ hash_tokens(tree.seed, event.tokens, event.lead, 0)
        end = event.lead
    expected = key
    for i in range(event.num_hashes):  # waiting for memory once, not for each block in turn
        expected ^= hash_tokens(tree.seed, tokens + 4 * size * i, size, end + size * i)
        expect(tree.by_key, expected)
        expect(tree.by_hash, load64(event.hashes, i))
    node_at(tree.nodes, parent).references += 1  # so that no pruning takes it from under us
    for i in range(event.num_hashes):
        key ^= hash_tokens(tree.seed, tokens + 4 * size * i, size, end)
        end += size
        number = _name_block(tree, parent, load64(event.hashes, i), key, end, event.place == GPU)
        node = node_at(tree.nodes, number)
        node.references += 1
        if counts and place == SIDE_GROUP:
            _hold_in_side_group(tree, node.hash, event.group, number)
        elif counts:
            hold(tree, number, place)
        release(tree, parent)
        parent, key = number, node.key
    release(tree, parent)


@helper
def _hold_by_hash(tree: Tree, event: Event) -> None:
    for i in range(event.num_hashes):
        hash = load64(event.hashes, i)
        number = find_hash(tree, hash) or add_node(tree, ROOT, hash)
        hold(tree, number, event.place)
        if event.place != GPU and node_at(tree.nodes, number).key:
            _learn_chunk(tree, number, event.place)


@helper
def _learn_chunk(tree: Tree, number: int, place: int) -> None:
    """vLLM announces an offloaded chunk of several blocks by its last hash alone."""
    node = node_at(tree.nodes, number)
    above = node_at(tree.nodes, node.parent)
    while above.end and not copies(above, place) and not 0 < tree.chunk <= node.end - above.end:
        above = node_at(tree.nodes, above.parent)
    span = node.end - max(above.end, tree.lead)
    tree.chunk = min(tree.chunk or span, span)


@helper
def _store(tree: Tree, tally: Tally, event: Event, may_relearn: bool) -> bool:
    """Return False, with nothing done, if the parent should be relearned first."""
    side = _is_side(tree, event)
    if side and event.place != GPU:
        return True
    place = SIDE_GROUP if side else event.place
    counts = event.is_repeat != 1
    parent = find_hash(tree, event.parent) if event.parent else ROOT
    above = node_at(tree.nodes, parent)
    has_place = not event.parent or (above.key != 0 and above.end + event.num_tokens < _MAX_END)
    described = is_described(event) and event.num_hashes > 0
    # One more block under an orphan is what decoding makes, all the time, and is in no prompt.
    is_decoded = event.num_hashes == 1 and parent != ROOT and not has_place
    is_missing = described and place == GPU and not (has_place and copies(above, GPU))
    if may_relearn and is_missing and not is_decoded:
        return False
    if described and has_place and not (side and tree.main_group >= 0):
        _name_blocks(tree, event, parent, place, counts)
        if event.place != GPU:
            tree.chunk = max(tree.chunk, event.block_size)
    elif not side:
        tally.orphans += event.num_hashes if described else 0
        if counts:
            _hold_by_hash(tree, event)
    elif counts:
        for i in range(event.num_hashes):
            hash = load64(event.hashes, i)
            block = find_hash(tree, hash) if tree.main_group < 0 else ROOT
            _hold_in_side_group(tree, hash, event.group, block)
    tally.unplaced += event.num_tokens > 0 and not described
    return True


@helper
def _remove(tree: Tree, event: Event) -> None:
    side = _is_side(tree, event)
    if side and event.place != GPU:
        return
    place = SIDE_GROUP if side else event.place
    expect_pruning(tree, event.num_hashes)
    for i in range(event.num_hashes):
        expect(tree.by_hash, load64(event.hashes, i))
    for i in range(event.num_hashes):
        hash = load64(event.hashes, i)
        number = find_hash(tree, side_hash(hash, event.group) if side else hash)
        if number:
            drop(tree, number, place)
            prune_later(tree, number)


@helper
def _apply(tree: Tree, tally: Tally, batch: Batch, first: int, relearn_from: int) -> int:
    # A side group's event precedes that of the main group, so meet all groups first.
    for i in range(batch.num_events if first == 0 else 0):
        event = event_at(batch.events, i)
        if event.kind == STORED and event.place == GPU and event.block_size:
            _learn_layout(tree, event)
    for i in range(first, batch.num_events):
        event = event_at(batch.events, i)
        if event.kind != STORED:
            _remove(tree, event)
            continue
        if not event.parent and event.is_repeat < 0:
            _judge_repeat(tree, batch, i)
        if not _store(tree, tally, event, i >= relearn_from):
            return i
    return DONE


@kernel((int64, int64, int64, BYTES, int64, int64, int64))
def ingest(
    tree_address: int,
    tally_address: int,
    batch_address: int,
    payload: bytes,
    first: int,
    relearn_from: int,
    room: int,
) -> int:
    """Parse a payload and apply it; or, unless `first` is FROM_PAYLOAD, go on from that event.

    Returns DONE, UNREADABLE, or what the caller must see to first: NEEDS_MEMORY, or the number of
    a store (from `relearn_from` on) whose parent is missing.
    """
    tree, tally = tree_at(tree_address, 0), _tally_at(tally_address, 0)
    batch = batch_at(batch_address, 0)
    if first == FROM_PAYLOAD:
        if not parse(batch, address_of(payload), address_of(payload) + len(payload)):
            return UNREADABLE
        tally.stored += batch.num_stored
        tally.removed += batch.num_removed
        tally.malformed += batch.num_malformed
        tally.tagged_rank = batch.rank
        if batch.clears or tree.num_nodes + NODES_PER_BLOCK * batch.num_stored > room:
            return NEEDS_MEMORY
    return _apply(tree, tally, batch, max(0, first), relearn_from)


@kernel()
def forget_departed(tree_address: int) -> None:
    for _ in range(NUM_DEPARTED):
        prune_later(tree_at(tree_address, 0), ROOT)
