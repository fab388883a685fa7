"""The CPU backend: checks each op's arguments and hands them to its kernel.

A method returns NotImplemented for what its kernel does not cover, and the op's plain definition then runs or
raises PyTorch's own error. No kernel sees a shape that it has not been promised.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from regard.kernels.cpu import rowwise, scan
from regard.ops.cpu.attention import Attention
from regard.ops.cpu.decoding import Decoding
from regard.ops.cpu.tensors import fits, rows_of
from regard.ops.dispatch import MethodBackend
from regard.ops.layout import Segments
from regard.ops.rule import FAR


class CpuBackend(Attention, Decoding, MethodBackend):
    def constant(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()

    def norm(self, x: Tensor, gain: Tensor, bias: Tensor | None, eps: float, centred: bool) -> Any:
        shape = gain.shape  # a row's, which may have several heads
        if not (gain.numel() and shape and fits(x, None, *shape)):
            return NotImplemented
        if not all(fits(part, *shape) and part.is_contiguous() for part in (gain, bias) if part is not None):
            return NotImplemented
        out, rows, groups = self._tape.empty(x, *shape), self._tape.count(x), shape[:-1].numel()
        call = rowwise.NormCall(rows, shape[-1], rows_of(x), rows_of(out), gain, bias, centred, eps, groups)
        self._tape.add(rowwise.norm, call)
        return out

    def waves(
        self, positions: Tensor, frequencies: Tensor, interleaved: bool = False, amplitude: float = 1.0, first: int = 0
    ) -> Any:
        if not (fits(positions, None, dtype=torch.int64) and fits(frequencies, None)):
            return NotImplemented
        out, rows = self._tape.empty(positions, 2 * len(frequencies)), self._tape.count(positions)
        call = rowwise.WavesCall(
            rows, positions, frequencies, len(frequencies), interleaved, amplitude, rows_of(out), first
        )
        self._tape.add(rowwise.waves, call)
        return out

    def rotate(self, x: Tensor, waves: Tensor, interleaved: bool = False) -> Any:
        if not (fits(x, None, None, None) and fits(waves, len(x), x.shape[2]) and x.shape[2] % 2 == 0):
            return NotImplemented
        _, heads, size = x.shape
        out = self._tape.empty(x, heads, size)
        call = rowwise.RotateCall(
            self._tape.count(x), heads, size, rows_of(x), rows_of(waves), rows_of(out), interleaved
        )
        self._tape.add(rowwise.rotate, call)
        return out

    def scan(
        self,
        x: Tensor,
        steps: Tensor,
        rates: Tensor,
        writes: Tensor,
        reads: Tensor,
        segments: Segments,
        states: Tensor | None,
    ) -> Any:
        if not (fits(rates, None, None) and rates.is_contiguous() and 0 < len(rates) <= scan.MAX_STATE):
            return NotImplemented
        (size, channels), table = rates.shape, segments.table
        wide, narrow = (
            (fits(each, len(x), channels) for each in (x, steps)),
            (fits(each, len(x), size) for each in (writes, reads)),
        )
        if not (all(wide) and all(narrow) and self._tape.covers(segments, len(x), FAR)):
            return NotImplemented
        if states is not None and not (fits(states, len(table), size, channels) and states.is_contiguous()):
            return NotImplemented
        out, inputs = (
            self._tape.empty(x, channels),
            (rows_of(x), rows_of(steps), rates, rows_of(writes), rows_of(reads)),
        )
        self._tape.add(
            scan.scan, scan.ScanCall(self._tape.count(table), table, channels, size, *inputs, states, rows_of(out))
        )
        return out

    def pool(self, x: Tensor, segments: Segments, largest: bool = False) -> Any:
        return self._pool(x, segments, rowwise.LARGEST if largest else rowwise.MEAN)

    def pick(self, x: Tensor, segments: Segments, last: bool = False) -> Any:
        return self._pool(x, segments, rowwise.LAST if last else rowwise.FIRST)

    def windows(self, x: Tensor, positions: Tensor) -> Any:
        if not (fits(x, None, None) and fits(positions, None, dtype=torch.int64)):
            return NotImplemented
        rows, out = self._tape.count(positions), self._tape.empty(positions, 3 * x.shape[1])
        if self._tape.count(x)[0] != 2 * rows[0]:  # a record has no rows yet, and only the engine fills them in
            return NotImplemented
        self._tape.add(rowwise.windows, rowwise.WindowsCall(rows, positions, x.shape[1], rows_of(x), rows_of(out)))
        return out

    def _pool(self, x: Tensor, segments: Segments, mode: int) -> Any:
        if not (fits(x, None, None) and self._tape.covers(segments, len(x), len(x))):
            return NotImplemented
        table = segments.table
        out, count = self._tape.empty(table, x.shape[1]), self._tape.count(table)
        self._tape.add(rowwise.pool, rowwise.PoolCall(count, table, x.shape[1], mode, rows_of(x), rows_of(out)))
        return out
