"""How a row of floats is written in each number format. Activations and weights go through the same code.

int8 needs no calibration data because three exact rewrites of `x @ W.T` come before any rounding:

1. The mean row of W is taken out, and its product with x is added back in float32.
2. Each column of W is divided by its spread, and x is multiplied by it.
3. Both are turned by a 64-point Hadamard matrix with random signs, which spreads an outlier over 64 channels.

One scale for each row is then enough, so the sums stay integers over the whole depth. The output of a ReLU
is not turned: most of it is exactly zero, which rounds without error and need not be multiplied at all.

Where all x share a known part, as a norm's bias, that `origin` is taken out too, and its product with W joins the bias.

int4 weights are rewritten in the same way, which leaves each row nearly Gaussian, and meet the same int8 activations.

int16 takes only the first two. Its rows are scaled to a length of 32,767, so that no sum overflows 32 bits.
"""

from typing import NamedTuple

import numpy as np

from regard.kernels.cpu.access import load, load_before, store
from regard.kernels.cpu.functions import ROUNDER
from regard.kernels.cpu.kernel import Bytes, Fixed, Floats, inline
from regard.kernels.cpu.machine import as_bfloats, as_floats, as_shorts
from regard.kernels.cpu.runs import ROUNDING_LENGTH, ROW_LENGTH, WEIGHT_LENGTH, extent, measure_runs, write_runs
from regard.kernels.cpu.vector import fma, hadamard, max_lanes, maximum, splat, sum_lanes

FLOAT, BFLOAT, BYTE, NIBBLE = 4, 2, 1, 0  # a format is known by its size in whole bytes
SHORT_LENGTH = 32_767
GROUP = 64  # channels that are turned together; rows are padded with zeros to a multiple of this


class Matrix(NamedTuple):
    """A weight `[outputs, inputs]`, packed as `[panel, depth, 64]` words."""

    panels: Bytes
    panel_count: int
    inputs: int
    padded_inputs: int
    outputs: int
    gated: int  # if so, a panel holds 32 gates and then their 32 values
    rectified: int  # if so, its inputs come from a ReLU
    listed_rows: int  # that then share a list of the steps at which any is not zero
    weight_format: int
    row_format: int
    whole: int  # whether they are integers. Two bytes are then an int16
    tile: int
    wide_tile: int  # for weights that have been widened to the rows' format beforehand
    hops: int  # whether its tiles prefetch from several pages at once
    byte_zero: int  # the byte for an input of zero
    byte_peak: int  # and how far from it the largest input lies
    saturates: Fixed  # whether the instruction set does: see `runs`
    in_runs: int  # whether this matrix is summed in them
    starts: Floats  # by packed column: what each sum starts from, to cancel `byte_zero`
    scales: Floats  # by packed column
    offsets: Floats  # by packed column: its product with the origin
    origin: Floats  # by input
    centre: Floats  # by input
    balance: Floats  # by input, with the random signs


@inline
def has_runs(matrix: Matrix) -> bool:
    """The fixed field comes first, so that other instruction sets get no code for runs."""
    return matrix.saturates != 0 and matrix.in_runs != 0


@inline
def encode(
    matrix: Matrix, row: Floats, is_weight: bool, balance: Floats, spare: Floats, out: Bytes
) -> tuple[float, float]:
    """Writes a row in the matrix's format. Returns its scale, and its product with the centre.

    A weight's product is with the origin. For nibbles it writes bytes. For bytes and nibbles, `spare` is left with
    the row as it was just before rounding.
    """
    number_format = max(matrix.weight_format, BYTE) if is_weight else matrix.row_format
    sizes, shifts = splat(1e-30, GROUP), splat(0.0, GROUP)
    for index in range(0, matrix.padded_inputs, GROUP):
        x = load_before(row, index, matrix.inputs, GROUP)
        if matrix.rectified and not is_weight:
            x = maximum(0.0, x)
        shifts = fma(x, load(matrix.origin if is_weight else matrix.centre, index, GROUP), shifts)
        if number_format == BYTE:
            if not is_weight:
                x -= load(matrix.origin, index, GROUP)
            x *= load(balance, index, GROUP)
            if not matrix.rectified:
                x = hadamard(x)
            if not has_runs(matrix):
                sizes = maximum(sizes, extent(x, is_weight and matrix.saturates != 0 and matrix.weight_format == BYTE))
            store(spare, index, x)
        elif matrix.whole:
            x *= load(balance, index, GROUP)
            sizes = fma(x, x, sizes)
            store(spare, index, x)
        elif number_format == BFLOAT:
            store(as_bfloats(out), index, x)
        else:
            store(as_floats(out), index, x)
    scale = np.float32(1)
    if number_format == BYTE:
        zero, peak = (0, 127) if is_weight else (matrix.byte_zero, matrix.byte_peak)
        scale = max_lanes(sizes) / np.float32(peak)
        if has_runs(matrix):
            size, length = measure_runs(spare, matrix.padded_inputs, not is_weight)
            longest = (WEIGHT_LENGTH if is_weight else ROW_LENGTH) - ROUNDING_LENGTH
            scale = max(scale, size / np.float32(127), length / np.float32(longest))
            write_runs(spare, matrix.padded_inputs, scale, out)
        else:
            for index in range(0, matrix.padded_inputs, GROUP):
                store(out, index, fma(load(spare, index, GROUP), np.float32(1) / scale, ROUNDER + zero))
    elif matrix.whole:
        scale = np.sqrt(sum_lanes(sizes)) / np.float32(SHORT_LENGTH)
        for index in range(0, matrix.padded_inputs, GROUP):
            store(as_shorts(out), index, fma(load(spare, index, GROUP), np.float32(1) / scale, ROUNDER))
    return scale, sum_lanes(shifts)  # type: ignore[return-value]
