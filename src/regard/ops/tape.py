"""Where kernel calls go: straight to the processor, or onto a record that compiled code replays."""

import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from regard.kernels.cpu.kernel import Kernel
from regard.kernels.cpu.memory import allocate
from regard.kernels.cpu.team import Crew, Launch, Program
from regard.ops.dispatch import is_inside_op
from regard.ops.layout import Outline, Segments
from regard.ops.weights import Weights

Array = NDArray[Any]
Function = Callable[..., Sequence[Tensor]]
Input = Array | Sequence[int]
Count = NDArray[np.int64]  # one number, which a kernel reads as it runs
Streamed = NDArray[np.uint8] | None

LONG_PASS = 2e11  # multiply-adds, roughly: rows by weights, or rows by rows for a typical stack's attention


def as_array(item: Input) -> Array:
    return item if isinstance(item, np.ndarray) else np.array(item, np.int64)


class Unrecordable(Exception):
    """The function does something that a replay would leave out."""


class Tape:
    """Runs each kernel call at once."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights

    def count(self, tensor: Tensor) -> Count:
        """How many rows of the tensor are in use."""
        return np.array([len(tensor)], np.int64)

    def fixed(self, tensor: Tensor) -> Tensor:
        """The tensor, whose present values the caller is about to rely on."""
        return tensor

    def covers(self, segments: Segments, queries: int, keys: int, own: bool = False) -> bool:
        """Whether segments name every one of so many queries, in order, and no key outside so many.

        If `own`, the queries must also be among the keys.
        """
        table, slots = segments.table, segments.key_slots
        for indices in (table,) if slots is None else (table, slots):
            if indices.dtype != torch.int64 or not indices.is_contiguous():
                return False
        if table.shape[1:] != (4,):
            return False
        outline = Outline.of(table.numpy())
        if not outline.is_sound or outline.queries != queries or (own and not outline.has_own_keys):
            return False
        if slots is not None:
            used = slots.numpy()[: outline.last_key]
            if used.min(initial=0) < 0 or used.max(initial=0) >= keys:
                return False
            keys = len(slots)
        return outline.last_key <= keys

    def empty(self, like: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """A tensor with as many rows as `like`, each of the given shape."""
        return torch.empty(len(like), *shape, dtype=dtype)

    def add(self, kernel: Kernel, call: tuple[Any, ...], streamed: Streamed = None) -> None:
        self.weights.run(kernel, call)


class Recording(Tape):
    """Notes kernel calls down without running them, on buffers that have room for any step.

    Each buffer has a count of the rows in use, so that one record serves steps of every size. A buffer is reused
    as soon as Python drops the last tensor on it, which keeps a deep model's activations in the cache.
    """

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self._launches: list[Launch] = []
        self._streamed = 0  # bytes of weights
        self._kept: list[Any] = []
        self._counts: dict[int, Count] = {}  # by the buffer's address
        self._free: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)  # by size

    def input(self, buffer: NDArray[Any], count: Count) -> Tensor:
        self._counts[buffer.ctypes.data] = count
        return torch.from_numpy(buffer)

    def varies(self, tensor: Tensor) -> bool:
        return not tensor.is_meta and tensor.untyped_storage().data_ptr() in self._counts

    def count(self, tensor: Tensor) -> Count:
        if not self.varies(tensor):
            raise Unrecordable
        return self._counts[tensor.untyped_storage().data_ptr()]

    def fixed(self, tensor: Tensor) -> Tensor:
        if self.varies(tensor):
            raise Unrecordable
        return tensor

    def covers(self, segments: Segments, queries: int, keys: int, own: bool = False) -> bool:
        return True  # the tables are not filled in yet, and only the engine fills them

    def empty(self, like: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        size = len(like) * math.prod(shape) * dtype.itemsize
        if not self._free[size]:
            self._free[size].append(allocate(size))
            self._kept.append(self._free[size][0])
        buffer = self._free[size].pop()
        loan = buffer[:]
        weakref.finalize(loan, self._free[size].append, buffer)
        return self.input(loan, self.count(like)).view(dtype).view(len(like), *shape)

    def add(self, kernel: Kernel, call: tuple[Any, ...], streamed: Streamed = None) -> None:
        self._launches.append(Launch.of(kernel, self.weights.isa, call, streamed))
        self._streamed += 0 if streamed is None else streamed.nbytes
        self._kept += [item for item in _leaves(call) if not (isinstance(item, Tensor) and self.varies(item))]

    @functools.cached_property
    def _whole(self) -> list[Program]:
        return [Program(self._launches, self.weights.threads)]

    @functools.cached_property
    def _piecemeal(self) -> list[Program]:
        return [Program([launch], self.weights.threads) for launch in self._launches]

    def play(self, rows: int) -> None:
        """Runs the record. Python sees Ctrl-C only between programs, so a long pass goes a kernel at a time."""
        for program in self._whole if rows * max(self._streamed, rows << 13) < LONG_PASS else self._piecemeal:
            program.run(Crew.current())


def _leaves(item: Any) -> Iterator[Any]:
    if isinstance(item, tuple | list):
        for part in item:
            yield from _leaves(part)
    elif isinstance(item, Tensor | np.ndarray):
        yield item


class Watch(TorchFunctionMode):
    """Stops a recording at any tensor work between the ops, other than taking a view that keeps the rows."""

    _VIEWS = frozenset({"split", "chunk", "unflatten", "flatten", "unbind"})

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        if is_inside_op():
            return function(*arguments, **(keywords or {}))
        if function.__name__ not in self._VIEWS:
            raise Unrecordable
        whole, result = arguments[0], function(*arguments, **(keywords or {}))
        for view in _leaves(result):
            same_rows = view.shape[:1] == whole.shape[:1] and view.stride()[:1] == whole.stride()[:1]
            if not same_rows or view.untyped_storage().data_ptr() != whole.untyped_storage().data_ptr():
                raise Unrecordable
        return result
