"""Makes a shortlist exact. The vocabulary was previewed in integers, and only the tokens that matter are redone."""

import math
from typing import NamedTuple

from regard.kernels.cpu.blocks import Projection, encode_rows
from regard.kernels.cpu.kernel import Floats, Ints, Kernel
from regard.kernels.cpu.linear import multiply_column
from regard.kernels.cpu.ranking import Ranking, clear, list_of, offer
from regard.kernels.cpu.tasks import claim, scratch

# The best few are redone whatever their scores, to show how large the preview's errors are. They alone correct the
# softmax's sum, which must not depend on how many tokens another request in the batch wants.
ALWAYS = 4
SAFETY = 6.0  # a token can still win if it is within this many times the largest error seen


class RescoreCall(NamedTuple):
    projection: Projection
    listed: int
    shortlist: Ranking  # [rows, listed], with the preview's log-probabilities
    normalisers: Floats  # of the preview
    wanted: int
    best: Ranking  # [rows, wanted]


@Kernel
def rescore(call: RescoreCall, worker: Ints) -> None:
    room, wanted = scratch(worker), call.wanted
    for row in claim(worker, call.projection.rows[0]):
        shortlist, best = list_of(call.shortlist, row, call.listed), list_of(call.best, row, wanted)
        encode_rows(call.projection, row, (0, 1), room, room)
        clear(best, wanted)
        total, error = 1.0, 0.0
        for place in range(call.listed):
            token, preview = shortlist.tokens[place], shortlist.values[place]
            if place >= max(wanted, ALWAYS) and preview + SAFETY * error < best.values[wanted - 1]:
                break
            exact = multiply_column(call.projection, token, room) - call.normalisers[row]
            total += math.exp(exact) - math.exp(preview) if place < ALWAYS else 0.0
            error = max(error, abs(exact - preview))
            offer(best, wanted, token, exact)
        for place in range(wanted):
            best.values[place] -= math.log(total)
