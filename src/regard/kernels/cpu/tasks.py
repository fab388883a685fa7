"""How threads share a program, in compiled code.

Every thread runs every kernel, and loops over `claim(worker, count)`. It owns an even share of those tasks, and
steals from the others when it runs out. Nobody waits for a thread, only for a task that was begun, so a worker
that is asleep or descheduled costs its share of the speed and nothing more.
"""

from typing import Any, NamedTuple

from numba import types
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, models, register_model

from regard.kernels.cpu.kernel import Floats, Ints, Kernel, inline
from regard.kernels.cpu.machine import (
    CACHE_LINE,
    address_of,
    as_bytes,
    as_floats,
    as_ints,
    at,
    atomic_add,
    atomic_load,
    atomic_store,
    call_address,
    compare_and_swap,
    pause,
    prefetch,
    yield_processor,
)

MAX_THREADS = 256
SCRATCH_FLOATS = 1 << 21  # private to each thread

# Words of the board that all threads share. Contended ones are two cache lines apart.
SPACING = 2 * CACHE_LINE // 8
DOOR, PROGRAM, THREADS, LEADERS_SCRATCH = range(4)
CURSORS = SPACING  # by thread: the next task of its share
FINISHED = CURSORS + MAX_THREADS * SPACING  # by thread: how many tasks it has done
BOARD_WORDS = FINISHED + MAX_THREADS * SPACING
# The door counts the helpers inside the program in its low bits, then holds OPEN, then the program's number.
OPEN = 1 << 16
NEXT_PROGRAM = 2 * OPEN

# Words of one thread's own state. Tasks are numbered through the whole program, and BASE is this loop's first.
ID, BOARD, SCRATCH, TEAM_SIZE, BASE, CLAIMED, REPORTED, VICTIM, LAST_PROGRAM, AHEAD, AHEAD_END = range(11)
WORKER_WORDS = 2 * SPACING

# A program is one entry after another, ended by a zero: these five words, then the kernel's call.
KERNEL, ENTRY_WORDS, WEIGHTS, PANELS, PANEL_BYTES, HEADER_WORDS = range(6)

GRACE = 16  # spins before stealing: a look at another's cursor costs both threads a trip between caches
PATIENCE = 1 << 11  # spins before a waiting thread offers its core to others
IDLE_SPINS = 1 << 16  # a millisecond or two: longer than the gap between steps, short enough to be polite
IDLE_PREFETCH_BYTES = 192 << 10


@inline
def scratch(worker: Ints) -> Floats:
    return as_floats(worker[SCRATCH])


@inline
def shared_scratch(worker: Ints) -> Floats:
    """The first thread's, which stays in a kernel until all of its tasks are finished."""
    return as_floats(as_ints(worker[BOARD])[LEADERS_SCRATCH])


@inline
def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


@inline
def own_share(worker: Ints, tasks: int) -> tuple[int, int]:
    """The range of tasks that this thread claims before it steals."""
    owners = max(1, min(worker[TEAM_SIZE], tasks))
    return min(tasks, ceil_div(tasks * worker[ID], owners)), min(tasks, ceil_div(tasks * (worker[ID] + 1), owners))


@inline
def mirrored(worker: Ints, task: int, tasks: int) -> int:
    """The task as far from the end of its share. Products go up the rows, so the last are still in the cache."""
    owners = min(worker[TEAM_SIZE], tasks)
    owner = task * owners // tasks
    return ceil_div(tasks * owner, owners) + ceil_div(tasks * (owner + 1), owners) - 1 - task


@inline
def _claim(worker: Ints, tasks: int) -> int:
    """The next task of `range(tasks)` for this thread, or -1 once all of them are finished, by anyone."""
    board, base, threads = as_ints(worker[BOARD]), worker[BASE], worker[TEAM_SIZE]
    owners = min(threads, tasks)  # with fewer tasks than threads, the spare ones keep out of the way
    spins = GRACE if worker[VICTIM] else 0
    while True:
        if worker[ID] < owners and worker[VICTIM] < owners and (spins >= GRACE or not worker[VICTIM]):
            owner = (worker[ID] + worker[VICTIM]) % owners
            cursor = at(board, CURSORS + owner * SPACING)
            seen = atomic_load(cursor)
            task = max(seen - base, ceil_div(tasks * owner, owners))
            if task >= ceil_div(tasks * (owner + 1), owners):
                worker[VICTIM] += 1
            elif compare_and_swap(cursor, seen, base + task + 1):
                worker[CLAIMED] += 1
                return int(task)
            continue
        alone = worker[CLAIMED] - worker[REPORTED] == tasks
        if worker[CLAIMED] > worker[REPORTED]:
            worker[REPORTED] = worker[CLAIMED]
            atomic_store(at(board, FINISHED + worker[ID] * SPACING), worker[CLAIMED])
        if alone or _finished(board, threads) >= base + tasks:
            worker[BASE], worker[VICTIM] = base + tasks, 0
            return -1
        spins = _wait(worker, spins)


@inline
def _finished(board: Ints, threads: int) -> int:
    total = 0
    for thread in range(threads):
        total += atomic_load(at(board, FINISHED + thread * SPACING))
    return total


class _Claims(types.SimpleIteratorType):
    """The type of `claim(...)`. Numba's own generators allocate, which a kernel cannot."""


@register_model(_Claims)
class _ClaimsModel(models.StructModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, [("worker", types.CPointer(types.int64)), ("tasks", types.int64)])


@intrinsic
def claim(_: Any, worker: Any, tasks: Any) -> Any:
    """Iterates over this thread's part of `range(tasks)`, and ends when all threads' parts are finished."""
    return _Claims("regard.Claims", types.int64)(worker, types.int64), (
        lambda context, builder, signature, values: context.make_tuple(builder, signature.return_type, values)
    )


@lower_builtin("iternext", _Claims)
@iternext_impl(RefType.UNTRACKED)
def _next_claim(context: Any, builder: Any, _signature: Any, values: Any, result: Any) -> None:
    function = context.typing_context.resolve_value_type(_claim)
    signature = function.get_call_type(context.typing_context, (types.CPointer(types.int64), types.int64), {})
    task = context.get_function(function, signature)(builder, [builder.extract_value(values[0], i) for i in (0, 1)])
    result.set_valid(builder.icmp_signed(">=", task, task.type(0)))
    result.yield_(task)


@inline
def _wait(worker: Ints, spins: int) -> int:
    """One turn of a spin loop. Decoding is bound by memory, so idle time goes to fetching the next weights."""
    if worker[AHEAD] < worker[AHEAD_END]:
        for line in range(8):
            prefetch(as_bytes(worker[AHEAD] + line * CACHE_LINE))
        worker[AHEAD] += 8 * CACHE_LINE
    if spins < PATIENCE:
        pause()
    else:
        yield_processor()
    return spins + 1


@inline
def run_program(board: Ints, worker: Ints) -> None:
    worker[TEAM_SIZE], worker[BASE], worker[CLAIMED], worker[REPORTED] = board[THREADS], 0, 0, 0
    entry, weights = as_ints(board[PROGRAM]), 0
    while entry[KERNEL]:
        if entry[WEIGHTS] != weights:
            weights, (first, end) = entry[WEIGHTS], own_share(worker, entry[PANELS])
            worker[AHEAD] = weights + first * entry[PANEL_BYTES]
            worker[AHEAD_END] = worker[AHEAD] + min((end - first) * entry[PANEL_BYTES], IDLE_PREFETCH_BYTES)
        call_address(entry[KERNEL], (at(entry, HEADER_WORDS), worker))
        entry = at(entry, entry[ENTRY_WORDS])
    worker[AHEAD_END] = 0


class Meeting(NamedTuple):
    board: Ints


@Kernel
def take_part(call: Meeting, worker: Ints) -> None:
    """Thread 0 opens the program on the board and runs it. The others help, and return after a while idle."""
    board = call.board
    worker[BOARD] = address_of(board)
    door, spins = at(board, DOOR), 0
    if worker[ID] == 0:
        for thread in range(board[THREADS]):
            board[CURSORS + thread * SPACING] = board[FINISHED + thread * SPACING] = 0
        board[LEADERS_SCRATCH] = worker[SCRATCH]
        atomic_add(door, NEXT_PROGRAM + OPEN)
        run_program(board, worker)
        atomic_add(door, -OPEN)
        while atomic_load(door) % OPEN:  # the program's memory must outlive the last helper's visit
            spins = _wait(worker, spins)
        return
    while spins < IDLE_SPINS:
        seen = atomic_load(door)
        if not seen & OPEN or seen // NEXT_PROGRAM == worker[LAST_PROGRAM]:
            pause()
            spins += 1
        elif compare_and_swap(door, seen, seen + 1):
            worker[LAST_PROGRAM] = seen // NEXT_PROGRAM
            if worker[ID] < board[THREADS]:
                run_program(board, worker)
                spins = 0
            atomic_add(door, -1)
