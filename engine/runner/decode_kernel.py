"""Decode attention on a CPU, straight from the paged cache.

Torch would first copy every context into one piece, which costs more than the attention itself.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import overload
from numpy.typing import NDArray

_Array = NDArray[Any]
_Shape = tuple[int, int]  # query heads to a KV head, and their dimensions
_Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz", "arcp", "nnan"}, "error_model": "numpy"}
_inlined: _Decorator = numba.njit(forceinline=True, **_OPTIONS)
_kernel: _Decorator = numba.njit(nogil=True, parallel=True, cache=True, **_OPTIONS)
_overload: Callable[..., _Decorator] = overload
_one_at_a_time = threading.Lock()  # numba's fallback thread pool admits a single caller


class DecodeBatch:
    """Single tokens, each given as its row in the step, its position and its blocks."""

    def __init__(self, tokens: Sequence[tuple[int, int, list[int]]]) -> None:
        rows, positions, block_ids = zip(*tokens, strict=True)
        self._rows, self._positions = np.array(rows), np.array(positions)
        self._table = np.zeros((len(rows), max(map(len, block_ids))), np.int64)
        for line, blocks in zip(self._table, block_ids, strict=True):
            line[: len(blocks)] = blocks
        torch_threads = torch.get_num_threads()
        self._num_threads = min(torch_threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self._num_threads)
        if torch.get_num_threads() != torch_threads:  # starting numba resets OpenMP's count
            torch.set_num_threads(torch_threads)

    @staticmethod
    def supports(cache: torch.Tensor) -> bool:
        return cache.is_cpu and cache.dtype in (torch.float32, torch.bfloat16)

    def attend(self, queries: torch.Tensor, cache: torch.Tensor, out: torch.Tensor) -> None:
        kernel = _compile(queries.shape[1] // cache.shape[1], cache.shape[4])
        arrays = _as_array(queries.contiguous()), _as_array(cache), _as_array(out)
        with _one_at_a_time:
            kernel(*arrays, self._rows, self._positions, self._table, self._num_threads)


def _as_array(tensor: torch.Tensor) -> _Array:
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _widen(value: Any) -> Any:
    """A float32 from itself, or from the bits of a bfloat16."""


@_overload(_widen, strict=False)
def _widen_by_type(value: Any) -> Any:
    if value == numba.uint16:
        return lambda value: np.uint32(np.uint32(value) << 16).view(np.float32)
    return lambda value: value


def _narrow(value: Any, like: Any) -> Any:
    """The inverse of `_widen`, to the type of the array `like`."""


@_overload(_narrow, strict=False)
def _narrow_by_type(value: Any, like: Any) -> Any:
    if like.dtype == numba.uint16:
        return lambda value, like: np.uint16((np.float32(value).view(np.uint32) + 0x8000) >> 16)
    return lambda value, like: value


@_inlined
def _exp2(x: Any) -> Any:
    """For x <= 0, to float32's precision. Unlike the library's, it vectorizes."""
    x = max(x, np.float32(-120))
    whole = np.rint(x)
    r = (x - whole) * np.float32(np.log(2))
    series = np.float32(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series * r + np.float32(coefficient)
    return series * np.int32((np.int32(whole) + 127) << 23).view(np.float32)


@_inlined
def _score(query: _Array, keys: _Array, slots: _Array, shape: _Shape) -> _Array:
    """Four tokens at a time, here and in `_mix`, so that what is loaded is used four times."""
    scores = np.empty((shape[0], len(slots)), np.float32)
    for t in range(0, len(slots), 4):
        a, b, c, d = slots[t], slots[t + 1], slots[t + 2], slots[t + 3]
        for g in range(shape[0]):
            with_a = with_b = with_c = with_d = np.float32(0)
            for i in range(shape[1]):
                with_a += query[g, i] * _widen(keys[a, i])
                with_b += query[g, i] * _widen(keys[b, i])
                with_c += query[g, i] * _widen(keys[c, i])
                with_d += query[g, i] * _widen(keys[d, i])
            scores[g, t], scores[g, t + 1] = with_a, with_b
            scores[g, t + 2], scores[g, t + 3] = with_c, with_d
    return scores


@_inlined
def _softmax(scores: _Array) -> None:
    top = scores[0]
    for t in range(len(scores)):
        top = scores[t] if scores[t] > top else top
    total = np.float32(0)
    for t in range(len(scores)):
        scores[t] = _exp2(scores[t] - top)
        total += scores[t]
    for t in range(len(scores)):
        scores[t] /= total


@_inlined
def _mix(weights: _Array, values: _Array, slots: _Array, shape: _Shape) -> _Array:
    mixed = np.zeros(shape, np.float32)
    for t in range(0, len(slots), 4):
        a, b, c, d = slots[t], slots[t + 1], slots[t + 2], slots[t + 3]
        for g in range(shape[0]):
            of_a, of_b = weights[g, t], weights[g, t + 1]
            of_c, of_d = weights[g, t + 2], weights[g, t + 3]
            for i in range(shape[1]):
                mixed[g, i] += (
                    of_a * _widen(values[a, i])
                    + of_b * _widen(values[b, i])
                    + of_c * _widen(values[c, i])
                    + of_d * _widen(values[d, i])
                )
    return mixed


@_inlined
def _attend_head(
    queries: _Array,
    cache: _Array,
    out: _Array,
    head: int,
    blocks: _Array,
    length: int,
    shape: _Shape,
) -> None:
    """For one token, the query heads that share one KV head."""
    block_size = cache.shape[3]
    keys, values = cache[0, head].reshape(-1, shape[1]), cache[1, head].reshape(-1, shape[1])
    slots = np.zeros(-(-length // 4) * 4, np.uint64)
    for first in range(0, length, block_size):
        base = blocks[first // block_size] * block_size
        for t in range(min(block_size, length - first)):
            slots[first + t] = base + t
    query = np.empty(shape, np.float32)
    scale = np.float32(np.log2(np.e) / np.sqrt(shape[1]))
    for g, i in np.ndindex(shape):
        query[g, i] = _widen(queries[head * shape[0] + g, i]) * scale
    weights = _score(query, keys, slots, shape)
    for g in range(shape[0]):
        _softmax(weights[g, :length])
        weights[g, length:] = 0
    mixed = _mix(weights, values, slots, shape)
    for g, i in np.ndindex(shape):
        out[head * shape[0] + g, i] = _narrow(mixed[g, i], out)


@functools.cache
def _compile(group_size: int, head_dim: int) -> Callable[..., None]:
    """With these two as constants, the inner loops unroll into vector instructions."""

    @_kernel
    def attend(
        queries: _Array,
        cache: _Array,
        out: _Array,
        rows: _Array,
        positions: _Array,
        table: _Array,
        num_threads: int,
    ) -> None:
        num_heads = cache.shape[1]
        for thread in numba.prange(num_threads):  # in turns, since contexts differ in length
            for task in range(np.int64(thread), len(rows) * num_heads, num_threads):
                seq, head = divmod(task, num_heads)
                row, length, shape = rows[seq], positions[seq] + 1, (group_size, head_dim)
                _attend_head(queries[row], cache, out[row], head, table[seq], length, shape)

    return attend
