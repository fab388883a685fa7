"""The vocabulary product fused with log-softmax and top-k, so that the logits never leave the cache."""

import math
from typing import NamedTuple

from regard.kernels.cpu.blocks import Projection, block_height, encode_rows, encode_together
from regard.kernels.cpu.formats import BYTE
from regard.kernels.cpu.kernel import Floats, Ints, Kernel, inline
from regard.kernels.cpu.linear import SCRATCH_END, multiply_panel
from regard.kernels.cpu.machine import address_of, as_floats, at
from regard.kernels.cpu.ranking import Ranking, clear, list_of, offer, summarise
from regard.kernels.cpu.rows import TASK_ROWS, Rows, task_rows
from regard.kernels.cpu.tasks import ID, TEAM_SIZE, ceil_div, claim, scratch, shared_scratch
from regard.kernels.cpu.tiles import PANEL
from regard.kernels.cpu.vector import LANES, WIDE

SPAN = 8 * PANEL  # tokens in a task. Fixed, so that the softmax's sum is grouped alike in every batch
LOGITS, LOGITS_STRIDE = SCRATCH_END, SPAN + WIDE + LANES


class PredictCall(NamedTuple):
    projection: Projection
    skipped: int  # spans at the start, which have no chance
    wanted: int
    best: Ranking  # [rows, wanted], with log-probabilities
    normalisers: Floats
    targets: Ints  # may be null
    target_scores: Floats
    shortlists: Ranking  # workspace, [threads, rows, wanted]
    peaks: Floats  # workspace, [rows, spans]
    totals: Floats  # workspace, [rows, spans]


@inline
def _conclude(call: PredictCall, row: int, spans: int, threads: int) -> None:
    peaks, totals, count = at(call.peaks, row * spans), at(call.totals, row * spans), call.wanted
    peak, total = peaks[0], 0.0
    for span in range(spans):
        peak = max(peak, peaks[span])
    for span in range(spans):
        total += totals[span] * math.exp(peaks[span] - peak)
    call.normalisers[row] = peak + math.log(total)
    normaliser, best = call.normalisers[row], list_of(call.best, row, count)
    clear(best, count)
    for thread in range(threads):
        shortlist = list_of(call.shortlists, thread * call.projection.rows[0] + row, count)
        for place in range(count):
            offer(best, count, shortlist.tokens[place], shortlist.values[place])
    for place in range(count):
        best.values[place] -= normaliser
    if address_of(call.targets):
        call.target_scores[row] -= normaliser


@Kernel
def predict(call: PredictCall, worker: Ints) -> None:
    projection, room, threads, count = call.projection, scratch(worker), worker[TEAM_SIZE], call.wanted
    rows, vocabulary = projection.rows[0], projection.matrix.outputs
    spans, height, encoded = ceil_div(vocabulary, SPAN) - call.skipped, block_height(projection, threads), -1
    for thread in claim(worker, threads):
        clear(list_of(call.shortlists, thread * rows, count), rows * count)
    is_shared = encode_together(projection, worker)
    block = shared_scratch(worker) if is_shared else room
    for task in claim(worker, ceil_div(rows, height) * spans):
        first, span = task // spans * height, task % spans
        taken, first_token = min(height, rows - first), (call.skipped + span) * SPAN
        tokens = min(SPAN, vocabulary - first_token)
        if first != encoded and not is_shared:
            encode_rows(projection, first, (0, taken), room, block)
            encoded = first
        out = Rows(at(room, LOGITS - first_token), LOGITS_STRIDE)
        for panel in range(first_token // PANEL, ceil_div(first_token + tokens, PANEL)):
            multiply_panel(projection, panel, taken, block, room, out, Rows(as_floats(0), 0), 0)
        for row in range(first, first + taken):
            logits = at(room, LOGITS + (row - first) * LOGITS_STRIDE)
            shortlist = list_of(call.shortlists, worker[ID] * rows + row, count)
            peak, total = summarise(logits, first_token, tokens, shortlist, count, projection.matrix.row_format == BYTE)
            call.peaks[row * spans + span], call.totals[row * spans + span] = peak, total
            if address_of(call.targets) and 0 <= call.targets[row] - first_token < tokens:
                call.target_scores[row] = logits[call.targets[row] - first_token]
    for task in claim(worker, ceil_div(rows, TASK_ROWS)):
        for row in task_rows(task, rows):
            _conclude(call, row, spans, threads)
