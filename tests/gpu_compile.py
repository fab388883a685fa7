"""Compiles the kernels for an H100, with no GPU, and prints their names. With `--all`, in many more configurations.

The launching functions are called as they are, so each kernel is specialised just as it would be there.
"""

import itertools
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from regard.kernels.cuda import attention, linear, ranking, rowwise

SHARED_BYTES = 99 << 10  # the least that a block can have on any supported card
FAR = 1 << 40

triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
)


def compile_only(kernel, grid):
    def launch(*arguments, **options):
        compiled = kernel.warmup(*arguments, grid=grid, **options)
        assert compiled.asm["cubin"] and compiled.metadata.shared <= SHARED_BYTES, compiled.metadata
        print(compiled.name)

    return launch


triton.JITFunction.__getitem__ = compile_only


def floats(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype)


def integers(*shape):
    return torch.empty(shape, dtype=torch.int64)


def multiply(rows, dtype, outputs=4096, activation="silu", gated=True, extras=True):
    weight = floats(outputs * (1 + gated), 576, dtype=dtype)
    bias, residual = (floats(len(weight)), floats(rows, outputs)) if extras else (None, None)
    linear.linear(floats(rows, 576), weight, bias, activation, residual, gated, 1.0, extras)


def attend(queries, dtype, size=64, varied=True, paged=True):
    sight = (0.1, True, 99, 2, 512, 3, True) if varied else (0.1, False, FAR, 1, FAR, 0, False)
    cache = floats(64, 2, 2, size, dtype=dtype if paged else torch.float32)
    arguments = floats(queries, 8, size), *cache.unbind(1), integers(1, 4), integers(64) if paged else None
    bias = floats(257, 8).T if varied else None
    attention.attention(*arguments, attention.Sight(*sight), bias, dtype == torch.bfloat16)


multiply(1, torch.bfloat16)
linear.finish(floats(99, 4096), floats(4096), "gelu", floats(99, 2048), True, 1.0)
rowwise.norm(floats(2, 576), floats(576), floats(576), 1e-5, True)
rowwise.rotate(floats(2, 12, 64), floats(2, 64), False)
rowwise.remember(floats(64, 2, 3, 64, dtype=torch.bfloat16), integers(2), floats(2, 3, 64), floats(2, 3, 64))
rowwise.trace(integers(2, 4), integers(2), integers(64), integers(64))
attend(1, torch.bfloat16)
ranking.best(floats(2, 49152), 5)

if "--all" in sys.argv:
    dtypes, either = (torch.bfloat16, torch.float32), (False, True)
    for rows, dtype, (outputs, gated) in itertools.product((1, 32, 64), dtypes, ((1, False), (8192, True))):
        multiply(rows, dtype, outputs, None, gated, gated)
    for activation in ("relu", "gelu_tanh", "gelu_sigmoid", "tanh", None):
        linear.finish(floats(99, 1), None, activation, None, False, 1.0)
    for queries, dtype, size in itertools.product((1, 99), dtypes, (12, 128, 256)):
        attend(queries, dtype, size, varied=size == 128, paged=size != 12 or queries == 1)
    attend(99, torch.bfloat16, 128, paged=False)
    for width in (1, 8192):
        rowwise.norm(floats(2, 3, width), floats(3, width), None, 1e-5, False)
    rowwise.rotate(floats(2, 1, 2), floats(2, 2), True)
    for vocabulary, wanted in ((1, 1), (300, 32), (5000, 1), (256_000, 32)):
        ranking.best(floats(2, vocabulary), wanted)
