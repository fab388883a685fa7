"""`dropout(max(floor, scale * left @ right.T + bias)) + share * residual`, for a left side in either orientation.

It serves a layer's output, both of its gradients, and Muon. A task is a block of the left side's lines, which a
thread encodes a stretch at a time, against a group of the right side's panels.
"""

import math
from typing import NamedTuple

from regard.kernels.cpu.access import load, load_before, store, store_before
from regard.kernels.cpu.dropout import NO_DROP, Drop, dropped, seed_of
from regard.kernels.cpu.kernel import Fixed, Floats, Ints, Kernel, inline
from regard.kernels.cpu.machine import CACHE_LINE, address_of, as_bytes, as_floats, at, call_address
from regard.kernels.cpu.rows import Rows, prefetch_rows, row_of, rows_from
from regard.kernels.cpu.tasks import TEAM_SIZE, ceil_div, claim, scratch
from regard.kernels.cpu.tiles import PANEL, STEP_BYTES, TILE_ROWS, TileCall
from regard.kernels.cpu.training.operands import SHORT, Packed, encode_left, steps_for, stretch_from, stretch_of
from regard.kernels.cpu.vector import LANES, fma, from_integer_bits, maximum, splat

BLOCK_ALONG = 16 * TILE_ROWS
BLOCK_ACROSS = 3 * PANEL  # a whole number of both tiles and panels
NO_ROWS = Rows(None, 0)

# Places in a thread's scratch, in floats.
ZEROS = 0
SUMS = ZEROS + PANEL
SCALES = SUMS + TILE_ROWS * PANEL
ENCODED = SCALES + BLOCK_ACROSS


class ProductCall(NamedTuple):
    left: Rows
    lines: int
    right: Packed
    out: Rows
    tile: int
    across: Fixed
    number_format: Fixed
    scale: float = 1.0
    accumulates: int = 0  # onto what `out` holds
    bias: Floats = None
    floor: float = -math.inf
    drop: Drop = NO_DROP
    residual: Rows = NO_ROWS
    share: float = 1.0
    line_sums: Floats = None  # if `across`: the sum of each of the left side's lines, as a bias's gradient


@inline
def _height(call: ProductCall, threads: int) -> int:
    if call.across:
        return BLOCK_ACROSS if call.lines >= 4 * BLOCK_ACROSS * threads else PANEL
    blocks = ceil_div(call.lines, BLOCK_ALONG)
    if call.lines >= 4 * TILE_ROWS * threads:
        blocks = ceil_div(blocks, threads) * threads
    return ceil_div(call.lines, blocks * TILE_ROWS) * TILE_ROWS


@inline
def _finish(
    call: ProductCall, room: Floats, first: int, top: int, rows: int, column: int, scales: Floats, start: int
) -> None:
    """Adds a tile's sums to those of the earlier stretches, and after the last stretch does the rest."""
    end, last = call.right.lines, start + stretch_of(call.right, call.number_format) >= call.right.depth
    for row in range(first + top, first + top + rows):
        out, y = row_of(call.out, row), load(room, SUMS + (row - first - top) * PANEL, PANEL)
        if call.number_format == SHORT:
            y = from_integer_bits(y) * load(scales, 0, PANEL)
        y *= room[SCALES + row - first] * call.scale
        if start or call.accumulates:
            y += load_before(out, column, end, PANEL)
        if last:
            if address_of(call.bias):
                y += load_before(call.bias, column, end, PANEL)
            if call.floor > -math.inf:
                y = maximum(call.floor, y)
            if call.drop.threshold:
                y = dropped(call.drop, seed_of(call.drop, row, 0), column, y)
            if address_of(call.residual.data):
                y = fma(load_before(row_of(call.residual, row), column, end, PANEL), call.share, y)
        store_before(out, column, end, y)


@Kernel
def product(call: ProductCall, worker: Ints) -> None:
    room, right, height = scratch(worker), call.right, _height(call, worker[TEAM_SIZE])
    blocks, panels = ceil_div(call.lines, height), ceil_div(right.lines, PANEL)
    groups, deepest = min(panels, ceil_div(worker[TEAM_SIZE], blocks)), stretch_of(right, call.number_format)
    store(room, ZEROS, splat(0.0, PANEL))
    for task in claim(worker, blocks * groups):
        first, group = task // groups * height, task % groups
        count = min(height, call.lines - first)
        pace = min(CACHE_LINE, ceil_div(STEP_BYTES, ceil_div(count, TILE_ROWS)))
        sums = at(call.line_sums, first) if address_of(call.line_sums) and not group else as_floats(0)
        for index in range(0, count if address_of(sums) and not call.accumulates else 0, PANEL):
            store_before(sums, index, count, splat(0.0, PANEL))
        for stretch in range(ceil_div(right.depth, deepest)):
            start = stretch * deepest
            depth = min(deepest, right.depth - start)
            steps = steps_for(call.number_format, depth)
            source, words = stretch_from(call.left, call.across, first, start), at(room, ENCODED)
            left = encode_left(call.number_format, call.across, source, count, depth, words, at(room, SCALES), sums)
            for panel in range(panels * group // groups, panels * (group + 1) // groups):
                number, column = stretch * panels + panel, panel * PANEL
                weights, form = at(right.panels, number * right.steps * PANEL), ceil_div(right.lines - column, LANES)
                ahead = as_bytes(at(weights, right.steps * PANEL))  # together, a panel's tiles prefetch the next
                for top in range(0, count, TILE_ROWS):
                    rows = min(TILE_ROWS, count - top)
                    prefetch_rows(rows_from(call.out, first + top), rows, column)
                    prefetch_rows(rows_from(call.residual, first + top), rows, column)
                    tile = TileCall(
                        rows,
                        min(form, PANEL // LANES),
                        at(left.data, top) if call.across else row_of(left, top),
                        4 * left.stride,
                        weights,
                        steps,
                        at(room, ZEROS),
                        0,
                        at(room, SUMS),
                        STEP_BYTES,
                        at(ahead, top // TILE_ROWS * steps * pace),
                        pace,
                    )
                    call_address(call.tile, tile)
                    _finish(call, room, first, top, rows, column, at(right.scales, number * PANEL), start)
