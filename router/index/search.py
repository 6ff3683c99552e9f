"""How much of a prompt a tree holds."""

from math import gcd

from kvevents.router.index.apply import side_hash
from kvevents.router.index.prompt import Hashed, key_of
from kvevents.router.index.tree import (
    CPU,
    DISK,
    GPU,
    SIDE_GROUP,
    Node,
    Tree,
    copies,
    find_hash,
    find_key,
    group_at,
    node_at,
)
from kvevents.router.native import helper, inline


@helper
def block_ending(tree: Tree, prompt: Hashed, length: int) -> int:
    """The node of the prompt's first `length` tokens, if there is one."""
    return find_key(tree, key_of(prompt, length + tree.lead))


@inline
def _has(tree: Tree, prompt: Hashed, length: int, on_gpu: bool) -> bool:
    number = block_ending(tree, prompt, length)
    return number != 0 and (copies(node_at(tree.nodes, number), GPU) > 0 or not on_gpu)


@helper
def leading_blocks(tree: Tree, prompt: Hashed, most: int, hint: int, on_gpu: bool) -> int:
    """The length of the unbroken run of blocks at the prompt's start, up to `most` tokens.

    Most ranks share the same short prefix, so the last rank's answer is a good `hint`.
    """
    size = tree.block_size
    low, high = 0, most // size  # the answer, in blocks, lies between these
    step = 1
    if on_gpu and tree.num_holes:
        while low < high and _has(tree, prompt, (low + 1) * size, on_gpu):
            low += 1
        return low * size
    probe = max(1, min(hint // size, high))
    while low < high:
        if _has(tree, prompt, probe * size, on_gpu):
            low = probe
        else:
            high = probe - 1
        probe = min(low + step, (low + high + 1) // 2)
        step = min(8 * step, most)
    return low * size


@helper
def _shorten_for_side_groups(tree: Tree, prompt: Hashed, length: int) -> int:
    """A hit can end only where every group of a hybrid model holds what it looks back on."""
    size, group_index, num_satisfied = tree.block_size, 0, 0
    while length > 0 and num_satisfied < tree.num_groups:
        group, position = group_at(tree.groups, group_index), length
        num_satisfied += 1
        while position > max(0, length - group.reach) and group_index != tree.main_group:
            number = block_ending(tree, prompt, position)
            hash = side_hash(node_at(tree.nodes, number).hash, group_index)
            copy = find_hash(tree, hash) if number else 0
            if copy and copies(node_at(tree.nodes, copy), SIDE_GROUP):
                step = max(size, group.block_size)
                position = (position - 1) // step * step
            else:
                length = position = (position - 1) // size * size
                num_satisfied = 1
        group_index = (group_index + 1) % tree.num_groups
    return length


@helper
def gpu_hit(tree: Tree, prompt: Hashed, hint: int) -> int:
    """The `cached_tokens` that the engine would report. It always computes the last token."""
    most = prompt.num_tokens - 1 - tree.lead
    if tree.block_size == 0 or most <= 0:
        return 0
    on_gpu = tree.main_group >= 0 or tree.num_groups == 0
    length = leading_blocks(tree, prompt, most, hint, on_gpu)
    if tree.unit < tree.block_size:
        longest = min(most, length + tree.block_size - 1) // tree.unit * tree.unit
        while longest > length and not _has(tree, prompt, longest, on_gpu):
            longest -= tree.unit
        length = longest
    return _shorten_for_side_groups(tree, prompt, length) if tree.num_groups else length


@inline
def _is_within(node: Node, slowest: int) -> bool:
    return copies(node, CPU) > 0 or (slowest == DISK and copies(node, DISK) > 0)


@helper
def offloaded_hit(tree: Tree, prompt: Hashed, length: int, slowest: int) -> int:
    """How far the tiers down to `slowest` extend a hit of this length."""
    step = gcd(tree.unit, tree.chunk)
    if step == 0:
        return length
    most, position = prompt.num_tokens - 1 - tree.lead, length // step * step + step
    while position <= min(most, length + max(tree.chunk, tree.block_size)):
        number = block_ending(tree, prompt, position)
        if number:
            node = node_at(tree.nodes, number)
            follows = node_at(tree.nodes, node.parent).end - tree.lead <= length
            if _is_within(node, slowest) or (follows and copies(node, GPU) and not tree.num_groups):
                length = position
        position += step
    return length
