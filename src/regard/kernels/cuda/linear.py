"""A product of few rows with all that follows it, and the same ending for a product that cuBLAS made."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from regard.kernels.cuda.functions import activated

MOST_ROWS = 64  # up to which reading the weights is all the work
_ENDED_AT_ONCE = 1024


@triton.jit
def _end(y, value, bias, residual, out, row, column, inside, outputs, residual_stride, ACTIVATION: tl.constexpr):
    """Stores `activation(y + bias) + residual`. If there is a `value`, y is its gate."""
    if bias is not None:
        y += tl.load(bias + column, column < outputs, 0.0)
    y = activated(y, ACTIVATION)
    if value is not None:
        if bias is not None:
            value += tl.load(bias + outputs + column, column < outputs, 0.0)
        y *= value
    if residual is not None:
        y += tl.load(residual + row * residual_stride + column, inside, 0.0)
    tl.store(out + row * outputs + column, y, inside)


@triton.jit(do_not_specialize=["rows"])
def _linear(
    x,
    weight,
    bias,
    residual,
    out,
    rows,
    outputs,
    x_stride,
    residual_stride,
    scale,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    RECTIFIED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    row = tl.arange(0, ROWS).to(tl.int64)[:, None]
    column = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    y = tl.zeros((ROWS, COLUMNS), tl.float32)
    value = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, INPUTS, DEPTH):
        depth = first + tl.arange(0, DEPTH)
        left = tl.load(x + row * x_stride + depth[None, :], (row < rows) & (depth[None, :] < INPUTS), 0.0)
        if RECTIFIED:
            left = activated(left, "relu")
        narrow = left.to(weight.dtype.element_ty)
        real = (column < outputs) & (depth[:, None] < INPUTS)
        right = tl.load(weight + column * INPUTS + depth[:, None], real, 0.0)
        y = tl.dot(narrow, right, y, input_precision="ieee")
        if GATED:
            right = tl.load(weight + (outputs + column) * INPUTS + depth[:, None], real, 0.0)
            value = tl.dot(narrow, right, value, input_precision="ieee")
    inside = (row < rows) & (column < outputs)
    if GATED:
        _end(y * scale, value * scale, bias, residual, out, row, column, inside, outputs, residual_stride, ACTIVATION)
    else:
        _end(y * scale, None, bias, residual, out, row, column, inside, outputs, residual_stride, ACTIVATION)


@triton.jit
def _finish(
    x,
    bias,
    residual,
    out,
    outputs,
    x_stride,
    residual_stride,
    scale,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < outputs
    y = tl.load(x + row * x_stride + column, inside, 0.0) * scale
    if GATED:
        value = tl.load(x + row * x_stride + outputs + column, inside, 0.0) * scale
        _end(y, value, bias, residual, out, row, column, inside, outputs, residual_stride, ACTIVATION)
    else:
        _end(y, None, bias, residual, out, row, column, inside, outputs, residual_stride, ACTIVATION)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    gated: bool,
    scale: float,
    rectified: bool,
) -> Tensor:
    (rows, inputs), outputs = x.shape, len(weight) // (1 + gated)
    if rows > MOST_ROWS:
        y = _product((x.relu() if rectified else x).to(weight.dtype), weight.T)
        if bias is None and activation is None and residual is None and not gated and scale == 1:
            return y
        return finish(y, bias, activation, residual, gated, scale)
    out, tile_rows = x.new_empty(rows, outputs), max(16, triton.next_power_of_2(rows))
    columns = 16 if outputs <= 4096 else 32  # narrow, so that every multiprocessor has some to read
    depth = (128 if tile_rows <= 32 else 64) * 2 // weight.element_size()
    _linear[(triton.cdiv(outputs, columns),)](
        *(x, weight, bias, residual, out, rows, outputs, x.stride(0), _stride(residual), float(scale)),
        *(inputs, activation, gated, rectified, tile_rows, columns, depth),
        num_stages=4,
    )
    return out


def finish(
    x: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None, gated: bool, scale: float
) -> Tensor:
    outputs = x.shape[1] // (1 + gated)
    out = x.new_empty(len(x), outputs)
    _finish[len(x), triton.cdiv(outputs, _ENDED_AT_ONCE)](
        x, bias, residual, out, outputs, x.stride(0), _stride(residual), float(scale), activation, gated, _ENDED_AT_ONCE
    )
    return out


def _product(left: Tensor, right: Tensor) -> Tensor:
    """In float32: logits that were rounded to bfloat16 would often tie."""
    return left @ right if left.dtype == torch.float32 else torch.mm(left, right, out_dtype=torch.float32)


def _stride(rows: Tensor | None) -> int:
    return 0 if rows is None else rows.stride(0)
