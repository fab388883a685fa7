"""Packs a weight matrix into panels, and reads rows back out of panels or plain tables."""

import math
from typing import NamedTuple

import numpy as np

from regard.kernels.cpu.access import load, load_before, store, store_before
from regard.kernels.cpu.blocks import MAX_INPUTS, depth_of
from regard.kernels.cpu.formats import BYTE, FLOAT, GROUP, NIBBLE, Matrix, encode, has_runs
from regard.kernels.cpu.functions import ROUNDER
from regard.kernels.cpu.kernel import Bytes, Floats, Ints, Kernel, inline
from regard.kernels.cpu.machine import address_of, as_bfloats, as_bytes, as_floats, as_words, at
from regard.kernels.cpu.nibbles import HIGHEST, LEVEL_GAP, LOWEST
from regard.kernels.cpu.rows import TASK_ROWS, Rows, row_of, task_rows
from regard.kernels.cpu.runs import (
    ROUNDING_LENGTH,
    RUN_STEPS,
    UNSIGNED,
    WEIGHT_LENGTH,
    extent,
    measure_runs,
    place_of,
    write_runs,
)
from regard.kernels.cpu.tasks import ceil_div, claim, scratch
from regard.kernels.cpu.tiles import PANEL
from regard.kernels.cpu.vector import (
    Vector,
    fma,
    hadamard,
    max_lanes,
    maximum,
    minimum,
    splat,
    sum_lanes,
)

STRIP = 256  # columns whose moments one task gathers
GAPS_TRIED, GAP_RATIO = 12, 0.93  # for a row of nibbles, down from the gap at which none is clipped


class Table(NamedTuple):
    """A plain matrix."""

    data: Bytes
    number_format: int
    rows: int
    width: int
    stride: int


@inline
def _read(table: Table, row: int, column: int) -> Vector:
    if table.number_format == FLOAT:
        return load_before(at(as_floats(table.data), row * table.stride), column, table.width, GROUP)
    return load_before(at(as_bfloats(table.data), row * table.stride), column, table.width, GROUP)


class MomentsCall(NamedTuple):
    weight: Table
    sums: Floats  # zeroed and padded, as are the squares
    squares: Floats


@Kernel
def moments(call: MomentsCall, worker: Ints) -> None:
    """Each column's sum and sum of squares, added in row order so that the thread count does not show."""
    weight = call.weight
    for task in claim(worker, ceil_div(weight.width, STRIP)):
        for row in range(weight.rows):
            for column in range(task * STRIP, min(weight.width, (task + 1) * STRIP), GROUP):
                x = _read(weight, row, column)
                store(call.sums, column, load(call.sums, column, GROUP) + x)
                store(call.squares, column, fma(x, x, load(call.squares, column, GROUP)))


class PackCall(NamedTuple):
    weight: Table  # if of bytes, it is rounded already, and the matrix has its scales
    order: Ints  # the weight's row for each packed column, or -1 for padding
    inverse_balance: Floats
    matrix: Matrix  # zeroed


@Kernel
def pack(call: PackCall, worker: Ints) -> None:
    matrix, weight, depth = call.matrix, call.weight, depth_of(call.matrix)
    room = as_bytes(at(scratch(worker), 2 * MAX_INPUTS))
    for panel in claim(worker, matrix.panel_count):
        for column in range(panel * PANEL, (panel + 1) * PANEL):
            if call.order[column] < 0:
                continue
            encoded = room
            if weight.number_format == BYTE:
                encoded = at(weight.data, call.order[column] * weight.stride)
                if matrix.saturates and matrix.weight_format == BYTE:
                    matrix.scales[column] *= _fit_sums(matrix, encoded, scratch(worker), room)
                    encoded = room
            else:
                scale, offset = _encode_weights(call, call.order[column], scratch(worker), encoded)
                matrix.scales[column], matrix.offsets[column] = scale, offset
            if matrix.row_format == BYTE:
                total = splat(0.0, GROUP)
                for index in range(0, matrix.padded_inputs, GROUP):
                    total += load(encoded, index, GROUP)
                as_words(matrix.starts)[column] = -matrix.byte_zero * int(sum_lanes(total))
            words, whole = _column_words(matrix, column, depth), as_words(encoded)
            for step in range(depth):
                if matrix.weight_format == NIBBLE:
                    words[step * PANEL] = whole[2 * step] >> 4 & 0x0F0F0F0F | whole[2 * step + 1] & ~0x0F0F0F0F
                elif has_runs(matrix):
                    words[step * PANEL] = whole[step + step // RUN_STEPS + 1] ^ UNSIGNED
                else:
                    words[step * PANEL] = whole[step]


@inline
def _encode_weights(call: PackCall, number: int, room: Floats, out: Bytes) -> tuple[float, float]:
    """Writes one of the weight's rows, with a byte for each nibble. Returns its scale and its offset."""
    matrix, turned = call.matrix, at(room, MAX_INPUTS)
    for index in range(0, matrix.padded_inputs, GROUP):
        store(room, index, _read(call.weight, number, index) - load(matrix.centre, index, GROUP))
    scale, offset = encode(matrix, room, True, call.inverse_balance, turned, out)
    if matrix.weight_format == NIBBLE:
        gap = _best_gap(turned, matrix.padded_inputs, scale * 127 / (HIGHEST + 0.5))
        for index in range(0, matrix.padded_inputs, GROUP):
            store(out, index, fma(_level(load(turned, index, GROUP), gap), LEVEL_GAP, ROUNDER))
        scale = gap / LEVEL_GAP
    return scale / GROUP if matrix.row_format == BYTE and not matrix.rectified else scale, offset


@inline
def _fit_sums(matrix: Matrix, levels: Bytes, row: Floats, out: Bytes) -> float:
    """Rounds a saved row again if it could overflow a 16-bit sum. Returns by how much its scale grows."""
    count, sizes = matrix.padded_inputs, splat(0.0, GROUP)
    for index in range(0, count, GROUP):
        store(row, index, load(levels, index, GROUP))
        sizes = maximum(sizes, extent(load(row, index, GROUP), True))
    if has_runs(matrix):
        length = measure_runs(row, count, False)[1]
        growth = length / (WEIGHT_LENGTH - ROUNDING_LENGTH) if length > WEIGHT_LENGTH else 1.0
        write_runs(row, count, np.float32(growth), out)
        return growth
    growth = max_lanes(sizes) / 127 if max_lanes(sizes) > 128 else 1.0
    for index in range(0, count, GROUP):
        store(out, index, fma(load(row, index, GROUP), 1 / growth, ROUNDER))
    return growth


@inline
def _level(x: Vector, gap: float) -> Vector:
    """The nearest of -7.5, -6.5, ..., 7.5 to x over the gap."""
    return minimum(maximum(fma(x, 1 / gap, -0.5), LOWEST), HIGHEST) + ROUNDER - ROUNDER + 0.5


@inline
def _best_gap(row: Floats, count: int, widest: float) -> float:
    """The gap between levels that leaves the least squared error. A narrower one clips the largest weights."""
    best, least, gap = widest, math.inf, widest
    for _ in range(GAPS_TRIED):
        errors = splat(0.0, GROUP)
        for index in range(0, count, GROUP):
            x = load(row, index, GROUP)
            error = fma(_level(x, gap), -gap, x)
            errors = fma(error, error, errors)
        if sum_lanes(errors) < least:
            best, least = gap, sum_lanes(errors)
        gap *= GAP_RATIO
    return best


@inline
def _column_words(matrix: Matrix, column: int, depth: int) -> Ints:
    return at(as_words(matrix.panels), column // PANEL * depth * PANEL + column % PANEL)


@inline
def _unpack(matrix: Matrix, column: int, room: Floats) -> Table:
    """One row of a packed weight, not of nibbles. So an embedding that is tied to the output is held only once."""
    depth = depth_of(matrix)
    words, encoded = _column_words(matrix, column, depth), as_bytes(at(room, MAX_INPUTS))
    for step in range(depth):
        if has_runs(matrix):
            for byte in range(4):
                encoded[place_of(step, byte, matrix.padded_inputs)] = (words[step * PANEL] ^ UNSIGNED) >> 8 * byte
        else:
            as_words(encoded)[step] = words[step * PANEL]
    stored = Table(encoded, matrix.weight_format, 1, matrix.padded_inputs, 0)
    for index in range(0, matrix.padded_inputs, GROUP):
        if matrix.weight_format == BYTE:
            x = hadamard(load(encoded, index, GROUP)) * matrix.scales[column] * load(matrix.balance, index, GROUP)
        else:
            x = _read(stored, 0, index)
        store(room, index, x + load(matrix.centre, index, GROUP))
    return Table(as_bytes(room), FLOAT, 1, matrix.inputs, 0)


class LookupCall(NamedTuple):
    rows: Ints
    ids: Ints
    table: Table
    matrix: Matrix  # used in place of the table's data if it has any panels
    scale: float
    residual: Rows  # may be null
    out: Rows


@Kernel
def lookup(call: LookupCall, worker: Ints) -> None:
    """`table[ids] * scale + residual`."""
    rows = call.rows[0]
    for task in claim(worker, ceil_div(rows, TASK_ROWS)):
        for row in task_rows(task, rows):
            table, index, scale = call.table, call.ids[row], call.scale
            if not 0 <= index < table.rows:  # never read outside the table; the caller will notice the NaNs
                index, scale = 0, math.nan
            if call.matrix.panel_count:
                table, index = _unpack(call.matrix, index, scratch(worker)), 0
            for column in range(0, table.width, GROUP):
                x = _read(table, index, column) * scale
                if address_of(call.residual.data):
                    x += load_before(row_of(call.residual, row), column, table.width, GROUP)
                store_before(row_of(call.out, row), column, table.width, x)
