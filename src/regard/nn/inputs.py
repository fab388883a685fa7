"""What an encoder can read in place of token ids. Each kind cuts one input into rows, and projects packed rows."""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from regard import ops, spec
from regard.errors import RegardError
from regard.nn.layers import Linear


class Inputs(nn.Module):
    """The base of every kind. `forward(rows, positions, residual)` gives the first hidden states."""

    stride = 1  # rows for each position
    shape: tuple[int | None, ...]  # of one input, with None for any length

    def rows[Values: (Tensor, NDArray[Any])](self, x: Values) -> Values:
        """The engine cuts arrays, and training cuts tensors."""
        fits = len(x.shape) == len(self.shape) and len(x) and len(x) % self.stride == 0
        if not fits or any(wanted not in (None, size) for wanted, size in zip(self.shape, x.shape, strict=True)):
            length = "length" if self.stride == 1 else f"a multiple of {self.stride}"
            wanted = ", ".join(str(size or length) for size in self.shape)
            raise RegardError(f"This model reads inputs of shape [{wanted}], not {list(x.shape)}.")
        if (places := self._places(x.shape[0])) is None:
            return x
        rows = x.reshape(-1)[places]
        rows[places < 0] = 0  # type: ignore[index]  # a tensor does take an array as a mask
        return rows

    def _places(self, length: int) -> NDArray[np.int64] | None:
        """Where in a flattened input each number of each row is, or -1 for a zero. None if it is rows already."""
        return None


@functools.singledispatch
def build_inputs(kind: spec.Inputs, width: int) -> Inputs:
    """The module for a kind of inputs. A new kind registers itself here."""
    raise RegardError(f"{type(kind).__name__} has no module. Register one with regard.nn.build_inputs.")


@build_inputs.register(spec.Vectors)
class Vectors(Inputs):
    def __init__(self, kind: spec.Vectors, width: int) -> None:
        super().__init__()
        self.shape, self.projection = (None, kind.size), Linear(kind.size, width, True)

    def forward(self, rows: Tensor, positions: Tensor, residual: Tensor | None = None) -> Tensor:
        x: Tensor = self.projection(rows, residual)
        return x


@build_inputs.register(spec.Patches)
class Patches(Inputs):
    """The first row is zeros, and has the class token where the patches have the projection's bias."""

    def __init__(self, kind: spec.Patches, width: int) -> None:
        super().__init__()
        self.kind, self.shape = kind, (kind.channels, kind.side, kind.side)
        self.projection = Linear(kind.channels * kind.patch**2, width, False)
        self.class_token = nn.Parameter(torch.zeros(width))
        self.bias = nn.Parameter(torch.zeros(width)) if kind.bias else None

    def _places(self, length: int) -> NDArray[np.int64]:
        return _patch_places(self.kind)

    def _starts(self) -> Tensor:
        bias = torch.zeros_like(self.class_token) if self.bias is None else self.bias
        return torch.stack([self.class_token] + [bias] * (self.kind.length - 1))

    def forward(self, rows: Tensor, positions: Tensor, residual: Tensor | None = None) -> Tensor:
        x: Tensor = self.projection(rows, ops.lookup(ops.constant(self._starts), positions, residual=residual))
        return x


@functools.lru_cache(4)
def _patch_places(kind: spec.Patches) -> NDArray[np.int64]:
    across, size = kind.side // kind.patch, kind.patch
    image = np.arange(kind.channels * kind.side**2).reshape(-1, kind.side, kind.side)
    grid = image[:, : across * size, : across * size].reshape(-1, across, size, across, size)
    return np.pad(grid.transpose(1, 3, 0, 2, 4).reshape(across**2, -1), ((1, 0), (0, 0)), constant_values=-1)


@build_inputs.register(spec.Frames)
class Frames(Inputs):
    """A convolution is a linear layer on rows that each hold a frame between its two neighbours."""

    stride = 2

    def __init__(self, kind: spec.Frames, width: int) -> None:
        super().__init__()
        self.bins, self.shape = kind.bins, (None, kind.bins)
        self.first, self.second = Linear(3 * kind.bins, width, True, "gelu"), Linear(3 * width, width, True, "gelu")

    def _places(self, length: int) -> NDArray[np.int64]:
        padded = np.pad(np.arange(length * self.bins), self.bins, constant_values=-1)
        return np.lib.stride_tricks.sliding_window_view(padded, 3 * self.bins)[:: self.bins].copy()

    def forward(self, rows: Tensor, positions: Tensor, residual: Tensor | None = None) -> Tensor:
        x: Tensor = self.second(ops.windows(self.first(rows), positions), residual)
        return x
