"""Our own names for prefixes, so that no engine's hash function or seed has to be known.

A prefix's key is the XOR of one seeded random word for each (position, token), and one each for
the adapter and the salt. It does not depend on where blocks begin, so one pass over a prompt
serves ranks of any block size; and no word depends on another, so that pass runs on vector units.
"""

import numpy as np
from numba import int64

from kvevents.router.native import BYTES, address_of, helper, inline, kernel, load8, load32, load64

ADAPTER, SALT, MEDIA, ENGINE_HASH = 1, 2, 3, 4  # kinds of text, which must never collide


@inline
def mix(value: int) -> int:
    """The finalizer of SplitMix64: a bijection in which every bit affects every other."""
    word = np.uint64(value)
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return int(np.int64(word ^ (word >> np.uint64(31))))


@inline
def hash_tokens(seed: int, tokens: int, num_tokens: int, position: int) -> int:
    """What the tokens at this address add to a key, if the first stands at `position`."""
    words = 0
    for i in range(num_tokens):
        words ^= mix(seed ^ ((position + i) << 32 | load32(tokens, i)))
    return words


@helper
def hash_text(seed: int, kind: int, address: int, length: int) -> int:
    """Zero for empty text, so that an empty salt is no salt."""
    if length == 0:
        return 0
    state = mix(seed ^ (length << 8 | kind))
    whole = length // 8
    for i in range(whole):
        state = mix(state ^ load64(address, i))
    for i in range(8 * whole, length):
        state = mix(state ^ load8(address, i))
    return state


@inline
def marked_token(token: int, mark: int) -> int:
    """Stands in for a token whose KV also depends on something else, such as an image."""
    return mix(token ^ mark) & 0x7FFFFFFF | 0x80000000


@kernel((int64, int64, BYTES))
def hash_name(seed: int, kind: int, name: bytes) -> int:
    return hash_text(seed, kind, address_of(name), len(name))
