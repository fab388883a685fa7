"""A Numba type for a short vector of floats, so that kernels read as plain arithmetic.

The IR names no processor: LLVM maps sixteen lanes to one AVX-512 register, two of AVX2 or four of NEON. A wider
vector is an unrolled loop. Wherever a vector is expected, a scalar stands for itself in every lane.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
WIDE = 2 * LANES  # as bfloat16s, a cache line

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()

Vector = Any  # in annotations


class VectorType(types.Type):
    def __init__(self, lanes: int) -> None:
        super().__init__(f"regard.Vector{lanes}")
        self.lanes = lanes


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, ir.VectorType(F32, kind.lanes))


def call_intrinsic(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    vector = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, lanes), None), scalar, I32(0))
    return shuffle(builder, vector, vector, [0] * lanes)


def shuffle(builder: Any, first: Any, second: Any, picks: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(picks)), list(picks)))


def emit_alternating(builder: Any, even: Any, odd: Any) -> Any:
    lanes = even.type.count
    return shuffle(builder, even, odd, [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)])


def words_like(x: Any) -> Any:
    return ir.VectorType(I32, x.type.count)


def _widest(kinds: Sequence[Any]) -> VectorType:
    return next((kind for kind in kinds if isinstance(kind, VectorType)), VectorType(LANES))


def _operands(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> list[Any]:
    lanes = _widest(signature.args).lanes
    return [
        x if isinstance(kind, VectorType) else broadcast(builder, context.cast(builder, x, kind, types.float32), lanes)
        for kind, x in zip(signature.args, values, strict=True)
    ]


def _lanewise(emit: Callable[..., Any], result: Callable[[VectorType], Any] = lambda kind: kind) -> Any:
    """A Numba intrinsic from `emit(builder, *vectors)`, which takes one, two or three of them."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *_operands(context, builder, signature, values))

    def typed(*kinds: Any) -> Any:
        return result(_widest(kinds))(*kinds), generate

    by_arity = [lambda _, a: typed(a), lambda _, a, b: typed(a, b), lambda _, a, b, c: typed(a, b, c)]
    return intrinsic(by_arity[emit.__code__.co_argcount - 2])


def _define_operator(function: Any, instruction: str) -> None:
    @type_callable(function)
    def _(_context: Any) -> Any:
        return lambda left, right: next((kind for kind in (left, right) if isinstance(kind, VectorType)), None)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(*_operands(context, builder, signature, values))

    for kinds in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(function, *kinds)(emit)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, "i" + _name), _instruction)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _half(builder: Any, x: Any, which: int) -> Any:
    lanes = x.type.count // 2
    return shuffle(builder, x, x, range(which * lanes, (which + 1) * lanes))


def _fold(builder: Any, x: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while x.type.count > 1:
        x = combine(_half(builder, x, 0), _half(builder, x, 1))
    return builder.extract_element(x, I32(0))


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_intrinsic(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)


def _hadamard(builder: Any, x: Any) -> Any:
    lanes = range(x.type.count)
    for distance in (1 << bit for bit in range(len(lanes).bit_length() - 1)):
        signs = x.type([-1.0 if lane & distance else 1.0 for lane in lanes])
        x = _fma(builder, x, signs, shuffle(builder, x, x, [lane ^ distance for lane in lanes]))
    return x


def _neighbours(builder: Any, x: Any) -> Any:
    return shuffle(builder, x, x, [lane ^ 1 for lane in range(x.type.count)])


def _pair_sums(builder: Any, x: Any) -> Any:
    return builder.fadd(*(shuffle(builder, x, x, range(first, x.type.count, 2)) for first in (0, 1)))


def _keep_first(builder: Any, x: Any, count: Any, rest: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", x.type(list(range(x.type.count))), count), x, rest)


def _where_at_least(builder: Any, x: Any, floor: Any, value: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">=", x, floor), value, x.type(None))


def _lanes_at_least(builder: Any, x: Any, floor: Any) -> Any:
    return builder.zext(builder.bitcast(builder.fcmp_ordered(">=", x, floor), ir.IntType(x.type.count)), I64)


def _on_bits(builder: Any, x: Any, instruction: Any, constant: int) -> Any:
    return builder.bitcast(instruction(builder.bitcast(x, words_like(x)), words_like(x)(constant)), x.type)


def _either_bits(builder: Any, a: Any, b: Any) -> Any:
    return builder.bitcast(builder.or_(builder.bitcast(a, words_like(a)), builder.bitcast(b, words_like(b))), a.type)


def _pair(builder: Any, low: Any, high: Any, half: int) -> Any:
    """Words made of one half of each of two floats: 0 for their low halves, and 1 for their high ones."""
    words = words_like(low)
    first, second = builder.bitcast(low, words), builder.bitcast(high, words)
    first = builder.lshr(first, words(16)) if half else builder.and_(first, words(0xFFFF))
    second = builder.and_(second, words(-0x10000)) if half else builder.shl(second, words(16))
    return builder.bitcast(builder.or_(first, second), low.type)


def _pair_bfloats(builder: Any, low: Any, high: Any) -> Any:
    return _pair(builder, _on_bits(builder, low, builder.add, 0x8000), _on_bits(builder, high, builder.add, 0x8000), 1)


fma = _lanewise(_fma)
maximum = _lanewise(_larger)  # gives its second argument if either is NaN, as minimum does
minimum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
absolute = _lanewise(lambda builder, x: call_intrinsic(builder, f"llvm.fabs.v{x.type.count}f32", x.type, x))
square_root = _lanewise(lambda builder, x: call_intrinsic(builder, f"llvm.sqrt.v{x.type.count}f32", x.type, x))
hadamard = _lanewise(_hadamard)  # across the lanes, unnormalised: twice over, it multiplies by their number
neighbours = _lanewise(_neighbours)  # lanes 2i and 2i + 1 change places
keep_first = _lanewise(_keep_first)  # (x, count, rest): the first `count` lanes of x, then those of `rest`
where_at_least = _lanewise(_where_at_least)  # (x, floor, value): `value` where x reaches the floor, else zero
either_bits = _lanewise(_either_bits)
low_bits_as_exponent = _lanewise(lambda builder, x: _on_bits(builder, x, builder.shl, 23))
low_bfloats = _lanewise(lambda builder, x: _on_bits(builder, x, builder.shl, 16))  # of the pair in each lane
high_bfloats = _lanewise(lambda builder, x: _on_bits(builder, x, builder.and_, -0x10000))
pair_bfloats = _lanewise(_pair_bfloats)  # (low, high): the nearest bfloat16s, in one word
pair_shorts = _lanewise(lambda builder, low, high: _pair(builder, low, high, 0))  # see `functions.ROUNDER`
from_integer_bits = _lanewise(lambda builder, x: builder.sitofp(builder.bitcast(x, words_like(x)), x.type))
first_half = _lanewise(lambda builder, x: _half(builder, x, 0), lambda kind: VectorType(kind.lanes // 2))
second_half = _lanewise(lambda builder, x: _half(builder, x, 1), lambda kind: VectorType(kind.lanes // 2))
alternating = _lanewise(emit_alternating, lambda kind: VectorType(2 * kind.lanes))
pair_sums = _lanewise(_pair_sums, lambda kind: VectorType(kind.lanes // 2))  # of lanes 2i and 2i + 1
sum_lanes = _lanewise(lambda builder, x: _fold(builder, x, builder.fadd), lambda _: types.float32)
max_lanes = _lanewise(
    lambda builder, x: _fold(builder, x, lambda a, b: _larger(builder, a, b)), lambda _: types.float32
)
lanes_at_least = _lanewise(_lanes_at_least, lambda _: types.int64)  # (x, floor): a bit for each lane


@intrinsic(prefer_literal=True)
def splat(_: Any, value: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return broadcast(builder, context.cast(builder, values[0], value, types.float32), lanes.literal_value)

    return VectorType(lanes.literal_value)(value, lanes), emit
