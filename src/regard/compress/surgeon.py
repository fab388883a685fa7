"""Takes groups of inputs from a matrix, and moves the other weights to make up for them.

This is Optimal Brain Surgeon (Hassibi and Stork, 1993) on one layer's output. A group's harm is the Fisher information
of a gate on it, times the share of its effect that the other inputs cannot reproduce.

A few units give huge values to a few tokens, on which attention then parks. The next norm hides a small change in
those, so a gate's gradient is no guide to them, and they go last.
"""

import torch
from torch import Tensor

from regard.compress.survey import Inputs

DAMPING = 0.02  # holds the weights near the old ones in the directions that the text hardly shows


class Surgeon:
    def __init__(self, weight: Tensor, bias: Tensor | None, inputs: Inputs) -> None:
        self._has_bias, self._size, groups = bias is not None, inputs.size, len(inputs.fisher)
        whole = weight if bias is None else torch.cat([weight, bias[:, None]], 1)
        products = inputs.products[: whole.shape[1], : whole.shape[1]].double()
        self._spread = (products.diagonal() + 1e-4 * products.diagonal().mean() + 1e-30).sqrt()
        products = products / self._spread / self._spread[:, None] + DAMPING * torch.eye(len(products))
        self._weight, self._inverse = whole * self._spread, torch.cholesky_inverse(torch.linalg.cholesky(products))
        self.kept = torch.arange(groups)
        self._is_huge = inputs.is_huge.view(groups, -1).any(1) & (inputs.fisher > 0)  # unless nothing reads it
        self._worth = inputs.fisher / ((self._overlaps() * self._blocks(products)).sum((1, 2)) + 1e-300)

    def harms(self) -> Tensor:
        """Of removing each group that is still kept."""
        left = torch.linalg.solve(self._blocks(self._inverse), self._overlaps())
        harms: Tensor = self._worth[self.kept] * left.diagonal(dim1=1, dim2=2).sum(-1)
        return harms.masked_fill(self._is_huge[self.kept], torch.inf)

    def remove(self, groups: Tensor) -> None:
        columns = columns_of(groups, self._size).flatten()
        shifts = torch.linalg.solve(self._inverse[columns][:, columns], self._inverse[columns])
        for matrix in (self._weight, self._inverse):
            matrix.addmm_(matrix[:, columns], shifts, alpha=-1)
        self.kept = self.kept[~torch.isin(self.kept, groups)]

    def result(self) -> tuple[Tensor, Tensor | None]:
        """The narrower weight, and the bias."""
        whole = (self._weight / self._spread).float()
        return whole[:, columns_of(self.kept, self._size).flatten()], whole[:, -1].clone() if self._has_bias else None

    def _blocks(self, square: Tensor) -> Tensor:
        columns = columns_of(self.kept, self._size)
        return square[columns[:, :, None], columns[:, None]]

    def _overlaps(self) -> Tensor:
        lines = self._weight.T[columns_of(self.kept, self._size)]
        return lines @ lines.mT


def columns_of(groups: Tensor, size: int) -> Tensor:
    """`[groups, size]`."""
    return groups[:, None] * size + torch.arange(size)
