"""`dropout(max(floor, scale * left @ right.T + bias)) + share * residual`, for a left side in either orientation.

It serves a layer's output, both of its gradients, and Muon. A task is a block of the left side's lines, which a
thread encodes a stretch at a time, against a group of the right side's panels.
"""

import math
from typing import NamedTuple

from regard.kernels.cpu.access import load, load_before, store, store_before
from regard.kernels.cpu.dropout import NO_DROP, Drop, dropped, seed_of
from regard.kernels.cpu.kernel import Fixed, Floats, Ints, Kernel, inline
from regard.kernels.cpu.machine import address_of, as_floats, as_ints, at, call_address
from regard.kernels.cpu.rows import NO_ROWS, Rows, row_of, rows_from
from regard.kernels.cpu.tasks import TEAM_SIZE, ceil_div, claim, scratch
from regard.kernels.cpu.tiles import PANEL, PANEL_VECTORS, STEP_BYTES, TILE_ROWS, WISHFUL, TileCall
from regard.kernels.cpu.training.operands import SHORT, Packed, encode_left, steps_for, stretch_from, stretch_of
from regard.kernels.cpu.vector import LANES, fma, from_integer_bits, maximum, splat, where_at_least
from regard.kernels.cpu.wishes import WISH_FLOATS, wish_for, wish_for_run

BLOCK_ALONG = 16 * TILE_ROWS
BLOCK_ACROSS = 3 * PANEL  # a whole number of both tiles and panels
CACHED_NUMBERS = 1 << 16  # of an operand that can be counted on to stay in the level-2 cache
LEAST_FLOAT = 2.0**-126

# Places in a thread's scratch, in floats.
ZEROS = 0
SUMS = ZEROS + PANEL
SCALES = SUMS + TILE_ROWS * PANEL
WISHES = SCALES + BLOCK_ACROSS
ENCODED = WISHES + WISH_FLOATS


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
    gate: Rows = (
        NO_ROWS  # in place of a residual: the result is `share` times as much where this is above zero, else zero
    )


@inline
def _blocks(call: ProductCall, threads: int) -> tuple[int, int]:
    """How many blocks there are, and the number of lines that each is a multiple of."""
    if call.across:
        is_even = call.lines >= 4 * BLOCK_ACROSS * threads or call.lines % (BLOCK_ACROSS * threads) == 0
        unit = BLOCK_ACROSS if is_even else PANEL
        return ceil_div(call.lines, unit), unit
    blocks = ceil_div(call.lines, BLOCK_ALONG)
    return ceil_div(blocks, threads) * threads if call.lines >= 4 * TILE_ROWS * threads else blocks, TILE_ROWS


@inline
def _lines_of(call: ProductCall, block: int, blocks: int, unit: int) -> tuple[int, int]:
    """A block's first line, and how many it has. They are as even as can be, or one thread would wait for another."""
    units = ceil_div(call.lines, unit)
    first = units * block // blocks * unit
    return first, max(0, min(call.lines, units * (block + 1) // blocks * unit) - first)


@inline
def _finish(
    call: ProductCall, room: Floats, first: int, top: int, rows: int, column: int, scales: Floats, start: int
) -> None:
    """Adds a tile's sums to those of the earlier stretches, and after the last stretch does the rest."""
    end, last = call.right.lines - column, start + stretch_of(call.right, call.number_format) >= call.right.depth
    factors, bias = splat(call.scale, PANEL), splat(0.0, PANEL)
    if call.number_format == SHORT:
        factors *= load(scales, 0, PANEL)
    if last and address_of(call.bias):
        bias = load_before(at(call.bias, column), 0, end, PANEL)
    out, adds = _corner(call.out, first + top, column), start > 0 or call.accumulates != 0
    other = _corner(call.residual if address_of(call.residual.data) else call.gate, first + top, column)
    is_plain = not (last and (call.floor > -math.inf or call.drop.threshold > 0 or other.stride > 0))
    for row in range(rows):
        y = load(room, SUMS + row * PANEL, PANEL)
        y = fma((from_integer_bits(y) if call.number_format == SHORT else y) * factors, room[SCALES + top + row], bias)
        if adds:
            y += load_before(row_of(out, row), 0, end, PANEL)
        if not is_plain:
            y = dropped(call.drop, seed_of(call.drop, first + top + row, 0), column, maximum(call.floor, y))
            if address_of(call.residual.data):
                y = fma(load_before(row_of(other, row), 0, end, PANEL), call.share, y)
            elif address_of(call.gate.data):
                y = where_at_least(load_before(row_of(other, row), 0, end, PANEL), LEAST_FLOAT, y * call.share)
        store_before(row_of(out, row), 0, end, y)


@inline
def _wish_for_left(
    call: ProductCall, wishes: Ints, count: int, place: tuple[int, int, int], share: tuple[int, int]
) -> int:
    """One of so many shares of a stretch of the left side, whose place is its first line, its lines and its start."""
    (first, lines, start), (part, parts) = place, share
    depth = min(stretch_of(call.right, call.number_format), call.right.depth - start)
    (height, width), rows = (
        (depth, lines) if call.across else (lines, depth),
        stretch_from(call.left, call.across, first, start),
    )
    top = height * part // parts
    return wish_for(wishes, count, rows_from(rows, top), height * (part + 1) // parts - top, width)


@inline
def _multiply(
    call: ProductCall, room: Floats, left: Rows, place: tuple[int, int, int], panel: int, wished: int
) -> None:
    """An encoded stretch by one panel."""
    (first, count, start), right, deepest = place, call.right, stretch_of(call.right, call.number_format)
    number, steps = (
        start // deepest * ceil_div(right.lines, PANEL) + panel,
        steps_for(call.number_format, min(deepest, right.depth - start)),
    )
    weights, form = at(right.panels, number * right.steps * PANEL), ceil_div(right.lines - panel * PANEL, LANES)
    pace = min(steps, ceil_div(wished, ceil_div(count, TILE_ROWS)))
    for top in range(0, count, TILE_ROWS):
        rows, done = min(TILE_ROWS, count - top), min(wished, top // TILE_ROWS * pace)
        tile = TileCall(
            rows,
            WISHFUL if form >= PANEL_VECTORS else form,
            at(left.data, top) if call.across else row_of(left, top),
            4 * left.stride,
            weights,
            steps,
            at(room, ZEROS),
            0,
            at(room, SUMS),
            STEP_BYTES,
            at(as_ints(at(room, WISHES)), done),
            min(pace, wished - done),
        )
        call_address(call.tile, tile)
        _finish(call, room, first, top, rows, panel * PANEL, at(right.scales, number * PANEL), start)


@Kernel
def product(call: ProductCall, worker: Ints) -> None:
    """While one panel is multiplied, what the next will read and write is fetched, and some of the next stretch."""
    room, right, (blocks, unit) = scratch(worker), call.right, _blocks(call, worker[TEAM_SIZE])
    panels, wishes = ceil_div(right.lines, PANEL), as_ints(at(room, WISHES))
    groups, deepest = min(panels, ceil_div(worker[TEAM_SIZE], blocks)), stretch_of(right, call.number_format)
    is_small, size = right.lines * right.depth <= CACHED_NUMBERS, right.steps * PANEL
    other = call.residual if address_of(call.residual.data) else call.gate
    store(room, ZEROS, splat(0.0, PANEL))
    for task in claim(worker, blocks * groups):
        (first, count), group = _lines_of(call, task // groups, blocks, unit), task % groups
        low, high = panels * group // groups, panels * (group + 1) // groups
        sums = at(call.line_sums, first) if address_of(call.line_sums) and not group else as_floats(0)
        for index in range(0, count if address_of(sums) and not call.accumulates else 0, PANEL):
            store_before(sums, index, count, splat(0.0, PANEL))
        for stretch in range(ceil_div(right.depth, deepest)):
            start = stretch * deepest
            source, depth = stretch_from(call.left, call.across, first, start), min(deepest, right.depth - start)
            left = encode_left(
                call.number_format, call.across, source, count, depth, at(room, ENCODED), at(room, SCALES), sums
            )
            following = first, count, start + deepest
            if start + deepest >= right.depth:
                following = first + count, _lines_of(call, task // groups + 1, blocks, unit)[1], 0
            for panel in range(low, high):
                (top, lines, at_depth), upcoming = (
                    ((first, count, start), panel + 1) if panel + 1 < high else (following, low)
                )
                weights = at(right.panels, (at_depth // deepest * panels + upcoming) * size)
                wished = wish_for_run(wishes, 0, weights, 0 if is_small else size)
                if not at_depth or count * (high - low) * PANEL > CACHED_NUMBERS:
                    wished = wish_for(wishes, wished, _corner(call.out, top, upcoming * PANEL), lines, PANEL)
                if address_of(other.data) and at_depth + deepest >= right.depth:
                    wished = wish_for(wishes, wished, _corner(other, top, upcoming * PANEL), lines, PANEL)
                wished = _wish_for_left(call, wishes, wished, following, (panel - low, high - low))
                _multiply(call, room, left, (first, count, start), panel, wished)


@inline
def _corner(rows: Rows, row: int, column: int) -> Rows:
    return Rows(at(row_of(rows, row), column), rows.stride)
