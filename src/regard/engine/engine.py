"""One model's scheduler and passes, shared safely among threads. Whoever is waiting for a result takes the steps."""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence

from regard import nn
from regard.data.batches import batches
from regard.engine.embedder import Embedder
from regard.engine.jobs import Caller, Job
from regard.engine.passes import Passes, Sequences
from regard.engine.runner import Runner
from regard.engine.scheduler import Budget, Scheduler
from regard.engine.search import Hypothesis, Request
from regard.engine.turns import Turns
from regard.nn.transformer import is_hooked
from regard.ops.cuda.weights import GpuWeights
from regard.ops.replay import AnyWeights, Array
from regard.ops.weights import Weights

WINDOW = 512  # requests read ahead, twice over, which is all the memory that a stream takes
ROWS_PER_THREAD = 72  # sequences decoded at once: enough to be bound by arithmetic, and more would spill the cache
STEP_TOKENS = 1024  # at most
TOKENS_PER_THREAD = 176  # in a step, whose activations then mostly stay in the level-2 cache
STEP_OPERATIONS = 4e11  # a step of a large model takes fewer tokens, so that Ctrl-C and other requests get a turn
GPU_ROWS, GPU_STEP_TOKENS = 512, 8192


class Engine:
    """With `on_gpu`, steps and passes run there, on a twin of the module. The module and `weights` stay the CPU's."""

    def __init__(
        self, module: nn.Transformer, weights: Weights, prefix_cache: bool = True, on_gpu: GpuWeights | None = None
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
            self.step_tokens = max(
                64, min(STEP_TOKENS, TOKENS_PER_THREAD * weights.threads, int(STEP_OPERATIONS / per_token))
            )
            self._rows, self._budget = ROWS_PER_THREAD * weights.threads, Budget()
        self._record = not is_hooked(module)
        self._passes = Passes(self._run_module, self._run_weights, STEP_TOKENS, self._record)
        self._embedder = Embedder(self._passes, self.step_tokens)
        self._turns, self._submitting = Turns(), threading.Lock()

    @functools.cached_property
    def scheduler(self) -> Scheduler:
        runner = Runner(self._run_module, self._run_weights, STEP_TOKENS, self._record)
        return Scheduler(runner, self._rows, self.step_tokens, self._prefix_cache, self._budget)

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
        jobs: deque[Job] = deque()
        caller = Caller.current()
        try:
            for window in batches((Job(request, caller) for request in requests), WINDOW):
                jobs += window
                self.submit(sorted(window, key=lambda job: -job.source_length))  # no long one ends alone
                while len(jobs) > WINDOW:
                    yield self._result(jobs[0])
                    jobs.popleft()
            while jobs:
                yield self._result(jobs[0])
                jobs.popleft()
        finally:
            for job in jobs:
                job.cancelled = True

    def _result(self, job: Job) -> list[Hypothesis]:
        self.step_until(lambda: job.done or job.caller.left)
        job.caller.check()
        if job.error:
            raise job.error
        return job.search.results or []

    def stream(self, request: Request, results: list[Hypothesis]) -> Generator[int, None, None]:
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
            results += self._result(job)
            yield from results[0].tokens[sent - len(request.prompt) :]
        finally:
            job.cancelled = True

    @contextlib.contextmanager
    def passes(self) -> Iterator[Passes]:
        """Sole use of the model, between two steps, for a pass over whole sequences."""
        with self._turns.take():
            Caller.current().check()
            yield self._passes

    def embed(self, sequences: Iterable[Sequence[int]], mode: str) -> Iterator[Array]:
        """The pooled states of the sequences, a batch at a time."""
        for batch in batches(sequences, self.step_tokens, len):
            yield self._embedder.embed(batch, mode, self._turns)

    def score(self, pairs: Iterable[tuple[Sequence[int], Sequence[int] | None]]) -> Iterator[Array]:
        """For each sequence and its source, the log-probabilities of its tokens after the first."""
        for batch in batches(pairs, self.step_tokens, lambda pair: max(len(pair[0]), len(pair[1] or ()))):
            sources: Sequences = [source for _, source in batch if source is not None]
            with self.passes() as passes:
                scores = passes.score([sequence for sequence, _ in batch], sources or None)
            yield from scores

    def logits(self, sequence: Sequence[int], source: Sequence[int] | None) -> Array:
        with self.passes() as passes:
            return passes.logits(sequence, source)
