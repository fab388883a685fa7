"""Attention's arithmetic: some rows of queries against one block of keys, in a thread's scratch."""

import math
from typing import NamedTuple

import numpy as np

from regard.kernels.cpu.access import load, load_before, pair_integers, store, store_alternating, transpose
from regard.kernels.cpu.dropout import NO_DROP, Drop, dropped
from regard.kernels.cpu.formats import BFLOAT, BYTE, FLOAT
from regard.kernels.cpu.functions import LOG2_E, ROUNDER, exp2, rough_exp2
from regard.kernels.cpu.heads import RUN, TAIL_BYTES, WEIGHT_BITS, round_for_scores
from regard.kernels.cpu.kernel import Bytes, Fixed, Floats, Ints, inline
from regard.kernels.cpu.machine import (
    address_of,
    as_bfloats,
    as_floats,
    as_ints,
    as_shorts,
    at,
    call_address,
)
from regard.kernels.cpu.rows import Rows, row_of, rows_from
from regard.kernels.cpu.sight import Sight, band, masked, within
from regard.kernels.cpu.tasks import ceil_div
from regard.kernels.cpu.tiles import PANEL, TILE_ROWS, TileCall
from regard.kernels.cpu.vector import (
    LANES,
    WIDE,
    Vector,
    fma,
    from_integer_bits,
    keep_first,
    max_lanes,
    maximum,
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
def _read(call: AttentionCall, head: Bytes, index: int) -> Vector:
    if call.number_format == FLOAT:
        return load_before(as_floats(head), index, call.head_size, WIDE)
    return load_before(as_bfloats(head), index, call.head_size, WIDE)


@inline
def _write(call: AttentionCall, row: Floats, index: int, x: Vector) -> None:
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
            rows_from(queries, first), run, size, call.number_format, call.query_zero, spare, rows_from(out, first)
        )
        for query in range(run):
            room[QUERY_SCALES + (first + query) * call.group + member] = spare[query] * factor
    for query in range(0 if call.rounded else count):
        for index in range(0, padded_size(call), WIDE):
            x = load_before(row_of(queries, query), index, call.head_size, WIDE)
            _write(call, row_of(out, query), index, x if call.paired else x * factor)
        room[QUERY_SCALES + query * call.group + member] = factor


@inline
def mixes_in_place(call: AttentionCall, rows: int) -> bool:
    """One row would use packed values only once."""
    return rows == 1 and not call.paired and not call.training


@inline
def _panel_words(call: AttentionCall) -> int:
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
                    _write(call, at(room, STAGED + key * depth), index, _read(call, at(keys, rows[key]), index))
            for key in range(LANES):
                staged[key] = 4 * key * depth
            rows, base = staged, address_of(at(room, STAGED))
        for key in range(LANES if call.rounded else 0):
            tail = as_floats(at(keys, rows[key] + 4 * depth))
            room[KEY_SCALES + first + key], room[KEY_STARTS + first + key] = tail[0], tail[1]
        panel = at(room, KEYS + first // PANEL * _panel_words(call) + first % PANEL)
        for index in range(0, depth, LANES):  # half a vector past a rounded key is still inside its slot
            transpose(rows, base + 4 * index, at(panel, index * PANEL), PANEL)
    for key in range(count if call.sight.varied and call.sight.euclidean else 0):
        squares = splat(0.0, WIDE)
        for index in range(0, size, WIDE):
            x = _read(call, at(keys, offsets[key]), index)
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
                store_alternating(as_bfloats(out), 0, _read(call, even, index), _read(call, odd, index))
            else:
                store(out, 0, _read(call, even, index))
    if call.rounded:
        _note_scales(call, room, at(values, head_bytes(call) - TAIL_BYTES), count)


@inline
def _note_scales(call: AttentionCall, room: Floats, tails: Bytes, count: int) -> None:
    """A weight is made to carry its value's scale, through the score. The softmax's sum takes it out again."""
    offsets, end = as_ints(at(room, VALUE_OFFSETS)), ceil_div(count, LANES) * LANES
    for first in range(0, count, LANES):
        for key in range(LANES):
            room[VALUE_INVERSES + first + key] = as_floats(at(tails, offsets[first + key]))[0]
        scales = load(room, VALUE_INVERSES + first, LANES)
        store(room, KEY_TERMS + first, fma(from_integer_bits(scales), 2.0**-23, -127.0))
        store(room, VALUE_INVERSES + first, 1.0 / scales)
    for place in (KEY_TERMS, KEY_SCALES, VALUE_INVERSES):
        store(room, place + end, splat(0.0, LANES))


@inline
def _mix(call: AttentionCall, room: Floats, values: Bytes, keys: tuple[int, int], out: Floats) -> None:
    """One row of weights times values that are read where they lie, summed in a tile's order."""
    offsets = as_ints(at(room, VALUE_OFFSETS))
    for index in range(0, padded_size(call), 2 * WIDE):
        first, second, has_second = splat(0.0, WIDE), splat(0.0, WIDE), index + WIDE < call.head_size
        for key in range(keys[0], keys[1]):
            first = fma(_read(call, at(values, offsets[key]), index), room[WEIGHTS + key], first)
            if has_second:
                second = fma(_read(call, at(values, offsets[key]), index + WIDE), room[WEIGHTS + key], second)
        store(out, index, first)
        if has_second:
            store(out, index + WIDE, second)


@inline
def _multiply(
    address: int,
    starts: Rows,
    rows: int,
    left: Rows,
    panels: Rows,
    depth: int,
    columns: tuple[int, int],
    out: Rows,
) -> None:
    for edge in range(columns[0] // PANEL * PANEL, columns[1], PANEL):
        first = max(edge, columns[0])
        panel, target = at(row_of(panels, edge // PANEL), first - edge), at(out.data, first)
        vectors = ceil_div(min(edge + PANEL, columns[1]) - first, LANES)
        start = at(starts.data, first * starts.stride)
        tile = TileCall(
            rows, vectors, left.data, 4 * left.stride, panel, depth, start, 0, target, 4 * out.stride, panel, 0
        )
        call_address(address, tile)


@inline
def bias_from(call: AttentionCall, head: int, distance: int) -> Floats:
    """The biases of up to WIDE keys, of which the first is `distance` ahead of the query."""
    return at(row_of(call.bias, head), call.reach + min(max(distance, -call.reach), call.reach + 1 - WIDE))


@inline
def _peak(
    call: AttentionCall,
    room: Floats,
    top: int,
    row: int,
    head: int,
    place: tuple[int, int, int],
    columns: tuple[int, int],
) -> float:
    """Biases and masks one row's scores, and finds the largest. `place` is as in `attend_block`, for this row."""
    (position, first_key, keys), peaks = place, splat(-3e38, WIDE)
    scores, seen = at(room, SCORES + row * KEY_BLOCK), band(call.sight, position, position, keys)
    factor = room[QUERY_SCALES + top + row]
    for index in range(columns[0], columns[1], WIDE):
        score = load(scores, index, WIDE)
        if call.rounded:
            score = from_integer_bits(score) * load(room, KEY_SCALES + index, WIDE)
            score = fma(score, factor, load(room, KEY_TERMS + index, WIDE))
        elif call.paired:
            score *= factor
        if call.reach:
            score = fma(load(bias_from(call, head, first_key + index - position), 0, WIDE), LOG2_E, score)
        if call.sight.varied and call.sight.euclidean:
            score += load(room, KEY_TERMS + index, WIDE)
        if call.paired or call.reach or call.sight.varied or seen[1] < first_key + index + WIDE:
            score = masked(call.sight, seen, first_key + index, WIDE, score, -math.inf)
            store(scores, index, score)
        peaks = maximum(score, peaks)
    peak: float = max_lanes(peaks)
    return peak - np.float32(WEIGHT_BITS) if call.rounded else peak  # type: ignore[return-value]


@inline
def _exponentiate(call: AttentionCall, room: Floats, top: int, row: int, columns: tuple[int, int]) -> None:
    totals, peak = splat(0.0, WIDE), room[BLOCK_PEAKS + row]
    for index in range(columns[0], columns[1], WIDE):
        gap = load(room, SCORES + row * KEY_BLOCK + index, WIDE) - peak
        weight = rough_exp2(gap) if call.rounded else exp2(gap)
        totals = fma(weight, load(room, VALUE_INVERSES + index, WIDE), totals) if call.rounded else totals + weight
        if call.training:  # the gain comes last, since a whole number has no room for it
            drop = Drop(call.drop.key, call.drop.threshold, 1.0)
            weight = dropped(drop, as_ints(at(room, SEEDS))[top + row], index, weight)
        _write(call, at(room, WEIGHTS + row * KEY_BLOCK), index, weight)
    room[BLOCK_TOTALS + row] = sum_lanes(totals)


@inline
def merge(room: Floats, top: int, height: int, size: int) -> None:
    """Folds a block's softmax into the running one, for one tile of rows."""
    old, new = load(room, PEAKS + top, LANES), load(room, BLOCK_PEAKS, LANES)
    peaks = maximum(old, new)
    keep, take = exp2(old - peaks), exp2(new - peaks)
    totals = fma(keep, load(room, TOTALS + top, LANES), take * load(room, BLOCK_TOTALS, LANES))
    store(room, PEAKS + top, keep_first(peaks, height, old))
    store(room, TOTALS + top, keep_first(totals, height, load(room, TOTALS + top, LANES)))
    store(room, FADES, keep)
    store(room, FADES + LANES, take)
    for row in range(height):
        mix, block = at(room, MIX + (top + row) * size), at(room, BLOCK_MIX + row * size)
        for index in range(0, size, WIDE):
            added = load(block, index, WIDE) * room[FADES + LANES + row]
            store(mix, index, fma(load(mix, index, WIDE), room[FADES + row], added))


@inline
def attend_block(
    call: AttentionCall, room: Floats, kv_head: int, rows: int, place: tuple[int, int, int], count: int, merges: bool
) -> None:
    """All rows against `count` packed keys. `place` is the first query's position, the first key's, and their end."""
    (position, first_key, keys), size, group = place, padded_size(call), call.group
    panels, zeros, words = Rows(at(room, KEYS), _panel_words(call)), Rows(call.zeros, 0), query_words(call)
    starts = Rows(at(room, KEY_STARTS), 1) if call.rounded else zeros
    depth = words if call.rounded else ceil_div(call.head_size, 1 + call.paired)
    for top in range(max(0, first_key - position) * group if call.sight.causal else 0, rows, TILE_ROWS):
        height = min(TILE_ROWS, rows - top)
        seen = band(call.sight, position + top // group, position + (top + height - 1) // group, keys)
        start, end = within(call.sight, seen, first_key, count)
        if end <= 0:
            continue
        columns = start // WIDE * WIDE, end
        queries = Rows(at(room, QUERIES + top * words), words)
        _multiply(call.score_tile, starts, height, queries, panels, depth, columns, Rows(at(room, SCORES), KEY_BLOCK))
        for row in range(height):
            own, head = (position + (top + row) // group, first_key, keys), kv_head * group + (top + row) % group
            room[BLOCK_PEAKS + row] = _peak(call, room, top, row, head, own, columns)
        for row in range(height):
            _exponentiate(call, room, top, row, columns)
        skipped = columns[0] >> call.paired
        weights = Rows(at(room, WEIGHTS + skipped), KEY_BLOCK)
        values = Rows(at(room, VALUES + skipped * PANEL), KEY_BLOCK * PANEL)
        mix = Rows(at(room, BLOCK_MIX if merges else MIX + top * size), size)
        if mixes_in_place(call, rows):
            _mix(call, room, at(call.values, kv_head * head_bytes(call)), columns, mix.data)
        else:
            steps = ceil_div(end, 1 + call.paired) - skipped
            _multiply(call.mix_tile, zeros, height, weights, values, steps, (0, size), mix)
            for index in range(0, height * size if call.rounded else 0, WIDE):
                store(mix.data, index, from_integer_bits(load(mix.data, index, WIDE)))
        if merges:
            merge(room, top, height, size)
        else:
            for row in range(height):
                room[PEAKS + top + row], room[TOTALS + top + row] = room[BLOCK_PEAKS + row], room[BLOCK_TOTALS + row]
