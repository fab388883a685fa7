"""Threads that split the cores among them for one call's bulk work.

A team that shares every kernel waits at the end of each, and for all of Python. Crews do not wait for each other.
"""

import itertools
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future

from regard.data.batches import batches
from regard.kernels.cpu.team import Crew

MOST_CREWS = 4  # they take turns at Python, and each reads all the weights
AHEAD = 4  # batches that wait for each crew, so that it goes on while the caller is busy. Fewer are not shared out


def side_by_side[Item, Result](
    count: int, work: Callable[[int, Item], Result], items: Iterable[Item], busy: Sized | None = None
) -> Iterator[Result]:
    """The result of each item, in order, from whichever crew is free. The work is told that crew's number.

    No thread outlives the call, and after an error or Ctrl-C each halts before its next program. They are not an
    executor's, which refuses work once a program's main thread has ended.
    """
    orders: queue.SimpleQueue[tuple[Item, Future[Result]] | None] = queue.SimpleQueue()
    pending, halted, threads = deque[Future[Result]](), threading.Event(), list[threading.Thread]()

    def serve(number: int) -> None:
        Crew(number, range(count) if busy is None else busy, halted).take_over_thread()
        while (order := orders.get()) and not halted.is_set():
            item, future = order
            try:
                future.set_result(work(number, item))
            except BaseException as error:
                future.set_exception(error)

    try:
        for item in items:
            pending.append(Future())
            orders.put((item, pending[-1]))
            if len(threads) < count:
                thread = threading.Thread(target=serve, args=[len(threads)], name="regard-crew", daemon=True)
                thread.start()
                threads.append(thread)
            if len(pending) > AHEAD * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        halted.set()
        for _ in range(count):
            orders.put(None)
        for thread in threads:
            if thread is not threading.current_thread() and not sys.is_finalizing():  # the collector may end this call
                thread.join()


def until_all_rest(count: int, work: Callable[[int], None]) -> None:
    """Calls the work with each number, side by side. The cores of a crew that has finished go to the others."""
    busy = set(range(count))

    def run(_crew: int, number: int) -> None:
        work(number)
        busy.remove(number)

    list(side_by_side(count, run, range(count), busy))


def shared_out[Item, Result](
    items: Iterable[Item],
    size: Callable[[Item], int],
    budget: int,
    count: int,
    by_crew: Callable[[int, list[Item]], Result],
    by_team: Callable[[Iterable[Item]], Iterator[Result]],
) -> Iterator[Result]:
    """The results of batches of the items, in order. The team takes a few items, and any over a crew's `budget`."""
    waiting = batches(items, budget, size)
    ahead = deque(itertools.islice(waiting, AHEAD * count))

    def fits(batch: list[Item]) -> bool:
        return size(batch[0]) <= budget

    def is_bulk() -> bool:
        return len(ahead) == AHEAD * count and all(map(fits, ahead))

    def taken(may_take: Callable[[], bool]) -> Iterator[list[Item]]:
        while ahead and may_take():
            yield ahead.popleft()
            ahead.extend(itertools.islice(waiting, 1))

    while ahead:
        if is_bulk():
            yield from side_by_side(count, by_crew, taken(lambda: fits(ahead[0])))
        else:
            yield from by_team(itertools.chain.from_iterable(taken(lambda: not is_bulk())))
