"""What the router's own requests say about a tree, where events do not."""

from kvevents.router.index.parse import batch_at, event_at
from kvevents.router.index.prompt import Hashed, hashed_at, key_of
from kvevents.router.index.search import block_ending, leading_blocks
from kvevents.router.index.table import insert
from kvevents.router.index.tree import (
    GPU,
    ROOT,
    Tree,
    add_node,
    adopt,
    copies,
    drop,
    find_hash,
    find_key,
    hold,
    node_at,
    prune,
    set_key,
    tree_at,
)
from kvevents.router.native import helper, kernel, load32

MIN_EVIDENCE_TOKENS = 12  # fewer equal tokens may well be chance
NOWHERE, AMBIGUOUS = 0, -1


@helper
def assume(tree: Tree, prompt: Hashed, length: int) -> int:
    """Hold the prompt's blocks up to `length`, and return the last. Give it a child at once."""
    held = leading_blocks(tree, prompt, length, 0, True)
    parent = block_ending(tree, prompt, held) if held else ROOT
    for end in range(held + tree.block_size + tree.lead, length + tree.lead + 1, tree.block_size):
        key = key_of(prompt, end)
        number = find_key(tree, key)
        if not number or node_at(tree.nodes, number).parent != parent:
            number = add_node(tree, parent, 0)
            set_key(tree, number, key, end)
        if not copies(node_at(tree.nodes, number), GPU):
            hold(tree, number, GPU)
        parent = number
    return parent


@kernel()
def pin(tree_address: int, prompt_address: int) -> int:
    """Assume the whole prompt until `unpin` gets the number that this returns."""
    tree, prompt = tree_at(tree_address, 0), hashed_at(prompt_address, 0)
    number = add_node(tree, assume(tree, prompt, prompt.num_tokens), 0)
    hold(tree, number, GPU)
    return number


@kernel()
def unpin(tree_address: int, number: int) -> None:
    drop(tree_at(tree_address, 0), number, GPU)
    prune(tree_at(tree_address, 0), number)


@kernel()
def locate(tree_address: int, batch_address: int, event_number: int, prompt_address: int) -> int:
    """The length of the prompt's prefix that the store continues, if there is exactly one."""
    tree, prompt = tree_at(tree_address, 0), hashed_at(prompt_address, 0)
    event = event_at(batch_at(batch_address, 0).events, event_number)
    found = NOWHERE
    for start in range(tree.block_size, prompt.num_tokens, max(1, tree.block_size)):
        # The store may run on into generated tokens, which the prompt does not have.
        overlap, equal = min(event.num_tokens, prompt.num_tokens - start), 0
        while equal < overlap and load32(event.tokens, equal) == load32(
            prompt.tokens, start + equal
        ):
            equal += 1
        if equal == overlap >= MIN_EVIDENCE_TOKENS:
            if found:
                return AMBIGUOUS
            found = start
    return found


@kernel()
def prefix_key(tree_address: int, prompt_address: int, length: int) -> int:
    return key_of(hashed_at(prompt_address, 0), length + tree_at(tree_address, 0).lead)


@kernel()
def relearn(
    tree_address: int, batch_address: int, event_number: int, prompt_address: int, length: int
) -> bool:
    """Record that the store's parent ends the prompt's first `length` tokens, which are held.

    Engines evict a chain from its tail, so the ancestors stand until that parent is removed.
    """
    tree, prompt = tree_at(tree_address, 0), hashed_at(prompt_address, 0)
    hash = event_at(batch_at(batch_address, 0).events, event_number).parent
    key, number = key_of(prompt, length + tree.lead), find_hash(tree, hash)
    if number and node_at(tree.nodes, number).key not in (0, key):
        return False
    if not number or not node_at(tree.nodes, number).key:
        above = assume(tree, prompt, length - tree.block_size)
        twin = find_key(tree, key)
        if number:
            adopt(tree, number, above)
            set_key(tree, number, key, length + tree.lead)
        elif (
            twin
            and not node_at(tree.nodes, twin).hash
            and node_at(tree.nodes, twin).parent == above
        ):
            number, node_at(tree.nodes, twin).hash = twin, hash
            insert(tree.by_hash, hash, number)
        else:
            number = add_node(tree, above, hash)
            set_key(tree, number, key, length + tree.lead)
    while number:
        if not copies(node_at(tree.nodes, number), GPU):
            hold(tree, number, GPU)
        number = int(node_at(tree.nodes, number).parent)
    return True


@kernel()
def retract(tree_address: int, prompt_address: int, start: int, end: int, spare: int) -> None:
    """Take one copy from each of the prompt's blocks in that range that has more than `spare`."""
    tree, prompt = tree_at(tree_address, 0), hashed_at(prompt_address, 0)
    size = max(1, tree.block_size)
    for length in range(end // size * size, start, -size):
        number = block_ending(tree, prompt, length)
        if number and copies(node_at(tree.nodes, number), GPU) > spare:
            drop(tree, number, GPU)
            prune(tree, number)
