"""Decoding on a GPU without waiting for the host at each token.

The device picks each step's tokens, and reorders the beams, for itself, and goes straight on to the next step. The
searches follow behind, and have the last word: a job whose search chooses otherwise leaves the run at that step.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regard.engine.runner import Runner, Step
from regard.engine.search import Candidates, Needs, Search
from regard.ops.cuda.weights import GpuWeights
from regard.ops.replay import Array

MOST_STEPS = 16  # of one run, during which no job starts
LEAD = 2  # steps that are queued beyond the one that the host is reading


class Outcome(NamedTuple):
    """Of one step, for one search."""

    candidates: Candidates
    fed: list[int]  # what the device went on with
    parents: list[int]

    def was_right(self, search: Search) -> bool:
        if search.parents is None:
            return self.fed == search.sequence[-1:]
        return self.fed == search.fed and self.parents == search.parents


def run_ahead(
    runner: Runner, weights: GpuWeights, step: Step, later_slots: Array, slot_count: int
) -> Iterator[list[Outcome]]:
    """For this step, which has one token in each segment, and one more for each row of `later_slots`."""
    searches, sizes = [search for search, _, _ in step.readers], [end - first for _, first, end in step.readers]
    slots, firsts = np.vstack(([step.slots], later_slots)), np.repeat([first for _, first, _ in step.readers], sizes)
    places = np.column_stack((np.arange(len(firsts)) - firsts, firsts, np.repeat(sizes, sizes)))
    samples = any(search.needs >= Needs.DRAW for search in searches)
    # These depend on how much a search has written, so they are all worked out before any has moved on.
    barred = [np.repeat(each, sizes, 0) for each in _barred(searches, len(slots))]
    draws = [np.repeat([search.sampling(at) for search in searches], sizes, 0) for at in range(len(slots) * samples)]
    settings = step.wanted, Needs.LOGITS if samples else Needs.SCORES, max(sizes)

    with weights.working():
        runner.prepare(step, slot_count, len(later_slots))
        sent_slots, fed = weights.gpu.send(slots), weights.gpu.send(np.array(step.tokens, np.int64))
        costs = weights.gpu.send(np.array([cost for search in searches for cost in search.costs], np.float64))
    queued: deque[Callable[[], list[Array]]] = deque()
    for at in range(len(slots) + LEAD):
        with weights.working():
            if at < len(slots):
                sampling = draws[at].astype(np.float32) if samples else None
                outputs = runner.start_ahead(settings, step, at, fed, slots[at], sampling, costs, barred[at], places)
                outputs = [output[: len(places)] for output in outputs]
                fed, parents, costs = outputs[:3]
                queued.append(weights.gpu.fetch([fed, parents, *outputs[3:]]))
                if at + 1 < len(slots):
                    _link(runner.cache.links, sent_slots[at + 1], sent_slots[at], parents)
            arrays = queued.popleft()() if at >= LEAD else None
        if arrays:
            yield _outcomes(step, firsts, *arrays)


def _link(links: Tensor, slots: Tensor, last_slots: Tensor, parents: Tensor) -> None:
    links.index_copy_(0, slots, torch.index_select(last_slots, 0, parents))


def _barred(searches: Sequence[Search], steps: int) -> Array:
    """`[steps, searches, tokens]`: what each cannot go on with, filled up with -1."""
    lists = [[search.barred(at) for search in searches] for at in range(steps)]
    most = max(len(search.request.end_tokens) + len(search.rules.struck) for search in searches) or 1
    return np.array([[each + [-1] * (most - len(each)) for each in row] for row in lists], np.int64)


def _outcomes(
    step: Step,
    firsts: Array,
    fed: Array,
    parents: Array,
    tokens: Array,
    values: Array,
    normalisers: Array | None = None,
) -> list[Outcome]:
    scores = (values if normalisers is None else values - normalisers[:, None]).tolist()
    listed, chosen, rows = tokens.tolist(), fed.tolist(), (parents - firsts).tolist()
    return [
        Outcome(Candidates(listed[first:end], scores[first:end], scores[first:end]), chosen[first:end], rows[first:end])
        for _, first, end in step.readers
    ]
