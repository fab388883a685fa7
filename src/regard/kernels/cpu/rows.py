"""Rows of floats, and tables of segments, as kernels see them."""

from typing import NamedTuple

from regard.kernels.cpu.kernel import Floats, Ints, inline
from regard.kernels.cpu.machine import address_of, at, prefetch
from regard.kernels.cpu.tasks import ceil_div, mirrored
from regard.kernels.cpu.tiles import PANEL
from regard.kernels.cpu.vector import LANES

TASK_ROWS = 8
SEGMENT_WORDS = 4  # first query, queries, first key, keys


class Rows(NamedTuple):
    data: Floats
    stride: int


NO_ROWS = Rows(None, 0)


@inline
def row_of(rows: Rows, index: int) -> Floats:
    return at(rows.data, index * rows.stride)


@inline
def rows_from(rows: Rows, first: int) -> Rows:
    """Null rows have no stride, so they stay null."""
    return Rows(row_of(rows, first), rows.stride)


@inline
def prefetch_rows(rows: Rows, count: int, column: int) -> None:
    """Asks for a panel's width of each of some rows, unless they are null."""
    for row in range(count if address_of(rows.data) else 0):
        for lane in range(column, column + PANEL, LANES):
            prefetch(at(row_of(rows, row), lane))


@inline
def task_rows(task: int, rows: int) -> range:
    return range(task * TASK_ROWS, min(rows, (task + 1) * TASK_ROWS))


@inline
def latest_rows(worker: Ints, task: int, rows: int) -> range:
    """The same, for a kernel that follows a product: it begins with what that wrote last."""
    return task_rows(mirrored(worker, task, ceil_div(rows, TASK_ROWS)), rows)
