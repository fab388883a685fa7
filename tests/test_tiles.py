"""The tile generator, in every instruction set, against exact arithmetic."""

import ctypes
from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch

from regard.kernels.cpu import isa, runs
from regard.kernels.cpu.tiles import LISTED, PANEL, TILE_ROWS, Product, tile_address, tile_module

DEPTH = 37
TRAINED = Product.FLOAT, Product.BFLOAT, Product.SHORT  # training multiplies these transposed too


def shapes(transposed, products):
    return [
        pytest.param(each, product, transposed, id=f"{each.name}-{product.name}{'-transposed' * transposed}")
        for each in isa.available()
        for product in products
        if product is not Product.RUNS and (product is not Product.BFLOAT or each.bfloat_dot)
    ]


def has_lists(product):
    return LISTED in product.forms(False)


def operands(each, product, extreme):
    """Rows and weights as stored, with values whose products and sums are exact in float32, or in int32."""
    generator = np.random.default_rng(0)
    per_word = {Product.FLOAT: 1, Product.BYTE: 4, Product.NIBBLE: 8}.get(product, 2)
    peak = 4095 if product is Product.SHORT else 127
    low, high = (0, 255) if product.of_bytes and each.unsigned_bytes else (-peak, peak)
    weights = np.arange(-120, 121, 16) if product is Product.NIBBLE else np.arange(-peak, peak + 1)
    shapes = (TILE_ROWS, DEPTH * per_word), (PANEL, DEPTH * per_word)
    if extreme:
        left, right = generator.choice([low, high], shapes[0]), generator.choice(weights[[0, -1]], shapes[1])
        left[0], right[0], right[1] = high, weights[-1], weights[0]
    else:
        left, right = generator.integers(low, high + 1, shapes[0]), generator.choice(weights, shapes[1])
    if product.of_bytes and each.saturates:  # as far as packing and encoding let them go
        left, pairs = left >> (product is Product.NIBBLE), right.reshape(PANEL, -1, 2)
        if product is Product.BYTE:
            pairs[..., 1] = pairs.sum(-1).clip(-128, 128) - pairs[..., 0]
    left_type, right_type = {
        Product.FLOAT: (torch.float32, torch.float32),
        Product.WIDENED: (torch.float32, torch.bfloat16),
        Product.BFLOAT: (torch.bfloat16, torch.bfloat16),
        Product.SHORT: (torch.int16, torch.int16),
    }.get(product, (torch.uint8, torch.uint8))
    stored = right
    if product is Product.NIBBLE:
        nibbles = ((right - 8) // 16 % 16).reshape(PANEL, DEPTH, 2, 4)
        stored = (nibbles[:, :, 0] + 16 * nibbles[:, :, 1]).reshape(PANEL, -1)
    panel = torch.tensor(stored).to(right_type).view(torch.int32).T.contiguous()
    return left, right, torch.tensor(left).to(left_type), panel


def run(each, product, rows, form, stored, second, panel, depth, steps=0, transposed=False):
    dtype = torch.int32 if product.of_bytes or product is Product.SHORT else torch.float32
    start, out = torch.arange(PANEL, dtype=dtype), torch.full((TILE_ROWS, PANEL), -1, dtype=dtype)
    tile = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 12)(tile_address(product, each, transposed))
    wishes = torch.zeros(8, dtype=torch.int64)
    sums, ahead = (start.data_ptr(), steps, out.data_ptr(), 256), (wishes.data_ptr(), len(wishes))
    tile(rows, form, stored.data_ptr(), second, panel.data_ptr(), depth, *sums, *ahead)
    return out.numpy()


@pytest.mark.parametrize("extreme", [False, True])
@pytest.mark.parametrize(("each", "product", "transposed"), [*shapes(False, Product), *shapes(True, TRAINED)])
def test_every_shape_is_exact_and_writes_only_its_own_cells(each, product, transposed, extreme):
    left, right, stored, panel = operands(each, product, extreme)
    if transposed:
        stored = stored.view(torch.int32).T.contiguous()
    for form in set(product.forms(transposed)) - {LISTED}:
        for rows in range(1, TILE_ROWS + 1):
            expected = np.full((TILE_ROWS, PANEL), -1)
            expected[:rows, : 16 * form] = (left @ right.T + np.arange(PANEL))[:rows, : 16 * form]
            stride = stored.stride(0) * stored.element_size()
            actual = run(each, product, rows, form, stored, stride, panel, DEPTH, transposed=transposed)
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("each", "product", "transposed"), shapes(False, [*filter(has_lists, Product)]))
def test_a_listed_tile_sums_only_the_listed_steps(each, product, transposed):
    left, right, stored, panel = operands(each, product, False)
    steps = np.array([0, 5, 6, 36], np.int32)
    kept = np.isin(np.arange(left.shape[1]) // (left.shape[1] // DEPTH), steps)
    stride = stored.stride(0) * stored.element_size()
    for rows in range(1, product.listed_rows + 1):
        out = run(each, product, rows, LISTED, stored, stride, panel, len(steps), steps.ctypes.data, transposed)
        np.testing.assert_array_equal(out[:rows], (left[:rows] * kept) @ right.T + np.arange(PANEL))


@pytest.mark.parametrize("each", [each for each in isa.available() if each.saturates], ids=lambda each: each.name)
@pytest.mark.parametrize("hops", [False, True])
def test_runs_are_exact_up_to_the_greatest_lengths(each, hops):
    """The first columns lie along the rows or against them, which is where a sum comes closest to overflowing."""
    generator, count = np.random.default_rng(0), 6
    directions = generator.choice([-1, 1], (PANEL, count, runs.RUN_STEPS, 4))
    directions[TILE_ROWS : 2 * TILE_ROWS] = -directions[:TILE_ROWS]
    left, right = directions[:TILE_ROWS] * (runs.ROW_LENGTH // 4), directions * (runs.WEIGHT_LENGTH // 4)
    left[0], right[0], right[TILE_ROWS] = 0, 0, 0
    left[0, :, 0], right[0, :, 0], right[TILE_ROWS, :, 0] = 64, 127, -127  # and here to saturating
    starts = (-128 * left.reshape(TILE_ROWS, count, -1, 2, 2).sum((2, 4))).astype(np.int16).view(np.int8)
    stored = torch.tensor(np.concatenate([starts, left.reshape(TILE_ROWS, count, -1).astype(np.int8)], -1))
    panel = torch.tensor(right.reshape(PANEL, -1) + 128).to(torch.uint8).view(torch.int32).T.contiguous()
    exact = left.reshape(TILE_ROWS, -1) @ right.reshape(PANEL, -1).T + np.arange(PANEL)
    assert runs.ROW_LENGTH * runs.WEIGHT_LENGTH < 2**15
    for form in Product.RUNS.forms(False):
        for rows in range(1, TILE_ROWS + 1):
            out = run(replace(each, hops=hops), Product.RUNS, rows, form, stored, stored.stride(0), panel, len(panel))
            np.testing.assert_array_equal(out[:rows], exact[:rows])
            assert (out[rows:] == -1).all()


@pytest.mark.skipif(isa.MACHINE != "x86_64", reason="x86 intrinsics need an x86 build of LLVM")
@pytest.mark.parametrize(
    ("name", "triple", "product", "instruction"),
    [
        ("avx512-bf16", "x86_64-linux-gnu", Product.BFLOAT, "vdpbf16ps"),
        ("avx512-vnni", "x86_64-linux-gnu", Product.BYTE, "vpdpbusd"),
        ("avx512-vnni", "x86_64-linux-gnu", Product.NIBBLE, "vpternlog"),
        ("avx2-vnni", "x86_64-linux-gnu", Product.BYTE, "{vex}\tvpdpbusd"),
        ("avx2", "x86_64-linux-gnu", Product.BYTE, "vpmaddubsw"),
        ("avx512", "x86_64-linux-gnu", Product.RUNS, "vpaddw\t%zmm"),
        ("neon-dot", "aarch64-linux-gnu", Product.BYTE, "sdot"),
        ("neon", "aarch64-linux-gnu", Product.FLOAT, "fmla"),
    ],
)
def test_each_instruction_set_compiles_to_its_own_instructions(name, triple, product, instruction):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    each = next(each for each in isa.INSTRUCTION_SETS if each.name == name)
    try:
        target = llvm.Target.from_triple(triple)
    except RuntimeError:
        pytest.skip(f"this llvmlite has no back end for {triple}")
    machine = target.create_target_machine(features=",".join(f"+{feature}" for feature in each.features))
    assert instruction in machine.emit_assembly(tile_module(product, each))
