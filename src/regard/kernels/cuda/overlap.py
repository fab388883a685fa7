"""Lets a kernel start while the one before it is still running, which Hopper and later cards allow.

A decoding step is hundreds of kernels of a few microseconds each, and starting one takes as long as running it.
A kernel launched with `launch_pdl` has to `wait` before it stores anything, or loads anything but weights.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq


def can_overlap() -> bool:
    return bool(cuda_capability_geq(9))


@triton.jit
def admit_next():
    if cuda_capability_geq(9):
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait():
    """Until all earlier kernels have ended, and what they stored can be seen."""
    if cuda_capability_geq(9):
        tl.extra.cuda.gdc_wait()


@triton.jit
def take_turn():
    admit_next()
    wait()
