"""The left side of a matrix product: a block of rows, encoded in a thread's scratch."""

from typing import NamedTuple

from regard.kernels.cpu.access import list_nonzero, load, store
from regard.kernels.cpu.formats import Matrix, encode, has_runs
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
from regard.kernels.cpu.runs import RUN_BYTES, RUN_STEPS
from regard.kernels.cpu.tasks import TEAM_SIZE, ceil_div, claim, scratch, shared_scratch
from regard.kernels.cpu.tiles import LISTED_ROWS, TILE_ROWS
from regard.kernels.cpu.vector import LANES, either_bits, splat

MAX_INPUTS = 1 << 16
MAX_BLOCK_ROWS = 32 * TILE_ROWS
BLOCK_BYTES = 384 << 10  # of encoded rows, which should stay in the level-2 cache
OWN_ROWS = 8 * TILE_ROWS  # for each thread, from which their arithmetic hides the reading of all the weights
WIDEST_SHARED = 24  # outputs for each row, beyond which it is cheaper still to split the weights
SPARSE_UNDER = 0.35  # the share of non-zero steps below which listing them beats multiplying all
UNION_UNDER = 0.75  # the same, where several rows share a list

# Places in a thread's scratch, in floats. The encoded rows, and their lists, take up to TILE_ROWS * MAX_INPUTS.
ROW_SCALES = 0
ROW_SHIFTS = ROW_SCALES + MAX_BLOCK_ROWS
LIST_LENGTHS = ROW_SHIFTS + MAX_BLOCK_ROWS
SPARE = LIST_LENGTHS + 2 * MAX_BLOCK_ROWS
ENCODED = SPARE + MAX_INPUTS + LANES
LISTS = ENCODED + TILE_ROWS * (MAX_INPUTS + LANES)
BLOCK_END = LISTS + TILE_ROWS * (MAX_INPUTS + 2 * LANES)


class Projection(NamedTuple):
    rows: Ints
    x: Rows
    matrix: Matrix
    scale: float
    bias: Floats  # by packed column
    activation: int


@inline
def encoded_bytes(matrix: Matrix, steps: int) -> int:
    """Of a row, that meet so many steps of a panel."""
    return steps // RUN_STEPS * RUN_BYTES if has_runs(matrix) else 4 * steps << is_narrow(matrix)


@inline
def encoded_stride(matrix: Matrix) -> int:
    """Bytes from one encoded row to the next: a line more than needed, so that rows fall in different cache sets."""
    return encoded_bytes(matrix, depth_of(matrix)) + CACHE_LINE


@inline
def is_narrow(matrix: Matrix) -> bool:
    """Whether the weights are half as wide as the rows' numbers."""
    return matrix.weight_format != matrix.row_format


@inline
def depth_of(matrix: Matrix) -> int:
    return matrix.padded_inputs * matrix.row_format // 4 >> is_narrow(matrix)


@inline
def encoded_row(matrix: Matrix, block: Floats, row: int) -> Bytes:
    return at(as_bytes(at(block, ENCODED)), row * encoded_stride(matrix))


@inline
def _most_rows(matrix: Matrix) -> int:
    return max(1, min(MAX_BLOCK_ROWS, BLOCK_BYTES // encoded_stride(matrix)) // TILE_ROWS) * TILE_ROWS


@inline
def _splits_rows(projection: Projection, threads: int) -> bool:
    """Whether each thread is to have rows of its own, and read all the weights."""
    rows = projection.rows[0]
    return bool(rows >= OWN_ROWS * threads and projection.matrix.outputs < WIDEST_SHARED * rows)


@inline
def block_height(projection: Projection, threads: int) -> int:
    """How many rows to take at a time, in blocks that divide evenly among the threads."""
    rows = projection.rows[0]
    blocks = max(1, ceil_div(rows, _most_rows(projection.matrix)))
    if _splits_rows(projection, threads):
        blocks = ceil_div(blocks, threads) * threads
    return max(1, ceil_div(rows, blocks))


@inline
def encode_together(projection: Projection, worker: Ints) -> bool:
    """If all threads will multiply the same block, they share out its encoding, into the shared scratch."""
    rows, threads = projection.rows[0], worker[TEAM_SIZE]
    if threads == 1 or rows <= LISTED_ROWS or block_height(projection, threads) < rows:
        return False
    for task in claim(worker, ceil_div(rows, LISTED_ROWS)):
        top = task * LISTED_ROWS
        encode_rows(projection, 0, (top, min(rows, top + LISTED_ROWS)), scratch(worker), shared_scratch(worker))
    return True


@inline
def encode_rows(projection: Projection, first: int, span: tuple[int, int], room: Floats, block: Floats) -> None:
    """Puts a span of the block that starts at row `first` in the matrix's format, and lists its steps after a ReLU."""
    matrix, together = projection.matrix, projection.matrix.listed_rows
    for row in range(span[0], span[1]):
        x, out = row_of(projection.x, first + row), encoded_row(matrix, block, row)
        scale, shift = encode(matrix, x, False, matrix.balance, at(room, SPARE), out)
        block[ROW_SCALES + row], block[ROW_SHIFTS + row] = scale * projection.scale, shift * projection.scale
        if matrix.rectified and ((row + 1) % together == 0 or row + 1 == span[1]):
            group = row // together
            union = _union(matrix, block, (group * together, row + 1), at(room, SPARE))
            as_ints(at(block, LIST_LENGTHS))[group] = _list_steps(matrix, union, step_list(matrix, block, group))


@inline
def step_list(matrix: Matrix, block: Floats, group: int) -> Ints:
    return at(as_words(block), LISTS + group * (depth_of(matrix) + 2 * LANES))


@inline
def list_length(block: Floats, group: int) -> int:
    length: int = as_ints(at(block, LIST_LENGTHS))[group]
    return length


@inline
def listed_steps(matrix: Matrix, block: Floats, count: int) -> int:
    """How many steps the block's lists have in all, or 0 if it is better multiplied whole."""
    listed, groups = 0, ceil_div(count, matrix.listed_rows) if matrix.rectified else 0
    for group in range(groups):
        listed += list_length(block, group)
    return (
        listed if listed < (SPARSE_UNDER if matrix.listed_rows == 1 else UNION_UNDER) * depth_of(matrix) * groups else 0
    )


@inline
def _union(matrix: Matrix, block: Floats, span: tuple[int, int], spare: Floats) -> Bytes:
    """A row that is zero only where all of these are."""
    first = encoded_row(matrix, block, span[0])
    if span[1] == span[0] + 1:
        return first
    for index in range(0, depth_of(matrix), LANES):
        bits = load(as_floats(first), index, LANES)
        for row in range(span[0] + 1, span[1]):
            bits = either_bits(bits, load(as_floats(encoded_row(matrix, block, row)), index, LANES))
        store(spare, index, bits)
    return as_bytes(spare)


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
