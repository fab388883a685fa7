"""Kernels that treat each token, or each segment, by itself."""

import triton
import triton.language as tl
from torch import Tensor

_COPIED_AT_ONCE = 1024
_GUESSED_LINKS = 128


@triton.jit
def _norm(x, gain, bias, out, x_stride, eps, WIDTH: tl.constexpr, CENTRED: tl.constexpr, LANES: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    inside = tl.arange(0, LANES) < WIDTH
    column = tl.program_id(1) * WIDTH + tl.arange(0, LANES)
    y = tl.load(x + row * x_stride + column, inside, 0.0)
    if CENTRED:
        y = tl.where(inside, y - tl.sum(y, 0) / WIDTH, 0.0)
    y = y / tl.sqrt(tl.sum(y * y, 0) / WIDTH + eps) * tl.load(gain + column, inside, 0.0)
    if bias is not None:
        y += tl.load(bias + column, inside, 0.0)
    tl.store(out + row * tl.num_programs(1) * WIDTH + column, y, inside)


def norm(x: Tensor, gain: Tensor, bias: Tensor | None, eps: float, centred: bool) -> Tensor:
    """The gain has the shape of a row, which may be several heads."""
    out, width = x.new_empty(x.shape), x.shape[-1]
    _norm[len(x), gain.numel() // width](
        x, gain, bias, out, x.stride(0), float(eps), width, centred, triton.next_power_of_2(width)
    )
    return out


@triton.jit
def _rotate(
    x,
    waves,
    out,
    x_stride,
    wave_stride,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    LANES: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, LANES)
    inside, pair = lane < HEADS * PAIRS, lane % PAIRS
    if INTERLEAVED:
        first = 2 * lane
        second = first + 1
    else:
        first = 2 * lane - pair
        second = first + PAIRS
    sine, cosine = tl.load(waves + row * wave_stride + pair), tl.load(waves + row * wave_stride + PAIRS + pair)
    a, b = tl.load(x + row * x_stride + first, inside, 0.0), tl.load(x + row * x_stride + second, inside, 0.0)
    tl.store(out + row * 2 * HEADS * PAIRS + first, a * cosine - b * sine, inside)
    tl.store(out + row * 2 * HEADS * PAIRS + second, b * cosine + a * sine, inside)


def rotate(x: Tensor, waves: Tensor, interleaved: bool) -> Tensor:
    out, heads, pairs = x.new_empty(x.shape), x.shape[1], x.shape[2] // 2
    _rotate[(len(x),)](
        x, waves, out, x.stride(0), waves.stride(0), heads, pairs, interleaved, triton.next_power_of_2(heads * pairs)
    )
    return out


@triton.jit
def _remember(cache, slots, keys, values, key_stride, value_stride, WIDTH: tl.constexpr, LANES: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * LANES + tl.arange(0, LANES)
    slot = tl.load(slots + row)
    if slot >= 0:
        place, inside = cache + slot * 2 * WIDTH + column, column < WIDTH
        tl.store(place, tl.load(keys + row * key_stride + column, inside, 0.0).to(cache.dtype.element_ty), inside)
        value = tl.load(values + row * value_stride + column, inside, 0.0)
        tl.store(place + WIDTH, value.to(cache.dtype.element_ty), inside)


def remember(cache: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    """A row whose slot is negative is padding, and is not stored."""
    width = cache.stride(1)
    _remember[len(slots), triton.cdiv(width, _COPIED_AT_ONCE)](
        cache, slots, keys, values, keys.stride(0), values.stride(0), width, _COPIED_AT_ONCE
    )


@triton.jit
def _trace(table, last_slots, previous, key_slots, LANES: tl.constexpr):
    """Most links lead to the slot just before, so a run of them is guessed and checked in one read."""
    segment, back = tl.program_id(0), tl.arange(0, LANES)
    first_key, left = tl.load(table + 4 * segment + 2), tl.load(table + 4 * segment + 3)
    slot = tl.load(last_slots + segment)
    while left > 0:
        guess = slot - back
        link = tl.load(previous + guess, guess >= 0, 0)
        last = tl.min(tl.where(link == guess - 1, LANES - 1, back), 0)
        tl.store(key_slots + first_key + left - 1 - back, guess, (back <= last) & (back < left))
        slot = tl.sum(tl.where(back == last, link, 0), 0)
        left -= last + 1


def trace(table: Tensor, last_slots: Tensor, previous: Tensor, key_slots: Tensor) -> None:
    _trace[(len(table),)](table, last_slots, previous, key_slots, _GUESSED_LINKS, num_warps=1)
