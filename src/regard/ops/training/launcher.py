"""Gathers kernel calls and runs them as one program. Among them are matrix products at the training precision."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from regard.kernels.cpu.dropout import NO_DROP, Drop
from regard.kernels.cpu.functions import RELU
from regard.kernels.cpu.isa import InstructionSet
from regard.kernels.cpu.kernel import Kernel
from regard.kernels.cpu.rows import Rows
from regard.kernels.cpu.team import Launch, Program
from regard.kernels.cpu.tiles import tile_address
from regard.kernels.cpu.training import operands
from regard.kernels.cpu.training.activation import ActivationCall, activation_backward
from regard.kernels.cpu.training.operands import PackCall, Packed, pack_operand
from regard.kernels.cpu.training.product import ProductCall, product
from regard.ops.cpu.tensors import rows_of
from regard.ops.tape import Streamed, Tape
from regard.ops.training.buffers import Buffers
from regard.ops.weights import Weights

TrainingPrecision = Literal["float32", "bfloat16", "int16"]

_FORMATS = {"float32": operands.FLOAT, "bfloat16": operands.BFLOAT, "int16": operands.SHORT}


def fastest_precision(isa: InstructionSet) -> TrainingPrecision:
    return "bfloat16" if isa.bfloat_dot else "int16" if isa.short_dot else "float32"


def _laid_out(matrix: Tensor) -> tuple[Rows, bool]:
    """How a matrix `[lines, depth]` lies in memory: its rows, and whether they run across the depth."""
    line_stride, depth_stride = matrix.stride()
    if depth_stride == 1 and not (line_stride == 1 and matrix.shape[1] > 1):  # the transpose of one column
        return Rows(matrix, line_stride), False
    return (
        (Rows(matrix, depth_stride), True) if line_stride == 1 else (Rows(matrix.contiguous(), matrix.shape[1]), False)
    )


class Launcher(Tape):
    """Nothing runs until `run`, and `calls` keeps the tensors alive till then."""

    def __init__(self, precision: TrainingPrecision, isa: InstructionSet, threads: int) -> None:
        super().__init__(Weights("float32", isa, threads))
        self.precision = precision
        self.isa, self.buffers, self.calls = isa, Buffers(), list[tuple[Kernel, Any]]()
        self.number_format = _FORMATS[precision]
        self._tiles = [tile_address(operands.PRODUCTS[self.number_format], isa, across) for across in (False, True)]

    def empty(self, like: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.with_rows(self.rows(like), like.shape[0], *shape)

    def with_rows(self, rows: int, *shape: int) -> Tensor:
        """An empty tensor, of which so many rows will be used."""
        return self.buffers.empty(*shape)

    def rows(self, tensor: Tensor) -> int:
        """How many of its rows are in use. This and the next three are where a record would differ."""
        return tensor.shape[0]

    def derived(self, function: Callable[[int], int], number: int) -> int:
        return function(number)

    def drawn(self, draw: Callable[[], int]) -> int:
        return draw()

    def assumed(self, question: Callable[[NDArray[np.int64]], bool], table: Tensor) -> bool:
        return question(table.numpy())

    def _sizes(self, matrix: Tensor, across: bool) -> tuple[int, int]:
        return (matrix.shape[0], self.rows(matrix.T)) if across else (self.rows(matrix), matrix.shape[1])

    def add(self, kernel: Kernel, call: tuple[Any, ...], streamed: Streamed = None) -> None:
        self.calls.append((kernel, call))

    def program(self) -> tuple[Program, object]:
        """The calls so far, and what has to be kept for as long as they may run."""
        calls, self.calls = self.calls, []
        return Program([Launch.of(kernel, self.isa, call) for kernel, call in calls], self.weights.threads), calls

    def run(self) -> None:
        program, _kept = self.program()
        program.run()

    def gated(self, gradient: Tensor, out: Tensor, gain: float) -> Tensor:
        """The gradient of what went through a ReLU and dropout. Their result is zero just where the slope is."""
        result = self.empty(gradient, gradient.shape[1])
        parts = rows_of(out), RELU, False, NO_DROP, rows_of(gradient), rows_of(result), gain
        self.add(activation_backward, ActivationCall(self.rows(gradient), gradient.shape[1], *parts))
        return result

    def pack(self, matrix: Tensor, room: Tensor | None = None) -> Packed:
        """A matrix `[lines, depth]`, or the transpose of one, as the right side of products."""
        (source, across), number_format = _laid_out(matrix), self.number_format
        words, scales = operands.packed_size(matrix.shape[0], matrix.shape[1], number_format)
        if room is None or room.shape[0] < words + scales:
            room = self.buffers.empty(words + scales)
        lines, depth = self._sizes(matrix, across)
        steps = self.derived(functools.partial(operands.stretch_steps, number_format), depth)
        packed = Packed(room, room.data_ptr() + 4 * words, lines, depth, steps)
        self.add(pack_operand, PackCall(source, packed, across, self.number_format))
        return packed

    def multiply(
        self,
        left: Tensor,
        right: Packed,
        out: Tensor | None = None,
        scale: float = 1.0,
        accumulates: bool = False,
        bias: Tensor | None = None,
        floor: float = -math.inf,
        drop: Drop = NO_DROP,
        residual: Tensor | None = None,
        share: float = 1.0,
        line_sums: Tensor | None = None,
    ) -> Tensor:
        """`left @ right.T`, finished as `ProductCall` says."""
        rows, across = _laid_out(left)
        lines = self._sizes(left, across)[0]
        if line_sums is not None and not across:  # a matrix one number wide or high lies both ways at once
            rows, across = Rows(left.T.contiguous(), lines), True
        if out is None:
            out = self.buffers.empty(lines, right.lines) if across else self.empty(left, right.lines)
        settings = self._tiles[across], across, self.number_format, scale, accumulates, bias, floor, drop
        self.add(product, ProductCall(rows, lines, right, rows_of(out), *settings, rows_of(residual), share, line_sums))
        return out
