"""Dropout inside a kernel, from the generator that `kernels.noise` describes."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from regard.kernels import noise
from regard.kernels.cpu.kernel import inline
from regard.kernels.cpu.vector import I32, Vector, broadcast, where_at_least, words_like
from regard.kernels.noise import SPARE_BITS


class Drop(NamedTuple):
    key: int
    threshold: int  # 0 drops nothing
    gain: float  # of what is kept


NO_DROP = Drop(0, 0, 1.0)


@inline
def seed_of(drop: Drop, row: int, first_column: int) -> int:
    """For the columns of a row, counted from `first_column`."""
    x = (row * noise.STRIDE + drop.key) & noise.MASK
    for shift, factor in noise.ROUNDS:
        x = (x ^ x >> shift) * factor & noise.MASK
    return x + first_column * noise.STRIDE


@intrinsic(prefer_literal=True)
def random_bits(_: Any, seed: Any, like: Any, spare_bits: Any) -> Any:
    """A whole number for each lane, from all but so many of its 32 bits."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        words = words_like(values[1])
        steps = ir.Constant(words, [lane * noise.STRIDE & noise.MASK for lane in range(like.lanes)])
        x = builder.add(broadcast(builder, builder.trunc(values[0], I32), like.lanes), steps)
        for shift, factor in noise.ROUNDS:
            x = builder.mul(builder.xor(x, builder.lshr(x, words(shift))), words(factor))
        return builder.sitofp(builder.lshr(x, words(spare_bits.literal_value)), values[1].type)

    return like(types.int64, like, spare_bits), emit


@inline
def dropped(drop: Drop, seed: int, column: int, x: Vector) -> Vector:
    if not drop.threshold:
        return x
    return x * where_at_least(random_bits(seed + column * noise.STRIDE, x, SPARE_BITS), drop.threshold, drop.gain)
