"""An engine in a process of its own, which is suspended whenever it is not being timed."""

import multiprocessing
import os
import resource
import signal
import sys
import time
from ctypes import c_double
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection

from benchmarks import machine
from benchmarks.engines import Job, Outputs, Run

_SHORTEST_ROUND = 1.0  # seconds; quicker work is repeated
LONGEST_ROUND = 180  # seconds, with loading; past this, an engine is taken to hang


class EngineError(Exception):
    """An engine's process ended early; its own traceback is on standard error."""


@dataclass(frozen=True)
class Round:
    rate: float
    seconds: float
    peak_bytes: int
    outputs: Outputs


class Worker:
    def __init__(self, job: Job, inputs: list[str]) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._rested = context.RawValue(c_double, 0.0)  # seconds, in all
        self._process = context.Process(target=_serve, args=(job, inputs, theirs, self._rested), daemon=True)
        self._process.start()
        theirs.close()
        self._stopped_at, self._spent = time.perf_counter(), 0.0
        self.seconds = 0.0  # that the last round took

    def take_turn(self, seconds: float) -> Round | None:
        """Go on with a round for so long, and return it once it is over. Loading and a warm-up are not timed."""
        assert self._process.pid is not None
        try:
            if not self._spent:
                self._connection.send(None)
            start = time.perf_counter()
            self._rested.value += start - self._stopped_at
            os.kill(self._process.pid, signal.SIGCONT)
            result: Round | None = self._connection.recv() if self._connection.poll(seconds) else None
            # Even between rounds, since thread pools spin for a while after their work.
            os.kill(self._process.pid, signal.SIGSTOP)
        except EOFError, ConnectionError, ProcessLookupError:
            self._process.join()
            raise EngineError(f"its process ended with status {self._process.exitcode}") from None
        self._stopped_at = time.perf_counter()
        self._spent += self._stopped_at - start
        if result:
            self.seconds, self._spent = result.seconds, 0.0
        elif self._spent >= LONGEST_ROUND:
            self._process.kill()
            raise EngineError(f"it gave no answer in {LONGEST_ROUND} s")
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()


def _serve(job: Job, inputs: list[str], connection: Connection, rested: c_double) -> None:
    def clock() -> float:
        """Stands still while the process is suspended, which may happen between any two of these readings."""
        before, now, after = rested.value, time.perf_counter(), rested.value
        return now - after if before == after else clock()

    run = _load(job)
    _warm_up(run, job, inputs)
    while True:
        connection.recv()
        passes, start = 0, clock()
        while (seconds := clock() - start) < _SHORTEST_ROUND:
            outputs = _run_all(run, job, inputs, job.row.new_tokens)
            passes += 1
        if job.row.continues_prompts and any(len(tokens) != job.row.new_tokens for tokens in outputs):
            raise RuntimeError(f"{job.setting.engine} did not generate exactly {job.row.new_tokens} tokens")
        rate = passes * len(inputs) * job.row.units_per_input / seconds
        connection.send(Round(rate, seconds, _peak_bytes(), outputs))


def _load(job: Job) -> Run:
    os.environ.update(job.setting.environment)
    if job.setting.threads * job.setting.streams == 1:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if job.setting.engine not in ("regard", "transformers"):
        # Some peers import these for their converters if they can, which would count against their memory.
        sys.modules.update(torch=None, transformers=None)  # type: ignore[call-overload]
    name = "fresh_process" if job.row.task == "startup" else job.setting.engine.replace(".", "_")
    run: Run = import_module(f"benchmarks.engines.{name}").load(job)
    return run


def _run_all(run: Run, job: Job, inputs: list[str], new_tokens: int) -> Outputs:
    return [output for texts in job.row.calls(inputs) for output in run(texts, new_tokens)]


def _warm_up(run: Run, job: Job, inputs: list[str]) -> None:
    if job.row.is_rewritten:  # too slow to be run twice
        run(inputs[:1], 8)
    elif job.row.task == "images":
        run(inputs[:2], 0)
    elif job.setting.engine in ("regard", "openvino"):  # these compile for the shapes that they meet
        _run_all(run, job, inputs[::8] if job.row.task == "translate" else inputs, job.row.new_tokens)
    else:
        run([inputs[0][:200]] * (min(len(inputs), 2) if job.row.batched else 1), 4)


def _peak_bytes() -> int:
    """Return the largest resident size so far of this process or, in the start-up row, of its children."""
    unit = 1 if sys.platform == "darwin" else 1024
    # On Linux, ru_maxrss starts from the parent's size; VmHWM does not.
    high_water = machine.proc_field("self/status", "VmHWM")
    own = int(high_water.split()[0]) if high_water else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return unit * max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
