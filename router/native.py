"""The little machinery under the kernels: how they are compiled, and how they reach memory.

Kernels work on `Record`s, C structs that Python and compiled code both read by field name. They
find them by address rather than through arrays, so a call costs no reference counting and one
kernel can visit every rank. Whoever hands an address to a kernel keeps its memory alive.

Kernels avoid `:=`, which Numba fails to type.
"""

import ctypes
import os
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, get_args

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

I64 = Annotated[int, ctypes.c_int64]
I32 = Annotated[int, ctypes.c_int32]
U32 = Annotated[int, ctypes.c_uint32]
F64 = Annotated[float, ctypes.c_double]

F = TypeVar("F", bound=Callable[..., Any])
R = TypeVar("R", bound="Record")

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "no_rewrites": True}


class Record(ctypes.Structure):
    """Base of the classes that `record` lays out."""

    _pack_ = 4
    _layout_ = "ms"


def record(cls: type[R]) -> type[R]:
    """Give a `Record` one field for each of its annotations."""
    cls._fields_ = [
        (name, (get_args(kind) or [kind])[-1]) for name, kind in cls.__annotations__.items()
    ]
    return cls


def helper(function: F) -> F:
    """A function that only kernels call."""
    return cast(F, register_jitable(**_OPTIONS)(function))


def inline(function: F) -> F:
    """A helper that is worth copying into each caller."""
    return cast(F, register_jitable(forceinline=True, **_OPTIONS)(function))


def kernel(*signatures: Any, nogil: bool = False) -> Callable[[F], F]:
    """A function that Python calls. It is compiled on import, or loaded from the disk cache.

    Without `signatures`, its annotations say what it takes: `int` or `float`. It keeps the
    interpreter lock unless told otherwise: in a busy host, getting that back takes milliseconds.
    """

    def compile_now(function: F) -> F:
        kinds = [kind for name, kind in function.__annotations__.items() if name != "return"]
        typed = list(signatures) or [tuple(numba.typeof(kind()) for kind in kinds)]
        # Numba's cache would miss a change to a helper in another file.
        function.__qualname__ += f"_{_digest_of_kernels():08x}"
        dispatcher = numba.njit(nogil=nogil, **_OPTIONS)(function)
        with suppress(RuntimeError):  # no folder can be written, so compile on every start
            dispatcher.enable_caching()
        for signature in typed:
            dispatcher.compile(signature)
        dispatcher.disable_compile()
        if dispatcher.stats.cache_misses:
            _explain_wait()
        return cast(F, dispatcher)

    return compile_now


def accessor(cls: type[R]) -> Callable[[int, int], R]:
    """For kernels: `at(address, i)` is the i-th record of an array, by reference."""
    kind = numba.from_dtype(np.dtype(cls))

    def at(typing: Any, address: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            offset = builder.mul(args[1], args[1].type(ctypes.sizeof(cls)))
            return builder.inttoptr(builder.add(args[0], offset), context.get_value_type(kind))

        return kind(types.int64, types.int64), generate

    return cast(Callable[[int, int], R], intrinsic(at))


def _pointer(builder: Any, address: Any, index: Any, bits: int) -> Any:
    return builder.gep(builder.inttoptr(address, ir.IntType(bits).as_pointer()), [index])


def _loader(bits: int, swap: bool = False) -> Callable[[int, int], int]:
    def load(typing: Any, address: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            value = builder.load(_pointer(builder, args[0], args[1], bits), align=1)
            return builder.zext(builder.bswap(value) if swap else value, ir.IntType(64))

        return types.int64(types.int64, types.int64), generate

    return cast(Callable[[int, int], int], intrinsic(load))


def _storer(bits: int) -> Callable[[int, int, int], None]:
    def store(typing: Any, address: Any, index: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            value = builder.trunc(args[2], ir.IntType(bits))
            builder.store(value, _pointer(builder, args[0], args[1], bits))

        return types.void(types.int64, types.int64, types.int64), generate

    return cast(Callable[[int, int, int], None], intrinsic(store))


def _prefetch(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(function, [builder.inttoptr(args[0], pointer), word(0), word(3), word(1)])

    return types.void(types.int64), generate


def _trailing_zeros(typing: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), generate


def _address_of(typing: Any, buffer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(buffer)(context, builder, args[0]).data
        return builder.ptrtoint(data, ir.IntType(64))

    return types.int64(buffer), generate


# load(address, i) and store(address, i, value) reach the i-th unsigned word of that width.
load8, load32, load64 = _loader(8), _loader(32), _loader(64)
load32_big, load64_big = _loader(32, swap=True), _loader(64, swap=True)
store32, store64 = _storer(32), _storer(64)
prefetch = cast(Callable[[int], None], intrinsic(_prefetch))
trailing_zeros = cast(Callable[[int], int], intrinsic(_trailing_zeros))
address_of = cast(Callable[[Any], int], intrinsic(_address_of))  # of bytes or an array

BYTES = numba.typeof(b"")


@cache
def _explain_wait() -> None:
    if os.isatty(2):
        print("kvevents: compiling the router's kernels, once...", file=sys.stderr)


@cache
def _digest_of_kernels() -> int:
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return zlib.crc32(b"".join(text for text in sources if b"kvevents.router.native" in text))
