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
_Decorator = Callable[..., Callable[[Callable[..., Any]], Callable[..., Any]]]
_njit: _Decorator = numba.njit
_overload: _Decorator = overload
_FAST_MATH = {"reassoc", "contract", "nsz", "arcp", "nnan", "ninf"}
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
        kernel = _compile(queries.shape[1] // cache.shape[3], cache.shape[4])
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


@_njit(inline="always")
def _exp2(x: Any) -> Any:
    """For x <= 0, to float32's precision. Unlike the library's, it vectorizes."""
    x = max(x, np.float32(-120))
    whole = np.rint(x)
    r = (x - whole) * np.float32(np.log(2))
    series = np.float32(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series * r + np.float32(coefficient)
    return series * np.int32((np.int32(whole) + 127) << 23).view(np.float32)


@functools.cache
def _compile(group_size: int, head_dim: int) -> Callable[..., None]:
    """With these two as constants, the inner loops unroll into vector instructions."""
    scale = np.float32(np.log2(np.e) / np.sqrt(head_dim))

    @_njit(nogil=True, parallel=True, cache=True, fastmath=_FAST_MATH, error_model="numpy")
    def attend(
        queries: _Array,
        cache: _Array,
        out: _Array,
        rows: _Array,
        positions: _Array,
        table: _Array,
        num_threads: int,
    ) -> None:
        block_size, num_heads = cache.shape[1], cache.shape[3]
        for thread in numba.prange(num_threads):
            weights = np.empty((group_size, table.shape[1] * block_size), np.float32)
            query = np.empty((group_size, head_dim), np.float32)
            mixed = np.empty((group_size, head_dim), np.float32)
            totals = np.empty(group_size, np.float32)
            for task in range(np.int64(thread), len(rows) * num_heads, num_threads):
                seq, head = divmod(task, num_heads)
                row, length = rows[seq], positions[seq] + 1
                for g in range(group_size):
                    for d in range(head_dim):
                        query[g, d] = _widen(queries[row, head * group_size + g, d]) * scale
                        mixed[g, d] = 0
                for first in range(0, length, block_size):
                    block = cache[table[seq, first // block_size]]
                    for t in range(min(block_size, length - first)):
                        for g in range(group_size):
                            score = np.float32(0)
                            for d in range(head_dim):
                                score += query[g, d] * _widen(block[t, 0, head, d])
                            weights[g, first + t] = score
                for g in range(group_size):
                    top = weights[g, 0]
                    for t in range(length):
                        top = max(top, weights[g, t])
                    total = np.float32(0)
                    for t in range(length):
                        weights[g, t] = _exp2(weights[g, t] - top)
                        total += weights[g, t]
                    totals[g] = total
                for first in range(0, length, block_size):
                    block = cache[table[seq, first // block_size]]
                    for t in range(min(block_size, length - first)):
                        for g in range(group_size):
                            weight = weights[g, first + t]
                            for d in range(head_dim):
                                mixed[g, d] += weight * _widen(block[t, 1, head, d])
                for g in range(group_size):
                    for d in range(head_dim):
                        out[row, head * group_size + g, d] = _narrow(mixed[g, d] / totals[g], out)

    return attend
