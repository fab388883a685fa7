"""The ops that read packed weights."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from regard.kernels.cpu import linear, packing
from regard.kernels.cpu.blocks import Projection
from regard.kernels.cpu.formats import Matrix
from regard.kernels.cpu.functions import ACTIVATIONS
from regard.kernels.cpu.memory import aligned
from regard.ops.cpu.tensors import fits, rows_of
from regard.ops.dropout import Dropout
from regard.ops.tape import Tape
from regard.ops.weights import column_order, table_of


class Products:
    def __init__(self, tape: Tape) -> None:
        self._tape, self._weights = tape, tape.weights

    @property
    def _no_matrix(self) -> Matrix:
        """With a real one's fixed field, or the kernel would be compiled once more."""
        return Matrix._make([0] * len(Matrix._fields))._replace(saturates=self._weights.isa.saturates)

    def lookup(self, table: Tensor, ids: Tensor, scale: float = 1.0, residual: Tensor | None = None) -> Any:
        if not (fits(ids, None, dtype=torch.int64) and table.dim() == 2 and fits(residual, len(ids), table.shape[1])):
            return NotImplemented
        if self._weights.is_tied(table):
            plain, matrix = packing.Table(None, 0, len(table), table.shape[1], 0), self._weights.matrix(table)
        elif isinstance(table, Parameter):
            plain, matrix = self._weights.table(table), self._no_matrix
        elif fits(table, None, None):
            plain, matrix = table_of(table), self._no_matrix
        else:
            return NotImplemented
        out = self._tape.empty(ids, table.shape[1])
        call = packing.LookupCall(self._tape.count(ids), ids, plain, matrix, scale, rows_of(residual), rows_of(out))
        self._tape.add(packing.lookup, call)
        return out

    def _projection(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: float,
        activation: str | None = None,
        gated: bool = False,
        rectified: bool = False,
    ) -> Projection | None:
        if not isinstance(weight, Parameter) or weight.dim() != 2 or len(weight) % (1 + gated):
            return None
        if not (fits(x, None, weight.shape[1]) and fits(bias, len(weight))):
            return None
        matrix, order = self._weights.matrix(weight, gated, rectified), column_order(len(weight), gated)
        values = np.zeros(len(weight), np.float32) if bias is None else self._tape.fixed(bias).detach().numpy()
        added = aligned(values[order] + scale * matrix.offsets)
        return Projection(self._tape.count(x), rows_of(x), matrix, scale, added, ACTIVATIONS[activation])

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        residual: Tensor | None = None,
        gated: bool = False,
        scale: float = 1.0,
        rectified: bool = False,
        dropout: Dropout | None = None,
    ) -> Any:
        projection = self._projection(x, weight, bias, scale, activation, gated, rectified)
        if projection is None or dropout or not fits(residual, len(x), projection.matrix.outputs):
            return NotImplemented
        return self._linear(x, projection, residual)

    def _linear(self, x: Tensor, projection: Projection, residual: Tensor | None) -> Tensor:
        out = self._tape.empty(x, projection.matrix.outputs)
        call = linear.LinearCall(projection, rows_of(out), rows_of(residual))
        self._tape.add(linear.linear, call, projection.matrix.panels)
        return out
