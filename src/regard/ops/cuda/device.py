"""Which device to use, and all that is asked of CUDA itself."""

import contextlib
import functools
import gc
import importlib.util
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, cuda

from regard.errors import RegardError

OLDEST_CAPABILITY = 8, 0  # Ampere, the first with bfloat16 and flash attention
PRECISIONS = None, "float32", "bfloat16"

_capturing = threading.Lock()  # PyTorch takes one capture at a time in a process


class OutOfMemory(RegardError):
    """The GPU is full. Whoever can make do with less catches this."""


def choose_gpu(device: object, precision: str | None = None) -> Gpu | None:
    """The GPU that a user's settings call for, or None for the CPU. Under torchrun, each process has its own."""
    if str(device) == "cpu" or (device is None and (precision not in PRECISIONS or not _is_suited())):
        return None
    if not (match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", "cuda" if device is None else str(device))):
        raise RegardError(f"The device {str(device)!r} is not available: Regard runs on 'cpu', 'cuda' or 'cuda:N'.")
    if precision not in PRECISIONS:
        raise RegardError(f"On a GPU the precision is bfloat16 or float32. For {precision}, use the device 'cpu'.")
    if not cuda.is_available():
        cause = (
            "PyTorch finds no NVIDIA GPU" if torch.backends.cuda.is_built() else "this PyTorch was built without CUDA"
        )
        raise RegardError(f"The device {str(device)!r} is not available: {cause}. Use the device 'cpu'.")
    index, count = (
        int(match[1] or os.environ.get("LOCAL_RANK") or cuda.current_device()),
        cuda.device_count(),
    )
    if index >= count:
        raise RegardError(
            f"The device 'cuda:{index}' is not available: the GPUs here are numbered from 0 to {count - 1}. "
            "Name one of them, start no more processes than there are GPUs, or use the device 'cpu'."
        )
    if (capability := cuda.get_device_capability(index)) < OLDEST_CAPABILITY:
        raise RegardError(
            f"The device 'cuda:{index}' has compute capability {capability[0]}.{capability[1]}, and Regard needs 8.0 "
            "or more. Use the device 'cpu'."
        )
    return Gpu(torch.device("cuda", index))


def _is_suited() -> bool:
    """AMD's cards also go by the name of CUDA. Without Triton, as on Windows, a GPU has to be asked for."""
    if torch.version.hip or not cuda.is_available() or not importlib.util.find_spec("triton"):
        return False
    return cuda.get_device_capability() >= OLDEST_CAPABILITY


class Gpu:
    def __init__(self, device: torch.device) -> None:
        self.device, self._process = device, os.getpid()
        self._graphs: weakref.WeakSet[cuda.CUDAGraph] = weakref.WeakSet()

    @contextlib.contextmanager
    def working(self, remedy: str) -> Iterator[None]:
        """Makes this the thread's GPU. If its memory runs out, the error gives the remedy."""
        if self._process != os.getpid():
            raise RegardError("CUDA does not survive a fork. Load the model in each process, or use the device 'cpu'.")
        try:
            with cuda.device(self.device):
                yield
        except torch.OutOfMemoryError:
            raise OutOfMemory(f"The GPU ran out of memory. {remedy}") from None

    def send(self, array: NDArray[Any], to: Tensor | None = None) -> Tensor:
        """Queues a copy to the device. PyTorch keeps the pinned memory until that is done."""
        pinned = torch.from_numpy(array).contiguous().pin_memory()
        return pinned.to(self.device, non_blocking=True) if to is None else to.copy_(pinned, non_blocking=True)

    def fetch(self, tensors: Sequence[Tensor]) -> Callable[[], list[NDArray[Any]]]:
        """Queues copies to the host. The function waits for them, and not for any work that is queued later."""
        copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        copied = cuda.Event()
        copied.record()

        def arrays() -> list[NDArray[Any]]:
            copied.synchronize()
            return [copy.numpy() for copy in copies]

        return arrays

    @functools.cached_property
    def _capture_stream(self) -> cuda.Stream:
        return cuda.Stream(self.device)

    def capture[Result](self, run: Callable[[], Result]) -> tuple[Result, Result, Callable[[], None]]:
        """Runs a function, which compiles whatever it needs, and then captures it.

        Gives what it returned each time, and the graph's replay, which fills in the second. All graphs draw on one
        pool of memory, so a replay's results last only until the next of any graph.
        """
        stream, graph = self._capture_stream, cuda.CUDAGraph()
        with _capturing, _no_collection():
            cuda.synchronize()
            try:
                with cuda.stream(stream):
                    first, other = run(), next(iter(self._graphs), None)
                    with cuda.graph(graph, other.pool() if other else None, stream, "thread_local"):
                        captured = run()
            finally:
                cuda.synchronize()
        self._graphs.add(graph)
        return first, captured, graph.replay


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an old graph in the middle of a capture would spoil it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
