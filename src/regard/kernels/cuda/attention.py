"""Attention that reads keys in place, by slot, under any rule. The heads that share keys share a tile."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

FAR = 1 << 29  # as a reach or a block, none. Two of it still fit 32 bits
_ENOUGH_PROGRAMS = 2048


class Sight(NamedTuple):
    """Which keys a query sees, and how they are scored."""

    scale: float
    causal: bool
    reach: int
    dilation: int
    block: int
    global_tokens: int
    euclidean: bool


@triton.jit
def _attention(
    queries,
    keys,
    values,
    table,
    key_slots,
    bias,
    out,
    query_stride,
    key_stride,
    value_stride,
    bias_head_stride,
    bias_step_stride,
    bias_reach,
    scale,
    CAUSAL: tl.constexpr,
    SPARSE: tl.constexpr,
    FARTHEST: tl.constexpr,
    DILATION: tl.constexpr,
    BLOCK: tl.constexpr,
    GLOBAL_TOKENS: tl.constexpr,
    EUCLIDEAN: tl.constexpr,
    NARROW: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """A row is one query of one head. Positions count from the segment's first key."""
    entry, kv_head = table + 4 * tl.program_id(0), tl.program_id(1)
    first_query, query_count = tl.load(entry), tl.load(entry + 1).to(tl.int32)
    first_key, key_count = tl.load(entry + 2), tl.load(entry + 3).to(tl.int32)
    channel = tl.arange(0, CHANNELS)[None, :]
    first_row = tl.program_id(2) * ROWS
    while first_row < query_count * GROUP:
        row = first_row + tl.arange(0, ROWS)[:, None]
        query, head = row // GROUP, kv_head * GROUP + row % GROUP
        position, filled = key_count - query_count + query, (query < query_count) & (channel < SIZE)
        q = tl.load(queries + (first_query + query) * query_stride + head * SIZE + channel, filled, 0.0)
        if NARROW:
            q = q.to(tl.bfloat16)

        lowest = key_count - query_count + first_row // GROUP
        highest = key_count - query_count + (first_row + ROWS - 1) // GROUP
        start, end = key_count * 0, key_count
        if SPARSE:
            is_global = lowest < GLOBAL_TOKENS
            start = tl.where(is_global, start, tl.maximum(lowest - FARTHEST, lowest // BLOCK * BLOCK))
            near_end = tl.minimum(highest + FARTHEST + 1, (highest // BLOCK + 1) * BLOCK)
            end = tl.where(is_global, end, tl.minimum(end, near_end))
        if CAUSAL:
            end = tl.minimum(end, highest + 1)

        peak = tl.full((ROWS,), -1e30, tl.float32)  # finite, so that a row which sees nothing gives zeros
        total = tl.zeros((ROWS,), tl.float32)
        mixed = tl.zeros((ROWS, CHANNELS), tl.float32)
        first = start
        if GLOBAL_TOKENS > 0:
            first = start * 0
        while first < end:
            key = first + tl.arange(0, KEYS)
            slot = first_key + key
            if key_slots is not None:
                slot = tl.load(key_slots + slot, key < end, 0)
            real = (key[:, None] < end) & (channel < SIZE)
            k = tl.load(keys + slot[:, None] * key_stride + kv_head * SIZE + channel, real, 0.0)
            v = tl.load(values + slot[:, None] * value_stride + kv_head * SIZE + channel, real, 0.0)
            if NARROW:
                k, v = k.to(tl.bfloat16), v.to(tl.bfloat16)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if EUCLIDEAN:
                scores -= tl.sum(k.to(tl.float32) * k.to(tl.float32), 1)[None, :] / 2
            scores *= scale

            distance = key[None, :] - position
            visible = (key[None, :] < end) & (query < query_count)
            if CAUSAL:
                visible &= distance <= 0
            if SPARSE:
                near = (tl.abs(distance) % DILATION == 0) & (tl.abs(distance) <= FARTHEST)
                near &= key[None, :] // BLOCK == position // BLOCK
                visible &= near | (key[None, :] < GLOBAL_TOKENS) | (position < GLOBAL_TOKENS)
            if bias is not None:
                step = tl.where(distance < 0, -((DILATION - 1 - distance) // DILATION), distance // DILATION)
                step = tl.minimum(tl.maximum(step, -bias_reach), bias_reach) + bias_reach
                scores += tl.load(bias + head * bias_head_stride + step * bias_step_stride, visible, 0.0)

            scores = tl.where(visible, scores, float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, fading = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
            total, peak = total * fading + tl.sum(weights, 1), higher
            mixed = tl.dot(weights.to(v.dtype), v, mixed * fading[:, None], input_precision="ieee")
            first += KEYS
            if GLOBAL_TOKENS > 0:
                first = tl.where(first < GLOBAL_TOKENS, first, tl.maximum(first, start))

        place = ((first_query + query) * tl.num_programs(1) * GROUP + head) * SIZE + channel
        tl.store(out + place, mixed / tl.where(total == 0, 1.0, total)[:, None], filled)
        first_row += tl.num_programs(2) * ROWS


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    key_slots: Tensor | None,
    sight: Sight,
    bias: Tensor | None,
    narrow: bool,
) -> Tensor:
    """Products are in bfloat16 if `narrow`. Queries that are in no segment are padding, and their rows stay unset."""
    (count, heads, size), kv_heads, out = queries.shape, keys.shape[1], queries.new_empty(queries.shape)
    group, channels = heads // kv_heads, max(16, triton.next_power_of_2(size))
    usual_rows = triton.cdiv(count * group, len(table))
    rows = 64 if usual_rows > 32 and channels <= 128 else 16
    # Only the device knows how long each segment is. Any depth is right, since a program takes tiles in turn.
    most_tiles = triton.cdiv(max(count - len(table) + 1, 1) * group, rows)
    depth = min(most_tiles, max(triton.cdiv(usual_rows, rows), _ENOUGH_PROGRAMS // (len(table) * kv_heads)), 1 << 15)
    farthest, block = min(sight.reach * sight.dilation, FAR), min(sight.block, FAR)
    sparse = min(farthest, block) < FAR or sight.dilation > 1
    _attention[len(table), kv_heads, depth](
        *(queries, keys, values, table, key_slots, bias, out, queries.stride(0), keys.stride(0), values.stride(0)),
        *((0, 0, 0) if bias is None else (*bias.stride(), bias.shape[1] // 2)),
        *(float(sight.scale), sight.causal, sparse, farthest, sight.dilation, block, sight.global_tokens),
        *(sight.euclidean, narrow, group, size, channels, rows, 64 if narrow and channels <= 128 else 32),
    )
    return out
