"""Cross-entropy with label smoothing, which turns rows of logits into their own gradients."""

import math
from typing import NamedTuple

import numpy as np

from regard.kernels.cpu.access import load_before, store_before
from regard.kernels.cpu.functions import LOG2_E, exp2
from regard.kernels.cpu.kernel import Floats, Ints, Kernel
from regard.kernels.cpu.machine import at, prefetch
from regard.kernels.cpu.rows import TASK_ROWS, Rows, row_of, task_rows
from regard.kernels.cpu.tasks import ceil_div, claim
from regard.kernels.cpu.vector import LANES, WIDE, fma, keep_first, max_lanes, maximum, splat, sum_lanes


class LossCall(NamedTuple):
    rows: int
    vocabulary: int
    logits: Rows
    targets: Ints
    smoothing: float
    share: float  # multiplies the loss and its gradients
    losses: Floats  # workspace
    total: Floats
    accumulates: int  # onto what `total` holds


@Kernel
def softmax_loss(call: LossCall, worker: Ints) -> None:
    size, smoothing, share = call.vocabulary, np.float32(call.smoothing), np.float32(call.share)
    for task in claim(worker, ceil_div(call.rows, TASK_ROWS)):
        for row in task_rows(task, call.rows):
            logits, target = row_of(call.logits, row), call.targets[row]
            peaks, sums, totals = splat(-math.inf, WIDE), splat(0.0, WIDE), splat(0.0, WIDE)
            for index in range(0, size, WIDE):
                x = load_before(logits, index, size, WIDE)
                sums += x
                peaks = maximum(keep_first(x, size - index, -math.inf) if index + WIDE > size else x, peaks)
            peak = max_lanes(peaks)
            wanted = (1 - smoothing) * logits[target] + smoothing * sum_lanes(sums) / size
            for index in range(0, size, WIDE):
                prefetch(at(logits, call.logits.stride + index))  # the next row, while this one is in the cache
                prefetch(at(logits, call.logits.stride + index + LANES))
                x = exp2((load_before(logits, index, size, WIDE) - peak) * LOG2_E)
                store_before(logits, index, size, x)
                totals += keep_first(x, size - index, 0.0) if index + WIDE > size else x
            total = sum_lanes(totals)
            call.losses[row] = peak - wanted + np.log(total)
            inverse, spread = share / total, -share * smoothing / np.float32(size)
            for index in range(0, size, WIDE):
                store_before(logits, index, size, fma(load_before(logits, index, size, WIDE), inverse, spread))
            logits[target] -= share * (1 - smoothing)
    for _ in claim(worker, 1):
        summed = 0.0
        for row in range(call.rows):
            summed += call.losses[row]
        call.total[0] = summed * call.share + (call.total[0] if call.accumulates else 0)
