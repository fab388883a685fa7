"""One model's scheduler and passes, shared safely among threads. Whoever is waiting for a result takes the steps."""

import contextlib
import functools
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence

from regard import nn
from regard.data.batches import batches
from regard.engine.crews import MOST_CREWS, shared_out, until_all_rest
from regard.engine.embedder import Embedder
from regard.engine.jobs import Caller, Job
from regard.engine.passes import Passes, Sequences
from regard.engine.runner import Runner
from regard.engine.scheduler import Budget, Scheduler
from regard.engine.search import Hypothesis, Request
from regard.engine.turns import Turns
from regard.nn.transformer import is_hooked, is_plain
from regard.ops.cuda.weights import GpuWeights
from regard.ops.replay import AnyWeights, Array
from regard.ops.weights import Weights

WINDOW = 512  # requests read ahead, twice over, which is all the memory that a stream takes
ROWS_PER_THREAD = 72  # sequences decoded at once: enough to be bound by arithmetic, and more would spill the cache
STEP_TOKENS = 1024  # at most
TOKENS_PER_THREAD = 176  # in a step, whose activations then mostly stay in the level-2 cache
STEP_OPERATIONS = 4e11  # a step of a large model takes fewer tokens, so that Ctrl-C and other requests get a turn
GPU_ROWS, GPU_STEP_TOKENS = 512, 8192
SHIFT_SECONDS = 1.0  # for which crews go on before they stop to hand over results

Pair = tuple[Sequence[int], Sequence[int] | None]  # a sequence and its source


class Engine:
    """With `on_gpu`, steps and passes run there, on a twin of the module. The module and `weights` stay the CPU's.

    Bulk work on the CPU goes to crews, each with an engine of its own that has one in so many `shares` of everything.
    """

    def __init__(
        self,
        module: nn.Transformer,
        weights: Weights,
        prefix_cache: bool = True,
        on_gpu: GpuWeights | None = None,
        shares: int = 1,
    ) -> None:
        self.module, self.weights, self._prefix_cache = module, weights, prefix_cache
        self._run_module = module
        self._run_weights: AnyWeights = on_gpu or weights
        if on_gpu:
            matrices = {
                part.weight for part in module.modules() if isinstance(part, nn.Linear | nn.Embedding | nn.Head)
            }
            self._run_module = on_gpu.twin(module, matrices)
            self._rows, self.step_tokens, self._budget = GPU_ROWS, GPU_STEP_TOKENS, Budget(step_tokens=GPU_STEP_TOKENS)
        else:
            per_token = 2 * sum(parameter.numel() for parameter in module.parameters())
            threads, whole = weights.threads // shares, Budget()
            self.step_tokens = max(64, min(STEP_TOKENS, TOKENS_PER_THREAD * threads, int(STEP_OPERATIONS / per_token)))
            self._rows, self._budget = (
                ROWS_PER_THREAD * threads,
                Budget(whole.cache // shares, whole.prefixes // shares),
            )
        self._record = not is_hooked(module)
        self._has_crews = self._record and not on_gpu and shares == 1 and weights.threads > 1 and is_plain(module)
        self._passes = Passes(self._run_module, self._run_weights, STEP_TOKENS, self._record)
        self._embedder = Embedder(self._passes, self.step_tokens)
        self._turns, self._submitting = Turns(), threading.Lock()

    @functools.cached_property
    def scheduler(self) -> Scheduler:
        runner = Runner(self._run_module, self._run_weights, STEP_TOKENS, self._record)
        return Scheduler(runner, self._rows, self.step_tokens, self._prefix_cache, self._budget)

    @functools.cached_property
    def _crews(self) -> list[Engine]:
        count = min(MOST_CREWS, self.weights.threads)
        return [Engine(self.module, self.weights, self._prefix_cache, shares=count) for _ in range(count)]

    def set_budget(self, budget: Budget) -> None:
        """For an engine with nothing under way. It forgets what it has cached."""
        self._budget = budget
        vars(self).pop("scheduler", None)

    def submit(self, jobs: Sequence[Job]) -> None:
        """Queues jobs. They advance only while some thread is in `step_until`."""
        with self._submitting:  # the first to come makes the scheduler
            self.scheduler.submit(jobs)

    def step_until(self, ready: Callable[[], bool]) -> None:
        """Takes steps, or sleeps while another thread does. That thread then calls `ready` after each of them."""
        while not ready():
            with self._turns.take(ready, is_pass=False) as mine:
                while mine and not ready():
                    self.scheduler.step()
                    if self._turns.after_step():
                        break

    def sweep(self) -> None:
        """Frees the pages of abandoned jobs, in case no step follows."""
        with self._turns.take():
            self.scheduler.sweep()

    def generate(self, requests: Iterable[Request]) -> Iterator[list[Hypothesis]]:
        """Each request's results, in order. Requests are read only as they are needed."""
        jobs: deque[tuple[Job, list[Engine]]] = deque()
        caller, engines = Caller.current(), [self]
        try:
            for window in batches((Job(request, caller) for request in requests), WINDOW):
                engines = self._engines_for(window, were_dealt=len(engines) > 1)
                jobs += ((job, engines) for job in window)
                window.sort(key=lambda job: -job.source_length)  # no long one ends alone
                for number, engine in enumerate(engines):
                    engine.submit(window[number :: len(engines)])
                while len(jobs) > WINDOW:
                    yield self._result(*jobs[0])
                    jobs.popleft()
            while jobs:
                yield self._result(*jobs[0])
                jobs.popleft()
        finally:
            for job, _ in jobs:
                job.cancelled = True

    def _engines_for(self, jobs: Sequence[Job], were_dealt: bool) -> list[Engine]:
        """A budget that was set, as a server's is, holds for one scheduler. Long sources take much memory each."""
        if not self._has_crews or self._budget != Budget() or any(job.source_length > STEP_TOKENS for job in jobs):
            return [self]
        with self._submitting:
            return self._crews if self.scheduler.is_filled_by(jobs, were_dealt) else [self]

    def _result(self, job: Job, engines: list[Engine]) -> list[Hypothesis]:
        def take_steps(number: int) -> None:
            scheduler, due = engines[number].scheduler, time.monotonic() + SHIFT_SECONDS

            def may_stop() -> bool:
                is_idle = not (scheduler.running or scheduler.waiting)
                return is_idle or job.caller.left or (job.done and time.monotonic() > due)

            engines[number].step_until(may_stop)

        while not (job.done or job.caller.left):
            if len(engines) > 1:
                until_all_rest(len(engines), take_steps)
            else:
                self.step_until(lambda: job.done or job.caller.left)
        job.caller.check()
        if job.error:
            raise job.error
        return job.search.results or []

    def stream(self, request: Request, results: list[Hypothesis]) -> Generator[int]:
        """A request's tokens as they become certain, which for beam search is at the end. Then fills `results`."""
        job, sent = Job(request, Caller.current()), len(request.prompt)

        def has_news() -> bool:
            return job.done or job.caller.left or len(job.search.sequence) > sent

        try:
            self.submit([job])
            while not (job.done or job.caller.left):
                self.step_until(has_news)
                fresh = job.search.sequence[sent:]
                sent += len(fresh)
                yield from fresh
            results += self._result(job, [self])
            yield from results[0].tokens[sent - len(request.prompt) :]
        finally:
            job.cancelled = True

    @contextlib.contextmanager
    def passes(self) -> Iterator[Passes]:
        """Sole use of this engine, between two steps, for a pass over whole sequences."""
        with self._turns.take():
            Caller.current().check()
            yield self._passes

    def in_passes[Item, Result](
        self, work: Callable[[Passes, list[Item]], Result], items: Iterable[Item], size: Callable[[Item], int]
    ) -> Iterator[Result]:
        """The result of each batch of whole sequences, in order. The work may be called in any thread."""

        def in_turn(engine: Engine, batch: list[Item]) -> Result:
            with engine.passes() as passes:
                return work(passes, batch)

        return self._in_batches(in_turn, items, size)

    def _in_batches[Item, Result](
        self, work: Callable[[Engine, list[Item]], Result], items: Iterable[Item], size: Callable[[Item], int]
    ) -> Iterator[Result]:
        caller = Caller.current()

        def by_crew(number: int, batch: list[Item]) -> Result:
            return caller.run(lambda: work(self._crews[number], batch))

        def by_team(items: Iterable[Item]) -> Iterator[Result]:
            return (work(self, batch) for batch in batches(items, self.step_tokens, size))

        if not self._has_crews:
            return by_team(items)
        return shared_out(items, size, self._crews[0].step_tokens, len(self._crews), by_crew, by_team)

    def embed(self, sequences: Iterable[Sequence[int]], mode: str) -> Iterator[Array]:
        """The pooled states of the sequences, a batch at a time."""
        return self._in_batches(
            lambda engine, batch: engine._embedder.embed(batch, mode, engine._turns), sequences, len
        )

    def score(self, pairs: Iterable[Pair]) -> Iterator[Array]:
        """For each sequence and its source, the log-probabilities of its tokens after the first."""

        def scores(passes: Passes, batch: list[Pair]) -> list[Array]:
            sources: Sequences = [source for _, source in batch if source is not None]
            return passes.score([sequence for sequence, _ in batch], sources or None)

        blocks = self.in_passes(scores, pairs, lambda pair: max(len(pair[0]), len(pair[1] or ())))
        return itertools.chain.from_iterable(blocks)

    def logits(self, sequence: Sequence[int], source: Sequence[int] | None) -> Array:
        with self.passes() as passes:
            return passes.logits(sequence, source)
