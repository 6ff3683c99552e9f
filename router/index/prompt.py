"""A request's tokens, hashed once so that the key of any prefix is at hand."""

import ctypes
from array import array
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numba import int32, int64, types, uint8, uint32
from numpy.typing import NDArray

from kvevents.errors import KVEventsError
from kvevents.router.index.hashing import (
    ADAPTER,
    MEDIA,
    SALT,
    hash_name,
    hash_tokens,
    marked_token,
)
from kvevents.router.native import (
    I64,
    Record,
    accessor,
    address_of,
    inline,
    kernel,
    load8,
    load32,
    load64,
    record,
    store32,
    store64,
)

MAX_PROMPT_TOKENS = 2**24
STRIDE = 32  # tokens between the keys that are kept; the others are worked out from these

# A list, an integer array, or the text of a JSON array.
TokenIds = Sequence[int] | NDArray[np.integer[Any]] | msgspec.Raw
Media = Sequence[tuple[str, int]]  # each item's identifier, and the position of its first token


class TokenIdsError(KVEventsError, ValueError):
    """The token ids are not a flat list of token ids."""


@record
class Hashed(Record):
    """The head of a prompt's memory. The tokens follow it, and then the keys."""

    seed: I64
    num_tokens: I64
    tokens: I64
    keys: I64


hashed_at = accessor(Hashed)
_HEAD_BYTES = ctypes.sizeof(Hashed)
_MEMORY = uint8[::1]
_LISTS = (list, tuple)
_KERNEL_TYPES = tuple(map(np.dtype, (np.int64, np.int32, np.uint32)))
_NOT_TOKENS = "token ids must be a flat list or array of at most 2**24 integers below 2**32"


class Prompt:
    __slots__ = ("_memory", "address", "num_tokens")

    def __init__(
        self,
        seed: int,
        token_ids: TokenIds,
        lora_name: str | None = None,
        cache_salt: str | None = None,
        media: Media = (),
    ) -> None:
        try:
            memory, num_tokens = _copy(token_ids)
        except (TypeError, ValueError, OverflowError):
            raise TokenIdsError(_NOT_TOKENS) from None
        self._memory = memory
        if not 0 <= num_tokens <= MAX_PROMPT_TOKENS:
            raise TokenIdsError(_NOT_TOKENS)
        root = 0
        if lora_name:
            root ^= hash_name(seed, ADAPTER, lora_name.encode(errors="surrogatepass"))
        if cache_salt:
            root ^= hash_name(seed, SALT, cache_salt.encode(errors="surrogatepass"))
        for identifier, position in media:
            if not 0 <= position < num_tokens:
                raise TokenIdsError(f"a media item starts at {position}, outside the prompt")
            _mark(memory, position, hash_name(seed, MEDIA, identifier.encode()))
        self.num_tokens = num_tokens
        self.address = _hash(memory, num_tokens, seed, root)


def _copy(token_ids: Any) -> tuple[NDArray[np.uint8], int]:
    """The prompt's memory with the tokens in it, and their number."""
    is_json = type(token_ids) is msgspec.Raw
    most = len(token_ids) // 2 if is_json else len(token_ids)
    memory = np.empty(_HEAD_BYTES + 16 + 4 * most + most // 4, np.uint8)
    if is_json:
        return memory, _copy_json(memory, np.frombuffer(token_ids, np.uint8))
    if isinstance(token_ids, _LISTS):  # `array` reads these several times as fast as numpy
        tokens = np.frombuffer(array("I", token_ids), np.uint32)
    else:
        tokens = np.asarray(token_ids)
        if tokens.dtype not in _KERNEL_TYPES or not tokens.flags.c_contiguous:
            tokens = tokens.astype(np.int64, order="C", casting="same_kind" if most else "unsafe")
    return memory, _copy_array(memory, tokens)


@inline
def key_of(prompt: Hashed, end: int) -> int:
    """The key of the first `end` tokens."""
    kept = end // STRIDE
    start = kept * STRIDE
    rest = hash_tokens(prompt.seed, prompt.tokens + 4 * start, end - start, start)
    return load64(prompt.keys, kept) ^ rest


@kernel((_MEMORY, int64, int64, int64))
def _hash(memory: NDArray[np.uint8], num_tokens: int, seed: int, root: int) -> int:
    address = address_of(memory)
    tokens = address + _HEAD_BYTES
    keys = tokens + 8 * ((num_tokens + 1) // 2)
    prompt = hashed_at(address, 0)
    prompt.seed, prompt.num_tokens, prompt.tokens, prompt.keys = seed, num_tokens, tokens, keys
    key = root
    store64(keys, 0, key)
    for i in range(num_tokens // STRIDE):
        key ^= hash_tokens(seed, tokens + 4 * STRIDE * i, STRIDE, STRIDE * i)
        store64(keys, i + 1, key)
    return address


@kernel((_MEMORY, int64, int64))
def _mark(memory: NDArray[np.uint8], position: int, mark: int) -> None:
    tokens = address_of(memory) + _HEAD_BYTES
    store32(tokens, position, marked_token(load32(tokens, position), mark))


# Each of the copying kernels returns the number of tokens, or -1 if they are not tokens.


@kernel(*[(_MEMORY, types.Array(kind, 1, "C", readonly=True)) for kind in (int64, int32, uint32)])
def _copy_array(memory: NDArray[np.uint8], token_ids: NDArray[Any]) -> int:
    tokens, bits = address_of(memory) + _HEAD_BYTES, 0
    for i in range(len(token_ids)):
        store32(tokens, i, token_ids[i])
        bits |= token_ids[i]
    return -1 if bits >> 32 else len(token_ids)


@inline
def _after_blanks(text: int, position: int, length: int) -> int:
    while position < length and load8(text, position) <= 32:
        position += 1
    return position


_OPEN, _CLOSE, _COMMA, _ZERO = b"[],0"


@kernel((_MEMORY, types.Array(uint8, 1, "C", readonly=True)))
def _copy_json(memory: NDArray[np.uint8], json: NDArray[np.uint8]) -> int:
    tokens, text, last = address_of(memory) + _HEAD_BYTES, address_of(json), len(json) - 1
    while last > 0 and load8(text, last) <= 32:
        last -= 1
    position = _after_blanks(text, 0, last)
    if last < 1 or load8(text, position) != _OPEN or load8(text, last) != _CLOSE:
        return -1
    position, num_tokens = _after_blanks(text, position + 1, last), 0
    while position < last:
        start, token = position, 0
        while 0 <= load8(text, position) - _ZERO <= 9:  # the bracket ends this loop
            token = (10 * token + load8(text, position) - _ZERO) & 0xFFFFFFFFFF
            position += 1
        if not 0 < position - start <= 10 or token >> 32:
            return -1
        store32(tokens, num_tokens, token)
        num_tokens += 1
        position = _after_blanks(text, position, last)
        if position < last:
            comma, position = load8(text, position), _after_blanks(text, position + 1, last)
            if comma != _COMMA or position == last:
                return -1
    return num_tokens
