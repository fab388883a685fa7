"""Continuous batching, for decoders with and without an encoder. It never touches a tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from regard.data.batches import batches
from regard.engine.ahead import MOST_STEPS, run_ahead
from regard.engine.jobs import Job, Waiting, start_search
from regard.engine.pages import PAGE, Lease, Pages, pages_for
from regard.engine.runner import Runner, Step, amended
from regard.engine.search import Candidates
from regard.errors import RegardError
from regard.ops.cuda.device import OutOfMemory


@dataclass(frozen=True)
class Budget:
    """What the scheduler may spend.

    By default a job starts only when its worst case fits, so no work is ever done twice, and one that is larger than
    the whole runs alone. That suits a batch. Clients, though, allow for far more tokens than they use. With
    `preempts`, a job starts when its prompt fits, the newest give way when pages run out, and `cache` is never passed.
    """

    cache: int = 4 << 30  # bytes of pages that running jobs may hold
    prefixes: int = 64 << 20  # bytes by which the cache may grow just to keep old prompts
    step_tokens: int = 1024
    preempts: bool = False


class Scheduler:
    def __init__(self, runner: Runner, max_rows: int, step_tokens: int, prefix_cache: bool, budget: Budget) -> None:
        self._runner, self._max_rows, self._budget = runner, max_rows, budget
        self._step_tokens = min(step_tokens, budget.step_tokens)
        # With a source, keys depend on it too. A recurrent state is not kept for a prompt's every page.
        self._reuses_prefixes = prefix_cache and not (runner.source_cache.layers or runner.states.layers)
        self._page_bytes, self._span = PAGE * max(1, runner.cache.slot_bytes), runner.cache.span
        self._source_page_bytes = PAGE * runner.source_cache.slot_bytes
        self.waiting = Waiting()
        self.running: list[Job] = []  # the oldest first
        self.steps = self.preemptions = self.reused_tokens = 0
        self._is_cramped, self._most = False, (self._max_rows, self._step_tokens)
        self._forget_pages()

    def _forget_pages(self) -> None:
        spare = min(self._budget.prefixes, self._budget.cache) // self._page_bytes
        self.pages, self.source_pages, self.states = Pages(spare), Pages(), Pages()
        self.states.take()  # the zeros
        self._rows = self._worst_bytes = 0
        self._is_behind = False  # whether the last step left prompts unread. The shortest then go first

    @property
    def held_bytes(self) -> int:
        pages = self.pages.held * self._page_bytes + self.source_pages.held * self._source_page_bytes
        return pages + (self.states.held - 1) * self._runner.states.slot_bytes

    def most_slots(self, source_length: int) -> int:
        """How many of the decoder's tokens the budget has room for, beside one source."""
        return (self._budget.cache - pages_for(source_length) * self._source_page_bytes) // self._page_bytes * PAGE

    def is_filled_by(self, jobs: Sequence[Job], more_wait: bool) -> bool:
        """Whether the jobs, or those that wait, have rows for a full step, and the cache has room for one."""
        rows, worst = sum(job.search.rows for job in jobs), sum(map(self._worst, jobs))
        return (more_wait or rows >= self._max_rows) and worst * self._max_rows <= self._budget.cache * rows

    def submit(self, jobs: Sequence[Job]) -> None:
        """Queues all of the jobs or none. Any thread may call this."""
        if self._budget.preempts and (most := max(map(self._worst, jobs), default=0)) > self._budget.cache:
            raise RegardError(
                f"This request may need {most / 2**20:,.2f} MiB of cache, and the limit is "
                f"{self._budget.cache / 2**20:,.2f} MiB. Shorten the prompt, or ask for fewer tokens or beams."
            )
        self.waiting.extend(jobs)

    def step(self) -> None:
        try:
            if self._is_cramped:  # not before now, when the error no longer holds on to the old tensors
                self._runner.reset()
                self._is_cramped = False
            self._retire()
            while self._budget.preempts and not self._fits(0, 0):
                self._preempt(self.running[-1])
            if self.waiting:
                self._admit()
            self._advance()
        except Exception as error:
            if not self.running:
                raise
            if isinstance(error, OutOfMemory):
                self._shrink(error)
                return
            for job in self.running:  # each is now tried alone, and only one that fails alone is to blame
                job.suspect, job.error = True, job.error or (error if len(self.running) == 1 else None)
            self._restart()
        except BaseException:
            self._restart()
            raise

    def sweep(self) -> None:
        """Lets go of the jobs that nobody waits for, as the next steps would."""
        self._retire()
        self.waiting.drop_unwanted()

    def _shrink(self, error: OutOfMemory) -> None:
        """Begins again with half as much at once. A job that does not fit even alone gets the error."""
        tokens = min(self._step_tokens, sum(len(job.request.prompt) + job.source_length for job in self.running))
        if len(self.running) == 1 and tokens <= PAGE:
            self.running[0].error, (self._max_rows, self._step_tokens) = error, self._most
        else:
            self._max_rows, self._step_tokens = max(1, self._rows // 2), max(PAGE, tokens // 2)
        self._is_cramped = True
        self._restart()

    def _restart(self) -> None:
        """After a step that was cut short. Results are reproducible, so the others' jobs can simply begin again."""
        for job in reversed(self.running):
            if not job.done:
                job.search = start_search(job.request)
                self.waiting.put_first(job)
        self.running = []
        self._forget_pages()

    def _bytes(self, job: Job, slots: int) -> int:
        slots = int(min(slots, self._span * job.search.rows + self._step_tokens + job.search.rows + PAGE))
        pages = pages_for(slots) * self._page_bytes + pages_for(job.source_length) * self._source_page_bytes
        return pages + 2 * job.search.rows * self._runner.states.slot_bytes

    def _worst(self, job: Job) -> int:
        return self._bytes(job, job.search.slots)

    def _fits(self, worst: int, soon: int) -> bool:
        """Whether there is room for so many more bytes: at worst, or else for the next step if jobs can give way."""
        if self._worst_bytes + worst <= self._budget.cache:
            return True
        if not self._budget.preempts:
            return False
        missing = sum(max(0, pages_for(self._soon(job)) - len(job.lease.pages)) for job in self.running)
        return self.held_bytes + missing * self._page_bytes + soon <= self._budget.cache

    def _soon(self, job: Job) -> int:
        """A job that gives pages back as it reads its prompt never needs them for all of it at once."""
        return _next_slots(job) if self._span == math.inf else min(_next_slots(job), job.lease.used + self._step_tokens)

    def _may_start(self, job: Job) -> bool:
        if job.suspect or self.running[0].suspect or self._rows + job.search.rows > self._max_rows:
            return False
        # A page to spare for each row, and room to double for a job that gave way before, keep preemptions rare.
        soon = self._bytes(job, max(_next_slots(job), min(2 * job.outgrown, job.search.slots)))
        return self._fits(self._worst(job), soon + self._rows * self._page_bytes)

    def _preempt(self, job: Job) -> None:
        """One sequence later reads what it wrote as a prompt, which gives the same bits. Beams begin again."""
        job.outgrown = max(job.outgrown, job.lease.used)
        self._release(job)
        if job.search.parents is not None:
            job.search = start_search(job.request)
        self.waiting.put_first(job)
        self.preemptions += 1

    def _admit(self) -> None:
        if self._rows > self._max_rows * 7 // 8 and self._runner.source_cache.layers:
            return  # wait for a few to leave: the encoder is faster on several sources at once
        admitted, source_tokens = [], 0
        while self.waiting and source_tokens < self._step_tokens:
            job = self.waiting.first()
            if not job.unwanted:
                if self.running and not self._may_start(job):
                    break
                self.running.append(job)
                job.lease = Lease(self.pages, job.search.sequence[:-1] if self._reuses_prefixes else ())
                job.source_lease, job.length = Lease(self.source_pages), job.lease.used
                job.source_lease.take(job.source_length)
                if self._runner.states.layers:
                    job.states = [[self.states.take() for _ in range(job.search.rows)] for _ in range(2)]
                self._rows, self._worst_bytes = self._rows + job.search.rows, self._worst_bytes + self._worst(job)
                self.reused_tokens, source_tokens = self.reused_tokens + job.length, source_tokens + job.source_length
                admitted.append(job)
            self.waiting.remove_first()
        sourced = [(job.request.source, job) for job in admitted if job.request.source is not None]
        for batch in batches(sourced, self._step_tokens, lambda pair: pair[1].source_length):
            slots = [job.source_lease.slots[: job.source_length] for _, job in batch]
            self._runner.encode([source for source, _ in batch], slots, self.source_pages.count * PAGE)

    def _advance(self) -> None:
        step, readers = Step(), []
        room = max(self._step_tokens - self._rows, PAGE)  # for prompts, which go in chunks so that they stall no one
        for job in sorted(self.running, key=_unread) if self._is_behind else self.running:
            first = len(step.tokens)
            if job.search.parents is None:
                room, predicted = self._add_run(step, job, room)
            else:
                predicted = self._add_beams(step, job, job.search.parents)
            end = len(step.tokens)
            if job.source_length and end > first:
                step.source_queries.append(end - first)
                step.source_lengths.append(job.source_length)
                step.source_ends.append(job.source_lease.slots[job.source_length - 1])
            if predicted:
                step.readers.append((job.search, end - predicted, end))
                readers.append(job)
        self._is_behind = len(readers) < len(self.running)
        if not step.tokens:
            return
        if ahead := self._steps_ahead(step):
            self._follow(step, readers, ahead)
        else:
            self.steps += 1
            for job, candidates in zip(readers, self._runner.decode(step, self.pages.count * PAGE), strict=True):
                self._take(job, candidates)
        for job in self.running if self._span < math.inf else ():
            job.lease.keep_last(int(self._span) * job.search.rows)
        self._retire()

    def _take(self, job: Job, candidates: Candidates) -> None:
        search = job.search
        if not search.written:
            self._publish(job, len(job.request.prompt))
        try:
            search.advance(candidates)
        except Exception as error:
            job.error = error
        fed, job.length = job.length, len(job.request.prompt) + search.written - 1
        if search.parents is None:
            if job.states and job.length < fed:  # a wrong guess is in the new state, so the old one serves again
                job.length, job.states = job.settled, job.states[::-1]
            job.lease.used = job.length  # gives back the slots of a wrong guess

    def _steps_ahead(self, step: Step) -> int:
        """How many steps a GPU may take after this one by itself. A recurrent state could not be taken back."""
        if not self._runner.gpu_weights or self._runner.states.layers or self._is_behind:
            return 0
        if len(step.tokens) > len(step.queries) or not all(job.search.is_foreseeable for job in self.running):
            return 0
        left = min(MOST_STEPS, *(job.request.max_tokens - job.search.written for job in self.running))
        ahead = min(left - 1, self._step_tokens // len(step.tokens))
        pages = sum(pages_for(ahead * job.search.rows) for job in self.running)
        return ahead if not self._budget.preempts or self._fits(0, pages * self._page_bytes) else 0

    def _follow(self, step: Step, jobs: list[Job], ahead: int) -> None:
        """Gives the searches each step of a run, for as long as they choose what the device went on with."""
        assert self._runner.gpu_weights
        later = np.hstack([np.reshape(job.lease.next(ahead * len(job.tips)), (ahead, -1)) for job in jobs])
        following = dict(enumerate(jobs))
        run = run_ahead(self._runner, self._runner.gpu_weights, step, later, self.pages.count * PAGE)
        for at, outcomes in enumerate(run):
            self.steps += 1
            for place, job in list(following.items()):
                search, outcome = job.search, outcomes[place]
                self._take(job, amended(outcome.candidates, search) if search.rules.amends else outcome.candidates)
                if at < ahead and not (job.done or job.unwanted) and outcome.was_right(search):
                    job.tips = job.lease.take(len(job.tips))
                else:
                    del following[place]
            if not following:
                break

    def _add_run(self, step: Step, job: Job, room: int) -> tuple[int, int]:
        """Adds the next tokens of a job's one sequence. Returns the room left, and how many rows to predict from."""
        sequence, lease, draft, predicted = job.search.sequence, job.lease, [], 0
        if len(sequence) - job.length <= room + 1:
            draft = [] if job.states and len(sequence) > job.length + 1 else job.search.draft()
            tokens, predicted = sequence[job.length :] + draft, 1 + len(draft)
        elif not (tokens := sequence[job.length : job.length + room]):
            return 0, 0
        slots = lease.take(len(tokens))
        step.tokens += tokens
        step.positions += range(job.length, job.length + len(tokens))
        step.slots += slots
        step.previous += [lease.slots[job.length - 1], *slots[:-1]]
        if job.states:
            _pass_states(step, job, [0])
        job.settled, job.length, job.tips = job.length, job.length + len(tokens), slots[-1:]
        step.queries.append(len(tokens))
        step.lengths.append(job.length)
        step.ends += job.tips
        return room - len(tokens) + predicted, predicted

    def _add_beams(self, step: Step, job: Job, parents: list[int]) -> int:
        tips, count = job.tips, len(parents)
        job.tips = job.lease.take(count)
        step.tokens += job.search.fed
        step.positions += [job.length] * count
        step.slots += job.tips
        step.ends += job.tips
        step.previous += [tips[parent] for parent in parents]
        if job.states:
            _pass_states(step, job, parents)
        step.queries += [1] * count
        step.lengths += [job.length + 1] * count
        return count

    def _publish(self, job: Job, tokens: int) -> None:
        if self._reuses_prefixes and not job.lease.passed:
            self.pages.publish(job.search.sequence[:tokens], job.lease.pages)

    def _retire(self) -> None:
        for job in [job for job in self.running if job.cancelled or job.caller.left or job.done]:
            self._release(job)

    def _release(self, job: Job) -> None:
        self._publish(job, job.length)
        job.lease.release()
        job.source_lease.release()
        self.states.release([slot for slots in job.states for slot in slots])
        self._rows, self._worst_bytes = self._rows - job.search.rows, self._worst_bytes - self._worst(job)
        self.running.remove(job)


def _pass_states(step: Step, job: Job, parents: list[int]) -> None:
    old, new = job.states
    step.states_before += [old[parent] if job.length else 0 for parent in parents]
    step.states_after += new[: len(parents)]
    job.states = [new, old]


def _unread(job: Job) -> int:
    return len(job.search.sequence) - job.length


def _next_slots(job: Job) -> int:
    """The most slots that a job will have filled when it next predicts."""
    search = job.search
    filled = len(search.sequence) - 1 if search.parents is None else job.lease.used
    return min(filled + search.rows, search.slots)
