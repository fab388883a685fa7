"""`activation(scale * x @ W.T + bias) + residual` in one pass over packed weights.

A task multiplies one block of rows by one panel. A thread encodes a block once, and keeps it while it can.
With few rows there is just one block, which all threads encode together.
"""

from typing import NamedTuple

from regard.kernels.cpu.access import load, load_before, store, store_before
from regard.kernels.cpu.blocks import (
    BLOCK_END,
    MAX_BLOCK_ROWS,
    ROW_SCALES,
    ROW_SHIFTS,
    Projection,
    block_height,
    depth_of,
    encode_rows,
    encode_together,
    encoded_bytes,
    encoded_row,
    encoded_stride,
    is_narrow,
    list_length,
    listed_steps,
    step_list,
)
from regard.kernels.cpu.formats import BYTE, NIBBLE, Matrix
from regard.kernels.cpu.functions import GELU, activate, rough_gelu
from regard.kernels.cpu.kernel import Floats, Ints, Kernel, inline
from regard.kernels.cpu.machine import (
    CACHE_LINE,
    address_of,
    as_bytes,
    as_floats,
    at,
    call_address,
    prefetch,
)
from regard.kernels.cpu.nibbles import nibble_bytes
from regard.kernels.cpu.rows import Rows, prefetch_rows, row_of, rows_from
from regard.kernels.cpu.tasks import AHEAD, AHEAD_END, TEAM_SIZE, ceil_div, claim, own_share, scratch, shared_scratch
from regard.kernels.cpu.tiles import (
    LISTED,
    PAGE_STEPS,
    PANEL,
    PANEL_VECTORS,
    STEP_BYTES,
    STREAMING,
    TILE_ROWS,
    TileCall,
)
from regard.kernels.cpu.vector import LANES, first_half, fma, from_integer_bits, high_bfloats, low_bfloats, second_half

HALF_PANEL = PANEL // 2
STRETCH = 512  # steps of a panel that stay in the level-2 cache while all of a block's rows pass by
STREAMED_STRETCH = 16 * PAGE_STEPS  # the same for few rows, which wait for memory: more pages at once come no faster
WIDENED_STRETCH = 64  # the same for weights that are widened first, which stay in the level-1 cache
STREAM_LEAD = 4096  # bytes by which one stream of prefetches runs ahead, when each weight is used only once
MANY_TILES = 4  # in a block, from which arithmetic outlasts reading, and narrow weights are widened once for all

# Places in a thread's scratch, in floats, after the encoded block.
SUMS = BLOCK_END
WIDENED = SUMS + MAX_BLOCK_ROWS * PANEL
SCRATCH_END = WIDENED + 2 * WIDENED_STRETCH * PANEL


class LinearCall(NamedTuple):
    projection: Projection
    out: Rows
    residual: Rows  # may be null


@inline
def _streams_once(matrix: Matrix, count: int) -> bool:
    return count <= TILE_ROWS and not matrix.hops


@inline
def multiply_panel(
    projection: Projection,
    panel: int,
    count: int,
    block: Floats,
    room: Floats,
    out: Rows,
    residual: Rows,
    following: int,
) -> None:
    """Multiplies the encoded block by one panel, and finishes each tile while its sums are in the nearest cache.

    `following` is the address of the weights that come next, or 0 for those of the next panel.
    """
    matrix = projection.matrix
    depth, tiles, stride = depth_of(matrix), ceil_div(count, TILE_ROWS), encoded_stride(matrix)
    widens = is_narrow(matrix) and tiles >= MANY_TILES
    stretches = ceil_div(depth, STREAMED_STRETCH if tiles < MANY_TILES else WIDENED_STRETCH if widens else STRETCH)
    done, stretch = 0, min(depth, ceil_div(depth, stretches * PAGE_STEPS) * PAGE_STEPS)
    _prefetch_columns(projection, panel)
    while done < depth:
        steps = min(stretch, depth - done)
        tile, weights, turns = matrix.tile, at(matrix.panels, (panel * depth + done) * STEP_BYTES), steps << widens
        # Together, a stretch's tiles prefetch the whole of the next stretch.
        ahead = at(weights, steps * STEP_BYTES)
        pace = ceil_div(steps * STEP_BYTES, tiles * turns)
        form, last = STREAMING if pace > CACHE_LINE else PANEL_VECTORS, done + steps == depth
        stream_steps = turns
        if matrix.hops and form == STREAMING:
            stream_steps = PAGE_STEPS // 2 if steps % PAGE_STEPS else PAGE_STEPS
        if _streams_once(matrix, count):
            ahead = at(weights, STREAM_LEAD)
        elif following and last:
            ahead = as_bytes(following)
        if widens:
            _widen(as_floats(weights), matrix.weight_format, steps, at(room, WIDENED))
            tile, weights = matrix.wide_tile, as_bytes(at(room, WIDENED))
        for top in range(0, count, TILE_ROWS):
            rows, sums = min(TILE_ROWS, count - top), at(room, SUMS + (top * PANEL if stretch < depth else 0))
            left = at(encoded_row(matrix, block, top), encoded_bytes(matrix, done))
            start, start_stride = (sums, STEP_BYTES) if done else (at(matrix.starts, panel * PANEL), 0)
            if last:
                prefetch_rows(rows_from(residual, top), rows, panel * PANEL)
            call = TileCall(
                rows, form, left, stride, weights, turns, start, start_stride, sums, STEP_BYTES, ahead, pace
            )
            call_address(tile, call)
            ahead = at(ahead, pace * stream_steps)
            if last:
                _finish(projection, panel, sums, at(block, top), rows, rows_from(out, top), rows_from(residual, top))
        done += steps


@inline
def _multiply_listed(
    projection: Projection, panel: int, count: int, block: Floats, room: Floats, out: Rows, residual: Rows, listed: int
) -> None:
    """Like `multiply_panel`, for a block that is mostly zeros: a few rows at a time take their listed steps."""
    matrix, sums, together = projection.matrix, at(room, SUMS), projection.matrix.listed_rows
    size, start, stride = depth_of(matrix) * STEP_BYTES, at(matrix.starts, panel * PANEL), encoded_stride(matrix)
    weights, ahead = at(matrix.panels, panel * size), at(matrix.panels, (panel + 1) * size)
    pace = min(CACHE_LINE, ceil_div(size, listed)) if count > TILE_ROWS else 0  # a few rows need few weights
    _prefetch_columns(projection, panel)
    for group in range(ceil_div(count, together)):
        top, rows = group * together, min(together, count - group * together)
        prefetch_rows(rows_from(residual, top), rows, panel * PANEL)
        left, steps, depth = encoded_row(matrix, block, top), step_list(matrix, block, group), list_length(block, group)
        call = TileCall(
            rows, LISTED, left, stride, weights, depth, start, address_of(steps), sums, STEP_BYTES, ahead, pace
        )
        call_address(matrix.tile, call)
        ahead = at(ahead, depth * pace)
        _finish(projection, panel, sums, at(block, top), rows, rows_from(out, top), rows_from(residual, top))


@inline
def multiply_column(projection: Projection, column: int, room: Floats) -> float:
    """One output of the encoded row of a float matrix, from the sixteen columns that share its cache lines."""
    matrix, sums, lane = projection.matrix, at(room, SUMS), column % LANES
    strip = at(matrix.panels, column // PANEL * depth_of(matrix) * STEP_BYTES + 4 * (column % PANEL - lane))
    left, depth = encoded_row(matrix, room, 0), depth_of(matrix)
    call_address(matrix.tile, TileCall(1, 1, left, 0, strip, depth, matrix.starts, 0, sums, 0, strip, 0))
    return float(sums[lane] * room[ROW_SCALES] + (projection.bias[column] + room[ROW_SHIFTS]))


@inline
def _widen(pairs: Floats, weight_format: int, steps: int, out: Floats) -> None:
    for step in range(steps):
        words = load(pairs, step * PANEL, PANEL)
        if weight_format == NIBBLE:
            first, second = nibble_bytes(words, 0), nibble_bytes(words, 1)
        else:
            first, second = low_bfloats(words), high_bfloats(words)
        store(out, 2 * step * PANEL, first)
        store(out, (2 * step + 1) * PANEL, second)


@inline
def _prefetch_columns(projection: Projection, panel: int) -> None:
    for lane in range(panel * PANEL, (panel + 1) * PANEL, LANES):
        prefetch(at(projection.matrix.scales, lane))
        prefetch(at(projection.bias, lane))
        prefetch(at(projection.matrix.starts, lane + PANEL))


@inline
def _finish(
    projection: Projection, panel: int, sums: Floats, block: Floats, rows: int, out: Rows, residual: Rows
) -> None:
    matrix = projection.matrix
    scales, bias = load(matrix.scales, panel * PANEL, PANEL), load(projection.bias, panel * PANEL, PANEL)
    for row in range(rows):
        y = load(sums, row * PANEL, PANEL)
        if matrix.whole:
            y = from_integer_bits(y)
        y = fma(y * scales, block[ROW_SCALES + row], bias + block[ROW_SHIFTS + row])
        if matrix.gated:
            gated, column = activate(first_half(y), projection.activation) * second_half(y), panel * PANEL // 2
            if address_of(residual.data):
                gated += load_before(row_of(residual, row), column, matrix.outputs, HALF_PANEL)
            store_before(row_of(out, row), column, matrix.outputs, gated)
        else:
            is_rough = matrix.row_format == BYTE and projection.activation == GELU
            y = rough_gelu(y) if is_rough else activate(y, projection.activation)
            if address_of(residual.data):
                y += load_before(row_of(residual, row), panel * PANEL, matrix.outputs, PANEL)
            store_before(row_of(out, row), panel * PANEL, matrix.outputs, y)


@Kernel
def linear(call: LinearCall, worker: Ints) -> None:
    projection, room = call.projection, scratch(worker)
    rows, panels = projection.rows[0], projection.matrix.panel_count
    height, is_shared = block_height(projection, worker[TEAM_SIZE]), encode_together(projection, worker)
    tasks, block, encoded, listed = (
        ceil_div(rows, height) * panels,
        shared_scratch(worker) if is_shared else room,
        -1,
        0,
    )
    for task in claim(worker, tasks):
        first = task // panels * height
        count = min(height, rows - first)
        if first != encoded:
            encode_rows(projection, first, (0, 0 if is_shared else count), room, block)
            encoded, listed = first, listed_steps(projection.matrix, block, count)
        out, residual = rows_from(call.out, first), rows_from(call.residual, first)
        if listed:
            _multiply_listed(projection, task % panels, count, block, room, out, residual, listed)
        else:
            is_last = task + 1 == own_share(worker, tasks)[1] and worker[AHEAD] < worker[AHEAD_END]
            multiply_panel(
                projection, task % panels, count, block, room, out, residual, worker[AHEAD] if is_last else 0
            )
            if is_last and not _streams_once(projection.matrix, count):  # waiting goes on to fetch what comes after
                worker[AHEAD] += min(depth_of(projection.matrix), STREAMED_STRETCH // 2) * STEP_BYTES
