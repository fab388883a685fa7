"""The two sides of a training product, rounded to its number format.

An operand has lines, and a depth along which they are summed. Memory holds it either `along` the depth, a line
after a line, or `across` it. The depth is cut into stretches, and the same stretch of both sides is multiplied at once.

For int16, each line of a stretch is scaled to a length of 32,767. By the Cauchy-Schwarz inequality no sum can then
overflow 32 bits, and a typical number keeps ten or eleven bits where bfloat16 keeps eight.
"""

import math
from typing import NamedTuple

from regard.kernels.cpu.access import load, load_before, store, store_before, transpose
from regard.kernels.cpu.formats import SHORT_LENGTH
from regard.kernels.cpu.functions import ROUNDER
from regard.kernels.cpu.kernel import Fixed, Floats, Ints, Kernel, inline
from regard.kernels.cpu.machine import address_of, as_floats, as_ints, at
from regard.kernels.cpu.rows import Rows, prefetch_rows, row_of, rows_from
from regard.kernels.cpu.tasks import ceil_div, claim, scratch
from regard.kernels.cpu.tiles import PANEL, Product
from regard.kernels.cpu.vector import (
    LANES,
    WIDE,
    Vector,
    first_half,
    fma,
    pair_bfloats,
    pair_shorts,
    second_half,
    splat,
    square_root,
    sum_lanes,
)

PRODUCTS = Product.FLOAT, Product.BFLOAT, Product.SHORT
FLOAT, BFLOAT, SHORT = range(len(PRODUCTS))

MAX_STEPS = 512  # words in a stretch of one line
LEAST_SQUARES = 1e-30  # so that a line of zeros has a scale
ROWS_AHEAD = 8


class Packed(NamedTuple):
    """A right side, as the tiles read it."""

    panels: Floats  # [stretches, panels, steps, 64]
    scales: Floats  # [stretches, panels, 64]
    lines: int
    depth: int
    steps: int  # of a stretch


def _groups(number_format: int, depth: int) -> tuple[int, int]:
    """How many runs of sixteen steps a depth has, and how many stretches."""
    groups = math.ceil(max(depth, 1) / (LANES if number_format == FLOAT else WIDE))
    return groups, math.ceil(groups * LANES / MAX_STEPS)


def stretch_steps(number_format: int, depth: int) -> int:
    """They depend on nothing else, so that threads change no sum."""
    groups, stretches = _groups(number_format, depth)
    return math.ceil(groups / stretches) * LANES


def packed_size(lines: int, depth: int, number_format: int) -> tuple[int, int]:
    """The words and the scales that have room for a right side of this depth, or of any less."""
    (groups, stretches), columns = _groups(number_format, depth), lines + -lines % PANEL
    return columns * (groups + stretches - 1) * LANES, columns * stretches


@inline
def stretch_of(packed: Packed, number_format: int) -> int:
    """The depth of each stretch."""
    return packed.steps if number_format == FLOAT else 2 * packed.steps


@inline
def steps_for(number_format: int, depth: int) -> int:
    """A word pairs numbers that are sixteen apart, which takes no shuffle. Any pairing gives the same sum."""
    return ceil_div(depth, LANES if number_format == FLOAT else WIDE) * LANES


@inline
def _word(number_format: int, low: Vector, high: Vector, inverse: Vector) -> Vector:
    if number_format == SHORT:
        return pair_shorts(fma(low, inverse, ROUNDER), fma(high, inverse, ROUNDER))
    return pair_bfloats(low, high) if number_format == BFLOAT else low


@inline
def encode_along(number_format: int, lines: Rows, count: int, depth: int, out: Rows, scales: Floats) -> None:
    """Writes a stretch of up to sixteen lines as words, and sixteen scales."""
    for line in range(count if number_format == SHORT else 0):
        squares = splat(LEAST_SQUARES, WIDE)
        for index in range(0, depth, WIDE):
            x = load_before(row_of(lines, line), index, depth, WIDE)
            squares = fma(x, x, squares)
        scales[line] = sum_lanes(squares)
    sizes = splat(1.0, LANES)
    if number_format == SHORT:
        sizes = square_root(load_before(scales, 0, count, LANES) + LEAST_SQUARES) * (1 / SHORT_LENGTH)
        store(scales, 0, 1.0 / sizes)
    for line in range(count):
        source, words, inverse = row_of(lines, line), row_of(out, line), scales[line]
        for index in range(0, depth, LANES if number_format == FLOAT else WIDE):
            if number_format == FLOAT:
                store(words, index, load_before(source, index, depth, LANES))
            else:
                x = load_before(source, index, depth, WIDE)
                store(words, index >> 1, _word(number_format, first_half(x), second_half(x), inverse))
    store(scales, 0, sizes)


@inline
def encode_across(
    number_format: int, rows: Rows, depth: int, lines: int, out: Rows, scales: Floats, sums: Floats, is_cold: int
) -> None:
    """Writes a stretch of up to 64 lines as words, and their scales. Adds each line up into `sums`, if not null."""
    store(scales, 0, splat(1.0, PANEL))
    if number_format == SHORT:
        squares = splat(LEAST_SQUARES, PANEL)
        for row in range(depth):
            prefetch_rows(rows_from(rows, row + ROWS_AHEAD), is_cold, 0)
            x = load_before(row_of(rows, row), 0, lines, PANEL)
            squares = fma(x, x, squares)
        store(scales, 0, square_root(squares) * (1 / SHORT_LENGTH))
    inverse, totals = 1.0 / load(scales, 0, PANEL), splat(0.0, PANEL)
    for step in range(steps_for(number_format, depth)):
        row = step if number_format == FLOAT else 2 * step - step % LANES
        if number_format != SHORT and is_cold:
            prefetch_rows(rows_from(rows, row + WIDE), 1, 0)
            prefetch_rows(rows_from(rows, row + WIDE + LANES), 1, 0)
        low = load_before(row_of(rows, row), 0, lines if row < depth else 0, PANEL)
        high = splat(0.0, PANEL)
        if number_format != FLOAT and row + LANES < depth:
            high = load_before(row_of(rows, row + LANES), 0, lines, PANEL)
        store(row_of(out, step), 0, _word(number_format, low, high, inverse))
        if address_of(sums):
            totals += low + high
    if address_of(sums):
        store_before(sums, 0, lines, load_before(sums, 0, lines, PANEL) + totals)


@inline
def encode_left(
    number_format: int, across: int, left: Rows, lines: int, depth: int, words: Floats, scales: Floats, sums: Floats
) -> Rows:
    """A stretch of a left side. Its stride is a cache line more than needed, so that rows fall in different sets."""
    if across:
        out = Rows(words, ceil_div(lines, PANEL) * PANEL + LANES)
        for top in range(0, lines, PANEL):
            rows, strip = Rows(at(left.data, top), left.stride), Rows(at(words, top), out.stride)
            totals = at(sums, top) if address_of(sums) else sums
            encode_across(number_format, rows, depth, lines - top, strip, at(scales, top), totals, 0)
        return out
    out = Rows(words, steps_for(number_format, depth) + LANES)
    for top in range(0, lines, LANES):
        count = min(LANES, lines - top)
        encode_along(number_format, rows_from(left, top), count, depth, rows_from(out, top), at(scales, top))
    return out


@inline
def pack_panel(
    number_format: int, across: int, source: Rows, lines: int, depth: int, panel: Floats, scales: Floats, room: Floats
) -> None:
    """A stretch of up to 64 lines of a right side."""
    if across:
        encode_across(number_format, source, depth, lines, Rows(panel, PANEL), scales, as_floats(0), 1)
        return
    offsets, staged = as_ints(room), Rows(at(room, 2 * LANES), steps_for(number_format, depth) + LANES)
    store(scales, 0, splat(1.0, PANEL))
    for top in range(0, lines, LANES):
        count = min(LANES, lines - top)
        encode_along(number_format, rows_from(source, top), count, depth, staged, at(scales, top))
        for line in range(LANES):  # the last is repeated to fill a square, and its sums are never stored
            offsets[line] = address_of(row_of(staged, min(line, count - 1)))
        for step in range(0, steps_for(number_format, depth), LANES):
            transpose(offsets, 4 * step, at(panel, step * PANEL + top), PANEL)


@inline
def stretch_from(rows: Rows, across: int, line: int, start: int) -> Rows:
    return Rows(at(row_of(rows, start), line) if across else at(row_of(rows, line), start), rows.stride)


class PackCall(NamedTuple):
    source: Rows
    packed: Packed
    across: Fixed
    number_format: Fixed


@Kernel
def pack_operand(call: PackCall, worker: Ints) -> None:
    packed, panels = call.packed, ceil_div(call.packed.lines, PANEL)
    stretch = stretch_of(packed, call.number_format)
    for task in claim(worker, ceil_div(packed.depth, stretch) * panels):
        start, first = task // panels * stretch, task % panels * PANEL
        depth, lines = min(stretch, packed.depth - start), min(PANEL, packed.lines - first)
        panel, scales = at(packed.panels, task * packed.steps * PANEL), at(packed.scales, task * PANEL)
        source = stretch_from(call.source, call.across, first, start)
        pack_panel(call.number_format, call.across, source, lines, depth, panel, scales, scratch(worker))
