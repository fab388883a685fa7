"""One head's query, key or value as whole numbers of one or two bytes, for attention's integer products.

A rounded head is padded to whole vectors, and followed by two words. A key's are its scale, and for bytes the number
that cancels the queries' offset. A value's scale is a power of two, and its words are the exponent, which joins the
scores, and the inverse. Queries and keys of bytes are both turned by a Hadamard matrix first, which spreads their
outliers and changes no dot product.
"""

from typing import NamedTuple

import numpy as np

from regard.kernels.cpu.access import load, load_before, store
from regard.kernels.cpu.formats import BYTE
from regard.kernels.cpu.functions import ROUNDER
from regard.kernels.cpu.kernel import Fixed, Floats, Ints, Kernel, inline
from regard.kernels.cpu.machine import address_of, as_bytes, as_shorts, as_words, at
from regard.kernels.cpu.rows import TASK_ROWS, Rows, latest_rows, row_of, rows_from
from regard.kernels.cpu.runs import extent
from regard.kernels.cpu.tasks import ceil_div, claim, scratch
from regard.kernels.cpu.training.operands import SHORT, encode_along
from regard.kernels.cpu.vector import (
    LANES,
    WIDE,
    absolute,
    first_half,
    fma,
    hadamard,
    max_lanes,
    maximum,
    second_half,
    splat,
    sum_lanes,
)

TAIL_BYTES = 8
# Weights go up to 2 ** WEIGHT_BITS, so that a block of them times values up to 1,023 sums within 32 bits.
WEIGHT_BITS = 13.9
RUN = LANES  # heads that are rounded together
_MANTISSA_BITS, _BIAS = 23, 127  # of a float32

# Places in the room that rounding takes, in floats.
INVERSES = RUN
PEAKS = INVERSES + RUN
TURNED = PEAKS + RUN * LANES


class RoundCall(NamedTuple):
    rows: Ints
    slots: Ints  # if null, a row's number is its slot
    heads: int
    head_size: Fixed
    number_bytes: Fixed
    query_zero: int  # the byte for a query's zero
    saturates: Fixed  # see `runs.extent`
    keys: Rows
    values: Rows
    cache: Floats  # [slots, 2, heads, a rounded head]


def rounded_bytes(head_size: int, number_bytes: int) -> int:
    return (head_size + -head_size % WIDE) * number_bytes + TAIL_BYTES


@inline
def round_for_scores(
    x: Rows, count: int, size: int, number_bytes: int, zero: int, saturates: bool, room: Floats, out: Rows
) -> None:
    """Up to a run of queries or keys. Their scales are left at the start of the room.

    Each stage goes over all of them, since one alone is a long chain of results that wait for each other.
    """
    if number_bytes != BYTE:
        encode_along(SHORT, x, count, size, out, room)
        return
    turned = Rows(at(room, TURNED), ceil_div(size, WIDE) * WIDE)
    for row in range(count):
        peaks = splat(1e-30, WIDE)
        for index in range(0, size, WIDE):
            y = hadamard(load_before(row_of(x, row), index, size, WIDE))
            peaks = maximum(peaks, extent(y, saturates))
            store(row_of(turned, row), index, y)
        store(room, PEAKS + row * LANES, maximum(first_half(peaks), second_half(peaks)))
    for row in range(count):
        peak = max_lanes(load(room, PEAKS + row * LANES, LANES))
        room[row], room[INVERSES + row] = peak * np.float32(WIDE**-0.5 / 127), np.float32(127) / peak
    for row in range(count):
        for index in range(0, size, WIDE):
            whole = fma(load(row_of(turned, row), index, WIDE), room[INVERSES + row], ROUNDER + zero)
            store(as_bytes(row_of(out, row)), index, whole)


@inline
def _round_keys(call: RoundCall, x: Rows, count: int, room: Floats, out: Rows) -> None:
    size, number_bytes, zero = call.head_size, call.number_bytes, call.query_zero
    round_for_scores(x, count, size, number_bytes, 0, call.saturates != 0, room, out)
    for row in range(count):
        tail, totals = at(row_of(out, row + 1), -TAIL_BYTES // 4), splat(0.0, WIDE)
        for index in range(0, size if number_bytes == BYTE else 0, WIDE):
            totals += load(as_bytes(row_of(out, row)), index, WIDE)
        tail[0], as_words(tail)[1] = room[row], -zero * int(sum_lanes(totals))


@inline
def _round_values(x: Rows, count: int, size: int, number_bytes: int, room: Floats, out: Rows) -> None:
    for row in range(count):
        peaks, tail = splat(2.0**-30, WIDE), at(row_of(out, row + 1), -TAIL_BYTES // 4)
        for index in range(0, size, WIDE):
            peaks = maximum(peaks, absolute(load_before(row_of(x, row), index, size, WIDE)))
        tail[0] = max_lanes(peaks) * np.float32(1.01 / (64 if number_bytes == BYTE else 512))
        exponent = as_words(tail)[0] >> _MANTISSA_BITS
        tail[0], as_words(tail)[1] = exponent - _BIAS, 2 * _BIAS - exponent << _MANTISSA_BITS
        room[row] = tail[1]
    for row in range(count):
        for index in range(0, size, WIDE):
            whole = fma(load_before(row_of(x, row), index, size, WIDE), room[row], ROUNDER)
            if number_bytes == BYTE:
                store(as_bytes(row_of(out, row)), index, whole)
            else:
                store(as_shorts(row_of(out, row)), index, whole)


@Kernel
def remember_rounded(call: RoundCall, worker: Ints) -> None:
    size, width, room = call.head_size, call.number_bytes, scratch(worker)
    words = (ceil_div(size, WIDE) * WIDE * width + TAIL_BYTES) // 4
    for task in claim(worker, ceil_div(call.rows[0], TASK_ROWS)):
        for row in latest_rows(worker, task, call.rows[0]):
            slot = call.slots[row] if address_of(call.slots) else row
            for head in range(0, call.heads, RUN):
                count, out = (
                    min(RUN, call.heads - head),
                    Rows(at(call.cache, (2 * slot * call.heads + head) * words), words),
                )
                keys, values = (
                    Rows(at(row_of(call.keys, row), head * size), size),
                    Rows(at(row_of(call.values, row), head * size), size),
                )
                _round_keys(call, keys, count, room, out)
                _round_values(values, count, size, width, room, rows_from(out, call.heads))
