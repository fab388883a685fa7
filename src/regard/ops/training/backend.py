"""Each op as a forward kernel, and a function that runs the backward ones.

As in `ops.cpu`, a method returns NotImplemented for what its kernels do not cover, and the plain definition runs.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from regard.kernels.cpu import rowwise
from regard.kernels.cpu.dropout import NO_DROP, Drop
from regard.kernels.cpu.functions import ACTIVATIONS, IDENTITY
from regard.kernels.cpu.rows import NO_ROWS
from regard.kernels.cpu.training.activation import ActivationCall, activation_backward, activation_forward
from regard.kernels.cpu.training.lookup import LookupGradientCall, lookup_backward
from regard.kernels.cpu.training.loss import LossCall, softmax_loss
from regard.kernels.cpu.training.norm import SUMMED_ROWS, NormGradientCall, norm_backward
from regard.ops.cpu.tensors import rows_of
from regard.ops.dispatch import MethodBackend, plain
from regard.ops.dropout import Dropout, draw_key
from regard.ops.training.graph import Gradients, Joint, differentiable, split, wanted
from regard.ops.training.mixers import Mixers, drop_of

LOGIT_ROWS = 256  # whose logits are held at once


def _dense(tensor: Tensor | None, *shape: int) -> bool:
    """Whether a tensor, if given, is float32 with this shape, and has something in it but no gaps."""
    if tensor is None:
        return True
    return (
        tensor.shape == shape
        and all(shape)
        and tensor.dtype is torch.float32
        and tensor.is_cpu
        and tensor.is_contiguous()
    )


def _are_ids(ids: Tensor, count: int, limit: int) -> bool:
    if ids.shape != (count,) or ids.dtype is not torch.int64 or not (count and ids.is_cpu and ids.is_contiguous()):
        return False
    return bool(ids.numpy().min() >= 0 and ids.numpy().max() < limit)


def _is_layer(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if x.dim() != 2 or weight.dim() != 2:
        return False
    outputs, inputs = weight.shape
    return _dense(x, x.shape[0], inputs) and _dense(weight, outputs, inputs) and _dense(bias, outputs)


class TrainingBackend(Mixers, MethodBackend):
    def run(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        self._launcher.calls.clear()  # of an op that was interrupted
        return super().run(name, arguments, keywords)

    def draw_key(self) -> int:
        return self._launcher.drawn(plain(draw_key))

    def lookup(self, table: Tensor, ids: Tensor, scale: float = 1.0, residual: Tensor | None = None) -> Any:
        if not (table.dim() == 2 and _dense(table, *table.shape) and _are_ids(ids, ids.numel(), table.shape[0])):
            return NotImplemented
        out, (room, width) = self._forward.lookup(table.detach(), ids, scale, residual), table.shape
        launcher, learns, adds = self._launcher, wanted(table), wanted(residual)
        entries = launcher.rows(table)

        def backward(gradient: Tensor) -> Gradients:
            sums = launcher.with_rows(entries, room, width) if learns else None
            if learns:
                call = LookupGradientCall(
                    launcher.rows(ids), width, ids, scale, rows_of(gradient), entries, rows_of(sums)
                )
                launcher.add(lookup_backward, call)
            return sums, gradient if adds else None

        return out if out is NotImplemented else self._done(out, (table, residual), backward)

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
        """`rectified` is a promise that x comes from a ReLU, and nothing is gained from it here."""
        if not _is_layer(x, weight, bias):
            return NotImplemented
        rectifies = activation == "relu" and residual is None  # then the result tells where the slope is zero
        if gated or (activation and not rectifies):
            return self.activate(self.linear(x, weight, bias, scale=scale), activation, residual, gated, dropout)
        if not _dense(residual, x.shape[0], weight.shape[0]):
            return NotImplemented
        launcher, drop, floor = self._launcher, drop_of(dropout), 0.0 if rectifies else -math.inf
        out = launcher.multiply(x, launcher.pack(weight), None, scale, False, bias, floor, drop, residual)
        passes, learns, shifts, adds = map(wanted, (x, weight, bias, residual))

        def backward(given: Tensor, x: Tensor | None, weight: Tensor, out: Tensor | None) -> Gradients:
            gradient, x_gradient, weight_gradient = given, None, None
            if out is not None:
                gradient = launcher.gated(given, out, drop.gain)
            elif dropout:
                gradient = self._activation_gradient(given, None, IDENTITY, False, drop)
            sums = launcher.empty(weight) if shifts else None
            if x is not None:
                weight_gradient = launcher.multiply(gradient.T, launcher.pack(x.T), scale=scale, line_sums=sums)
            if passes:  # last, so that a record can have it add the gradient that x has from elsewhere
                x_gradient = launcher.multiply(gradient, launcher.pack(weight.T), scale=scale)
            return x_gradient, weight_gradient if learns else None, sums, given if adds else None

        saved = x if learns or shifts else None, weight, out if rectifies else None
        return self._done(out, (x, weight, bias, residual), backward, *saved)

    def activate(
        self,
        x: Tensor,
        activation: str | None = None,
        residual: Tensor | None = None,
        gated: bool = False,
        dropout: Dropout | None = None,
    ) -> Any:
        if x.dim() != 2:
            return NotImplemented
        rows, width = x.shape[0], x.shape[1] // (1 + gated)
        if not (_dense(x, rows, width * (1 + gated)) and _dense(residual, rows, width)):
            return NotImplemented
        out, kind, drop, adds = (
            self._launcher.empty(x, width),
            ACTIVATIONS[activation],
            drop_of(dropout),
            wanted(residual),
        )
        call = ActivationCall(
            self._launcher.rows(x), width, rows_of(x), kind, gated, drop, rows_of(residual), rows_of(out)
        )
        self._launcher.add(activation_forward, call)

        def backward(gradient: Tensor, x: Tensor | None) -> Gradients:
            return self._activation_gradient(gradient, x, kind, gated, drop), gradient if adds else None

        return self._done(out, (x, residual), backward, x if activation or gated else None)

    def _activation_gradient(self, gradient: Tensor, x: Tensor | None, kind: int, gated: bool, drop: Drop) -> Tensor:
        rows, width = self._launcher.rows(gradient), gradient.shape[1]
        out = self._launcher.empty(gradient, width * (1 + gated))
        call = ActivationCall(rows, width, rows_of(x), kind, gated, drop, rows_of(gradient), rows_of(out))
        self._launcher.add(activation_backward, call)
        return out

    def norm(self, x: Tensor, gain: Tensor, bias: Tensor | None, eps: float, centred: bool) -> Any:
        if (
            gain.dim() != 1
            or not x.numel()
            or (out := self._forward.norm(x, gain, bias, eps, centred)) is NotImplemented
        ):
            return NotImplemented
        call: rowwise.NormCall = self._launcher.calls[-1][1]._replace(x=NO_ROWS, out=NO_ROWS)

        def backward(gradient: Tensor, x: Tensor, gain: Tensor) -> Gradients:
            x_gradient = self._launcher.empty(x, call.width)
            partials = self._launcher.buffers.empty(math.ceil(x.shape[0] / SUMMED_ROWS), 2, call.width)
            forward = call._replace(x=rows_of(x), gain=gain)
            gains, biases = self._launcher.empty(gain), self._launcher.empty(gain)
            outputs = rows_of(x_gradient), partials, gains, biases
            self._launcher.add(norm_backward, NormGradientCall(forward, rows_of(gradient), *outputs, NO_ROWS))
            return x_gradient, gains, None if bias is None else biases

        return self._done(out, (x, gain, bias), backward, x, gain)

    def waves(
        self, positions: Tensor, frequencies: Tensor, interleaved: bool = False, amplitude: float = 1.0, first: int = 0
    ) -> Any:
        if wanted(frequencies):
            return NotImplemented
        out = self._forward.waves(positions, frequencies, interleaved, amplitude, first)
        self._launcher.run()
        return out

    def split_heads(self, x: Tensor, size: int, counts: list[int]) -> Any:
        """PyTorch would join the gradients on one thread, in fresh pages."""
        if len(counts) < 2 or not (wanted(x) and _dense(x, len(x), size * sum(counts))):
            return NotImplemented

        launcher, rows = self._launcher, self._launcher.rows(x)

        def copy(part: Tensor, out: Tensor) -> None:
            call = ActivationCall(rows, part.shape[1], rows_of(part), IDENTITY, False, NO_DROP, NO_ROWS, rows_of(out))
            launcher.add(activation_forward, call)
            launcher.run()

        empty = functools.partial(launcher.with_rows, rows, *x.shape)
        return split(x, size, counts, Joint(empty, [size * count for count in counts], copy))

    def cross_entropy(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: float,
        targets: Tensor,
        smoothing: float = 0.0,
        share: float = 1.0,
    ) -> Any:
        """The gradients are made at once, while each chunk of logits is at hand."""
        if not (_is_layer(x, weight, bias) and _are_ids(targets, x.shape[0], weight.shape[0])):
            return NotImplemented
        launcher, (vocabulary, width) = self._launcher, weight.shape
        passes, learns, shifts = (wanted(tensor) and torch.is_grad_enabled() for tensor in (x, weight, bias))
        x_gradient, sums = launcher.empty(x, width) if passes else None, launcher.empty(weight) if shifts else None
        weight_gradient = launcher.empty(weight, width) if learns or shifts else None
        total, losses, inputs = launcher.buffers.empty(), launcher.buffers.empty(LOGIT_ROWS), x.detach()
        outward, inward = launcher.pack(weight), launcher.pack(weight.T) if passes else None
        for first in range(0, x.shape[0], LOGIT_ROWS):
            chunk, adds = slice(first, first + LOGIT_ROWS), first > 0
            logits = launcher.multiply(inputs[chunk], outward, None, scale, bias=bias)
            given = launcher.rows(logits), vocabulary, rows_of(logits), targets[chunk]
            launcher.add(softmax_loss, LossCall(*given, smoothing, share, losses, total, adds))
            if x_gradient is not None and inward:
                launcher.multiply(logits, inward, x_gradient[chunk], scale)
            if weight_gradient is not None:
                launcher.multiply(
                    logits.T, launcher.pack(inputs[chunk].T), weight_gradient, scale, adds, line_sums=sums
                )
            launcher.run()
            del logits, given  # so that the next chunk has the same memory

        def backward(gradient: Tensor, *ready: Tensor | None) -> Gradients:
            return ready if gradient.numpy() == 1 else [None if each is None else each * gradient for each in ready]

        return differentiable(total, (x, weight, bias), backward, x_gradient, weight_gradient if learns else None, sums)
