"""A list of cache lines that will be needed soon. A tile prefetches one at each step, so memory is never idle.

A burst of prefetches would not do: the core stalls as soon as a dozen are under way.
"""

from regard.kernels.cpu.kernel import Floats, Ints, inline
from regard.kernels.cpu.machine import CACHE_LINE, address_of, at
from regard.kernels.cpu.rows import Rows, row_of
from regard.kernels.cpu.tiles import PANEL, PANEL_VECTORS

MOST_WISHES = 1 << 13
WISH_FLOATS = 2 * MOST_WISHES + PANEL


@inline
def wish_for(wishes: Ints, count: int, rows: Rows, height: int, width: int) -> int:
    """Adds some floats of each of some rows, unless they are null. Returns the list's new length."""
    for row in range(height if address_of(rows.data) else 0):
        for column in range(0, width, PANEL):
            if count < MOST_WISHES:
                first = address_of(at(row_of(rows, row), column))
                for line in range(PANEL_VECTORS):
                    wishes[count + line] = first + line * CACHE_LINE
                count += PANEL_VECTORS
    return count


@inline
def wish_for_run(wishes: Ints, count: int, first: Floats, floats: int) -> int:
    return wish_for(wishes, count, Rows(first, 0), 1, floats)
