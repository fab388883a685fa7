"""int8 products in two instructions, not three, on x86 without VNNI.

There, one instruction multiplies bytes and sums each two neighbours in 16 bits. A second widens those sums, and a third
adds them up. A tile can instead add up a *run* of eight steps in 16 bits, and widen once.

- Each 16-bit sum is then a product of sixteen numbers from a row with sixteen weights. By the Cauchy-Schwarz
  inequality it cannot overflow if the two lengths' product fits, so each side is scaled to keep its longest in bounds.
- Those numbers come one from each sixteenth of the row, and neighbours from its two halves. So an outlier, which
  swells the 64 numbers that it is turned with, meets only small ones.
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
    alternating,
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


@inline
def extent(x: Vector, saturates: bool) -> Vector:
    """The sizes that must round to 127 at most, on the signed side of a product.

    The sum of two neighbours' products `saturates` in 16 bits. It never will if the neighbours' own sum fits a byte
    too, which costs them half a bit.
    """
    return maximum(absolute(x), absolute(x + neighbours(x))) if saturates else absolute(x)


@inline
def place_of(step: int, byte: int, count: int) -> int:
    """Which of a row's numbers is that byte of a step's word."""
    return (byte % 2 * RUN_STEPS + step % RUN_STEPS) * (count // (2 * RUN_STEPS)) + step // RUN_STEPS * 2 + byte // 2


@inline
def _two_words(row: Floats, step: int, count: int) -> Vector:
    """Those of a step in the first run, and in the second. Four numbers further on, they are of the next two."""
    return alternating(load(row, place_of(step, 0, count), 4), load(row, place_of(step, 1, count), 4))


@inline
def measure_runs(row: Floats, count: int, is_signed: bool) -> tuple[float, float]:
    """A row's largest `extent`, and the greatest length of sixteen numbers whose products share a sum."""
    peaks, longest = splat(0.0, 8), splat(0.0, 8)
    for first in range(0, count // 16, 4):
        squares = splat(0.0, 8)
        for step in range(RUN_STEPS):
            x = _two_words(at(row, first), step, count)
            squares, peaks = fma(x, x, squares), maximum(peaks, extent(x, is_signed))
        longest = maximum(longest, squares + neighbours(squares))
    return max_lanes(peaks), np.sqrt(max_lanes(longest))


@inline
def write_runs(row: Floats, count: int, scale: np.float32, out: Bytes) -> None:
    """Rounds a row over its scale to signed bytes, run by run."""
    factor = np.float32(1) / scale
    for first in range(0, count // 16, 4):
        run, totals = at(out, first // 2 * RUN_BYTES), splat(0.0, 8)
        for step in range(RUN_STEPS):
            x = fma(_two_words(at(row, first), step, count), factor, ROUNDER)
            totals += x - ROUNDER
            store(run, 4 + 4 * step, first_half(x))
            store(run, RUN_BYTES + 4 + 4 * step, second_half(x))
        starts = fma(pair_sums(totals), -128, ROUNDER)
        store(as_shorts(run), 0, first_half(starts))
        store(as_shorts(at(run, RUN_BYTES)), 0, second_half(starts))
