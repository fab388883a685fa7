"""Kernels that treat each token, or each sequence, by itself."""

import math
from typing import NamedTuple

import numpy as np

from regard.kernels.cpu.access import load_before, store_before
from regard.kernels.cpu.formats import FLOAT
from regard.kernels.cpu.kernel import Bytes, Fixed, Floats, Ints, Kernel
from regard.kernels.cpu.machine import address_of, as_bfloats, as_floats, at
from regard.kernels.cpu.rows import SEGMENT_WORDS, TASK_ROWS, Rows, latest_rows, row_of, task_rows
from regard.kernels.cpu.statistics import standardising
from regard.kernels.cpu.tasks import ceil_div, claim
from regard.kernels.cpu.vector import (
    LANES,
    WIDE,
    maximum,
    splat,
)


class NormCall(NamedTuple):
    rows: Ints
    width: int
    x: Rows
    out: Rows
    gain: Floats
    bias: Floats  # may be null
    centred: int
    eps: float
    groups: int = 1  # runs of `width` in each row, and in the gain and the bias


@Kernel
def norm(call: NormCall, worker: Ints) -> None:
    width = call.width
    for task in claim(worker, ceil_div(call.rows[0], TASK_ROWS)):
        for row in latest_rows(worker, task, call.rows[0]):
            for group in range(call.groups):
                first = group * width
                x = at(row_of(call.x, row), first)
                mean, factor = standardising(x, width, call.centred, call.eps)
                gain, out = at(call.gain, first), at(row_of(call.out, row), first)
                for index in range(0, width, WIDE):
                    y = (load_before(x, index, width, WIDE) - mean) * factor * load_before(gain, index, width, WIDE)
                    if address_of(call.bias):
                        y += load_before(at(call.bias, first), index, width, WIDE)
                    store_before(out, index, width, y)


class WavesCall(NamedTuple):
    rows: Ints
    positions: Ints
    frequencies: Floats
    wave_count: int
    interleaved: int
    amplitude: float
    out: Rows
    first: int = 0


@Kernel
def waves(call: WavesCall, worker: Ints) -> None:
    """The sine and cosine of each position times each frequency."""
    step, gap = (2, 1) if call.interleaved else (1, call.wave_count)
    for task in claim(worker, ceil_div(call.rows[0], TASK_ROWS)):
        for row in task_rows(task, call.rows[0]):
            out = row_of(call.out, row)
            for index in range(call.wave_count):
                angle = np.float32(call.positions[row] + call.first) * call.frequencies[index]
                out[index * step] = math.sin(angle) * call.amplitude
                out[index * step + gap] = math.cos(angle) * call.amplitude


class RotateCall(NamedTuple):
    rows: Ints
    heads: int
    head_size: int
    x: Rows
    waves: Rows
    out: Rows
    interleaved: Fixed
    direction: float = 1.0  # or -1, to turn back


@Kernel
def rotate(call: RotateCall, worker: Ints) -> None:
    """Turns pair i of each head's channels by the angle of wave i."""
    half = call.head_size // 2
    for task in claim(worker, ceil_div(call.rows[0], TASK_ROWS)):
        for row in latest_rows(worker, task, call.rows[0]):
            sines = row_of(call.waves, row)
            for head in range(call.heads if call.interleaved else 0):
                x, out = at(row_of(call.x, row), head * 2 * half), at(row_of(call.out, row), head * 2 * half)
                for pair in range(half):
                    even, odd, sine = x[2 * pair], x[2 * pair + 1], sines[pair] * np.float32(call.direction)
                    out[2 * pair] = even * sines[half + pair] - odd * sine
                    out[2 * pair + 1] = odd * sines[half + pair] + even * sine
            for index in range(0, 0 if call.interleaved else half, LANES):
                turn = load_before(sines, index, half, LANES) * call.direction
                cosine = load_before(at(sines, half), index, half, LANES)
                for head in range(call.heads):
                    x = at(row_of(call.x, row), head * call.head_size)
                    out = at(row_of(call.out, row), head * call.head_size)
                    a, b = load_before(x, index, half, LANES), load_before(at(x, half), index, half, LANES)
                    store_before(out, index, half, a * cosine - b * turn)
                    store_before(at(out, half), index, half, b * cosine + a * turn)


class RememberCall(NamedTuple):
    rows: Ints
    slots: Ints
    width: int
    keys: Rows
    values: Rows
    cache: Bytes  # [slots, 2, width]
    number_format: int


@Kernel
def remember(call: RememberCall, worker: Ints) -> None:
    """Writes each token's key and value to its slot in the cache."""
    width = call.width
    for task in claim(worker, ceil_div(call.rows[0], TASK_ROWS)):
        for row in task_rows(task, call.rows[0]):
            for half in range(2):
                x, first = row_of(call.values if half else call.keys, row), (2 * call.slots[row] + half) * width
                for index in range(0, width, WIDE):
                    if call.number_format == FLOAT:
                        store_before(at(as_floats(call.cache), first), index, width, load_before(x, index, width, WIDE))
                    else:
                        store_before(
                            at(as_bfloats(call.cache), first), index, width, load_before(x, index, width, WIDE)
                        )


class TraceCall(NamedTuple):
    segment_count: Ints
    segments: Ints
    last_slots: Ints
    previous: Ints
    key_slots: Ints


@Kernel
def trace(call: TraceCall, worker: Ints) -> None:
    """Lists the slots of each segment's keys by following the links back from its last one."""
    for task in claim(worker, ceil_div(call.segment_count[0], TASK_ROWS)):
        for index in task_rows(task, call.segment_count[0]):
            segment, slot = at(call.segments, index * SEGMENT_WORDS), call.last_slots[index]
            for key in range(segment[2] + segment[3] - 1, segment[2] - 1, -1):
                call.key_slots[key] = slot
                slot = call.previous[slot]


MEAN, LARGEST, FIRST, LAST = range(4)


class PoolCall(NamedTuple):
    segment_count: Ints
    segments: Ints
    width: int
    mode: int
    x: Rows
    out: Rows


@Kernel
def pool(call: PoolCall, worker: Ints) -> None:
    """The mean, or the largest, first or last value, of each channel over each segment's tokens."""
    for index in claim(worker, call.segment_count[0]):
        first, count = call.segments[index * SEGMENT_WORDS], call.segments[index * SEGMENT_WORDS + 1]
        if call.mode >= FIRST:
            first, count = first + (count - 1) * (call.mode == LAST), 1
        largest = call.mode == LARGEST
        for column in range(0, call.width, WIDE):
            pooled = load_before(row_of(call.x, first), column, call.width, WIDE)
            for row in range(first + 1, first + count):
                x = load_before(row_of(call.x, row), column, call.width, WIDE)
                pooled = maximum(pooled, x) if largest else pooled + x
            store_before(row_of(call.out, index), column, call.width, pooled if largest else pooled / count)


class WindowsCall(NamedTuple):
    rows: Ints
    positions: Ints
    width: int
    x: Rows
    out: Rows


@Kernel
def windows(call: WindowsCall, worker: Ints) -> None:
    """Rows 2i - 1, 2i and 2i + 1 side by side, with zeros before the start of a sequence."""
    width = call.width
    for task in claim(worker, ceil_div(call.rows[0], TASK_ROWS)):
        for row in task_rows(task, call.rows[0]):
            for tap in range(3):
                out = at(row_of(call.out, row), tap * width)
                for index in range(0, width, WIDE):
                    value = splat(0.0, WIDE)
                    if tap or (row and call.positions[row]):
                        value = load_before(row_of(call.x, 2 * row - 1 + tap), index, width, WIDE)
                    store_before(out, index, width, value)
