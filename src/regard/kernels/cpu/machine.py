"""Pointers, atomics and calls by address: what Numba has no words for."""

import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from regard.kernels.cpu.isa import MACHINE
from regard.kernels.cpu.vector import I8, I32, I64, call_intrinsic

CACHE_LINE = 64


def _as_word(builder: Any, value: Any) -> Any:
    return builder.ptrtoint(value, I64) if value.type.is_pointer else value


def _caster(element: Any) -> Any:
    """An intrinsic that reads a pointer or an address as a pointer to `element`."""

    def typed(_: Any, pointer: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            cast = builder.bitcast if values[0].type.is_pointer else builder.inttoptr
            return cast(values[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(pointer), emit

    return intrinsic(typed)


as_floats, as_bfloats, as_shorts = _caster(types.float32), _caster(types.uint16), _caster(types.int16)
as_bytes, as_words, as_ints = _caster(types.uint8), _caster(types.int32), _caster(types.int64)


@intrinsic
def address_of(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda _context, builder, _signature, values: _as_word(builder, values[0])


@intrinsic
def at(_: Any, pointer: Any, index: Any) -> Any:
    """A pointer to `pointer[index]`."""
    return pointer(pointer, types.int64), lambda _context, builder, _signature, values: builder.gep(
        values[0], [values[1]]
    )


def emit_prefetch(builder: Any, pointer: Any, level: int = 2) -> None:
    read, locality, data = I32(0), I32(4 - level), I32(1)
    pointer = builder.bitcast(pointer, I8.as_pointer())
    call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, read, locality, data)


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Starts to fetch a cache line. Any address will do: a prefetch never faults."""
    return types.void(pointer), lambda _context, builder, _signature, values: emit_prefetch(builder, values[0])


@intrinsic
def touch(_: Any, pointer: Any) -> Any:
    """Fetches a cache line by reading from it. Prefetches that come in a burst are dropped, and this is not."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        builder.load_atomic(values[0], "monotonic", 1)  # an ordinary load would be optimised away

    return types.void(pointer), emit


@intrinsic
def call_address(_: Any, function: Any, arguments: Any) -> Any:
    """Calls the C function at an address with a tuple of integers and pointers."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        operands = [_as_word(builder, builder.extract_value(values[1], index)) for index in range(len(arguments))]
        kind = ir.FunctionType(ir.VoidType(), [I64] * len(operands))
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), operands)

    return types.void(types.int64, arguments), emit


@intrinsic
def atomic_load(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda _context, builder, _signature, values: builder.load_atomic(
        values[0], "acquire", 8
    )


@intrinsic
def atomic_store(_: Any, pointer: Any, value: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        builder.store_atomic(values[1], values[0], "release", 8)

    return types.void(pointer, types.int64), emit


@intrinsic
def atomic_add(_: Any, pointer: Any, amount: Any) -> Any:
    return types.int64(pointer, types.int64), lambda _context, builder, _signature, values: builder.atomic_rmw(
        "add", *values, "acq_rel"
    )


@intrinsic
def compare_and_swap(_: Any, pointer: Any, expected: Any, new: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*values, "acq_rel", "acquire"), 1)

    return types.boolean(pointer, types.int64, types.int64), emit


@intrinsic
def pause(_: Any) -> Any:
    """Idles for some tens of cycles inside a spin loop."""

    def emit(_context: Any, builder: Any, _signature: Any, _values: Any) -> None:
        if MACHINE == "x86_64":
            call_intrinsic(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif MACHINE == "aarch64":
            call_intrinsic(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))

    return types.void(), emit


@intrinsic
def yield_processor(_: Any) -> Any:
    name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
    return types.int32(), lambda _context, builder, _signature, _values: call_intrinsic(builder, name, I32)
