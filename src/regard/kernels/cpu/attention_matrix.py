"""Attention's weights themselves, for those who want to look at them. Each is written once, and a masked one never.

Attention's own kernel goes through the keys a block at a time. A matrix has room for whole rows, so here a tile of
queries meets all its keys, and the softmax needs no merging.
"""

import math
from typing import NamedTuple

from regard.kernels.cpu.access import load, store, store_before
from regard.kernels.cpu.functions import LOG2_E, exp2
from regard.kernels.cpu.kernel import Floats, Ints, Kernel, inline
from regard.kernels.cpu.machine import at, call_address
from regard.kernels.cpu.rows import Rows, row_of
from regard.kernels.cpu.sight import Sight, band, masked
from regard.kernels.cpu.tasks import SCRATCH_FLOATS, ceil_div, claim, scratch
from regard.kernels.cpu.tiles import PANEL, PANEL_VECTORS, TILE_ROWS, TileCall
from regard.kernels.cpu.training.operands import FLOAT, pack_panel, steps_for
from regard.kernels.cpu.vector import LANES, WIDE, max_lanes, maximum, splat, sum_lanes

MAX_KEYS = SCRATCH_FLOATS // TILE_ROWS - 2 * PANEL
TASK_QUERIES = 8 * TILE_ROWS


class MatrixCall(NamedTuple):
    queries: Rows
    keys: Rows
    query_count: int
    key_count: int
    position: int  # of the first query
    kv_heads: int
    group: int
    head_size: int
    scale: float
    sight: Sight  # with no dilation and no Euclidean term
    bias: Rows  # by head, for each distance from the last query's first key on, and WIDE more; may be null
    tile: int
    zeros: Floats
    panels: Floats  # workspace: the keys, in whole panels and whole vectors
    weights: Floats  # zeroed, [heads, queries, keys]


@inline
def _panel(call: MatrixCall, kv_head: int, first_key: int) -> Floats:
    columns = ceil_div(call.key_count, PANEL) * PANEL
    return at(call.panels, (kv_head * columns + first_key) * steps_for(FLOAT, call.head_size))


@inline
def _span(call: MatrixCall, seen: tuple[int, int]) -> tuple[int, int]:
    """The keys from the panel of the first that is seen."""
    return 0 if call.sight.global_tokens else seen[0] // PANEL * PANEL, seen[1]


@inline
def _softmax(call: MatrixCall, head: int, query: int, scores: Floats) -> None:
    seen = band(call.sight, call.position + query, call.position + query, call.key_count)
    (start, end), peaks, totals = _span(call, seen), splat(-math.inf, WIDE), splat(0.0, WIDE)
    for key in range(start, end, WIDE):
        score = load(scores, key, WIDE) * call.scale
        if call.bias.stride:
            score += load(row_of(call.bias, head), call.query_count - 1 - query + key, WIDE)
        score = masked(call.sight, seen, key, WIDE, score, -math.inf)
        store(scores, key, score)
        peaks = maximum(score, peaks)
    peak = max_lanes(peaks)
    for key in range(start, end, WIDE):
        weight = exp2((load(scores, key, WIDE) - peak) * LOG2_E)
        store(scores, key, weight)
        totals += weight
    share, out = 1.0 / sum_lanes(totals), at(call.weights, (head * call.query_count + query) * call.key_count)
    for key in range(start, end, WIDE):
        store_before(out, key, end, load(scores, key, WIDE) * share)


@inline
def _weigh(call: MatrixCall, head: int, top: int, scores: Rows) -> None:
    """One tile of queries."""
    height, queries = min(TILE_ROWS, call.query_count - top), at(row_of(call.queries, top), head * call.head_size)
    start, end = _span(call, band(call.sight, call.position + top, call.position + top + height - 1, call.key_count))
    for key in range(start, end, PANEL):
        panel, form = _panel(call, head // call.group, key), min(PANEL_VECTORS, ceil_div(end - key, LANES))
        left, out = 4 * call.queries.stride, at(scores.data, key)
        tile = TileCall(
            height, form, queries, left, panel, call.head_size, call.zeros, 0, out, 4 * scores.stride, panel, 0
        )
        call_address(call.tile, tile)
    for row in range(height):
        _softmax(call, head, top + row, row_of(scores, row))


@Kernel
def attention_matrix(call: MatrixCall, worker: Ints) -> None:
    room, panels = scratch(worker), ceil_div(call.key_count, PANEL)
    for task in claim(worker, call.kv_heads * panels):
        kv_head, first = task // panels, task % panels * PANEL
        keys = Rows(at(row_of(call.keys, first), kv_head * call.head_size), call.keys.stride)
        count, panel = min(PANEL, call.key_count - first), _panel(call, kv_head, first)
        pack_panel(FLOAT, 0, keys, count, call.head_size, panel, room, at(room, PANEL))
    runs, scores = ceil_div(call.query_count, TASK_QUERIES), Rows(room, panels * PANEL + LANES)
    for task in claim(worker, call.kv_heads * call.group * runs):
        first = task % runs * TASK_QUERIES
        for top in range(first, min(first + TASK_QUERIES, call.query_count), TILE_ROWS):
            _weigh(call, task // runs, top, scores)
