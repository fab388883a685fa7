"""The left side of a matrix product: a block of rows, encoded in a thread's scratch."""

from typing import NamedTuple

from regard.kernels.cpu.access import list_nonzero, store
from regard.kernels.cpu.formats import Matrix, encode
from regard.kernels.cpu.kernel import Bytes, Floats, Ints, inline
from regard.kernels.cpu.machine import (
    CACHE_LINE,
    as_bytes,
    as_floats,
    as_ints,
    as_words,
    at,
)
from regard.kernels.cpu.rows import Rows, row_of
from regard.kernels.cpu.tasks import ceil_div
from regard.kernels.cpu.tiles import TILE_ROWS
from regard.kernels.cpu.vector import LANES, splat

MAX_INPUTS = 1 << 16
MAX_BLOCK_ROWS = 32 * TILE_ROWS
BLOCK_BYTES = 384 << 10  # of encoded rows, which should stay in the level-2 cache
SHARED_ROWS = 4 * TILE_ROWS  # with this many rows a thread, it pays to split the rows and share the weights
WIDEST_SHARED = 24  # outputs for each row, beyond which reading all the weights costs more than encoding all the rows
SPARSE_UNDER = 0.35  # the share of non-zero steps below which listing them beats multiplying all

# Places in a thread's scratch, in floats. The encoded rows, and their lists, take up to TILE_ROWS * MAX_INPUTS.
ROW_SCALES = 0
ROW_SHIFTS = ROW_SCALES + MAX_BLOCK_ROWS
LIST_STARTS = ROW_SHIFTS + MAX_BLOCK_ROWS
SPARE = LIST_STARTS + 2 * MAX_BLOCK_ROWS
ENCODED = SPARE + MAX_INPUTS
LISTS = ENCODED + TILE_ROWS * (MAX_INPUTS + LANES)
BLOCK_END = LISTS + TILE_ROWS * MAX_INPUTS + LANES


class Projection(NamedTuple):
    rows: Ints
    x: Rows
    matrix: Matrix
    scale: float
    bias: Floats  # by packed column
    activation: int


@inline
def encoded_stride(matrix: Matrix) -> int:
    """Bytes from one encoded row to the next: a line more than needed, so that rows fall in different cache sets."""
    return matrix.padded_inputs * matrix.row_format + CACHE_LINE


@inline
def is_narrow(matrix: Matrix) -> bool:
    """Whether the weights are half as wide as the rows' numbers."""
    return matrix.weight_format != matrix.row_format


@inline
def depth_of(matrix: Matrix) -> int:
    return matrix.padded_inputs * matrix.row_format // 4 >> is_narrow(matrix)


@inline
def encoded_row(matrix: Matrix, room: Floats, row: int) -> Bytes:
    return at(as_bytes(at(room, ENCODED)), row * encoded_stride(matrix))


@inline
def block_height(projection: Projection, threads: int) -> int:
    """How many rows to take at a time, in blocks that divide evenly among the threads."""
    rows, matrix = projection.rows[0], projection.matrix
    tiles = max(1, min(MAX_BLOCK_ROWS, BLOCK_BYTES // encoded_stride(matrix)) // TILE_ROWS)
    blocks = max(1, ceil_div(rows, tiles * TILE_ROWS))
    if rows >= SHARED_ROWS * threads and matrix.outputs < WIDEST_SHARED * rows:
        blocks = ceil_div(blocks, threads) * threads
    return max(1, ceil_div(rows, blocks))


@inline
def encode_block(projection: Projection, first: int, count: int, room: Floats) -> bool:
    """Puts some rows in the scratch, in the matrix's format. Says whether their non-zero steps are listed there."""
    matrix, lists, starts = projection.matrix, as_words(at(room, LISTS)), as_words(at(room, LIST_STARTS))
    listed, depth, sparse = 0, depth_of(matrix), bool(matrix.rectified)
    for row in range(count):
        x, out = row_of(projection.x, first + row), encoded_row(matrix, room, row)
        scale, shift = encode(matrix, x, False, matrix.balance, at(room, SPARE), out)
        room[ROW_SCALES + row], room[ROW_SHIFTS + row] = scale * projection.scale, shift * projection.scale
        if sparse:
            starts[row] = listed
            listed += _list_steps(matrix, out, at(lists, listed))
            sparse = listed < SPARSE_UNDER * depth * count
    starts[count] = listed
    return sparse


@inline
def _list_steps(matrix: Matrix, row: Bytes, steps: Ints) -> int:
    """Lists the steps at which an encoded row is not zero, and the first in any case. Returns their number."""
    listed = 0
    store(as_floats(at(row, encoded_stride(matrix) - CACHE_LINE)), 0, splat(0.0, LANES))  # nibbles may end mid-vector
    for first in range(0, depth_of(matrix), LANES):
        if is_narrow(matrix):
            listed += list_nonzero(as_ints(row), first, at(steps, listed))
        else:
            listed += list_nonzero(as_words(row), first, at(steps, listed))
    if not listed:
        steps[0] = 0
    return max(listed, 1)
