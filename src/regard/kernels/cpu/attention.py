"""Tiled attention with an online softmax. Keys are read where they lie, and no score matrix is ever whole.

Keys are taken in blocks that start at fixed positions. Each block's softmax is worked out from nothing and then
merged into the running one, in order. So a query's result does not depend on how its prompt was split.
"""

from typing import NamedTuple

import numpy as np

from regard.kernels.cpu.access import load, store, store_before
from regard.kernels.cpu.attention_block import attend_block, merge
from regard.kernels.cpu.attention_packing import (
    BLOCK_MIX,
    BLOCK_PEAKS,
    BLOCK_TOTALS,
    KEY_BLOCK,
    KEY_OFFSETS,
    MAX_ROWS,
    MIX,
    PARTIAL_FLOATS,
    PEAKS,
    SEEDS,
    TOTALS,
    VALUE_OFFSETS,
    AttentionCall,
    head_bytes,
    mixes_in_place,
    pack_keys,
    pack_queries,
    pack_values,
    padded_size,
    slot_of,
)
from regard.kernels.cpu.dropout import seed_of
from regard.kernels.cpu.kernel import Floats, Ints, Kernel, inline
from regard.kernels.cpu.machine import (
    CACHE_LINE,
    as_ints,
    at,
    prefetch,
    touch,
)
from regard.kernels.cpu.rows import SEGMENT_WORDS, Rows, row_of
from regard.kernels.cpu.sight import band, step_of, within
from regard.kernels.cpu.tasks import TEAM_SIZE, ceil_div, claim, scratch
from regard.kernels.cpu.tiles import TILE_ROWS
from regard.kernels.cpu.vector import LANES, WIDE, splat


class Chunk(NamedTuple):
    """Some of one segment's queries, and the keys that they may see. Both lie a dilation's step apart."""

    first_query: int  # among all queries
    queries: int
    position: int  # of the first query, in its sequence
    first_key: int  # among all keys
    keys: int


@inline
def _chunks_in(call: AttentionCall, segment: Ints) -> int:
    step = step_of(call.sight)
    residues: int = min(step, segment[1])
    return residues * ceil_div(ceil_div(segment[1], step), MAX_ROWS // call.group)


@inline
def _chunk_of(call: AttentionCall, segment: Ints, number: int) -> Chunk:
    span, step = MAX_ROWS // call.group, step_of(call.sight)
    residues = min(step, segment[1]) if call.sight.varied else 1
    skipped = number % residues + number // residues * span * step
    queries = min(span, ceil_div(segment[1] - skipped, step))
    position, residue = divmod(segment[3] - segment[1] + skipped, step)  # a segment's queries are its last tokens
    keys = max(0, position + queries) if call.sight.causal else ceil_div(segment[3] - residue, step)
    return Chunk(segment[0] + skipped, queries, position, segment[2] + residue, keys)


@inline
def _head_of(call: AttentionCall, rows: Rows, chunk: Chunk, kv_head: int, row: int) -> Floats:
    head = kv_head * call.group + row % call.group
    return at(row_of(rows, chunk.first_query + row // call.group * step_of(call.sight)), head * call.head_size)


@inline
def _number_of(call: AttentionCall, chunk: Chunk, kv_head: int, row: int) -> int:
    """A row's place among all the heads of all the queries."""
    query = chunk.first_query + row // call.group * step_of(call.sight)
    return (query * call.kv_heads + kv_head) * call.group + row % call.group


@inline
def _locate(call: AttentionCall, room: Floats, chunk: Chunk, first_key: int, count: int, first_seen: int) -> None:
    """Notes where a block's keys and values lie.

    The last is repeated to fill a vector, and the first of the band stands for those before it, whose pages may be
    another sequence's by now. Neither will get any weight.
    """
    for key in range(ceil_div(count, LANES) * LANES):
        position = first_key + min(key, count - 1)
        if call.sight.varied and position >= call.sight.global_tokens:
            position = max(position, first_seen)
        slot = slot_of(call, chunk.first_key + position * step_of(call.sight))
        as_ints(at(room, KEY_OFFSETS))[key] = slot * call.key_stride
        as_ints(at(room, VALUE_OFFSETS))[key] = slot * call.value_stride


@inline
def _fetch(call: AttentionCall, room: Floats, count: int, first_head: int, heads: int) -> None:
    """Reads keys and values in the order they lie in, which is several times faster than a head at a time."""
    for key in range(count):
        keys = at(call.keys, as_ints(at(room, KEY_OFFSETS))[key])
        values = at(call.values, as_ints(at(room, VALUE_OFFSETS))[key])
        for byte in range(first_head * head_bytes(call), (first_head + heads) * head_bytes(call), CACHE_LINE):
            touch(at(keys, byte))
            touch(at(values, byte))


@inline
def _prefetch(call: AttentionCall, upcoming: tuple[int, int], share: int, shares: int) -> None:
    """Asks for a share of the next task's keys. Decoding mostly waits for memory, and this works meanwhile."""
    first, count = upcoming
    for number in range(first + count * share // shares, first + count * (share + 1) // shares):
        slot = slot_of(call, number)
        for byte in range(0, call.kv_heads * head_bytes(call), CACHE_LINE):
            prefetch(at(call.keys, slot * call.key_stride + byte))
            prefetch(at(call.values, slot * call.value_stride + byte))


@inline
def _attend(
    call: AttentionCall,
    room: Floats,
    chunk: Chunk,
    blocks: tuple[int, int],
    kv_head: int,
    fetches: int,
    is_cold: bool,
    upcoming: tuple[int, int],
) -> None:
    """A chunk against a range of key blocks, for the heads that share one key head.

    The first head of a task locates the keys, and `fetches` that many heads' if they are cold.
    """
    size, rows = padded_size(call), chunk.queries * call.group
    for member in range(call.group):
        queries = Rows(_head_of(call, call.queries, chunk, kv_head, member), call.queries.stride * step_of(call.sight))
        pack_queries(call, room, member, queries, chunk.queries)
    for row in range(rows if call.sight.varied else 0):  # it may see nothing of its first blocks, so always merges
        room[PEAKS + row], room[TOTALS + row] = -3e38, 0
        for index in range(0, size, WIDE):
            store(room, MIX + row * size + index, splat(0.0, WIDE))
    seen = band(call.sight, chunk.position, chunk.position + chunk.queries - 1, chunk.keys)
    for block in range(blocks[0], blocks[1]):
        first_key, head_start = block * KEY_BLOCK, kv_head * head_bytes(call)
        _, count = within(call.sight, seen, first_key, KEY_BLOCK)
        if count <= 0:
            continue
        if fetches or blocks[1] > blocks[0] + 1:
            _locate(call, room, chunk, first_key, count, seen[0])
        if fetches and is_cold:
            _fetch(call, room, count, kv_head, fetches)
        _prefetch(call, upcoming, 3 * kv_head, 3 * call.kv_heads)
        pack_keys(call, room, at(call.keys, head_start), count)
        _prefetch(call, upcoming, 3 * kv_head + 1, 3 * call.kv_heads)
        if not mixes_in_place(call, rows):
            pack_values(call, room, at(call.values, head_start), count)
        _prefetch(call, upcoming, 3 * kv_head + 2, 3 * call.kv_heads)
        for row in range(rows if call.training and call.drop.threshold else 0):
            as_ints(at(room, SEEDS))[row] = seed_of(call.drop, _number_of(call, chunk, kv_head, row), first_key)
        place = chunk.position, first_key, chunk.keys
        attend_block(call, room, kv_head, rows, place, count, block > blocks[0] or call.sight.varied != 0)


@inline
def _conclude(call: AttentionCall, room: Floats, chunk: Chunk, kv_head: int) -> None:
    for row in range(chunk.queries * call.group):
        sees = chunk.keys and (chunk.position + row // call.group >= 0 or not call.sight.causal)
        factor = np.float32(call.drop.gain if call.training else 1) / room[TOTALS + row]
        if call.training:
            call.log_totals[_number_of(call, chunk, kv_head, row)] = room[PEAKS + row] + np.log2(room[TOTALS + row])
        for index in range(0, call.head_size, WIDE):
            y = load(room, MIX + row * padded_size(call) + index, WIDE) * factor if sees else splat(0.0, WIDE)
            store_before(_head_of(call, call.out, chunk, kv_head, row), index, call.head_size, y)


@inline
def _partial(call: AttentionCall, task: int, kv_head: int, row: int) -> Floats:
    """Where one row's softmax over one block is kept: its mix, then its peak and its total."""
    return at(call.partials, ((task * call.kv_heads + kv_head) * call.group + row) * (padded_size(call) + LANES))


@inline
def _copy_softmax(size: int, source: tuple[Floats, Floats, Floats], target: tuple[Floats, Floats, Floats]) -> None:
    for index in range(0, size, WIDE):
        store(target[0], index, load(source[0], index, WIDE))
    target[1][0], target[2][0] = source[1][0], source[2][0]


@inline
def _running(room: Floats, row: int, size: int) -> tuple[Floats, Floats, Floats]:
    return at(room, MIX + row * size), at(room, PEAKS + row), at(room, TOTALS + row)


@inline
def _merge_partials(call: AttentionCall, room: Floats, first_task: int, blocks: int, kv_head: int) -> None:
    size = padded_size(call)
    for block in range(blocks):
        for top in range(0, call.group, TILE_ROWS):
            height = min(TILE_ROWS, call.group - top)
            for row in range(height):
                kept = _partial(call, first_task + block, kv_head, top + row)
                latest = at(room, BLOCK_MIX + row * size), at(room, BLOCK_PEAKS + row), at(room, BLOCK_TOTALS + row)
                target = latest if block else _running(room, top + row, size)
                _copy_softmax(size, (kept, at(kept, size), at(kept, size + 1)), target)
            if block:
                merge(room, top, height, size)


@Kernel
def attention(call: AttentionCall, worker: Ints) -> None:
    """A task is a chunk with all its heads, which lie side by side in memory.

    If that leaves too few tasks to go round, it is one head; or, in decoding with long contexts, one block of keys.
    """
    room, span, size = scratch(worker), MAX_ROWS // call.group, padded_size(call)
    chunks, most_queries, most_blocks = 0, 0, 0
    for index in range(call.segment_count[0]):
        segment = at(call.segments, index * SEGMENT_WORDS)
        chunks += _chunks_in(call, segment)
        most_queries, most_blocks = max(most_queries, segment[1]), max(most_blocks, ceil_div(segment[3], KEY_BLOCK))
    few, partial_floats = (
        chunks < 4 * worker[TEAM_SIZE],
        chunks * most_blocks * call.kv_heads * call.group * (size + LANES),
    )
    by_block = (
        most_queries == 1 and most_blocks > 1 + few and partial_floats <= PARTIAL_FLOATS and not call.sight.varied
    )
    parts = most_blocks if by_block else call.kv_heads if few else 1
    segment, first_chunk, prefetched = call.segments, 0, -1
    for task in claim(worker, chunks * parts):
        index, part = task // parts, task % parts
        if index < first_chunk:
            segment, first_chunk = call.segments, 0
        while index >= first_chunk + _chunks_in(call, segment):
            segment, first_chunk = at(segment, SEGMENT_WORDS), first_chunk + _chunks_in(call, segment)
        chunk = _chunk_of(call, segment, index - first_chunk)
        if not chunk.queries:
            continue
        blocks, first_head, heads, upcoming = (0, ceil_div(chunk.keys, KEY_BLOCK)), 0, call.kv_heads, (0, 0)
        if by_block:
            blocks, seen = (part, min(part + 1, blocks[1])), (part + 1) * KEY_BLOCK
            upcoming = chunk.first_key + seen, max(0, min(KEY_BLOCK, chunk.keys - seen))
        elif few:
            first_head, heads = part, 1
        elif blocks[1] == 1 and segment[1] <= span and index + 1 < chunks and not call.sight.varied:
            following = at(segment, SEGMENT_WORDS)
            upcoming = following[2], min(KEY_BLOCK, following[3])
        is_cold, prefetched = prefetched != chunk.first_key + blocks[0] * KEY_BLOCK, upcoming[0] if upcoming[1] else -1
        for head in range(first_head, first_head + heads):
            _attend(call, room, chunk, blocks, head, heads if head == first_head else 0, is_cold, upcoming)
            if not by_block:
                _conclude(call, room, chunk, head)
            elif blocks[0] < blocks[1]:
                for row in range(call.group):
                    kept = _partial(call, task, head, row)
                    _copy_softmax(size, _running(room, row, size), (kept, at(kept, size), at(kept, size + 1)))
    for task in claim(worker, chunks * call.kv_heads if by_block else 0):
        index, head = task // call.kv_heads, task % call.kv_heads
        chunk = _chunk_of(call, at(call.segments, index * SEGMENT_WORDS), 0)
        _merge_partials(call, room, index * parts, ceil_div(chunk.keys, KEY_BLOCK), head)
        _conclude(call, room, chunk, head)
