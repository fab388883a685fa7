"""The gradients of LayerNorm and RMSNorm."""

from typing import NamedTuple

import numpy as np

from regard.kernels.cpu.access import load_before, store_before
from regard.kernels.cpu.kernel import Floats, Ints, Kernel
from regard.kernels.cpu.machine import address_of, at
from regard.kernels.cpu.rows import Rows, row_of
from regard.kernels.cpu.rowwise import NormCall
from regard.kernels.cpu.statistics import standardising
from regard.kernels.cpu.tasks import ceil_div, claim, mirrored
from regard.kernels.cpu.vector import WIDE, fma, splat, sum_lanes

SUMMED_ROWS = 64  # whose parameter gradients one task adds up, so that the thread count changes no sum


class NormGradientCall(NamedTuple):
    forward: NormCall
    gradient: Rows
    out: Rows
    partials: Floats  # workspace, [tasks, 2, width]
    gain_gradient: Floats
    bias_gradient: Floats
    residual: Rows  # added to `out`, if not null


@Kernel
def norm_backward(call: NormGradientCall, worker: Ints) -> None:
    norm = call.forward
    rows, width, tasks = norm.rows[0], norm.width, ceil_div(norm.rows[0], SUMMED_ROWS)
    for claimed in claim(worker, tasks):
        task = mirrored(worker, claimed, tasks)
        gains, biases = at(call.partials, 2 * task * width), at(call.partials, (2 * task + 1) * width)
        for index in range(0, 2 * width, WIDE):
            store_before(gains, index, 2 * width, splat(0.0, WIDE))
        for row in range(task * SUMMED_ROWS, min(rows, (task + 1) * SUMMED_ROWS)):
            x, gradient, out = row_of(norm.x, row), row_of(call.gradient, row), row_of(call.out, row)
            mean, factor = standardising(x, width, norm.centred, norm.eps)
            totals, along = splat(0.0, WIDE), splat(0.0, WIDE)
            for index in range(0, width, WIDE):
                unit, given = (
                    (load_before(x, index, width, WIDE) - mean) * factor,
                    load_before(gradient, index, width, WIDE),
                )
                store_before(gains, index, width, fma(given, unit, load_before(gains, index, width, WIDE)))
                store_before(biases, index, width, given + load_before(biases, index, width, WIDE))
                given *= load_before(norm.gain, index, width, WIDE)
                totals, along = totals + given, fma(given, unit, along)
            # The result cannot move along itself, nor, if centred, along the ones.
            shift = sum_lanes(totals) / np.float32(width) if norm.centred else np.float32(0)
            turn = sum_lanes(along) / np.float32(width) * factor
            for index in range(0, width, WIDE):
                given = load_before(gradient, index, width, WIDE) * load_before(norm.gain, index, width, WIDE)
                moved = given - shift - (load_before(x, index, width, WIDE) - mean) * turn
                moved *= factor
                if address_of(call.residual.data):
                    moved += load_before(row_of(call.residual, row), index, width, WIDE)
                store_before(out, index, width, moved)
    for task in claim(worker, 2 * ceil_div(width, WIDE)):
        total, index, half = splat(0.0, WIDE), task // 2 * WIDE, task % 2
        for part in range(tasks):
            total += load_before(at(call.partials, (2 * part + half) * width), index, width, WIDE)
        store_before(call.bias_gradient if half else call.gain_gradient, index, width, total)
