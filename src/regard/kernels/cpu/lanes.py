"""Independent programs side by side, each on one thread. For chains of small kernels that beats sharing each one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from regard.kernels.cpu import tasks
from regard.kernels.cpu.kernel import Ints, Kernel
from regard.kernels.cpu.machine import address_of, at
from regard.kernels.cpu.tasks import BOARD, BOARD_WORDS, CURSORS, FINISHED, SCRATCH, WORKER_WORDS, claim, run_program
from regard.kernels.cpu.team import Program


class LanesCall(NamedTuple):
    lanes: int
    teams: Ints  # for each lane, the board and the state of a team of one

    @classmethod
    def of(cls, programs: Sequence[Program]) -> LanesCall:
        teams = np.zeros((len(programs), BOARD_WORDS + WORKER_WORDS), np.int64)
        teams[:, tasks.PROGRAM], teams[:, tasks.THREADS] = [program.address for program in programs], 1
        return cls(len(programs), teams)


@Kernel
def in_lanes(call: LanesCall, worker: Ints) -> None:
    for lane in claim(worker, call.lanes):
        board = at(call.teams, lane * (BOARD_WORDS + WORKER_WORDS))
        alone = at(board, BOARD_WORDS)
        alone[BOARD], alone[SCRATCH], board[CURSORS], board[FINISHED] = address_of(board), worker[SCRATCH], 0, 0
        run_program(board, alone)
