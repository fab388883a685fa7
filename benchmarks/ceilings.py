"""What this machine can do at most: multiply-adds with every operand in the nearest cache, and reading memory."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numba

from regard.kernels.cpu import isa
from regard.kernels.cpu.machine import call_address
from regard.kernels.cpu.memory import allocate
from regard.kernels.cpu.team import default_threads
from regard.kernels.cpu.tiles import (
    PANEL,
    PANEL_VECTORS,
    STEP_BYTES,
    STREAMING,
    TILE_ROWS,
    Product,
    TileCall,
    tile_address,
)

_STREAMED_BYTES = 512 << 20  # by each thread: far more than any cache
_DEPTH = 96  # steps of a panel that fits the level-1 cache
_STREAMED_DEPTH = 256
_CALLS = 1 << 18
_PRODUCTS_IN_A_WORD = {Product.FLOAT: 1, Product.BFLOAT: 2, Product.BYTE: 4, Product.RUNS: 4}
_REPEATS = 7


def measure() -> dict[str, float]:
    """Operations a second in each precision, and bytes a second from memory, on all cores."""
    narrow = Product.BFLOAT if isa.chosen().bfloat_dot else Product.FLOAT
    whole = Product.RUNS if isa.chosen().saturates else Product.BYTE
    products = {"float32": Product.FLOAT, "bfloat16": narrow, "int8": whole}
    ceilings = {name: _rate(_multiply(product)) for name, product in products.items()}
    return ceilings | {"memory": _rate(_stream())}


def _rate(work: Callable[[int], float]) -> float:
    """Runs the work on every core at once. Given its thread's number, it returns how much it did."""
    threads, rates = default_threads(), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_REPEATS):
            start = time.perf_counter()
            done = sum(pool.map(work, range(threads)))
            rates.append(done / (time.perf_counter() - start))
    return statistics.median(rates)


@numba.njit(nogil=True)
def _repeat(tile: int, rows: int, panel: int, step: int, calls: int, room: int) -> None:
    """Calls a tile over and over, moving on `step` bytes through the weights each time."""
    for call in range(calls):
        form, depth = (STREAMING, _STREAMED_DEPTH) if step else (PANEL_VECTORS, _DEPTH)
        weights, pace = panel + call * step, step // depth
        start, out, ahead = room + 4096, room + 8192, weights + step
        call_address(
            tile, TileCall(rows, form, room, 4 * _DEPTH, weights, depth, start, 0, out, STEP_BYTES, ahead, pace)
        )


def _work(product: Product, rows: int, step: int, calls: int, done: float) -> Callable[[int], float]:
    tile = tile_address(product, isa.chosen())
    panels = [allocate(step * calls + _DEPTH * STEP_BYTES) for _ in range(default_threads())]
    rooms = [allocate(16384) for _ in panels]
    for panel in panels:
        panel[:] = 0x3C  # untouched pages would all be the same page

    def work(thread: int) -> float:
        _repeat(tile, rows, panels[thread].ctypes.data, step, calls, rooms[thread].ctypes.data)
        return done

    return work


def _multiply(product: Product) -> Callable[[int], float]:
    operations = 2 * TILE_ROWS * PANEL * _DEPTH * _PRODUCTS_IN_A_WORD[product]
    return _work(product, TILE_ROWS, 0, _CALLS, _CALLS * operations)


def _stream() -> Callable[[int], float]:
    step = _STREAMED_DEPTH * STEP_BYTES
    return _work(Product.BYTE, 1, step, _STREAMED_BYTES // step, _STREAMED_BYTES)
