"""Moves vectors to and from memory. A pointer's type says what memory holds: floats, bfloat16s or integers."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from regard.kernels.cpu.vector import (
    F32,
    I8,
    I16,
    I32,
    I64,
    LANES,
    WIDE,
    VectorType,
    broadcast,
    call_intrinsic,
    emit_alternating,
    shuffle,
    words_like,
)


def _vector_pointer(builder: Any, pointer: Any, index: Any, lanes: int) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), ir.VectorType(pointer.type.pointee, lanes).as_pointer())


def _widen(builder: Any, stored: Any) -> Any:
    words, floats = words_like(stored), ir.VectorType(F32, stored.type.count)
    if stored.type.element == I16:
        return builder.bitcast(builder.shl(builder.zext(stored, words), words(16)), floats)
    return builder.sitofp(stored, floats) if stored.type.element == I8 else stored


def _narrow(builder: Any, x: Any, kind: Any) -> Any:
    """A bfloat16 is the nearest one. An integer is the lowest bits of the float's own: see `functions.ROUNDER`."""
    if kind == types.float32:
        return x
    words = words_like(x)
    bits = builder.bitcast(x, words)
    if kind == types.uint16:
        bits = builder.lshr(builder.add(bits, words(0x8000)), words(16))
    parts = builder.bitcast(bits, ir.VectorType(ir.IntType(kind.bitwidth), words.count * 32 // kind.bitwidth))
    return shuffle(builder, parts, parts, range(0, parts.type.count, 32 // kind.bitwidth))


def _whole_or_masked(
    builder: Any, room: Any, lanes: int, whole: Callable[[], Any], masked: Callable[[Any], Any]
) -> None:
    """Masks are slow on some processors, so a vector that fits in the room takes a path without one."""
    with builder.if_else(builder.icmp_signed(">=", room, I64(lanes)), likely=True) as (then, otherwise):
        with then:
            whole()
        with otherwise:
            numbers = ir.VectorType(I32, lanes)(list(range(lanes)))
            masked(builder.icmp_signed("<", numbers, broadcast(builder, builder.trunc(room, I32), lanes)))


def _masked_name(action: str, kind: Any) -> str:
    return f"llvm.masked.{action}.v{kind.count}{'f32' if kind.element == F32 else kind.element}.p0"


@intrinsic(prefer_literal=True)
def load(_: Any, pointer: Any, index: Any, lanes: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return _widen(
            builder, builder.load(_vector_pointer(builder, values[0], values[1], lanes.literal_value), align=1)
        )

    return VectorType(lanes.literal_value)(pointer, types.int64, lanes), emit


@intrinsic
def store(_: Any, pointer: Any, index: Any, x: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        target = _vector_pointer(builder, values[0], values[1], x.lanes)
        builder.store(_narrow(builder, values[2], pointer.dtype), target, align=1)

    return types.void(pointer, types.int64, x), emit


@intrinsic(prefer_literal=True)
def load_before(_: Any, pointer: Any, index: Any, end: Any, lanes: Any) -> Any:
    """Like `load`, but lanes at or past `end` are zero and their memory is not touched."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        source = _vector_pointer(builder, values[0], values[1], lanes.literal_value)
        kind = source.type.pointee
        result, name = cgutils.alloca_once(builder, kind), _masked_name("load", kind)
        _whole_or_masked(
            builder,
            builder.sub(values[2], values[1]),
            kind.count,
            lambda: builder.store(builder.load(source, align=1), result),
            lambda mask: builder.store(call_intrinsic(builder, name, kind, source, I32(1), mask, kind(None)), result),
        )
        return _widen(builder, builder.load(result))

    return VectorType(lanes.literal_value)(pointer, types.int64, types.int64, lanes), emit


@intrinsic
def store_before(_: Any, pointer: Any, index: Any, end: Any, x: Any) -> Any:
    """Like `store`, but nothing is written at or past `end`."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        target = _vector_pointer(builder, values[0], values[1], x.lanes)
        stored = _narrow(builder, values[3], pointer.dtype)
        name = _masked_name("store", stored.type)
        _whole_or_masked(
            builder,
            builder.sub(values[2], values[1]),
            x.lanes,
            lambda: builder.store(stored, target, align=1),
            lambda mask: call_intrinsic(builder, name, ir.VoidType(), stored, target, I32(1), mask),
        )

    return types.void(pointer, types.int64, types.int64, x), emit


@intrinsic
def store_alternating(_: Any, pointer: Any, index: Any, even: Any, odd: Any) -> Any:
    """Stores two vectors with their lanes taking turns."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        first, second = (_narrow(builder, x, pointer.dtype) for x in values[2:])
        target = _vector_pointer(builder, values[0], values[1], 2 * even.lanes)
        builder.store(emit_alternating(builder, first, second), target, align=1)

    return types.void(pointer, types.int64, even, odd), emit


@intrinsic
def pair_integers(_: Any, out: Any, even: Any, odd: Any) -> Any:
    """Writes WIDE words, each with one of the signed integers at `even` and one of those at `odd`."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        shorts = ir.VectorType(I16, 2 * WIDE)
        halves = (builder.load(_vector_pointer(builder, each, I64(0), WIDE), align=1) for each in values[1:])
        pairs = builder.sext(emit_alternating(builder, *halves), shorts)
        builder.store(pairs, builder.bitcast(values[0], shorts.as_pointer()), align=1)

    return types.void(out, even, odd), emit


@intrinsic
def transpose(_: Any, addresses: Any, offset: Any, target: Any, target_stride: Any) -> Any:
    """Transposes a square of 16 x 16 words, whose rows lie `offset` bytes past each of sixteen addresses."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        rows = _scattered(builder, values[0], values[1], ir.VectorType(F32, LANES))
        for bit in (8, 4, 2, 1):  # each round swaps one bit of the row number with that bit of the lane number
            low = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
            high = [pick + bit for pick in low]
            rows = [
                shuffle(builder, rows[row & ~bit], rows[row | bit], high if row & bit else low) for row in range(LANES)
            ]
        for row, vector in enumerate(rows):
            builder.store(vector, _vector_pointer(builder, values[2], builder.mul(values[3], I64(row)), LANES), align=1)

    return types.void(addresses, types.int64, target, types.int64), emit


@intrinsic
def transpose_pairs(_: Any, addresses: Any, offset: Any, firsts: Any, seconds: Any) -> Any:
    """The same for rows of two words."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        pairs = ir.VectorType(I64, LANES)(None)
        for row, pair in enumerate(_scattered(builder, values[0], values[1], I64)):
            pairs = builder.insert_element(pairs, pair, I32(row))
        words = builder.bitcast(pairs, ir.VectorType(F32, 2 * LANES))
        for word, target in enumerate(values[2:]):
            column = shuffle(builder, words, words, range(word, 2 * LANES, 2))
            builder.store(column, _vector_pointer(builder, target, I64(0), LANES), align=1)

    return types.void(addresses, types.int64, firsts, seconds), emit


def _scattered(builder: Any, addresses: Any, offset: Any, kind: Any) -> list[Any]:
    starts = [builder.add(builder.load(builder.gep(addresses, [I64(row)])), offset) for row in range(LANES)]
    return [builder.load(builder.inttoptr(start, kind.as_pointer()), align=1) for start in starts]


def _store_kept(builder: Any, words: Any, kept: Any, out: Any) -> Any:
    listed = call_intrinsic(builder, "llvm.experimental.vector.compress.v16i32", words.type, words, kept, words)
    builder.store(listed, builder.bitcast(out, words.type.as_pointer()), align=1)
    return builder.zext(builder.ctpop(builder.bitcast(kept, I16)), I64)


@intrinsic
def list_nonzero(_: Any, pointer: Any, first: Any, out: Any) -> Any:
    """Writes the indices of those of sixteen integers that are not zero, then rubbish. Returns their number."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        integers = builder.load(_vector_pointer(builder, values[0], values[1], LANES), align=1)
        lanes = ir.VectorType(I32, LANES)(list(range(LANES)))
        indices = builder.add(lanes, broadcast(builder, builder.trunc(values[1], I32), LANES))
        return _store_kept(builder, indices, builder.icmp_signed("!=", integers, integers.type(None)), values[2])

    return types.int64(pointer, types.int64, out), emit


@intrinsic
def store_at_least(_: Any, out: Any, x: Any, floor: Any) -> Any:
    """Writes those of sixteen floats that reach the floor, then rubbish. Returns their number."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        kept = builder.fcmp_ordered(">=", values[1], broadcast(builder, values[2], LANES))
        return _store_kept(builder, builder.bitcast(values[1], words_like(values[1])), kept, values[0])

    return types.int64(out, x, types.float32), emit
