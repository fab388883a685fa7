"""int4 in the kernels, and rounded weights on disk."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_kernels import kernel, plain
from torch.nn import Parameter

import regard
from regard.kernels.cpu import isa
from regard.ops.rounded import levels_of, nibbles_of
from regard.ops.weights import Weights


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@settings(max_examples=25)
@given(
    st.integers(0, 2**31),
    st.sampled_from([1, 5, 26, 61]),
    st.sampled_from([3, 64, 200, 777, 4500]),
    st.sampled_from([31, 64, 130]),
    st.booleans(),
    st.sampled_from([None, 0.0, 2.2]),
)
def test_int4_multiplies_by_the_very_matrix_that_it_would_save(seed, rows, inputs, outputs, gated, sparsity):
    torch.manual_seed(seed)
    weight, x = torch.randn(outputs * (1 + gated), inputs) / inputs**0.5, torch.randn(rows, inputs) - (sparsity or 0)
    x[:, 0], options = 1, {"gated": gated, "rectified": sparsity is not None}
    saved = Weights("int4", isa.chosen(), 2).rounded(weight, "int4", options["rectified"])
    actual = kernel("linear", x, Parameter(weight), precision="int4", **options)
    allowed = 0.05 if isa.chosen().saturates else 0.025  # the inputs are in seven bits, or in eight
    assert relative_error(actual, plain("linear", x, saved.values(), **options)) < allowed
    assert torch.equal(actual[-1:], kernel("linear", x[-1:], Parameter(weight), precision="int4", **options))
    np.testing.assert_array_equal(levels_of(nibbles_of(saved.levels)), saved.levels)


@pytest.mark.parametrize(("rounding", "error"), [("int4", 0.11), ("int8", 0.01)])
def test_rounding_comes_near_the_best_that_even_levels_can_do(rounding, error):
    """For Gaussian numbers and sixteen levels that is 0.107 (Max, 1960). Heavy tails and uneven columns are free."""
    torch.manual_seed(0)
    weight = torch.distributions.Laplace(0.0, 1.0).sample((200, 512)) * torch.rand(512).mul(4).exp()
    rounded = Weights(rounding, isa.chosen(), 1).rounded(weight, rounding, False)
    assert relative_error(rounded.values(), weight) < error


@pytest.mark.parametrize("each", [each for each in isa.available() if each.name == "avx2"], ids=lambda each: each.name)
@pytest.mark.parametrize("rounding", ["int8", "int4"])
@pytest.mark.parametrize("is_saved", [False, True])
def test_no_sum_saturates_where_bytes_are_multiplied_in_16_bits(each, rounding, is_saved):
    """After a ReLU nothing is turned, so every weight and every input can be as large as its format allows."""
    torch.manual_seed(0)
    weight, x = Parameter(torch.randn(32, 128).sign().repeat(2, 1)), torch.ones(7, 128)
    weight.data[32:] *= -1
    x[1:] = weight[:6].detach().relu()
    rounded = Weights(rounding, isa.INSTRUCTION_SETS[-1], 1).rounded(weight.detach(), rounding, True)
    saved = {weight: lambda: rounded} if is_saved else None
    actual = kernel("linear", x, weight, rectified=True, precision=rounding, each=each, saved=saved)
    assert relative_error(actual, plain("linear", x, weight)) < 0.01


@pytest.mark.parametrize("each", [each for each in isa.available() if each.saturates], ids=lambda each: each.name)
@pytest.mark.parametrize("is_saved", [False, True])
@given(st.integers(0, 2**31), st.sampled_from([1, 64, 200, 576, 2500]), st.sampled_from([0.002, 0.05, 1.0]))
def test_no_run_overflows_where_inputs_lie_along_the_weights(each, is_saved, seed, inputs, density):
    """A row with few weights is turned into many equal ones, and a dense row into some large ones."""
    torch.manual_seed(seed)
    row = torch.randn(inputs).sign() * (torch.rand(inputs) < density)
    row[0] = 1
    x = torch.stack([row.roll(shift) for shift in range(inputs)])
    weight = Parameter(torch.cat([x, -x]))  # whose columns have one mean and spread, so that packing keeps the angles
    rounded = Weights("int8", isa.INSTRUCTION_SETS[-1], 1).rounded(weight.detach(), "int8", False) if is_saved else None
    saved = {weight: lambda: rounded} if is_saved else None
    actual = kernel("linear", x[:13], weight, precision="int8", each=each, saved=saved)
    assert (actual - plain("linear", x[:13], weight)).abs().max() < 0.03 * row.square().sum()


@pytest.mark.parametrize("name", ["gpt-neox", "gpt2"])
def test_a_large_bias_before_the_head_costs_int8_nothing(saved, name):
    """As Pythia's has. It adds the same to a token's logit everywhere."""
    bias, errors = 20 * torch.randn(48, generator=torch.Generator().manual_seed(0)), []
    for added in (0, bias):
        exact, rounded = (regard.load(saved(name)[1], precision) for precision in ("float32", "int8"))
        for model in (exact, rounded):
            model.module.decoder.final_norm.bias.data += added
        errors.append(rounded.logits(list(range(5, 25))) - exact.logits(list(range(5, 25))))
    torch.testing.assert_close(*errors, atol=1e-3, rtol=0)
