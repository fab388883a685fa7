"""One head's query, key or value as whole numbers of one or two bytes, for attention's integer products.

A rounded head is padded to whole vectors, and followed by two words: its scale, and for a key of bytes the number that
cancels the queries' offset. Queries and keys of bytes are both turned by a Hadamard matrix first, which spreads their
outliers and changes no dot product. A value's scale is a power of two, so that its logarithm can join the scores.
"""

from typing import NamedTuple

import numpy as np

from regard.kernels.cpu.access import load, load_before, store
from regard.kernels.cpu.formats import BYTE
from regard.kernels.cpu.functions import ROUNDER
from regard.kernels.cpu.kernel import Bytes, Fixed, Floats, Ints, Kernel, inline
from regard.kernels.cpu.machine import address_of, as_floats, as_shorts, as_words, at
from regard.kernels.cpu.rows import TASK_ROWS, Rows, row_of, task_rows
from regard.kernels.cpu.tasks import ceil_div, claim, scratch
from regard.kernels.cpu.training.operands import SHORT, encode_along
from regard.kernels.cpu.vector import WIDE, absolute, fma, hadamard, max_lanes, maximum, splat, sum_lanes

TAIL_BYTES = 8
# Weights go up to 2 ** WEIGHT_BITS, so that a block of them times values up to 1,023 sums within 32 bits.
WEIGHT_BITS = 13.9
_EXPONENT = 0x7F800000


def rounded_bytes(head_size: int, number_bytes: int) -> int:
    return (head_size + -head_size % WIDE) * number_bytes + TAIL_BYTES


@inline
def round_for_scores(x: Floats, size: int, number_bytes: int, zero: int, spare: Floats, out: Bytes) -> float:
    """A query or a key. Returns its scale."""
    if number_bytes != BYTE:
        return encode_along(SHORT, x, size, as_floats(out))
    peaks = splat(1e-30, WIDE)
    for index in range(0, size, WIDE):
        turned = hadamard(load_before(x, index, size, WIDE))
        peaks = maximum(peaks, absolute(turned))
        store(spare, index, turned)
    peak = max_lanes(peaks)
    for index in range(0, size, WIDE):
        store(out, index, fma(load(spare, index, WIDE), np.float32(127) / peak, ROUNDER + zero))
    scale: float = peak * np.float32(WIDE**-0.5 / 127)
    return scale


@inline
def _round_value(x: Floats, size: int, number_bytes: int, out: Bytes, tail: Floats) -> None:
    peaks = splat(2.0**-30, WIDE)
    for index in range(0, size, WIDE):
        peaks = maximum(peaks, absolute(load_before(x, index, size, WIDE)))
    tail[0] = max_lanes(peaks) * np.float32(1.01 / (64 if number_bytes == BYTE else 512))
    as_words(tail)[0] &= _EXPONENT
    inverse = np.float32(1) / tail[0]
    for index in range(0, size, WIDE):
        whole = fma(load_before(x, index, size, WIDE), inverse, ROUNDER)
        if number_bytes == BYTE:
            store(out, index, whole)
        else:
            store(as_shorts(out), index, whole)


class RoundCall(NamedTuple):
    rows: Ints
    slots: Ints  # if null, a row's number is its slot
    heads: int
    head_size: Fixed
    number_bytes: Fixed
    query_zero: int  # the byte for a query's zero
    keys: Rows
    values: Rows
    cache: Bytes  # [slots, 2, heads, rounded bytes]


@Kernel
def remember_rounded(call: RoundCall, worker: Ints) -> None:
    size, width = call.head_size, call.number_bytes
    body = ceil_div(size, WIDE) * WIDE * width
    for task in claim(worker, ceil_div(call.rows[0], TASK_ROWS)):
        for row in task_rows(task, call.rows[0]):
            slot = call.slots[row] if address_of(call.slots) else row
            for head in range(call.heads):
                out = at(call.cache, (2 * slot * call.heads + head) * (body + TAIL_BYTES))
                tail, totals = as_floats(at(out, body)), splat(0.0, WIDE)
                tail[0] = round_for_scores(
                    at(row_of(call.keys, row), head * size), size, width, 0, scratch(worker), out
                )
                for index in range(0, size if width == BYTE else 0, WIDE):
                    totals += load(out, index, WIDE)
                as_words(tail)[1] = -call.query_zero * int(sum_lanes(totals))
            for head in range(call.heads):
                out = at(call.cache, ((2 * slot + 1) * call.heads + head) * (body + TAIL_BYTES))
                _round_value(at(row_of(call.values, row), head * size), size, width, out, as_floats(at(out, body)))
