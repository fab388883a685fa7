"""Attention's call, and how it lays queries, keys and values out in a thread's scratch for the tiles."""

from typing import NamedTuple

import numpy as np

from regard.kernels.cpu.access import (
    load_before,
    pair_integers,
    store,
    store_alternating,
    transpose,
    transpose_pairs,
)
from regard.kernels.cpu.dropout import NO_DROP, Drop
from regard.kernels.cpu.formats import BFLOAT, BYTE, FLOAT
from regard.kernels.cpu.functions import LOG2_E, ROUNDER
from regard.kernels.cpu.heads import RUN, TAIL_BYTES, round_for_scores
from regard.kernels.cpu.kernel import Bytes, Fixed, Floats, Ints, inline
from regard.kernels.cpu.machine import (
    address_of,
    as_bfloats,
    as_floats,
    as_ints,
    as_shorts,
    at,
)
from regard.kernels.cpu.rows import Rows, row_of, rows_from
from regard.kernels.cpu.sight import Sight
from regard.kernels.cpu.tasks import ceil_div
from regard.kernels.cpu.tiles import PANEL, TILE_ROWS
from regard.kernels.cpu.vector import (
    LANES,
    WIDE,
    Vector,
    fma,
    splat,
    sum_lanes,
)

KEY_BLOCK = 128
MAX_HEAD_SIZE = 512
PARTIAL_FLOATS = 1 << 23
MAX_ROWS = 32 * TILE_ROWS  # a row is one query of one head; the heads of a group share their packed keys

# Places in a thread's scratch, in floats.
KEY_OFFSETS = 0
VALUE_OFFSETS = KEY_OFFSETS + 2 * KEY_BLOCK
STAGED_ROWS = VALUE_OFFSETS + 2 * KEY_BLOCK
BLOCK_PEAKS = STAGED_ROWS + 2 * LANES
BLOCK_TOTALS = BLOCK_PEAKS + LANES
FADES = BLOCK_TOTALS + LANES
KEY_TERMS = FADES + 2 * LANES
KEY_SCALES = KEY_TERMS + KEY_BLOCK + LANES
KEY_STARTS = KEY_SCALES + KEY_BLOCK + LANES
VALUE_INVERSES = KEY_STARTS + KEY_BLOCK
SCORES = VALUE_INVERSES + KEY_BLOCK + LANES
WEIGHTS = SCORES + TILE_ROWS * KEY_BLOCK
PEAKS = WEIGHTS + TILE_ROWS * KEY_BLOCK
TOTALS = PEAKS + MAX_ROWS + LANES
QUERY_SCALES = TOTALS + MAX_ROWS + LANES
SEEDS = QUERY_SCALES + MAX_ROWS
BLOCK_MIX = SEEDS + 2 * MAX_ROWS
STAGED = BLOCK_MIX + TILE_ROWS * MAX_HEAD_SIZE
KEYS = STAGED + LANES * MAX_HEAD_SIZE
VALUES = KEYS + KEY_BLOCK * MAX_HEAD_SIZE
QUERIES = VALUES + KEY_BLOCK * MAX_HEAD_SIZE
MIX = QUERIES + MAX_ROWS * MAX_HEAD_SIZE


class AttentionCall(NamedTuple):
    segment_count: Ints
    segments: Ints
    key_slots: Ints  # if null, a key's number is its slot
    queries: Rows
    keys: Bytes  # [slots, kv_heads, head_size], as are the values
    values: Bytes
    key_stride: int  # in bytes, from one slot to the next
    value_stride: int
    out: Rows
    kv_heads: int
    group: Fixed
    head_size: Fixed
    number_format: Fixed  # of keys and values
    rounded: Fixed  # whether they are whole numbers of that many bytes, as `heads` lays them out
    paired: Fixed  # whether weights and values are multiplied in 16 bits: as bfloat16s, or if rounded as integers
    scale: float
    sight: Sight
    bias: Rows  # [heads, 2 * reach + 1] by key position less query position, constant over the last WIDE each side
    reach: int
    score_tile: int
    mix_tile: int
    query_zero: int  # the byte for a query's zero
    zeros: Floats
    partials: Floats  # workspace of PARTIAL_FLOATS
    training: Fixed = 0  # if so, the next two apply
    drop: Drop = NO_DROP
    log_totals: Floats = None  # [queries, heads]: written, as the base-2 logarithm of each softmax's sum


@inline
def padded_size(call: AttentionCall) -> int:
    return ceil_div(call.head_size, WIDE) * WIDE


@inline
def head_bytes(call: AttentionCall) -> int:
    return padded_size(call) * call.number_format + TAIL_BYTES if call.rounded else call.head_size * call.number_format


@inline
def query_words(call: AttentionCall) -> int:
    """Of a query or a key, as the tile reads it."""
    return padded_size(call) * call.number_format // 4 if call.rounded else padded_size(call) >> call.paired


@inline
def read(call: AttentionCall, head: Bytes, index: int) -> Vector:
    if call.number_format == FLOAT:
        return load_before(as_floats(head), index, call.head_size, WIDE)
    return load_before(as_bfloats(head), index, call.head_size, WIDE)


@inline
def write(call: AttentionCall, row: Floats, index: int, x: Vector) -> None:
    if call.rounded:
        store(as_shorts(row), index, x + ROUNDER)
    elif call.paired:
        store(as_bfloats(row), index, x)
    else:
        store(row, index, x)


@inline
def slot_of(call: AttentionCall, number: int) -> int:
    slot: int = call.key_slots[number] if address_of(call.key_slots) else number
    return slot


@inline
def pack_queries(call: AttentionCall, room: Floats, member: int, queries: Rows, count: int) -> None:
    """Those of one head of the group.

    Scores are kept in base 2. A narrow query is scaled after the product, so that the backward pass rounds alike.
    """
    words, factor, spare = query_words(call), np.float32(call.scale * LOG2_E), at(room, VALUES)
    out = Rows(at(room, QUERIES + member * words), call.group * words)
    for first in range(0, count if call.rounded else 0, RUN):
        run, size = min(RUN, count - first), call.head_size
        round_for_scores(
            rows_from(queries, first),
            run,
            size,
            call.number_format,
            call.query_zero,
            False,
            spare,
            rows_from(out, first),
        )
        for query in range(run):
            room[QUERY_SCALES + (first + query) * call.group + member] = spare[query] * factor
    for query in range(0 if call.rounded else count):
        for index in range(0, padded_size(call), WIDE):
            x = load_before(row_of(queries, query), index, call.head_size, WIDE)
            write(call, row_of(out, query), index, x if call.paired else x * factor)
        room[QUERY_SCALES + query * call.group + member] = factor


@inline
def mixes_in_place(call: AttentionCall, rows: int) -> bool:
    """One row would use packed values only once."""
    return rows == 1 and not call.paired and not call.training


@inline
def panel_words(call: AttentionCall) -> int:
    return ceil_div(query_words(call), LANES) * LANES * PANEL


@inline
def pack_keys(call: AttentionCall, room: Floats, keys: Bytes, count: int) -> None:
    """Lays one head's keys out as panels, `[size, keys]`, and notes what each adds to a Euclidean score."""
    offsets, staged, size = as_ints(at(room, KEY_OFFSETS)), as_ints(at(room, STAGED_ROWS)), padded_size(call)
    depth = query_words(call)
    as_stored = call.rounded != 0 or (size == call.head_size and call.paired == (call.number_format == BFLOAT))
    for first in range(0, count, LANES):
        rows, base = at(offsets, first), address_of(keys)
        if not as_stored:
            for key in range(min(LANES, count - first)):
                for index in range(0, size, WIDE):
                    write(call, at(room, STAGED + key * depth), index, read(call, at(keys, rows[key]), index))
            for key in range(LANES):
                staged[key] = 4 * key * depth
            rows, base = staged, address_of(at(room, STAGED))
        if call.rounded:
            transpose_pairs(rows, base + 4 * depth, at(room, KEY_SCALES + first), at(room, KEY_STARTS + first))
        panel = at(room, KEYS + first // PANEL * panel_words(call) + first % PANEL)
        for index in range(0, depth, LANES):  # half a vector past a rounded key is still inside its slot
            transpose(rows, base + 4 * index, at(panel, index * PANEL), PANEL)
    for key in range(count if call.sight.varied and call.sight.euclidean else 0):
        squares = splat(0.0, WIDE)
        for index in range(0, size, WIDE):
            x = read(call, at(keys, offsets[key]), index)
            squares = fma(x, x, squares)
        room[KEY_TERMS + key] = sum_lanes(squares) * (-0.5 * call.scale * LOG2_E)


@inline
def pack_values(call: AttentionCall, room: Floats, values: Bytes, count: int) -> None:
    """Lays one head's values out as panels, `[keys, size]`."""
    offsets = as_ints(at(room, VALUE_OFFSETS))
    for step in range(ceil_div(count, 1 + call.paired)):
        for index in range(0, padded_size(call), WIDE):
            even, odd = (
                at(values, offsets[step << call.paired]),
                at(values, offsets[(step << call.paired) + call.paired]),
            )
            out = at(room, VALUES + (index // PANEL * KEY_BLOCK + step) * PANEL + index % PANEL)
            if call.rounded and call.number_format == BYTE:
                pair_integers(out, at(even, index), at(odd, index))
            elif call.rounded:
                pair_integers(out, at(as_shorts(even), index), at(as_shorts(odd), index))
            elif call.paired:
                store_alternating(as_bfloats(out), 0, read(call, even, index), read(call, odd, index))
            else:
                store(out, 0, read(call, even, index))
    if call.rounded:
        _note_scales(call, room, at(values, head_bytes(call) - TAIL_BYTES), count)


@inline
def _note_scales(call: AttentionCall, room: Floats, tails: Bytes, count: int) -> None:
    """A weight is made to carry its value's scale, through the score. The softmax's sum takes it out again."""
    offsets, end = as_ints(at(room, VALUE_OFFSETS)), ceil_div(count, LANES) * LANES
    for first in range(0, count, LANES):
        transpose_pairs(
            at(offsets, first), address_of(tails), at(room, KEY_TERMS + first), at(room, VALUE_INVERSES + first)
        )
    for place in (KEY_TERMS, KEY_SCALES, VALUE_INVERSES):
        store(room, place + end, splat(0.0, LANES))
