"""Runs a function of tensors on the kernels. On the CPU it runs as a record, if it can be recorded."""

from collections.abc import Sequence

import numpy as np
import torch

from regard.ops.cpu import CpuBackend
from regard.ops.cuda.graphs import start_eagerly
from regard.ops.cuda.weights import GpuWeights
from regard.ops.dispatch import using
from regard.ops.tape import Array as Array
from regard.ops.tape import Function, Input, Recording, Tape, Unrecordable, Watch, as_array
from regard.ops.weights import Weights

AnyWeights = Weights | GpuWeights


def run_eagerly(function: Function, weights: AnyWeights, inputs: Sequence[Input]) -> list[Array]:
    """Each op runs its kernel as Python reaches it, and anything else runs as PyTorch."""
    if isinstance(weights, GpuWeights):
        with weights.working():
            return weights.gpu.fetch(start_eagerly(function, weights, inputs))()
    with weights.lock, torch.no_grad(), using(CpuBackend(Tape(weights))):
        return [output.numpy() for output in function(*(torch.from_numpy(as_array(item)) for item in inputs))]


class Replay:
    """Python costs too much for each decoding step, so the function runs once and its kernel calls are kept.

    Inputs may have any number of rows. The arrays that a call returns are overwritten by the next call.
    A function that does tensor work outside the ops is run eagerly instead, every time. So is any on a GPU,
    where only decoding steps are short enough to gain, and those go through `Graphs`.
    """

    def __init__(self, function: Function, weights: AnyWeights, rows: int, record: bool = True) -> None:
        self._function, self._weights, self._rows = function, weights, rows
        self._record: _Record | None = None
        self.recordable = record

    def __call__(self, *inputs: Input) -> list[Array]:
        rows = max(map(len, inputs))
        if self.recordable and (self._record is None or rows > self._rows) and isinstance(self._weights, Weights):
            self._record, self._rows = None, max(self._rows, 1 << (rows - 1).bit_length())
            try:
                self._record = _Record(self._function, self._weights, self._rows, inputs)
            except Unrecordable:
                self.recordable = False
        if self._record is None:
            return run_eagerly(self._function, self._weights, inputs)
        return self._record.play(inputs, rows)


class _Record:
    def __init__(self, function: Function, weights: Weights, rows: int, examples: Sequence[Input]) -> None:
        self._recording = recording = Recording(weights)
        self._counts = np.zeros(len(examples), np.int64)
        self._inputs = [np.zeros((rows, *item.shape[1:]), item.dtype) for item in map(as_array, examples)]
        tensors = [recording.input(buffer, self._counts[at : at + 1]) for at, buffer in enumerate(self._inputs)]
        with weights.lock, torch.no_grad(), using(CpuBackend(recording)), Watch():
            outputs = function(*tensors)
        self._outputs = [(output.numpy(), recording.count(output)) for output in outputs]

    def play(self, inputs: Sequence[Input], rows: int) -> list[Array]:
        for buffer, item in zip(self._inputs, inputs, strict=True):
            buffer[: len(item)] = item
        self._counts[:] = [len(item) for item in inputs]
        self._recording.play(rows)
        return [buffer[: count[0]] for buffer, count in self._outputs]
