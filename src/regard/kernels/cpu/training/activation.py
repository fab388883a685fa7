"""`dropout(activation(x)) + residual`, and its gradient."""

from typing import NamedTuple

from regard.kernels.cpu.access import load_before, store_before
from regard.kernels.cpu.dropout import Drop, dropped, seed_of
from regard.kernels.cpu.functions import IDENTITY, activate, slope
from regard.kernels.cpu.kernel import Ints, Kernel
from regard.kernels.cpu.machine import address_of, at
from regard.kernels.cpu.rows import TASK_ROWS, Rows, latest_rows, row_of
from regard.kernels.cpu.tasks import ceil_div, claim
from regard.kernels.cpu.vector import WIDE


class ActivationCall(NamedTuple):
    rows: int
    width: int  # of the result
    x: Rows  # if gated, the gates and then the values
    activation: int
    gated: int
    drop: Drop
    other: Rows  # forward, the residual, which may be null; backward, the result's gradient
    out: Rows
    gain: float = 1.0  # backward, of a gradient that the activation passes


@Kernel
def activation_forward(call: ActivationCall, worker: Ints) -> None:
    width = call.width
    for task in claim(worker, ceil_div(call.rows, TASK_ROWS)):
        for row in latest_rows(worker, task, call.rows):
            x, seed = row_of(call.x, row), seed_of(call.drop, row, 0)
            for index in range(0, width, WIDE):
                y = activate(load_before(x, index, width, WIDE), call.activation)
                if call.gated:
                    y *= load_before(at(x, width), index, width, WIDE)
                y = dropped(call.drop, seed, index, y)
                if address_of(call.other.data):
                    y += load_before(row_of(call.other, row), index, width, WIDE)
                store_before(row_of(call.out, row), index, width, y)


@Kernel
def activation_backward(call: ActivationCall, worker: Ints) -> None:
    """For dropout alone, x may be null."""
    width = call.width
    for task in claim(worker, ceil_div(call.rows, TASK_ROWS)):
        for row in latest_rows(worker, task, call.rows):
            x, out, seed = row_of(call.x, row), row_of(call.out, row), seed_of(call.drop, row, 0)
            for index in range(0, width, WIDE):
                gradient = dropped(call.drop, seed, index, load_before(row_of(call.other, row), index, width, WIDE))
                if call.gated or call.activation != IDENTITY:
                    gate = load_before(x, index, width, WIDE)
                    if call.gated:
                        store_before(at(out, width), index, width, gradient * activate(gate, call.activation))
                        gradient *= load_before(at(x, width), index, width, WIDE)
                    gradient *= slope(gate, call.activation) * call.gain
                store_before(out, index, width, gradient)
