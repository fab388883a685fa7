"""Notes down the kernel calls of a forward and a backward pass, so that later steps need no Python between them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from regard.kernels.cpu.dropout import NO_DROP
from regard.kernels.cpu.functions import IDENTITY
from regard.kernels.cpu.kernel import Kernel
from regard.kernels.cpu.rows import NO_ROWS
from regard.kernels.cpu.team import Launch, Program
from regard.kernels.cpu.training.activation import ActivationCall, activation_forward
from regard.ops.cpu.tensors import rows_of
from regard.ops.dispatch import is_inside_op
from regard.ops.layout import Segments
from regard.ops.tape import Count, Unrecordable
from regard.ops.training.buffers import Buffers
from regard.ops.training.launcher import Launcher

MOST_NUMBERS = 1 << 14  # that vary from step to step


class _Varying:
    """A number that is worked out again for each replay. Its own value is the first step's."""

    cell: NDArray[Any]  # where its latest value is
    place: int


class _VaryingInt(_Varying, int):
    pass


class _VaryingFloat(_Varying, float):
    pass


class _Extent(NamedTuple):
    rows: _VaryingInt
    room: int


class _KeptBuffers(Buffers):
    """Gives nothing back to the system, since a record holds bare addresses."""

    pooled_from, loosest_fit = 0, 3.0  # so that weights' gradients take over the blocks of activations

    def __init__(self) -> None:
        super().__init__()
        self.blocks: dict[int, NDArray[np.float32]] = {}
        self.extents: dict[int, _Extent] = {}  # of the buffers whose number of rows varies

    def _block(self, size: int) -> NDArray[np.float32]:
        block = super()._block(size)
        self.extents.pop(block.ctypes.data, None)
        return block

    def _new_block(self, size: int, place: int) -> NDArray[np.float32]:
        block = self._allocate(size)
        self.blocks[block.ctypes.data] = block
        return block


class RecordingLauncher(Launcher):
    """Its tensors have room for more rows than a step uses, and the calls say how many it does."""

    def __init__(self, like: Launcher) -> None:
        super().__init__(like.precision, like.isa, like.weights.threads)
        self.buffers = self._buffers = _KeptBuffers()
        self._cells, self._computations = np.zeros(MOST_NUMBERS, np.int64), list[tuple[_Varying, Callable[[], Any]]]()
        self._assumptions: list[tuple[Callable[[], bool], bool]] = []
        self._first_draw = MOST_NUMBERS  # the inputs' counts come before it
        self._recorded: list[tuple[Kernel, Any]] = []

    def varying(self, compute: Callable[[], Any], first: Any) -> Any:
        if len(self._computations) == MOST_NUMBERS:
            raise Unrecordable
        number = _VaryingFloat(first) if isinstance(first, float) else _VaryingInt(first)
        number.place = len(self._computations)
        number.cell = self._cells[number.place : number.place + 1].view(type(first))
        number.cell[0] = first
        self._computations.append((number, compute))
        return number

    def input(self, buffer: NDArray[Any], count: Count) -> Tensor:
        self._buffers.extents[buffer.ctypes.data] = _Extent(self.varying(count.item, count.item()), len(buffer))
        return torch.from_numpy(buffer)

    def rows(self, tensor: Tensor) -> int:
        extent = self._buffers.extents.get(tensor.untyped_storage().data_ptr())
        if extent is None or len(tensor) == extent.room:
            return len(tensor) if extent is None else extent.rows
        first, room = int(tensor.storage_offset()) // tensor.stride(0), len(tensor)
        return self.derived(lambda rows: min(max(rows - first, 0), room), extent.rows)

    def count(self, tensor: Tensor) -> Count:
        rows = self.rows(tensor)
        return rows.cell if isinstance(rows, _Varying) else super().count(tensor)

    def derived(self, function: Callable[[int], int], number: int) -> int:
        if not isinstance(number, _Varying):
            return function(number)
        found: int = self.varying(lambda: function(number.cell.item()), function(number))
        return found

    def drawn(self, draw: Callable[[], int]) -> int:
        key: int = self.varying(draw, 0)
        self._first_draw = min(self._first_draw, len(self._computations) - 1)
        return key

    def assumed(self, question: Callable[[NDArray[np.int64]], bool], table: Tensor) -> bool:
        whole, rows = table.numpy(), self.count(table)
        self._assumptions.append((lambda: question(whole[: rows[0]]), answer := question(whole[: rows[0]])))
        return answer

    def fixed(self, tensor: Tensor) -> Tensor:
        raise Unrecordable  # even the weights change

    def covers(self, segments: Segments, queries: int, keys: int, own: bool = False) -> bool:
        return True  # only the trainer fills the tables

    def with_rows(self, rows: int, *shape: int) -> Tensor:
        out = self.buffers.empty(*shape)
        if isinstance(rows, _VaryingInt):
            self._buffers.extents[out.data_ptr()] = _Extent(rows, shape[0])
        return out

    def run(self) -> None:
        self._recorded += [(kernel, self._letting_go(call)) for kernel, call in self.calls]
        self.calls = []

    def _letting_go(self, item: Any) -> Any:
        """With addresses for the buffers, so that each is used again as soon as Python drops it."""
        if isinstance(item, tuple):
            return item._make(map(self._letting_go, item))  # type: ignore[attr-defined]
        is_buffer = isinstance(item, Tensor) and item.untyped_storage().data_ptr() in self._buffers.blocks
        return item.data_ptr() if is_buffer else item

    def _amended(self, written: Tensor, **fields: Any) -> bool:
        """Has the last kernel do some more work on its result as it goes, if it wrote this and is free to."""
        kernel, call = self._recorded[-1]
        if self.calls or not fields.keys() <= set(call._fields) or written.dim() != 2:
            return False
        is_busy = any(getattr(call, name, NO_ROWS) != NO_ROWS for name in ("residual", "gate"))
        if is_busy or getattr(call, "accumulates", False) or call.out != self._letting_go(rows_of(written)):
            return False
        self._recorded[-1] = kernel, self._letting_go(call._replace(**fields))
        return True

    def gated(self, gradient: Tensor, out: Tensor, gain: float) -> Tensor:
        is_done = self._amended(gradient, gate=rows_of(out), share=gain)
        return gradient if is_done else super().gated(gradient, out, gain)

    def sum_of(self, earlier: Tensor, later: Tensor) -> Tensor:
        """Of two gradients."""
        if not (earlier.is_contiguous() and later.is_contiguous() and earlier.shape == later.shape):
            raise Unrecordable
        if self._amended(later, residual=rows_of(earlier)):
            return later
        out, rows, width = self.empty(later, *later.shape[1:]), self.rows(later), later.stride(0)
        parts = rows_of(earlier), IDENTITY, False, NO_DROP, rows_of(later), rows_of(out)
        self.add(activation_forward, ActivationCall(rows, width, *parts))
        self.run()
        return out

    @functools.cached_property
    def _patchable(self) -> tuple[Program, NDArray[np.int64], NDArray[np.int64]]:
        """The program, the words of it that vary, and the cell that each comes from."""
        program = Program([Launch.of(kernel, self.isa, call) for kernel, call in self._recorded], self.weights.threads)
        pairs = [
            (start + offset, field.place)
            for start, (_, call) in zip(program.call_starts(), self._recorded, strict=True)
            for offset, field in enumerate(_fields(call))
            if isinstance(field, _Varying)
        ]
        words, cells = np.array(pairs, np.int64).T
        return program, words, cells

    def replay(self) -> bool:
        """Runs the record, unless the inputs now answer some question otherwise. Then nothing has been drawn."""
        _compute(self._computations[: self._first_draw])
        if any(question() != answer for question, answer in self._assumptions):
            return False
        _compute(self._computations[self._first_draw :])
        program, words, cells = self._patchable
        np.frombuffer(program.table, np.int64)[words] = self._cells[cells]
        program.run()
        return True


def _compute(computations: Sequence[tuple[_Varying, Callable[[], Any]]]) -> None:
    for number, compute in computations:
        number.cell[0] = compute()


def _fields(call: tuple[Any, ...]) -> Iterator[Any]:
    for field in call:
        yield from _fields(field) if isinstance(field, tuple) else [field]


class OnlyKernels(TorchDispatchMode):
    """Stops a recording at any tensor work that is not a kernel's, but for autograd's sums of gradients."""

    def __init__(self, launcher: RecordingLauncher) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._launcher = launcher

    def __torch_dispatch__(self, function: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten.add.Tensor and not kwargs and not is_inside_op():
            return self._launcher.sum_of(*args)
        if not (function.is_view or function is torch.ops.aten._unsafe_view.default):
            raise Unrecordable(function)
        return function(*args, **(kwargs or {}))
