"""Puts a kernel's result into autograd's graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Gradients = Sequence[Tensor | None]


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, step: tuple[Tensor, Callable[..., Gradients], Gradients], *_inputs: Any) -> Tensor:
        result, context.gradients, saved = step
        context.save_for_backward(*saved)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Gradients:
        if torch.is_grad_enabled():
            raise RuntimeError("Regard's kernels have no second derivative. Run this part outside `kernels()`.")
        return None, *context.gradients(gradient.contiguous(), *context.saved_tensors)


def differentiable(
    result: Tensor, inputs: Gradients, backward: Callable[..., Gradients], *saved: Tensor | None
) -> Tensor:
    """`backward(gradient, *saved)` gives the inputs' gradients.

    It must reach activations only through `saved`: those are what activation checkpointing frees and remakes.
    """
    return _Kernel.apply((result, backward, saved), *inputs)  # type: ignore[no-any-return]


class Joint:
    """The gradient of a tensor that was split by columns. A part's own may be written straight into it, once."""

    def __init__(self, empty: Callable[[], Tensor], widths: list[int], copy: Callable[[Tensor, Tensor], None]) -> None:
        self._empty, self._widths, self._copy = empty, widths, copy
        self._whole: Tensor | None = None
        self._taken: set[int] = set()

    def take(self, part: int) -> Tensor | None:
        if part in self._taken:
            return None
        self._taken.add(part)
        return self._place(part)

    def _place(self, part: int) -> Tensor:
        self._whole = self._empty() if self._whole is None else self._whole
        return self._whole.narrow(1, sum(self._widths[:part]), self._widths[part])

    def join(self, gradients: Sequence[Tensor]) -> Tensor | None:
        for part, gradient in enumerate(gradients):
            if gradient.data_ptr() != (place := self._place(part)).data_ptr():
                self._copy(gradient.flatten(1).contiguous(), place)
        whole, self._whole, self._taken = self._whole, None, set()
        return whole


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, size: int, counts: list[int], joint: Joint) -> Gradients:
        context.joint = joint
        return tuple(x.unflatten(-1, (-1, size)).split(counts, -2))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Gradients:
        return context.joint.join(gradients), None, None, None


# Like `ops.split_heads`, with a last argument that puts the parts' gradients side by side.
split: Callable[..., Gradients] = _Split.apply


def home_of(tensor: Tensor) -> Callable[[], Tensor | None]:
    """Gives the place for a tensor's gradient in that of the whole that it was split from, if there is such a place."""
    joint: Joint | None = getattr(tensor.grad_fn, "joint", None)
    return functools.partial(joint.take, tensor.output_nr) if joint else lambda: None


def wanted(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


def wholes_of(parts: Sequence[Tensor]) -> tuple[list[Tensor], list[tuple[int, int]]]:
    """The tensors that these were split from, and for each part which one it is in and at what column.

    A gradient written straight into the whole spares autograd from joining those of its parts.
    """
    wholes, places = list[Tensor](), []
    for part in parts:
        base = part._base
        if base is None or not _tile(base, [other for other in parts if other._base is base]):
            base = part
        if not any(whole is base for whole in wholes):
            wholes.append(base)
        index = next(index for index, whole in enumerate(wholes) if whole is base)
        places.append((index, int(part.storage_offset() - base.storage_offset())))
    return wholes, places


def _tile(whole: Tensor, parts: list[Tensor]) -> bool:
    """Whether the parts are ranges of the whole's columns that cover each once."""
    column = whole.storage_offset()
    for part in sorted(parts, key=Tensor.storage_offset):
        if (part.storage_offset(), part.shape[0], part.stride(0)) != (column, whole.shape[0], whole.stride(0)):
            return False
        column += part.shape[1:].numel()
    return whole.is_contiguous() and bool(column - whole.storage_offset() == whole.stride(0))
