"""Picks tokens from whole rows of logits: the best few, or one drawn at random."""

import math
from typing import NamedTuple

from regard.kernels.cpu.access import load_before, store
from regard.kernels.cpu.blocks import Projection, encode_rows
from regard.kernels.cpu.kernel import Floats, Ints, Kernel, inline
from regard.kernels.cpu.linear import SCRATCH_END
from regard.kernels.cpu.machine import address_of, as_bytes, as_ints, at
from regard.kernels.cpu.ranking import Ranking, clear, list_of, summarise
from regard.kernels.cpu.rescore import ALWAYS
from regard.kernels.cpu.rows import Rows, row_of
from regard.kernels.cpu.sampling import FINALISTS, TEMPERATURE, Row, sample, settle
from regard.kernels.cpu.tasks import SCRATCH_FLOATS, ceil_div, claim, scratch
from regard.kernels.cpu.vector import LANES, WIDE, splat

# Places in a thread's scratch, in floats, after what a product needs.
FINALIST_TOKENS = SCRATCH_END
FINALIST_VALUES = FINALIST_TOKENS + 2 * FINALISTS
ERROR = FINALIST_VALUES + FINALISTS
ARRAYS = ERROR + LANES
MAX_VOCABULARY = (SCRATCH_FLOATS - ARRAYS) * 4 // 13 - 4 * WIDE  # three floats and a byte for each token


class ChooseCall(NamedTuple):
    rows: Ints
    logits: Rows
    vocabulary: int
    sampling: Rows  # a row of settings for each row of logits
    wanted: int
    best: Ranking  # [rows, wanted], with logits
    normalisers: Floats  # if null, `best` has log-probabilities
    exact: Projection  # that the logits are a preview of, if it has any panels


@inline
def _row_in(call: ChooseCall, room: Floats) -> Row:
    stride, first = (ceil_div(call.vocabulary, WIDE) + 1) * WIDE, at(room, ARRAYS)
    weights, spare, flags = at(first, stride), at(first, 2 * stride), as_bytes(at(first, 3 * stride))
    finalists = Ranking(as_ints(at(room, FINALIST_TOKENS)), at(room, FINALIST_VALUES))
    return Row(call.vocabulary, first, weights, spare, flags, at(room, ERROR), finalists, call.exact, room)


@inline
def _settle_best(row: Row, number: int) -> float:
    """Settles the best few, which shows how far off the preview is. Returns the softmax's log-sum."""
    encode_rows(row.exact, number, (0, 1), row.room, row.room)
    for index in range(0, row.size, WIDE):
        store(row.is_settled, index, splat(0.0, WIDE))
    clear(row.finalists, ALWAYS)
    peak, total = summarise(row.logits, 0, row.size, row.finalists, ALWAYS, True)
    for place in range(ALWAYS):
        total += math.exp(row.finalists.values[place] - peak) * math.expm1(settle(row, row.finalists.tokens[place]))
    return peak + math.log(total)


@Kernel
def choose(call: ChooseCall, worker: Ints) -> None:
    row = _row_in(call, scratch(worker))
    for number in claim(worker, call.rows[0]):
        for index in range(0, row.size, WIDE):
            store(row.logits, index, load_before(row_of(call.logits, number), index, row.size, WIDE))
        best, settings, row.error[0] = list_of(call.best, number, call.wanted), row_of(call.sampling, number), 0
        if call.exact.matrix.panel_count:
            normaliser = _settle_best(row, number)
            best.tokens[0] = row.finalists.tokens[0]
        else:
            clear(best, call.wanted)
            peak, total = summarise(row.logits, 0, row.size, best, call.wanted, False)
            normaliser = peak + math.log(total)
        if settings[TEMPERATURE] > 0 or call.exact.matrix.panel_count:
            best.tokens[0] = sample(row, settings, best.tokens[0])
            best.values[0] = row.logits[best.tokens[0]]
        if address_of(call.normalisers):
            call.normalisers[number] = normaliser
        else:
            best.values[0] -= normaliser
