"""int8 products in two instructions, not three, on x86 without VNNI.

There, one instruction multiplies bytes and sums each two neighbours in 16 bits. A second widens those sums, and a third
adds them up. A tile can instead add up a *run* of eight steps in 16 bits, and widen once.

- Each 16-bit sum is then a product of sixteen numbers from a row with sixteen weights. By the Cauchy-Schwarz
  inequality it cannot overflow if the two lengths' product fits, so each side is scaled to keep its longest in bounds.
- A run takes a word from each eighth of the row. Its length is then near the average, even beside an outlier.
- One side must be unsigned, so 128 is added to the weights. A word before each run of a row holds the start that
  cancels this. Until the run is over, its sums may wrap around.
"""

import numpy as np

from regard.kernels.cpu.access import load, store
from regard.kernels.cpu.functions import ROUNDER
from regard.kernels.cpu.kernel import Bytes, Floats, inline
from regard.kernels.cpu.machine import as_shorts, at
from regard.kernels.cpu.vector import (
    Vector,
    absolute,
    first_half,
    fma,
    max_lanes,
    maximum,
    neighbours,
    pair_sums,
    second_half,
    splat,
)

RUN_STEPS = 8
RUN_BYTES = 4 + 4 * RUN_STEPS  # of an encoded row
ROW_LENGTH, WEIGHT_LENGTH = 165, 198  # at most, of sixteen rounded numbers. Their product is under 32,768
ROUNDING_LENGTH = 2.01  # what rounding can add to a length
UNSIGNED = -0x7F7F7F80  # by exclusive or, adds 128 to each byte of a word, or takes it away
_TWO_WORDS = 8  # numbers, so that a vector serves two runs


@inline
def extent(x: Vector, saturates: bool) -> Vector:
    """The sizes that must round to 127 at most, on the signed side of a product.

    The sum of two neighbours' products `saturates` in 16 bits. It never will if the neighbours' own sum fits a byte
    too, which costs them half a bit.
    """
    return maximum(absolute(x), absolute(x + neighbours(x))) if saturates else absolute(x)


@inline
def word_at(step: int, depth: int) -> int:
    """Which word of a row a step takes."""
    return step // RUN_STEPS + step % RUN_STEPS * (depth // RUN_STEPS)


@inline
def measure_runs(row: Floats, count: int, is_signed: bool) -> tuple[float, float]:
    """A row's largest `extent`, and the greatest length of sixteen numbers whose products share a sum."""
    eighth, peaks, longest = count // RUN_STEPS, splat(0.0, _TWO_WORDS), splat(0.0, _TWO_WORDS)
    for first in range(0, eighth, _TWO_WORDS):
        squares = splat(0.0, _TWO_WORDS)
        for step in range(RUN_STEPS):
            x = load(row, step * eighth + first, _TWO_WORDS)
            squares, peaks = fma(x, x, squares), maximum(peaks, extent(x, is_signed))
        longest = maximum(longest, squares + neighbours(squares))
    return max_lanes(peaks), np.sqrt(max_lanes(longest))


@inline
def write_runs(row: Floats, count: int, scale: np.float32, out: Bytes) -> None:
    """Rounds a row over its scale to signed bytes, run by run."""
    eighth, factor = count // RUN_STEPS, np.float32(1) / scale
    for first in range(0, eighth, _TWO_WORDS):
        run, totals = at(out, first // 4 * RUN_BYTES), splat(0.0, _TWO_WORDS)
        for step in range(RUN_STEPS):
            x = fma(load(row, step * eighth + first, _TWO_WORDS), factor, ROUNDER)
            totals += x - ROUNDER
            store(run, 4 + 4 * step, first_half(x))
            store(run, RUN_BYTES + 4 + 4 * step, second_half(x))
        starts = fma(pair_sums(totals), -128, ROUNDER)
        store(as_shorts(run), 0, first_half(starts))
        store(as_shorts(at(run, RUN_BYTES)), 0, second_half(starts))
