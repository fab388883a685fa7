"""Draws a token from a row of logits, as `ops.decoding.drawn` defines it. Nothing is ever sorted.

The draw is a race, so it depends only on the tokens that come close to winning it. The logits may therefore be an
int8 preview, of which those few are settled: worked out again exactly.
"""

import math
from typing import NamedTuple

import numpy as np

from regard.kernels.cpu.access import load, store, store_at_least
from regard.kernels.cpu.blocks import Projection
from regard.kernels.cpu.dropout import Drop, random_bits, seed_of
from regard.kernels.cpu.functions import LOG2_E, exp2
from regard.kernels.cpu.kernel import Bytes, Floats, inline
from regard.kernels.cpu.linear import multiply_column
from regard.kernels.cpu.machine import at
from regard.kernels.cpu.ranking import Ranking, clear, offer, peak_of
from regard.kernels.cpu.rescore import SAFETY
from regard.kernels.cpu.vector import LANES, WIDE, fma, lanes_at_least, minimum, splat, sum_lanes, where_at_least
from regard.kernels.noise import RACE_RANGE, STRIDE

TEMPERATURE, TOP_K, TOP_P, MIN_P, KEY, BARRED = range(6)
MOST_BARRED = 8
SETTINGS = BARRED + MOST_BARRED
FINALISTS = 16
LEAST_WEIGHT = 1e-30
LONGEST_STRIDE = 2.0**-12  # of a bisection, down from the top, where a floor most often is


class Row(NamedTuple):
    """In a thread's scratch. Each array has room for a vector more than the vocabulary."""

    size: int
    logits: Floats
    weights: Floats  # relative to the peak's, at the temperature
    spare: Floats
    is_settled: Bytes
    error: Floats  # the largest that settling has shown
    finalists: Ranking
    exact: Projection  # with the hidden state encoded in `room`. It has no panels if the logits are exact
    room: Floats


@inline
def settle(row: Row, token: int) -> float:
    """Makes a logit exact, and returns how much it rose."""
    change = 0.0
    if row.exact.matrix.panel_count and not row.is_settled[token] and row.logits[token] > -math.inf:
        exact = multiply_column(row.exact, token, row.room)
        change, row.logits[token], row.is_settled[token] = exact - row.logits[token], exact, 1
        row.error[0] = max(row.error[0], abs(change))
    return change


@inline
def _settle_between(row: Row, low: float, high: float) -> float:
    """Returns the highest of those that it settled."""
    highest = np.float32(-math.inf)
    for index in range(0, row.size, WIDE):
        x, token = load(row.logits, index, WIDE), index
        inside = lanes_at_least(x, low) & lanes_at_least(high, x)
        while inside:
            if inside & 1:
                settle(row, token)
                highest = max(highest, row.logits[token])
            inside, token = inside >> 1, token + 1
    return highest  # type: ignore[return-value]


@inline
def _tally(weights: Floats, size: int, floor: float) -> tuple[float, float]:
    """How many of the weights reach the floor, and their sum."""
    counts, masses = splat(0.0, WIDE), splat(0.0, WIDE)
    for index in range(0, size, WIDE):
        x = load(weights, index, WIDE)
        counts += where_at_least(x, floor, 1.0)
        masses += where_at_least(x, floor, x)
    return sum_lanes(counts), sum_lanes(masses)


@inline
def _highest_floor(
    weights: Floats, size: int, low: float, count: float, mass: float, spare: Floats
) -> tuple[float, Floats, int]:
    """The least of the fewest weights that are `count` in number and `mass` in sum, by bisection; and those weights."""
    high, kept_high = 1.001, 0.0
    while size - kept_high > 1 and high > low * (1 + 1e-7):
        middle = max(math.sqrt(low * high), high * LONGEST_STRIDE)
        kept, total = _tally(weights, size, middle)
        if kept < count or total < mass:
            high, kept_high = middle, kept
        else:  # so that later rounds have fewer to look at
            low, end, size = middle, size, 0
            for index in range(0, end, LANES):
                size += store_at_least(at(spare, size), load(weights, index, LANES), low)
            weights = spare
            store(weights, size, splat(0.0, WIDE))
    least = 1.0
    for index in range(size):
        least = min(least, weights[index])
    return max(low, least), weights, size


@inline
def _weigh(row: Row, settings: Floats, peak: float) -> float:
    """Works out the weights, and returns the least that top-k, top-p and min-p keep."""
    factor, totals = LOG2_E / settings[TEMPERATURE], splat(0.0, WIDE)
    for index in range(0, row.size, WIDE):
        x = exp2(minimum(0.0, load(row.logits, index, WIDE) - peak) * factor)
        store(row.weights, index, x)
        totals += x
    floor, weights, size, total = LEAST_WEIGHT, row.weights, row.size, sum_lanes(totals)
    if 0 < settings[TOP_K] < size:
        floor, weights, size = _highest_floor(weights, size, floor, float(settings[TOP_K]), 0.0, row.spare)
        total = _tally(weights, size, floor)[1]
    if settings[TOP_P] < 1:
        floor = _highest_floor(weights, size, floor, 1.0, float(settings[TOP_P] * total), row.spare)[0]
    return max(floor, float(settings[MIN_P]))


@inline
def _race(row: Row, settings: Floats, floor: float) -> int:
    """The token whose weight, over its own exponential variate, is greatest."""
    temperature, finalists, times, bar = float(settings[TEMPERATURE]), row.finalists, row.spare, np.float32(0)
    seed, doubt = seed_of(Drop(int(settings[KEY]), 0, 1.0), 0, 0), math.exp(SAFETY * row.error[0] / temperature)
    clear(finalists, FINALISTS)
    for index in range(0, row.size, WIDE):
        x, token = load(row.weights, index, WIDE), index
        racers = lanes_at_least(x, floor)
        if racers:
            shares = fma(random_bits(seed + index * STRIDE, x, 1), 1 / RACE_RANGE, 0.5 / RACE_RANGE)
            racers &= lanes_at_least(x, shares * bar)  # a variate exceeds its share
            store(times, 0, shares)
        while racers:
            if racers & 1:
                offer(finalists, FINALISTS, token, row.weights[token] / -math.log1p(-times[token - index]))
                bar = np.float32(finalists.values[0] / doubt)
            racers, token = racers >> 1, token + 1
    winner, best = finalists.tokens[0], 0.0
    for place in range(FINALISTS):
        if finalists.values[place] * doubt > best:
            pace = finalists.values[place] * math.exp(settle(row, finalists.tokens[place]) / temperature)
            if pace > best:
                winner, best = finalists.tokens[place], pace
    return int(winner)


@inline
def sample(row: Row, settings: Floats, likeliest: int) -> int:
    """A winner near the floor might lie on either side of it. The floor is then settled, and the race is run again."""
    for place in range(BARRED, SETTINGS):
        if 0 <= settings[place] < row.size:
            row.logits[int(settings[place])] = -math.inf
    temperature, margin, token = float(settings[TEMPERATURE]), SAFETY * float(row.error[0]), 0
    peak = row.logits[likeliest] if row.logits[likeliest] > -math.inf else peak_of(row.logits, row.size)
    if margin:
        peak = _settle_between(row, peak - margin, math.inf)
    for slack in (margin, 0.0):
        floor = _weigh(row, settings, peak)
        edge = peak + temperature * math.log(floor)
        token = _race(row, settings, max(LEAST_WEIGHT, floor * math.exp(-slack / temperature)))
        if not slack or floor == LEAST_WEIGHT or row.logits[token] > edge + slack:
            break
        _settle_between(row, edge - slack, edge + slack)
    return token
