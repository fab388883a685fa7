"""Gathers kernel calls and runs them as one program. Among them are matrix products at the training precision."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from regard.kernels.cpu.dropout import NO_DROP, Drop
from regard.kernels.cpu.isa import InstructionSet
from regard.kernels.cpu.kernel import Kernel
from regard.kernels.cpu.rows import Rows
from regard.kernels.cpu.team import Launch, Program
from regard.kernels.cpu.tiles import PANEL, tile_address
from regard.kernels.cpu.training import operands
from regard.kernels.cpu.training.operands import PackCall, Packed, pack_operand
from regard.kernels.cpu.training.product import NO_ROWS, ProductCall, product
from regard.ops.tape import Streamed, Tape
from regard.ops.training.buffers import Buffers
from regard.ops.weights import Weights

TrainingPrecision = Literal["float32", "bfloat16", "int16"]

_FORMATS = {"float32": operands.FLOAT, "bfloat16": operands.BFLOAT, "int16": operands.SHORT}


def fastest_precision(isa: InstructionSet) -> TrainingPrecision:
    return "bfloat16" if isa.bfloat_dot else "int16" if isa.short_dot else "float32"


def rows_of(tensor: Tensor | None) -> Rows:
    return NO_ROWS if tensor is None else Rows(tensor, tensor.stride(0))


def _laid_out(matrix: Tensor) -> tuple[Rows, bool]:
    """How a matrix `[lines, depth]` lies in memory: its rows, and whether they run across the depth."""
    line_stride, depth_stride = matrix.stride()
    if depth_stride == 1:
        return Rows(matrix, line_stride), False
    return (
        (Rows(matrix, depth_stride), True) if line_stride == 1 else (Rows(matrix.contiguous(), matrix.shape[1]), False)
    )


class Launcher(Tape):
    """Nothing runs until `run`, and `calls` keeps the tensors alive till then."""

    def __init__(self, precision: TrainingPrecision, isa: InstructionSet, threads: int) -> None:
        super().__init__(Weights("float32", isa, threads))
        self.isa, self.buffers, self.calls = isa, Buffers(), list[tuple[Kernel, Any]]()
        self.number_format = _FORMATS[precision]
        self._tiles = [tile_address(operands.PRODUCTS[self.number_format], isa, across) for across in (False, True)]

    def empty(self, like: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.buffers.empty(like.shape[0], *shape)

    def add(self, kernel: Kernel, call: tuple[Any, ...], streamed: Streamed = None) -> None:
        self.calls.append((kernel, call))

    def program(self) -> tuple[Program, object]:
        """The calls so far, and what has to be kept for as long as they may run."""
        calls, self.calls = self.calls, []
        return Program([Launch.of(kernel, self.isa, call) for kernel, call in calls], self.weights.threads), calls

    def run(self) -> None:
        program, _kept = self.program()
        program.run()

    def pack(self, matrix: Tensor, room: Tensor | None = None) -> Packed:
        """A matrix `[lines, depth]`, or the transpose of one, as the right side of products."""
        (lines, depth), (source, across) = matrix.shape, _laid_out(matrix)
        stretch, steps = operands.stretch_of(depth, self.number_format)
        columns = math.ceil(depth / stretch) * math.ceil(lines / PANEL) * PANEL
        if room is None or len(room) < columns * (steps + 1):
            room = self.buffers.empty(columns * (steps + 1))
        packed = Packed(room, room.data_ptr() + 4 * columns * steps, lines, depth, stretch, steps)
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
        (rows, across), lines = _laid_out(left), left.shape[0]
        if line_sums is not None and not across:  # a matrix one number wide or high lies both ways at once
            rows, across = Rows(left.T.contiguous(), lines), True
        out = self.buffers.empty(lines, right.lines) if out is None else out
        settings = self._tiles[across], across, self.number_format, scale, accumulates, bias, floor, drop
        self.add(product, ProductCall(rows, lines, right, rows_of(out), *settings, rows_of(residual), share, line_sums))
        return out
