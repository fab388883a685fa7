"""One row timed on every engine, in alternating rounds.

A shared machine's speed can halve within seconds. So after the first round the engines take short turns within each
round, in proportion to what they need, and all meet the same conditions.
"""

import sys
from contextlib import ExitStack, closing

from benchmarks.engines import Job, Outputs
from benchmarks.results import Entry
from benchmarks.worker import LONGEST_ROUND, EngineError, Worker

_SHORTEST_TURN = 0.25  # seconds: long beside the refilling of the caches
_STILL_IN_THE_RACE = 0.8  # a peer's setting gets another round if it has this share of the fastest peer's rate


def race(jobs: list[Job], inputs: list[str], rounds: int) -> list[tuple[Entry, Outputs]]:
    """Time the jobs round after round, and return each one's measurements and last outputs."""
    entries = [Entry(job.setting) for job in jobs]
    outputs: list[Outputs] = [[] for _ in jobs]
    workers: list[Worker] = []

    def is_over(index: int, seconds: float = LONGEST_ROUND) -> bool:
        entry, row = entries[index], jobs[index].row
        is_whole = row.task == "startup"  # the processes that it starts would run on between turns
        try:
            if not (result := workers[index].take_turn(LONGEST_ROUND if is_whole else seconds)):
                return False
            entry.rates.append(result.rate)
            entry.peak_bytes, outputs[index] = result.peak_bytes, result.outputs
        except EngineError as error:
            entry.failure, outputs[index] = str(error), []
        reading = entry.failure or f"{entry.rates[-1]:,.2f} {row.unit}"
        name = f"{entry.setting.engine} ({entry.setting})"
        print(f"{row.name} {len(entry.rates)}/{rounds} {name}: {reading}", file=sys.stderr)
        return True

    with ExitStack() as stack:
        for index, job in enumerate(jobs):
            workers.append(stack.enter_context(closing(Worker(job, inputs[:: job.setting.every]))))
            is_over(index)
        for _ in range(1, rounds):
            needs = {at: workers[at].seconds for at, entry in enumerate(entries) if _is_contending(entry, entries)}
            share = _SHORTEST_TURN / min(needs.values(), default=1)
            while needs:
                needs = {at: seconds for at, seconds in needs.items() if not is_over(at, share * seconds)}
    return list(zip(entries, outputs, strict=True))


def _is_contending(entry: Entry, entries: list[Entry]) -> bool:
    if entry.failure or not entry.is_peer:
        return not entry.failure
    leader = max((other for other in entries if other.is_peer), key=lambda other: other.rate)
    # One disturbed round must not put out what may be the leading engine's best setting.
    second_chance = len(entry.rates) == 1 and entry.setting.engine == leader.setting.engine
    return second_chance or max(entry.rates) >= _STILL_IN_THE_RACE * leader.rate
