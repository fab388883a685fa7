"""The gradients of attention. The weights are worked out again, a block at a time, from each softmax's sum.

A task is one key head of one segment, so that nothing is added up across threads. With P for the weights after
dropout, and G for the result's gradient: dV = P^T G, dS = P * (G V^T) - softmax * sum(G * result), dQ = dS K and
dK = dS^T Q.
"""

from typing import NamedTuple

from regard.kernels.cpu.access import load, load_before, store, store_before
from regard.kernels.cpu.attention_block import bias_from
from regard.kernels.cpu.attention_packing import KEY_BLOCK, MAX_HEAD_SIZE, AttentionCall
from regard.kernels.cpu.dropout import dropped, seed_of
from regard.kernels.cpu.functions import LOG2_E, exp2, rough_exp2
from regard.kernels.cpu.kernel import Fixed, Floats, Ints, Kernel, inline
from regard.kernels.cpu.machine import address_of, as_floats, as_ints, at, call_address, prefetch
from regard.kernels.cpu.rows import SEGMENT_WORDS, Rows, row_of, rows_from
from regard.kernels.cpu.sight import band, masked, step_of, within
from regard.kernels.cpu.tasks import ceil_div, claim, scratch
from regard.kernels.cpu.tiles import PANEL, PANEL_VECTORS, TILE_ROWS, WISHFUL, TileCall
from regard.kernels.cpu.training.operands import FLOAT, SHORT, encode_left, pack_panel, steps_for, stretch_from
from regard.kernels.cpu.vector import LANES, WIDE, Vector, fma, from_integer_bits, minimum, splat, sum_lanes
from regard.kernels.cpu.wishes import wish_for

CHUNK = 16 * TILE_ROWS  # queries at a time
SCORE_STRIDE = KEY_BLOCK + LANES
SIDE = (KEY_BLOCK + 1) * (MAX_HEAD_SIZE + LANES)  # floats in any one operand, of which the first are its scales

# Places in a thread's scratch, in floats.
KEYS, VALUES, KEY_COLUMNS, COLUMNS, LEFT, STAGED, QUERY_SUMS, KEY_SUMS, VALUE_SUMS, WEIGHTS = range(0, 10 * SIDE, SIDE)
SLOPES = WEIGHTS + CHUNK * SCORE_STRIDE
TILE_SUMS = SLOPES + CHUNK * SCORE_STRIDE
KEY_TERMS = TILE_SUMS + TILE_ROWS * PANEL
TERM_SUMS = KEY_TERMS + KEY_BLOCK
WISHES = TERM_SUMS + KEY_BLOCK


class AttentionGradientCall(NamedTuple):
    forward: AttentionCall  # with no cache. Its keys and values are not read
    keys: Rows
    values: Rows
    number_format: Fixed  # of the products, as `operands` numbers them
    tile: int
    transposed_tile: int
    gradient: Rows
    query_gradient: Rows
    key_gradient: Rows
    value_gradient: Rows
    bias_gradient: Floats  # zeroed, [segments, heads, distances] for the table without its padding; may be null


class Block(NamedTuple):
    """Some queries of one head, and some keys. Both lie a dilation's step apart, and positions count those steps."""

    segment: int
    head: int
    first_query: int  # among all queries
    queries: int
    first_key: int  # in the segment
    keys: int
    position: int  # of the first query
    length: int  # of the sequence


@inline
def _most_steps(place: int) -> int:
    """Of a panel of the right side that lies there."""
    return MAX_HEAD_SIZE if place <= VALUES else KEY_BLOCK


@inline
def _pack(
    call: AttentionGradientCall, room: Floats, place: int, source: Rows, across: int, lines: int, depth: int
) -> None:
    """Lays out the right side of a product."""
    for first in range(0, lines, PANEL):
        panel = at(room, place + MAX_HEAD_SIZE + first * _most_steps(place))
        rows, count = stretch_from(source, across, first, 0), min(PANEL, lines - first)
        pack_panel(call.number_format, across, rows, count, depth, panel, at(room, place + first), at(room, STAGED))


@inline
def _multiply(
    call: AttentionGradientCall,
    room: Floats,
    left: Rows,
    across: int,
    right: int,
    shape: tuple[int, int, int],
    out: Rows,
    adds: bool,
    wished: int,
) -> None:
    """`left` times the side that is packed at `right`, for a shape of rows, depth and columns."""
    (rows, depth, columns), number_format, zeros = shape, call.number_format, call.forward.zeros
    steps, tile = steps_for(number_format, depth), call.transposed_tile if across else call.tile
    if number_format != FLOAT:
        words = at(room, LEFT + MAX_HEAD_SIZE)
        left, depth = encode_left(number_format, across, left, rows, depth, words, at(room, LEFT), as_floats(0)), steps
    for first in range(0, columns, PANEL):
        panel, form = (
            at(room, right + MAX_HEAD_SIZE + first * _most_steps(right)),
            ceil_div(min(PANEL, columns - first), LANES),
        )
        for top in range(0, rows, TILE_ROWS):
            height, target = min(TILE_ROWS, rows - top), Rows(at(row_of(out, top), first), out.stride)
            sums = Rows(at(room, TILE_SUMS), PANEL) if number_format == SHORT else target
            start = target if adds and number_format != SHORT else Rows(zeros, 0)
            line = at(left.data, top) if across else row_of(left, top)
            done = min(wished, top // TILE_ROWS * depth) if not first else wished
            arguments = TileCall(
                height,
                WISHFUL if form == PANEL_VECTORS else form,
                line,
                4 * left.stride,
                panel,
                depth,
                start.data,
                4 * start.stride,
                sums.data,
                4 * sums.stride,
                at(as_ints(at(room, WISHES)), done),
                wished - done,
            )
            call_address(tile, arguments)
            for row in range(height if number_format == SHORT else 0):
                y = from_integer_bits(load(room, TILE_SUMS + row * PANEL, PANEL)) * load(room, right + first, PANEL)
                scale, target_row = room[LEFT + top + row], row_of(target, row)
                store(target_row, 0, fma(y, scale, load(target_row, 0, PANEL)) if adds else y * scale)


@inline
def _sums_at(call: AttentionGradientCall, room: Floats, place: int) -> Rows:
    width = PANEL if call.number_format == SHORT else WIDE
    return Rows(at(room, place), ceil_div(call.forward.head_size, width) * width)


@inline
def _of_head(forward: AttentionCall, rows: Rows, first: int, head: int) -> Rows:
    return Rows(at(row_of(rows, first), head * forward.head_size), rows.stride * step_of(forward.sight))


@inline
def _softmax(forward: AttentionCall, score: Vector) -> Vector:
    return rough_exp2(minimum(1.0, score)) if forward.rounded else exp2(minimum(1.0, score))


@inline
def _score_gradients(call: AttentionGradientCall, room: Floats, block: Block, row: int, mean_slope: float) -> None:
    """Turns a row's scores into its weights, and the gradients of its weights into those of its scores."""
    forward, sight, position = call.forward, call.forward.sight, block.position + row
    ahead, seen = block.first_key - position, band(sight, position, position, block.length)
    number = (block.first_query + row * step_of(sight)) * forward.kv_heads * forward.group + block.head
    weights, slopes = at(room, WEIGHTS + row * SCORE_STRIDE), at(room, SLOPES + row * SCORE_STRIDE)
    seed = seed_of(forward.drop, number, block.first_key)
    factor, log_total = forward.scale * LOG2_E, forward.log_totals[number]
    is_plain = (
        not (forward.reach or sight.varied or forward.drop.threshold) and ahead + block.keys <= seen[1] - position
    )
    plain = block.keys // WIDE * WIDE if is_plain else 0
    for index in range(0, plain, WIDE):
        weight = _softmax(forward, fma(load(weights, index, WIDE), factor, -log_total))
        store(weights, index, weight)
        store(slopes, index, weight * (load(slopes, index, WIDE) - mean_slope))
    for index in range(plain, block.keys, LANES):
        score = fma(load(weights, index, LANES), factor, -log_total)
        if forward.reach:
            score = fma(load(bias_from(forward, block.head, ahead + index), 0, LANES), LOG2_E, score)
        if sight.varied and sight.euclidean:
            score += load(room, KEY_TERMS + index, LANES)
        softmax = masked(sight, seen, block.first_key + index, LANES, _softmax(forward, score), 0.0)
        kept = dropped(forward.drop, seed, index, softmax)
        store(weights, index, kept)
        slope = kept * load(slopes, index, LANES) - softmax * mean_slope
        store(slopes, index, slope)
        if sight.varied and sight.euclidean:
            store(room, TERM_SUMS + index, load(room, TERM_SUMS + index, LANES) + slope)
    if address_of(call.bias_gradient):
        reach = forward.reach - WIDE
        table = at(
            call.bias_gradient, (block.segment * forward.kv_heads * forward.group + block.head) * (2 * reach + 1)
        )
        for key in range(block.keys):
            table[reach + min(max(ahead + key, -reach), reach)] += slopes[key]


@inline
def _prefetch_next(call: AttentionGradientCall, block: Block, row: int) -> None:
    """Short sequences wait mostly for memory. This asks for a row of the next one, as if it had the same length."""
    forward, segment = call.forward, at(call.forward.segments, block.segment * SEGMENT_WORDS)
    query, key, kv_head = (
        block.first_query + segment[1] + row,
        segment[2] + segment[3] + row,
        block.head // forward.group,
    )
    for index in range(0, forward.head_size, LANES):
        for rows in (forward.queries, forward.out, call.gradient, call.query_gradient):
            prefetch(at(_of_head(forward, rows, query, block.head).data, index))
        for rows in (call.keys, call.values, call.key_gradient, call.value_gradient):
            prefetch(at(_of_head(forward, rows, key, kv_head).data, index))


@inline
def _block_gradients(call: AttentionGradientCall, room: Floats, block: Block) -> None:
    forward, size = call.forward, call.forward.head_size
    queries = _of_head(forward, forward.queries, block.first_query, block.head)
    gradients = _of_head(forward, call.gradient, block.first_query, block.head)
    results = _of_head(forward, forward.out, block.first_query, block.head)
    weights, slopes = Rows(at(room, WEIGHTS), SCORE_STRIDE), Rows(at(room, SLOPES), SCORE_STRIDE)
    for left, right, out in ((queries, KEYS, weights), (gradients, VALUES, slopes)):
        _multiply(call, room, left, 0, right, (block.queries, size, block.keys), out, False, 0)
    for row in range(block.queries):
        products = splat(0.0, WIDE)
        for index in range(0, size, WIDE):
            gradient = load_before(row_of(gradients, row), index, size, WIDE)
            products = fma(gradient, load_before(row_of(results, row), index, size, WIDE), products)
        if block.length <= KEY_BLOCK:
            _prefetch_next(call, block, row)
        _score_gradients(call, room, block, row, sum_lanes(products))
    sums = _sums_at(call, room, QUERY_SUMS)
    out, wishes = _of_head(forward, call.query_gradient, block.first_query, block.head), as_ints(at(room, WISHES))
    later = CHUNK * (block.length > KEY_BLOCK)  # rows of the next chunk to prefetch
    wished = wish_for(wishes, wish_for(wishes, 0, out, later, size), rows_from(results, CHUNK), later, size)
    _multiply(call, room, slopes, 0, KEY_COLUMNS, (block.queries, block.keys, size), sums, False, wished)
    _write(sums, block.queries, size, forward.scale, out, block.first_key > 0 or forward.sight.varied != 0)
    for left, columns, place in ((weights, gradients, VALUE_SUMS), (slopes, queries, KEY_SUMS)):
        _pack(call, room, COLUMNS, columns, 1, size, block.queries)
        sums, wished = _sums_at(call, room, place), wish_for(wishes, 0, rows_from(columns, CHUNK), later, size)
        _multiply(call, room, left, 1, COLUMNS, (block.keys, block.queries, size), sums, True, wished)


@inline
def _write(sums: Rows, rows: int, size: int, scale: float, out: Rows, adds: bool) -> None:
    for row in range(rows):
        for index in range(0, size, WIDE):
            y = load(row_of(sums, row), index, WIDE) * scale
            if adds:
                y += load_before(row_of(out, row), index, size, WIDE)
            store_before(row_of(out, row), index, size, y)


@inline
def _begin_keys(call: AttentionGradientCall, room: Floats, first: int, count: int, kv_head: int) -> None:
    forward, size = call.forward, call.forward.head_size
    keys, values = _of_head(forward, call.keys, first, kv_head), _of_head(forward, call.values, first, kv_head)
    for place, rows in ((KEYS, keys), (VALUES, values)):
        _pack(call, room, place, rows, 0, count, size)
    _pack(call, room, KEY_COLUMNS, keys, 1, size, count)
    for place in range(0, count * _sums_at(call, room, KEY_SUMS).stride, WIDE):
        store(room, KEY_SUMS + place, splat(0.0, WIDE))
        store(room, VALUE_SUMS + place, splat(0.0, WIDE))
    for key in range(ceil_div(count, LANES) * LANES if forward.sight.varied and forward.sight.euclidean else 0):
        squares = splat(0.0, WIDE)
        for index in range(0, size, WIDE):
            x = load_before(row_of(keys, min(key, count - 1)), index, size, WIDE)
            squares = fma(x, x, squares)
        room[KEY_TERMS + key], room[TERM_SUMS + key] = sum_lanes(squares) * (-0.5 * forward.scale * LOG2_E), 0


@inline
def _write_keys(call: AttentionGradientCall, room: Floats, first: int, count: int, kv_head: int) -> None:
    forward, size, keys = call.forward, call.forward.head_size, _of_head(call.forward, call.keys, first, kv_head)
    key_sums, value_sums = _sums_at(call, room, KEY_SUMS), _sums_at(call, room, VALUE_SUMS)
    for key in range(count if forward.sight.varied and forward.sight.euclidean else 0):
        for index in range(0, size, WIDE):
            x = load_before(row_of(keys, key), index, size, WIDE)
            store(row_of(key_sums, key), index, load(row_of(key_sums, key), index, WIDE) - x * room[TERM_SUMS + key])
    _write(key_sums, count, size, forward.scale, _of_head(forward, call.key_gradient, first, kv_head), False)
    _write(value_sums, count, size, 1.0, _of_head(forward, call.value_gradient, first, kv_head), False)


@inline
def _sequence_gradients(call: AttentionGradientCall, room: Floats, index: int, kv_head: int, residue: int) -> None:
    forward, sight, step = call.forward, call.forward.sight, step_of(call.forward.sight)
    segment, heads = at(forward.segments, index * SEGMENT_WORDS), forward.group
    first_position, skipped = (
        ceil_div(segment[3] - segment[1] - residue, step),
        (residue + segment[1] - segment[3]) % step,
    )
    queries, keys = ceil_div(segment[1] - skipped, step), ceil_div(segment[3] - residue, step)
    for row in range(queries if sight.varied else 0):  # which block comes first differs from query to query
        out = row_of(_of_head(forward, call.query_gradient, segment[0] + skipped, kv_head * heads), row)
        for place in range(0, heads * forward.head_size, WIDE):
            store_before(out, place, heads * forward.head_size, splat(0.0, WIDE))
    for start in range(0, keys, KEY_BLOCK):
        count, first_key = min(KEY_BLOCK, keys - start), segment[2] + residue + start * step
        _begin_keys(call, room, first_key, count, kv_head)
        for top in range(max(0, start - first_position) if sight.causal else 0, queries, CHUNK):
            rows, position = min(CHUNK, queries - top), first_position + top
            _, seen = within(sight, band(sight, position, position + rows - 1, keys), start, count)
            seen = min(count, ceil_div(seen, WIDE) * WIDE)  # narrow numbers are paired across a wide vector
            for head in range(kv_head * heads, (kv_head + 1) * heads if seen > 0 else 0):
                first_query = segment[0] + skipped + top * step
                _block_gradients(call, room, Block(index, head, first_query, rows, start, seen, position, keys))
        _write_keys(call, room, first_key, count, kv_head)


@Kernel
def attention_backward(call: AttentionGradientCall, worker: Ints) -> None:
    """Every query must see some key."""
    forward = call.forward
    for task in claim(worker, forward.segment_count[0] * forward.kv_heads):
        index, kv_head = task // forward.kv_heads, task % forward.kv_heads
        for residue in range(min(step_of(forward.sight), forward.segments[index * SEGMENT_WORDS + 3])):
            _sequence_gradients(call, scratch(worker), index, kv_head, residue)
