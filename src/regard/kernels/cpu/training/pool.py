"""The gradient of taking each segment's mean, or its first or last row."""

from regard.kernels.cpu.access import load_before, store_before
from regard.kernels.cpu.kernel import Ints, Kernel
from regard.kernels.cpu.rows import SEGMENT_WORDS, row_of
from regard.kernels.cpu.rowwise import LAST, MEAN, PoolCall
from regard.kernels.cpu.tasks import claim
from regard.kernels.cpu.vector import WIDE


@Kernel
def pool_backward(call: PoolCall, worker: Ints) -> None:
    """`out` holds the result's gradient, and that of x is written."""
    for index in claim(worker, call.segment_count[0]):
        first, count = call.segments[index * SEGMENT_WORDS], call.segments[index * SEGMENT_WORDS + 1]
        for row in range(count):
            share = 1 / count if call.mode == MEAN else 1.0 if row == (count - 1) * (call.mode == LAST) else 0.0
            for column in range(0, call.width, WIDE):
                gradient = load_before(row_of(call.out, index), column, call.width, WIDE)
                store_before(row_of(call.x, first + row), column, call.width, gradient * share)
