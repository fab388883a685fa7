"""Memory for the tensors of a training step, which is used again: fresh pages cost more than the sums put in them."""

import bisect
import math
import weakref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from regard.kernels.cpu.memory import allocate

HEADROOM = 1.1  # batches differ a little in size
LOOSEST_FIT = 1.5
STAGGER = 80  # floats between the starts of successive blocks, which would otherwise share cache sets


class Buffers:
    pooled_from = 1 << 14  # floats. The system's allocator keeps smaller pieces by itself
    loosest_fit = LOOSEST_FIT

    def __init__(self) -> None:
        self._free: list[NDArray[np.float32]] = []  # by size, and among equals the last freed first
        self._returned: list[NDArray[np.float32]] = []  # a tensor may die at any moment, in any thread
        self._made = 0

    def empty(self, *shape: int) -> Tensor:
        """A float32 tensor, whose memory comes back when nothing refers to it."""
        size = math.prod(shape)
        if size < self.pooled_from:
            return torch.empty(shape)
        block = self._block(size)
        array = block[:size].reshape(shape)
        weakref.finalize(array, self._returned.append, block).atexit = False
        return torch.from_numpy(array)

    def _block(self, size: int) -> NDArray[np.float32]:
        while self._returned:
            bisect.insort_left(self._free, self._returned.pop(0), key=len)
        place = bisect.bisect_left(self._free, size, key=len)
        if place < len(self._free) and len(self._free[place]) <= size * self.loosest_fit:
            return self._free.pop(place)
        return self._new_block(size, place)

    def _new_block(self, size: int, place: int) -> NDArray[np.float32]:
        if place and len(self._free[place - 1]) * LOOSEST_FIT >= size:
            del self._free[place - 1]  # outgrown
        return self._allocate(int(size * HEADROOM))

    def _allocate(self, size: int) -> NDArray[np.float32]:
        self._made += 1
        skipped = self._made % 32 * STAGGER
        return allocate(4 * (size + skipped)).view(np.float32)[skipped:]
