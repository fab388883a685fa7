"""A step's gradients from a record of its kernel calls. For a small model, Python would take a quarter of the time."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from regard import nn, ops
from regard.engine.passes import hidden_states, inputs_of
from regard.nn.transformer import is_hooked
from regard.ops.dispatch import using
from regard.ops.tape import Array, Unrecordable, Watch
from regard.ops.training.backend import TrainingBackend
from regard.ops.training.launcher import Launcher
from regard.ops.training.recording import OnlyKernels, RecordingLauncher
from regard.training.learner import sources_and_types, targets_of
from regard.training.objectives import Lesson

HEADROOM = {1: 1.125, 2: 1.5}  # batches differ a little in their tokens, and more in their tables of segments


class StepReplay:
    """It gives the same bits as `Learner`, for a model that reads tokens and does all its work in the ops."""

    def __init__(self, module: nn.Transformer, launcher: Launcher, smoothing: float) -> None:
        self._module, self._launcher, self._smoothing = module, launcher, smoothing
        self._record: _Record | None = None
        self._rooms: list[int] = []
        self._labels = len(module.spec.classifier.labels) if module.spec.classifier else module.spec.vocabulary
        self.recordable = not (module.partner or module.spec.inputs or is_hooked(module))

    def gradients(self, lessons: Sequence[Lesson], share: float) -> float | None:
        """Leaves the gradients and returns the loss, or else does nothing and returns None."""
        if not self.recordable:
            return None
        spec, (targets, scored) = self._module.spec, targets_of(lessons)
        sources, types = sources_and_types(lessons)
        inputs = [targets, scored, *inputs_of([lesson.sequence for lesson in lessons], sources, types)]
        if targets.max() >= self._labels:  # the loss's kernel would read outside its row
            return None
        spec.last_stack.check_length(max(len(lesson.sequence) for lesson in lessons), "A sequence")
        if spec.encoder and sources:
            spec.encoder.check_length(max(map(len, sources)), "A sequence")
        is_whole = len(scored) == sum(len(lesson.targets) for lesson in lessons)
        if self._record and self._record.is_whole == is_whole and self._record.play(inputs, share):
            return self._record.result()
        self._record, wanted = None, [int(HEADROOM[array.ndim] * len(array)) + 1 for array in inputs]
        self._rooms = list(map(max, self._rooms or wanted, wanted, strict=True))
        self._rooms[:2] = [self._rooms[5 if spec.classifier else 2]] * 2  # a target for each segment, or each token
        try:
            self._record = _Record(self._module, self._launcher, self._smoothing, is_whole, inputs, self._rooms)
        except Unrecordable:
            self.recordable = False
        return self._record.result() if self._record and self._record.play(inputs, share) else None


class _Record:
    def __init__(
        self,
        module: nn.Transformer,
        like: Launcher,
        smoothing: float,
        is_whole: bool,
        inputs: Sequence[Array],
        rooms: Sequence[int],
    ) -> None:
        self.is_whole, self._launcher = is_whole, (launcher := RecordingLauncher(like))
        self._counts, self._share = np.zeros(len(inputs), np.int64), np.ones(1)
        self._buffers = [np.zeros((room, *x.shape[1:]), x.dtype) for x, room in zip(inputs, rooms, strict=True)]
        self._fill(inputs)
        targets, scored, *tensors = (
            launcher.input(buffer, self._counts[at : at + 1]) for at, buffer in enumerate(self._buffers)
        )
        self._parameters, one = [each for each in module.parameters() if each.requires_grad], torch.ones(())
        with using(TrainingBackend(launcher)), OnlyKernels(launcher):
            with Watch():
                hidden = hidden_states(module, *tensors, reads=module.rows_read)
                share, segments = launcher.varying(self._share.item, 1.0), ops.Segments(tensors[3])
                loss = module.loss(hidden, segments, targets, None if is_whole else scored, smoothing, share)
                del hidden
            self._gradients = torch.autograd.grad(loss, self._parameters, one, allow_unused=True)
        self._loss: Tensor = loss.detach()

    def _fill(self, inputs: Sequence[Array]) -> None:
        for buffer, array in zip(self._buffers, inputs, strict=True):
            buffer[: len(array)] = array
        self._counts[:] = [len(array) for array in inputs]

    def play(self, inputs: Sequence[Array], share: float) -> bool:
        if any(len(array) > len(buffer) for buffer, array in zip(self._buffers, inputs, strict=True)):
            return False
        self._fill(inputs)
        self._share[0] = share
        return self._launcher.replay()

    def result(self) -> float:
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            parameter.grad = gradient
        return float(self._loss)
