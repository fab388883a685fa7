"""Each kernel against its op's plain definition in float64, on shapes that are no multiple of anything."""

import numpy as np
import pytest
import rules
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import Parameter

from regard import RegardError, ops
from regard.kernels.cpu import isa
from regard.ops.cpu import CpuBackend
from regard.ops.layout import Segments, segment_table
from regard.ops.tape import Tape
from regard.ops.weights import Weights

seeds, threads = st.integers(0, 2**31), st.integers(1, 3)
precisions = st.sampled_from(["float32", "bfloat16", "int8"])
TOLERANCE = {"float32": 3e-6, "bfloat16": 8e-3, "int8": 3e-2}  # of the error's norm, over the result's


def kernel(name, *arguments, precision="float32", threads=2, each=None, tied=(), saved=None, **keywords):
    backend = CpuBackend(Tape(Weights(precision, each or isa.chosen(), threads, tied=tied, saved=saved)))
    with torch.no_grad():
        result = backend.run(name, arguments, keywords)
    assert result is not NotImplemented
    return result


def plain(name, *arguments, **keywords):
    def widen(value):
        return value.detach().double() if torch.is_tensor(value) and value.is_floating_point() else value

    return getattr(ops, name)(*map(widen, arguments), **{key: widen(value) for key, value in keywords.items()})


def assert_near(actual, expected, tolerance=TOLERANCE["float32"]):
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= tolerance * max(expected.norm(), expected.numel() ** 0.5)


@given(
    seeds,
    st.sampled_from([1, 2, 5, 7, 26, 61, 401]),
    st.sampled_from([1, 3, 64, 65, 200, 777, 2500]),
    st.sampled_from([1, 31, 64, 130]),
    st.sampled_from([None, "relu", "gelu", "gelu_tanh", "silu"]),
    st.tuples(*[st.booleans()] * 4),
    st.sampled_from([None, 0.0, 1.8, 9.0]),
    precisions,
    threads,
)
@pytest.mark.parametrize("stored_narrow", [False, True])
def test_linear(stored_narrow, seed, rows, inputs, outputs, activation, flags, sparsity, precision, count):
    torch.manual_seed(seed)
    has_bias, has_residual, gated, strided = flags
    weight = torch.randn(outputs * (1 + gated), inputs) / inputs**0.5
    x = torch.randn(rows, inputs + 5 * strided)[:, :inputs] - (sparsity or 0)
    arguments = x, Parameter(weight.bfloat16().float() if stored_narrow else weight)
    keywords = {"activation": activation, "gated": gated, "scale": 0.9, "rectified": sparsity is not None}
    keywords["bias"] = torch.randn(len(weight)) if has_bias else None
    keywords["residual"] = torch.randn(rows, outputs) if has_residual else None
    actual = kernel("linear", *arguments, precision=precision, threads=count, **keywords)
    assert_near(actual, plain("linear", *arguments, **keywords), TOLERANCE[precision])


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_activations_hold_over_the_whole_range(activation):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e30, -1e4, -100, 100, 1e4, 1e30])])[:, None]
    arguments = x, Parameter(torch.ones(1, 1)), None, activation
    torch.testing.assert_close(kernel("linear", *arguments).double(), plain("linear", *arguments), rtol=1e-6, atol=5e-7)


def test_int8_survives_outlying_channels_that_ruin_plain_rounding():
    torch.manual_seed(0)
    x, weight = torch.randn(50, 256), torch.randn(300, 256) / 16
    x[:, [7, 99]] += 300
    weight[:, [7, 99]] = 0.3 + weight[:, [7, 99]] / 200  # as in GPT-2's output layer

    def rounded(values):
        scale = values.abs().amax(1, keepdim=True) / 127
        return (values / scale).round() * scale

    exact = (x @ weight.T).log_softmax(1)
    ours = kernel("linear", x, Parameter(weight), precision="int8").log_softmax(1)
    assert (ours - exact).std() < 0.03 < 0.5 < ((rounded(x) @ rounded(weight).T).log_softmax(1) - exact).std()


@pytest.mark.parametrize(
    "each", [each for each in isa.available() if each.name in ("avx2", "portable")], ids=lambda each: each.name
)
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_older_instruction_sets_run_whole_kernels(each, precision):
    torch.manual_seed(0)
    for rectified in (False, True):
        arguments = torch.randn(27, 150) - 2 * rectified, Parameter(torch.randn(70, 150) / 12), torch.randn(70), "gelu"
        actual = kernel("linear", *arguments, precision=precision, each=each, rectified=rectified)
        assert_near(actual, plain("linear", *arguments, rectified=rectified), TOLERANCE[precision])
    segments = Segments(torch.from_numpy(segment_table([150], [150])))
    arguments = *torch.randn(3, 150, 2, 12), segments, ops.Rule(0.3, True)
    actual = kernel("attention", *arguments, precision=precision, each=each)
    assert_near(actual, plain("attention", *arguments), TOLERANCE[precision])


@given(seeds, st.integers(1, 40), st.sampled_from([1, 7, 32, 100]), st.booleans(), st.booleans(), threads)
def test_norm(seed, rows, width, centred, has_bias, count):
    torch.manual_seed(seed)
    arguments = torch.randn(rows, width) * 3 + 2, torch.randn(width), torch.randn(width) if has_bias else None
    assert_near(
        kernel("norm", *arguments, 1e-5, centred, threads=count), plain("norm", *arguments, 1e-5, centred), 1e-5
    )


@given(seeds, st.integers(1, 30), st.sampled_from([1, 50, 129]), st.booleans(), precisions)
def test_lookup_from_a_table_or_from_its_panels(seed, rows, width, tied, precision):
    torch.manual_seed(seed)
    table = Parameter(torch.randn(70, width))
    arguments = table, torch.randint(70, (rows,)), 1.5, torch.randn(rows, width)
    actual = kernel("lookup", *arguments, precision=precision, tied=[table] * tied)
    assert_near(actual, plain("lookup", *arguments), TOLERANCE[precision if tied else "float32"])


def test_lookup_never_reads_outside_its_table():
    out = kernel("lookup", Parameter(torch.ones(4, 8)), torch.tensor([3, 4, -1, 2**60]))
    assert out[0].eq(1).all() and out[1:].isnan().all()


@given(seeds, st.integers(1, 20), st.sampled_from([1, 6, 33]), st.booleans())
def test_waves_and_rotation(seed, rows, half, interleaved):
    torch.manual_seed(seed)
    arguments = torch.randint(5000, (rows,)), torch.rand(half), interleaved, 1.1
    waves, x = kernel("waves", *arguments), torch.randn(rows, 3, 2 * half)
    assert_near(waves, ops.waves(*arguments))  # the angle is rounded to float32 in both, as it is in transformers
    assert_near(kernel("rotate", x, waves), plain("rotate", x, waves))


segment_lists = st.lists(
    st.tuples(st.sampled_from([1, 1, 2, 7, 100, 230]), st.sampled_from([0, 1, 15, 128, 129, 420])),
    min_size=1,
    max_size=14,
)


@pytest.mark.parametrize(
    ("group", "size", "precision", "paged"),
    [
        (1, 12, "float32", False),
        (2, 12, "float32", True),
        (2, 12, "bfloat16", True),
        (2, 12, "int8", True),
        (1, 64, "int8", True),
        (7, 81, "int8", False),
    ],
)
@given(seeds, segment_lists, st.booleans(), st.booleans(), st.sampled_from([None, 0, 3, 60]), threads)
def test_attention(group, size, precision, paged, seed, lengths, decoding, causal, reach, count):
    torch.manual_seed(seed)
    table = segment_table([1 if decoding else queries for queries, _ in lengths], [keys for _, keys in lengths])
    queries, keys = table[:, 1].sum(), table[:, 3].sum() + 1
    cache = torch.randn(keys, 2, 2, size).to(torch.bfloat16 if paged and precision == "bfloat16" else torch.float32)
    segments = Segments(torch.from_numpy(table), torch.randperm(keys) if paged else None)
    bias = None if reach is None else torch.randn(2 * group, 2 * reach + 1)
    arguments = torch.randn(queries, 2 * group, size), *cache.unbind(1), segments, ops.Rule(size**-0.5, causal), bias
    actual = kernel("attention", *arguments, precision=precision, threads=count)
    assert_near(actual, plain("attention", *arguments), TOLERANCE[precision])


def test_int8_attention_keeps_small_weights_beside_a_sink_and_values_of_any_size():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 120, 1, 64) / 4
    q[..., 0], k[0, :, 0], v[0] = 3, 3, 0  # the first key takes all but a hundredth, and has nothing to give
    for factor in (1e-6, 1.0, 1e9):
        arguments = q, k, v * factor, ops.Layout.of([120]).own, ops.Rule(1.0)
        actual, expected = kernel("attention", *arguments, precision="int8"), plain("attention", *arguments)
        assert (actual - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("precision", ["float32", "int8"])
@given(seeds, segment_lists, st.booleans(), rules.varied(0.3), st.booleans(), threads)
def test_attention_under_a_rule(precision, seed, lengths, decoding, rule, biased, count):
    torch.manual_seed(seed)
    table = segment_table([1 if decoding else queries for queries, _ in lengths], [sum(pair) + 1 for pair in lengths])
    queries, keys = table[:, 1].sum(), table[:, 3].sum()
    cache = torch.randn(keys, 2, 2, 12)
    segments, bias = Segments(torch.from_numpy(table), torch.randperm(keys)), torch.randn(4, 9) if biased else None
    arguments = torch.randn(queries, 4, 12), *cache.unbind(1), segments, rule, bias
    actual = kernel("attention", *arguments, precision=precision, threads=count)
    assert_near(actual, plain("attention", *arguments), TOLERANCE[precision])


def test_a_row_with_no_visible_key_gives_zeros_and_finite_gradients():
    q, k, v = (torch.randn(rows, 1, 12, requires_grad=True) for rows in (5, 2, 2))
    arguments = q, k, v, Segments(torch.from_numpy(segment_table([1, 4], [0, 2]))), ops.Rule(1.0, True)
    out = ops.attention(*arguments)
    out.sum().backward()
    assert out[:3].eq(0).all() and out[3:].ne(0).all() and kernel("attention", *arguments)[:3].eq(0).all()
    assert all(tensor.grad.isfinite().all() for tensor in (q, k, v))


def test_a_mask_is_boolean():
    q, mask = torch.randn(2, 4), torch.tensor([[True, False], [False, False]])
    assert ops.attention_weights(q, q, 1.0, mask).tolist() == [[1, 0], [0, 0]]
    with pytest.raises(RegardError, match="True for visible"):
        ops.attention_weights(q, q, 1.0, mask.float())


def test_plain_attention_is_pytorchs():
    q, k, v = torch.randn(9, 4, 8), torch.randn(9, 2, 8), torch.randn(9, 2, 8)
    heads_first = (x.transpose(0, 1) for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    assert_near(ops.attention(q, k, v, ops.Layout.of([9]).own, ops.Rule(8**-0.5, True)), expected.transpose(0, 1))


@pytest.mark.parametrize("table", [[[0, 3, 0, 9]], [[0, 4, 0, 3]], [[0, 2, 0, 3]], [[1, 3, 0, 3]], [[0, 3, -1, 3]]])
def test_segments_that_do_not_fit_never_reach_the_kernel(table):
    backend = CpuBackend(Tape(Weights("float32", isa.chosen(), 1)))
    assert backend.attention(*torch.randn(3, 3, 1, 12), Segments(torch.tensor(table)), ops.Rule(1.0)) is NotImplemented


@given(seeds, st.sampled_from([1, 9, 70]), st.sampled_from([3, 511, 1300]), st.sampled_from([1, 5, 40]), threads)
def test_predict(seed, rows, vocabulary, wanted, count):
    torch.manual_seed(seed)
    weight = torch.randn(vocabulary, 20)
    arguments = torch.randn(rows, 20), Parameter(weight), None, 0.7, wanted, torch.randint(vocabulary, (rows,))
    actual, expected = kernel("predict", *arguments, threads=count), plain("predict", *arguments)
    assert (actual.tokens == expected.tokens).float().mean() > 0.995  # float32 may swap the closest of neighbours
    assert_near(actual.logprobs, expected.logprobs)
    assert_near(actual.target_logprobs, expected.target_logprobs)


@pytest.mark.parametrize("ruled_out", [511, 1100, 1298])
def test_tokens_that_are_ruled_out_change_no_prediction(ruled_out):
    torch.manual_seed(0)
    bias = torch.randn(1300).masked_fill(torch.arange(1300) < ruled_out, ops.decoding.RULED_OUT)
    arguments = torch.randn(9, 20), Parameter(torch.randn(1300, 20)), bias, 1.0, 2
    for targets in (None, torch.arange(9)):
        actual, expected = kernel("predict", *arguments, targets), plain("predict", *arguments, targets)
        assert torch.equal(actual.tokens, expected.tokens)
        assert_near(actual.logprobs, expected.logprobs)
    assert_near(actual.target_logprobs, expected.target_logprobs)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_of_two_equal_tokens_the_lower_comes_first(count):
    weight = Parameter((torch.arange(3000) % 700 == 5).float()[:, None])
    assert kernel("predict", torch.ones(1, 1), weight, None, 1.0, 3, threads=count).tokens.tolist() == [[5, 705, 1405]]


@pytest.mark.parametrize("stored_narrow", [False, True])
@pytest.mark.parametrize(("rough", "tolerance"), [(True, 0.03), (False, 3e-4)])
def test_a_previewed_vocabulary_gives_the_exact_order(stored_narrow, rough, tolerance):
    torch.manual_seed(0)
    weight = torch.randn(9000, 96) / 4 + torch.randn(96)
    weight = Parameter(weight.bfloat16().float() if stored_narrow else weight)
    arguments = torch.randn(300, 96), weight, torch.randn(9000), 1.0
    few, many = (kernel("predict", *arguments, count, rough=rough) for count in (1, 9))
    exact = plain("predict", *arguments, 9)
    assert torch.equal(many.tokens, exact.tokens)
    torch.testing.assert_close(many.logprobs.double(), exact.logprobs, atol=tolerance, rtol=0)
    assert torch.equal(few.logprobs, many.logprobs[:, :1])  # another request may want more


cuts = st.tuples(st.sampled_from([0, 1, 7, 50]), st.sampled_from([1, 0.9, 0.2]), st.sampled_from([0, 0.1]))


def sampling_of(temperatures, cut, barred):
    keys = torch.randint(2**24, (len(temperatures),)).tolist()
    return torch.tensor([[each, *cut, key, barred, *[-1] * 7] for each, key in zip(temperatures, keys, strict=True)])


@given(seeds, st.sampled_from([3, 33, 5000]), cuts, st.sampled_from([-1, 1]))
def test_choose(seed, vocabulary, cut, barred):
    torch.manual_seed(seed)
    logits = torch.randn(50, vocabulary) * 3
    logits[:, 0] = -torch.inf
    sampling = sampling_of([0.0, 1e-6, 0.8, 1.0, 30.0] * 10, cut, barred)
    actual, expected = kernel("choose", logits, sampling, 1), plain("choose", logits, sampling, 1)
    assert torch.equal(actual[0], expected[0]) and barred not in actual[0][sampling[:, 0] > 0]
    assert torch.equal(actual[1], logits.gather(1, actual[0]))
    assert_near(actual[2], expected[2])


@settings(max_examples=12)
@given(seeds, cuts, st.sampled_from([0.1, 1.0]))
def test_a_previewed_vocabulary_gives_the_exact_draws(seed, cut, scale):
    torch.manual_seed(seed)
    weight, x, bias = Parameter(torch.randn(9000, 96) / 3 + torch.randn(96)), torch.randn(120, 96), torch.randn(9000)
    bias[5] = 9
    arguments = x, weight, bias, scale, sampling_of([1e-6, 0.3, 0.8, 1.0, 1.5, 30.0] * 20, cut, 5)
    (tokens, logprobs), expected = kernel("sample", *arguments), plain("sample", *arguments)
    same = tokens == expected[0]
    assert (~same).sum() <= (cut[1] < 1)  # top-p's cut comes from a sum of previews
    torch.testing.assert_close(logprobs[same].double(), expected[1][same], atol=0.03, rtol=0)


def test_rare_tokens_are_drawn_as_often_as_they_should_be():
    torch.manual_seed(0)
    probabilities = torch.full((20_001,), 0.1 / 20_000).index_fill(0, torch.tensor(77), 0.9)
    sampling = sampling_of([1.0] * 20_000, (0, 1, 0), -1)
    tokens = kernel("choose", probabilities.log().expand(20_000, -1), sampling, 1)[0]
    rare = tokens[tokens != 77]
    assert abs(len(rare) - 2000) < 130 and scipy.stats.kstest(rare / 20_001, "uniform").pvalue > 1e-3


@given(seeds, st.lists(st.integers(1, 9), min_size=1, max_size=20), st.booleans())
def test_pool_remember_and_trace(seed, lengths, largest):
    torch.manual_seed(seed)
    total, segments = sum(lengths), ops.Layout.of(lengths).own
    x = torch.randn(total, 2, 3, 7)
    assert_near(kernel("pool", x.flatten(1), segments, largest), plain("pool", x.flatten(1), segments, largest))
    slots, cache = torch.randperm(total), torch.zeros(total, 2, 3, 7)
    kernel("remember", cache, slots, *x.unbind(1))
    assert torch.equal(cache[slots], x)
    previous = torch.zeros_like(slots).index_put((slots,), slots.roll(1))
    arguments = segments.table, slots[np.cumsum(lengths) - 1], previous
    for trace in (ops.trace, lambda *operands: kernel("trace", *operands)):
        assert torch.equal(trace(*arguments, torch.zeros_like(slots)).key_slots, slots)
