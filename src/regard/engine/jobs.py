"""A request on its way through the scheduler, who is waiting for it, and the queue in which it waits."""

import contextvars
from collections import deque
from collections.abc import Callable, Iterable

from regard.engine.beam import BeamSearch
from regard.engine.constrained import ConstrainedSearch
from regard.engine.pages import Lease
from regard.engine.search import Request, Search, SingleSearch


class Abandoned(Exception):
    """Ends a task whose caller has left."""


class Caller:
    """Whom some work is for. Callers take turns in the queue, and any thread may say that one has `left`."""

    def __init__(self) -> None:
        self.left = False

    @staticmethod
    def current() -> Caller:
        return _caller.get(None) or Caller()

    def run[Result](self, task: Callable[[], Result]) -> Result:
        """Runs a task for this caller, however deep inside it the engine is used."""
        self.check()
        token = _caller.set(self)
        try:
            return task()
        finally:
            _caller.reset(token)

    def check(self) -> None:
        if self.left:
            raise Abandoned


_caller = contextvars.ContextVar[Caller]("caller")


def start_search(request: Request) -> Search:
    if request.phrases:
        return ConstrainedSearch(request)
    return BeamSearch(request) if request.decoding.beams > 1 else SingleSearch(request)


class Job:
    lease: Lease
    source_lease: Lease

    def __init__(self, request: Request, caller: Caller) -> None:
        self.request, self.caller, self.search = request, caller, start_search(request)
        self.source_length = 0 if request.source is None else len(request.source)
        self.length = 0  # cached tokens, in each of the job's sequences
        self.tips = [0]  # the slots of the rows that the last step predicted from
        self.states: list[list[int]] = []  # slots for recurrent states: those that the next step reads, then writes
        self.settled = 0  # the length before the last run
        self.outgrown = 0  # the slots that it had filled when it last had to give way
        self.cancelled = False
        self.suspect = False  # it was part of a step that failed
        self.error: Exception | None = None

    @property
    def done(self) -> bool:
        return self.search.results is not None or self.error is not None

    @property
    def unwanted(self) -> bool:
        return self.cancelled or self.caller.left


class Waiting:
    """Jobs in the order of their admission: one from each caller in turn, so that a book holds up no sentence.

    Any thread may `extend` it or take its length. The rest is for the thread that takes the step.
    """

    def __init__(self) -> None:
        self._arrived: deque[Job] = deque()
        self._lines: dict[Caller, deque[Job]] = {}  # the next caller first

    def __len__(self) -> int:
        return len(self._arrived) + sum(map(len, self._lines.copy().values()))

    def __bool__(self) -> bool:
        return bool(self._arrived or self._lines)

    def extend(self, jobs: Iterable[Job]) -> None:
        self._arrived.extend(jobs)

    def _sort_arrivals(self) -> None:
        while self._arrived:
            job = self._arrived.popleft()
            self._lines.setdefault(job.caller, deque()).append(job)

    def first(self) -> Job:
        self._sort_arrivals()
        return next(iter(self._lines.values()))[0]

    def remove_first(self) -> None:
        caller = next(iter(self._lines))
        line = self._lines.pop(caller)
        line.popleft()
        if line:
            self._lines[caller] = line

    def put_first(self, job: Job) -> None:
        line = self._lines.pop(job.caller, deque())
        line.appendleft(job)
        self._lines = {job.caller: line, **self._lines}

    def drop_unwanted(self) -> None:
        self._sort_arrivals()
        lines = {caller: deque(job for job in line if not job.unwanted) for caller, line in self._lines.items()}
        self._lines = {caller: line for caller, line in lines.items() if line}
