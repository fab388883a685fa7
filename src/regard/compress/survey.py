"""Statistics of what matrices read, gathered in one pass over some text."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from regard import nn, ops

LONGEST_ROW = 4.0  # times the median. Some tokens have huge activations, and would be all that the statistics show


class Inputs:
    """Of one matrix, whose inputs come in groups of `size`. With no size, no gradient is wanted."""

    def __init__(self, count: int, size: int | None) -> None:
        self.size, self._differentiates = size or 1, size is not None
        self.products = torch.zeros(count + 1, count + 1)  # of each two inputs. The last is a bias's constant 1
        self.fisher = torch.zeros(count // self.size)  # of a gate on each group
        self.is_huge = torch.zeros(count, dtype=torch.bool)  # whether an input alone can outweigh a usual row

    def read(self, _module: object, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        x, values = arguments[0], arguments[0].detach()
        if not len(x):
            return arguments
        lengths = values.norm(dim=-1) + 1e-20
        self.is_huge |= values.abs().amax(0) > lengths.median()
        lines = torch.empty(len(self.products), len(x))
        lines[-1] = (LONGEST_ROW * lengths.median() / lengths).clamp(max=1)
        torch.mul(values.T, lines[-1], out=lines[:-1])
        self.products += ops.linear(lines, lines)
        if self._differentiates:
            x = x if x.requires_grad else x.detach().requires_grad_()
            x.register_hook(functools.partial(self._add_gradient, values))
        return x, *arguments[1:]

    def _add_gradient(self, values: Tensor, gradient: Tensor) -> None:
        self.fisher += (values * gradient).unflatten(1, (-1, self.size)).sum(-1).square().sum(0)


@contextlib.contextmanager
def surveying(module: nn.Transformer, inputs: Mapping[str, Inputs]) -> Iterator[None]:
    """Every pass, forward and perhaps backward, adds to the statistics of the matrices at these paths."""
    with contextlib.ExitStack() as hooks:
        for path, each in inputs.items():
            hooks.enter_context(module.get_submodule(path).register_forward_pre_hook(each.read))
        yield
