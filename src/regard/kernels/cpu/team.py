"""The process's teams of threads, and the programs that they run."""

import array
import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Iterator, Sequence, Sized
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from regard.kernels.cpu import tasks
from regard.kernels.cpu.isa import InstructionSet, available
from regard.kernels.cpu.kernel import Kernel, words
from regard.kernels.cpu.memory import allocate

MAX_THREADS = tasks.MAX_THREADS


def default_threads(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The smaller of the CPU affinity and the container's quota, divided among the processes that torchrun started."""
    count = os.process_cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup version 2, version 1
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in files).split())
            if quota > 0:
                count = min(count, max(1, quota // period))
    return min(max(1, count // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))), MAX_THREADS)


class Launch(NamedTuple):
    """A kernel call, reduced to addresses and numbers."""

    code: int
    fields: list[int]
    weights: NDArray[np.uint8] | None  # the panels that the kernel streams, so that idle threads can fetch it early

    @classmethod
    def of(
        cls, kernel: Kernel, isa: InstructionSet, call: tuple[Any, ...], weights: NDArray[np.uint8] | None = None
    ) -> Launch:
        return cls(kernel.address(isa, call), words(call), weights)


class Halted(BaseException):
    """Stops a crew as Ctrl-C stops the main thread."""


class Crew(NamedTuple):
    """One of several threads that run programs side by side, each with its own team and a share of the cores."""

    number: int
    busy: Sized  # the crews that still have work
    halted: threading.Event

    @staticmethod
    def current() -> Crew | None:
        return _crew.get(None)

    def take_over_thread(self) -> None:
        _crew.set(self)

    def share_of(self, threads: int) -> int:
        if self.halted.is_set():
            raise Halted
        busy = len(self.busy)
        return (threads + self.number % busy) // busy


_crew = ContextVar[Crew]("regard_crew")


class Program:
    """Kernel calls laid out as a table that compiled code walks, with no Python between them.

    The table holds bare addresses: the caller keeps the buffers alive.
    """

    def __init__(self, launches: Sequence[Launch], threads: int) -> None:
        self._threads = threads
        entries, upcoming = [[0]], [0, 0, 0]
        for code, fields, weights in reversed(launches):
            entries.append([code, tasks.HEADER_WORDS + len(fields), *upcoming, *fields])
            if weights is not None:
                upcoming = [weights.ctypes.data, *weights.shape]
        self.table = array.array("q", itertools.chain.from_iterable(reversed(entries)))
        self.address = self.table.buffer_info()[0]

    def call_starts(self) -> Iterator[int]:
        """Where in the table each call's fields begin."""
        entry = 0
        while self.table[entry + tasks.KERNEL]:
            yield entry + tasks.HEADER_WORDS
            entry += self.table[entry + tasks.ENTRY_WORDS]

    def run(self, crew: Crew | None = None) -> None:
        _team(crew.number if crew else 0).run(self.address, crew.share_of(self._threads) if crew else self._threads)


class _Team:
    """The calling thread and its helpers. All models share the teams: two spinning pools would halve each other."""

    def __init__(self) -> None:
        self._take_part = tasks.take_part.callable(available()[0])
        self._board = allocate(8 * (tasks.BOARD_WORDS)).view(np.int64)
        self._meeting = np.array(words(tasks.Meeting(self._board)), np.int64)
        self._buffers: list[NDArray[Any]] = []
        self._alarms: list[threading.Event] = []
        self._lead = self._enrol(0)
        self._turn = threading.Lock()

    def _enrol(self, thread: int) -> functools.partial[None]:
        state, scratch = allocate(8 * tasks.WORKER_WORDS).view(np.int64), allocate(4 * tasks.SCRATCH_FLOATS)
        state[tasks.ID], state[tasks.SCRATCH] = thread, scratch.ctypes.data
        self._buffers += [state, scratch]
        return functools.partial(self._take_part, self._meeting.ctypes.data, state.ctypes.data)

    def _help(self, thread: int, take_part: functools.partial[None], alarm: threading.Event) -> None:
        while alarm.wait():
            take_part()
            alarm.clear()
            if self._turn.locked() and thread < self._board[tasks.THREADS]:
                alarm.set()  # a program began while this thread, idle, was waiting for the GIL

    def run(self, program: int, threads: int) -> None:
        with self._turn:
            while len(self._alarms) < threads - 1:
                self._alarms.append(threading.Event())
                arguments = len(self._alarms), self._enrol(len(self._alarms)), self._alarms[-1]
                threading.Thread(target=self._help, args=arguments, name="regard-worker", daemon=True).start()
            self._board[tasks.PROGRAM], self._board[tasks.THREADS] = program, threads
            for alarm in self._alarms[: threads - 1]:
                if not alarm.is_set():
                    alarm.set()
            self._lead()


@functools.cache
def _team(_number: int) -> _Team:
    return _Team()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_team.cache_clear)  # threads do not survive a fork
