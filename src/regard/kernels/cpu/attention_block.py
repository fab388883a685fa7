"""Attention's arithmetic: some rows of queries against one block of keys, in a thread's scratch."""

import math

import numpy as np

from regard.kernels.cpu.access import load, store
from regard.kernels.cpu.attention_packing import (
    BLOCK_MIX,
    BLOCK_PEAKS,
    BLOCK_TOTALS,
    FADES,
    KEY_BLOCK,
    KEY_SCALES,
    KEY_STARTS,
    KEY_TERMS,
    KEYS,
    MIX,
    PEAKS,
    QUERIES,
    QUERY_SCALES,
    SCORES,
    SEEDS,
    TOTALS,
    VALUE_INVERSES,
    VALUE_OFFSETS,
    VALUES,
    WEIGHTS,
    AttentionCall,
    head_bytes,
    mixes_in_place,
    padded_size,
    panel_words,
    query_words,
    read,
    write,
)
from regard.kernels.cpu.dropout import Drop, dropped
from regard.kernels.cpu.functions import LOG2_E, exp2, rough_exp2
from regard.kernels.cpu.heads import WEIGHT_BITS
from regard.kernels.cpu.kernel import Bytes, Floats, inline
from regard.kernels.cpu.machine import (
    as_ints,
    at,
    call_address,
)
from regard.kernels.cpu.rows import Rows, row_of
from regard.kernels.cpu.sight import band, masked, within
from regard.kernels.cpu.tasks import ceil_div
from regard.kernels.cpu.tiles import PANEL, TILE_ROWS, TileCall
from regard.kernels.cpu.vector import (
    LANES,
    WIDE,
    fma,
    from_integer_bits,
    keep_first,
    max_lanes,
    maximum,
    splat,
    sum_lanes,
)


@inline
def _mix(call: AttentionCall, room: Floats, values: Bytes, keys: tuple[int, int], out: Floats) -> None:
    """One row of weights times values that are read where they lie, summed in a tile's order."""
    offsets = as_ints(at(room, VALUE_OFFSETS))
    for index in range(0, padded_size(call), 2 * WIDE):
        first, second, has_second = splat(0.0, WIDE), splat(0.0, WIDE), index + WIDE < call.head_size
        for key in range(keys[0], keys[1]):
            first = fma(read(call, at(values, offsets[key]), index), room[WEIGHTS + key], first)
            if has_second:
                second = fma(read(call, at(values, offsets[key]), index + WIDE), room[WEIGHTS + key], second)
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
        write(call, at(room, WEIGHTS + row * KEY_BLOCK), index, weight)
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
    panels, zeros, words = Rows(at(room, KEYS), panel_words(call)), Rows(call.zeros, 0), query_words(call)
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
