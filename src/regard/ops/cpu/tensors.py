"""Tensors as the CPU kernels take them."""

import torch
from torch import Tensor

from regard.kernels.cpu.rows import NO_ROWS, Rows
from regard.ops.shapes import has_form


def fits(tensor: Tensor | None, *shape: int | None, dtype: torch.dtype = torch.float32) -> bool:
    return tensor is None or (tensor.is_cpu and has_form(tensor, shape, dtype))


def rows_of(tensor: Tensor | None) -> Rows:
    return NO_ROWS if tensor is None else Rows(tensor, tensor.stride(0))
