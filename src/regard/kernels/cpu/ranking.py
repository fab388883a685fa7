"""Finding the best few of many logits."""

import math
from typing import NamedTuple

from regard.kernels.cpu.access import load, store
from regard.kernels.cpu.functions import LOG2_E, add_rough_exp2, exp2
from regard.kernels.cpu.kernel import Floats, Ints, inline
from regard.kernels.cpu.machine import at
from regard.kernels.cpu.vector import (
    WIDE,
    fma,
    lanes_at_least,
    max_lanes,
    maximum,
    splat,
    sum_lanes,
)


class Ranking(NamedTuple):
    """Lists of `count` tokens, best first; of two equals, the lower token."""

    tokens: Ints
    values: Floats


@inline
def list_of(ranking: Ranking, index: int, count: int) -> Ranking:
    return Ranking(at(ranking.tokens, index * count), at(ranking.values, index * count))


@inline
def clear(ranking: Ranking, count: int) -> None:
    for place in range(count):
        ranking.tokens[place], ranking.values[place] = 0, -math.inf


@inline
def _beats(ranking: Ranking, place: int, token: int, value: float) -> bool:
    return (value, -token) > (ranking.values[place], -ranking.tokens[place])


@inline
def offer(ranking: Ranking, count: int, token: int, value: float) -> None:
    """A wide beam's list is long, so the place is found by bisection, and each array then moves as one block."""
    low, place = 0, count - 1
    if not _beats(ranking, place, token, value):
        return
    while low < place:
        middle = (low + place) >> 1
        low, place = (low, middle) if _beats(ranking, middle, token, value) else (middle + 1, place)
    for moved in range(count - 1, place, -1):
        ranking.tokens[moved] = ranking.tokens[moved - 1]
    for moved in range(count - 1, place, -1):
        ranking.values[moved] = ranking.values[moved - 1]
    ranking.tokens[place], ranking.values[place] = token, value


@inline
def peak_of(logits: Floats, tokens: int) -> float:
    peaks = splat(-math.inf, WIDE)
    for index in range(0, tokens, WIDE):
        peaks = maximum(load(logits, index, WIDE), peaks)
    peak: float = max_lanes(peaks)
    return peak


@inline
def summarise(
    logits: Floats, first_token: int, tokens: int, shortlist: Ranking, count: int, rough: bool
) -> tuple[float, float]:
    """Offers a span's logits to the shortlist. Returns their peak, and their exponentials' sum relative to it.

    The logits must have room for one more vector after them. Those from int8 need only a `rough` sum.
    """
    store(logits, tokens, splat(-math.inf, WIDE))
    peak, totals = peak_of(logits, tokens), splat(0.0, WIDE)
    for index in range(0, 0 if rough else tokens, WIDE):
        totals += exp2((load(logits, index, WIDE) - peak) * LOG2_E)
    for index in range(0, tokens if rough else 0, WIDE):
        totals = add_rough_exp2(fma(load(logits, index, WIDE), LOG2_E, -peak * LOG2_E), totals)
    if peak >= shortlist.values[count - 1]:
        for index in range(0, tokens, WIDE):
            contenders, lane = lanes_at_least(load(logits, index, WIDE), shortlist.values[count - 1]), index
            while contenders:
                if contenders & 1 and lane < tokens:
                    offer(shortlist, count, first_token + lane, logits[lane])
                contenders, lane = contenders >> 1, lane + 1
    return peak, sum_lanes(totals)
