"""Dropout whose mask is a function of a key, so that a backward kernel makes it again and none is stored."""

from typing import NamedTuple

import torch
from torch import Tensor

from regard.kernels import noise
from regard.ops.dispatch import op


@op
def draw_key() -> int:
    return int(torch.randint(noise.MASK, ()))


class Dropout(NamedTuple):
    rate: float
    key: int

    @staticmethod
    def draw(rate: float) -> Dropout | None:
        """A new mask, from PyTorch's generator. There is none without gradients: generating is never noisy."""
        return Dropout(rate, draw_key()) if rate and torch.is_grad_enabled() else None

    def factors(self, rows: Tensor, columns: int) -> Tensor:
        """For each of these row numbers and each column: 0 if it is dropped, else 1 / (1 - rate)."""
        draws = random_words(rows * noise.STRIDE + self.key, columns) >> noise.SPARE_BITS
        return (draws >= noise.threshold(self.rate)) / (1 - self.rate)


def random_words(keys: Tensor, columns: int) -> Tensor:
    """A row of 32-bit numbers for each key."""
    return _scramble(_scramble(keys[..., None]) + torch.arange(columns, device=keys.device) * noise.STRIDE)


def _scramble(x: Tensor) -> Tensor:
    x = x & noise.MASK
    for shift, factor in noise.ROUNDS:
        x = (x ^ x >> shift) * factor & noise.MASK
    return x
