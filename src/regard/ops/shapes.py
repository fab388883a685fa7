"""The check that a tensor lies in memory as a kernel expects, on any device."""

from collections.abc import Sequence

import torch
from torch import Tensor


def has_form(tensor: Tensor, shape: Sequence[int | None], dtype: torch.dtype) -> bool:
    """Whether a tensor has this format, this shape (None for any size) and no gaps inside a row."""
    if tensor.dtype != dtype or tensor.dim() != len(shape):
        return False
    for wanted, size in zip(shape, tensor.shape, strict=True):
        if wanted is not None and wanted != size:
            return False
    return tensor.is_contiguous() or (len(shape) > 1 and tensor[:1].is_contiguous())
