"""Runs a function of tensors on a GPU: eagerly, or as a CUDA graph for each size of step."""

import functools
import logging
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regard.ops.cuda.fused import FusedBackend
from regard.ops.cuda.weights import GpuWeights
from regard.ops.dispatch import using
from regard.ops.tape import Array, Function, Input, Unrecordable, Watch, as_array

MOST_ROWS = 1024  # beyond which a pass is long enough to hide its launches
MOST_GRAPHS = 48  # of one function
_ALIGNMENT = 16  # bytes. Triton compiles a kernel anew for a pointer that has less


def start_eagerly(function: Function, weights: GpuWeights, inputs: Sequence[Input | Tensor]) -> Sequence[Tensor]:
    """A tensor among the inputs is on the device already."""
    tensors = [item if isinstance(item, Tensor) else weights.gpu.send(as_array(item)) for item in inputs]
    with using(FusedBackend(weights.trials, weights.attention_dtype)):
        return function(*tensors)


def _padded(rows: int) -> int:
    return rows and (1 << (rows - 1).bit_length() if rows <= 64 else rows + -rows % 64)


class Graphs:
    """Inputs are padded to one of a few sizes, with zeros or else with what `blanks` has for their place.

    So outputs may have rows to spare. The function must give the same results when it is run twice. If it does tensor
    work outside the ops, or an op has to wait for the device, it is run eagerly instead, every time.
    """

    def __init__(self, function: Function, weights: GpuWeights, blanks: Mapping[int, int], record: bool) -> None:
        self._function, self._weights, self._blanks = function, weights, blanks
        self._graphs: OrderedDict[tuple[Any, ...], _Graph] = OrderedDict()  # the longest unused first
        self.recordable = record

    def __call__(self, *inputs: Input) -> list[Array]:
        with self._weights.working():
            return self._weights.gpu.fetch(self.start(*inputs))()

    def start(self, *inputs: Input | Tensor) -> Sequence[Tensor]:
        """Queues the work. What is to read the outputs has to be queued before the next graph."""
        items = [item if isinstance(item, Tensor) else as_array(item) for item in inputs]
        if self.recordable and max(map(len, items)) <= MOST_ROWS:
            key = tuple((_padded(len(item)), *item.shape[1:], isinstance(item, Tensor)) for item in items)
            try:
                if graph := self._graphs.get(key):
                    self._graphs.move_to_end(key)
                    return graph.play(items)
                self._graphs[key] = graph = _Graph(self._function, self._weights, items, self._blanks)
                if len(self._graphs) > MOST_GRAPHS:
                    self._graphs.popitem(last=False)
                return graph.outputs
            except Unrecordable:
                self.recordable = False
        return start_eagerly(self._function, self._weights, items)


class _Graph:
    """All that comes from the host lies in one buffer, so that a step takes one copy."""

    def __init__(
        self, function: Function, weights: GpuWeights, items: Sequence[Array | Tensor], blanks: Mapping[int, int]
    ) -> None:
        self._gpu = weights.gpu
        arrays = {
            place: np.full((_padded(len(item)), *item.shape[1:]), blanks.get(place, 0), item.dtype)
            for place, item in enumerate(items)
            if not isinstance(item, Tensor)
        }
        starts = np.cumsum([0, *(array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays.values())]).tolist()
        self._staged = np.zeros(starts[-1], np.uint8)
        self._sent = torch.zeros(starts[-1], dtype=torch.uint8, device=weights.gpu.device)
        self._views: dict[int, Array] = {}
        self._inputs = [
            item.new_zeros(_padded(len(item)), *item.shape[1:]) if isinstance(item, Tensor) else self._sent
            for item in items
        ]
        for (place, array), start in zip(arrays.items(), starts, strict=False):
            span, dtype = slice(start, start + array.nbytes), torch.from_numpy(array).dtype
            self._views[place] = self._staged[span].view(array.dtype).reshape(array.shape)
            self._views[place][:] = array
            self._inputs[place] = self._sent[span].view(dtype).view(array.shape)
        self._blank, self._constants = self._staged.copy(), list[Tensor]()
        self._fill(items)
        self._capture(functools.partial(self._run, function, weights), min(filter(None, map(len, items))))

    def _run(self, function: Function, weights: GpuWeights) -> Sequence[Tensor]:
        with (
            using(FusedBackend(weights.trials, weights.attention_dtype, captured=True, constants=self._constants)),
            Watch(),
        ):
            return function(*self._inputs)

    def _capture(self, run: Callable[[], Sequence[Tensor]], real_rows: int) -> None:
        """A graph too has to agree with the eager run before it is used."""
        try:
            wanted, self.outputs, self._replay = self._gpu.capture(run)
            self._replay()
            for found, expected in zip(self.outputs, wanted, strict=True):
                if found.is_floating_point():
                    torch.testing.assert_close(
                        found[:real_rows], expected[:real_rows], rtol=1e-2, atol=1e-2, equal_nan=True
                    )
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AssertionError) as error:
            logging.getLogger("regard").warning("A step could not be made a CUDA graph, so it runs eagerly. %s", error)
            raise Unrecordable from error

    def _fill(self, items: Sequence[Array | Tensor]) -> None:
        self._staged[:] = self._blank
        for place, item in enumerate(items):
            if isinstance(item, Tensor):
                self._inputs[place][: len(item)].copy_(item)
            else:
                self._views[place][: len(item)] = item
        self._gpu.send(self._staged, self._sent)

    def play(self, items: Sequence[Array | Tensor]) -> Sequence[Tensor]:
        self._fill(items)
        self._replay()
        return self.outputs
