"""The processes that torchrun starts, or this one alone."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

from torch import Tensor, distributed

from regard.data.batches import batches
from regard.errors import RegardError

type Work[Item, Result] = Callable[[Iterable[Item]], Iterator[Result]]

DEALT_AT_ONCE = 2048  # items for each process


class Processes:
    def __init__(self) -> None:
        joined = distributed.is_available() and distributed.is_initialized()
        self.rank, self.count = (distributed.get_rank(), distributed.get_world_size()) if joined else (0, 1)
        self.leads = self.rank == 0

    def total(self, values: Tensor) -> Tensor:
        if self.count > 1:
            distributed.all_reduce(values)
        return values

    def each[Result](self, work: Callable[[], Result]) -> list[Result]:
        """Every process's result. If any fails with a user's error, all do, and none is left waiting."""
        if self.count == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.count
        try:
            outcome: object = work()
        except RegardError as error:
            outcome = error
        distributed.all_gather_object(outcomes, outcome)
        for outcome in outcomes:
            if isinstance(outcome, RegardError):
                raise outcome
        return outcomes

    def once[Result](self, work: Callable[[], Result]) -> Result:
        """The first process does the work, and all get its result."""
        return cast(Result, self.each(lambda: work() if self.leads else None)[0])


@contextlib.contextmanager
def joining(on_gpu: bool = False) -> Iterator[Processes]:
    """Tensors on a GPU go by NCCL, and all else by Gloo."""
    starts = int(os.environ.get("WORLD_SIZE", "1")) > 1 and not distributed.is_initialized()
    if starts:
        distributed.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
    try:
        yield Processes()
    finally:
        if starts:
            distributed.destroy_process_group()


@contextlib.contextmanager
def sharing[Item, Result](work: Work[Item, Result]) -> Iterator[Work[Item, Result] | None]:
    """Gives the first process a `work` that deals its items out, and returns their results in order.

    The others do their part of it until the first leaves the block, and are then given None.
    """

    def dealt(hands: list[list[Item]] | None) -> list[list[Result]] | None:
        given = processes.once(lambda: hands)
        return processes.each(lambda: list(work(given[processes.rank]))) if given else None

    def shared(items: Iterable[Item]) -> Iterator[Result]:
        for batch in batches(items, DEALT_AT_ONCE * processes.count):
            results = dealt([batch[rank :: processes.count] for rank in range(processes.count)]) or []
            yield from (results[index % processes.count][index // processes.count] for index in range(len(batch)))

    with joining() as processes:
        if processes.leads:
            yield shared if processes.count > 1 else work
            dealt(None)  # after an error, torchrun stops the others
        else:
            while dealt(None):
                pass
            yield None
