"""The training kernels, forward and backward, against the plain ops in float64."""

import pytest
import rules
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from regard import nn, ops
from regard.kernels.cpu import isa
from regard.kernels.cpu.functions import ACTIVATIONS
from regard.ops.dispatch import using
from regard.ops.training.backend import TrainingBackend
from regard.ops.training.launcher import Launcher

TOLERANCES = {"float32": 2e-5, "int16": 1e-3, "bfloat16": 1e-2}
sizes = st.integers(1, 70) | st.sampled_from([128, 300, 600])
dropouts = st.none() | st.builds(ops.Dropout, st.sampled_from([0.1, 0.5]), st.integers(0, 2**32 - 1))


class Strict(TrainingBackend):
    def run(self, name, arguments, keywords):
        result = super().run(name, arguments, keywords)
        assert result is not NotImplemented, f"{name} was left to its plain definition"
        return result


def results(function, tensors):
    leaves = [None if tensor is None else tensor.clone().requires_grad_() for tensor in tensors]
    out = function(*leaves)
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    return [out.detach(), *torch.autograd.grad(out, [leaf for leaf in leaves if leaf is not None], weights.to(out))]


def check(function, *shapes, precision="float32", tolerance=None):
    """Also that the number of threads changes no bit."""
    torch.manual_seed(0)
    tensors = [shape and torch.randn(shape) for shape in shapes]
    expected = results(function, [tensor if tensor is None else tensor.double() for tensor in tensors])
    runs = []
    for threads in (1, 3):
        with using(Strict(Launcher(precision, isa.chosen(), threads))):
            runs.append(results(function, tensors))
    for one, three, wanted in zip(*runs, expected, strict=True):
        assert torch.equal(one, three)
        assert (one - wanted).norm() <= (tolerance or TOLERANCES[precision]) * (wanted.norm() + wanted.numel() ** 0.5)


@pytest.mark.parametrize("precision", TOLERANCES)
@given(sizes, sizes, sizes, st.booleans(), st.booleans(), dropouts)
def test_linear(precision, rows, inputs, outputs, biased, added, dropout):
    def layer(x, weight, bias, residual):
        return ops.linear(x, weight, bias, None, residual, scale=inputs**-0.5, dropout=dropout)

    extras = (outputs,) if biased else None, (rows, outputs) if added else None
    check(layer, (rows, inputs), (outputs, inputs), *extras, precision=precision)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dropout", [None, ops.Dropout(0.3, 7)])
def test_activations(activation, gated, dropout):
    check(lambda x, weight: ops.linear(x, weight, None, activation, gated=gated, dropout=dropout), (21, 9), (90, 9))
    check(lambda x, more: ops.activate(3 * x, activation, more, gated, dropout), (21, 90), (21, 90 >> gated))


def test_int16_sums_cannot_overflow_and_keep_small_rows():
    x = torch.ones(8, 2000) * torch.logspace(-12, 12, 8)[:, None]
    x[1, 1:] = 0
    with using(Strict(Launcher("int16", isa.chosen(), 1))):
        product = ops.linear(x, -x)
    torch.testing.assert_close(product.double(), x.double() @ -x.double().T, rtol=2e-3, atol=0)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_a_number_is_not_rounded_to_one(precision, value):
    x = torch.ones(2, 40)
    x[1, 35] = value
    with using(Strict(Launcher(precision, isa.chosen(), 1))):
        assert ops.linear(x, torch.ones(3, 40), activation="relu").isfinite().all(1).tolist() == [True, False]


@given(sizes, st.integers(3, 140), st.booleans())
def test_norm(rows, width, centred):
    shapes = (rows, width), (width,), (width,) if centred else None
    check(lambda x, gain, bias: ops.norm(x, gain, bias, 1e-5, centred), *shapes)


@given(sizes, sizes, sizes)
def test_lookup(rows, entries, width):
    ids = torch.arange(rows) ** 2 % entries
    check(lambda table, residual: ops.lookup(table, ids, 1.5, residual), (entries, width), (rows, width))


@given(st.lists(st.integers(1, 9), min_size=1, max_size=9), sizes, st.sampled_from(["mean", "first", "last"]))
def test_pooling(lengths, width, mode):
    check(lambda x: nn.pooled(x, ops.Layout.of(lengths).own, mode), (sum(lengths), width))


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotation(interleaved):
    def turned(x):
        return ops.rotate(x, ops.waves(torch.tensor([0, 1, 2, 0, 1]), torch.linspace(0.1, 1, 6).to(x)), interleaved)

    check(turned, (5, 3, 12))


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(4, 4, 12), (4, 2, 80)])
@given(st.lists(st.integers(1, 60) | st.just(300), min_size=1, max_size=3), st.booleans(), st.booleans(), dropouts)
def test_self_attention(heads, kv_heads, size, lengths, causal, biased, dropout):
    def attend(whole, bias):
        parts = whole.unflatten(1, (-1, size)).split([heads, kv_heads, kv_heads], 1)
        return ops.attention(*parts, ops.Layout.of(lengths).own, ops.Rule(size**-0.5, causal), bias, dropout)

    check(attend, (sum(lengths), (heads + 2 * kv_heads) * size), (heads, 41) if biased else None)


@given(
    st.lists(st.tuples(st.integers(1, 60) | st.just(420), st.sampled_from([0, 0, 7])), min_size=1, max_size=2),
    rules.varied(0.3),
    st.booleans(),
    dropouts,
)
def test_attention_under_a_rule(lengths, rule, biased, dropout):
    own, keys = [queries for queries, _ in lengths], [sum(pair) for pair in lengths]
    segments, shapes = ops.Layout.of(own, keys).source, [(sum(own), 4, 12), *[(sum(keys), 2, 12)] * 2]
    check(
        lambda q, k, v, bias: ops.attention(q, k, v, segments, rule, bias, dropout),
        *shapes,
        (4, 41) if biased else None,
    )


@pytest.mark.parametrize("precision", ["int16", "bfloat16"])
@settings(max_examples=12)
@given(st.lists(st.sampled_from([97, 128, 161, 300]), min_size=1, max_size=2), st.booleans(), st.booleans(), dropouts)
def test_long_attention_in_sixteen_bits(precision, lengths, causal, biased, dropout):
    def attend(whole, bias):
        parts = whole.unflatten(1, (-1, 80)).split([4, 2, 2], 1)
        return ops.attention(*parts, ops.Layout.of(lengths).own, ops.Rule(80**-0.5, causal), bias, dropout)

    shapes = (sum(lengths), 8 * 80), (4, 41) if biased else None
    check(attend, *shapes, precision=precision, tolerance=3e-3 if precision == "int16" else None)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=3), st.integers(1, 70), st.integers(1, 5))
def test_scan(lengths, channels, size):
    def scanned(x, steps, rates, writes, reads):
        return ops.scan(x, steps.sigmoid(), -rates.exp(), writes, reads, ops.Layout.of(lengths).own, None)

    check(scanned, *[(sum(lengths), channels)] * 2, (size, channels), *[(sum(lengths), size)] * 2)


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(1, 140)), min_size=1, max_size=3), dropouts)
def test_cross_attention(lengths, dropout):
    own, source = zip(*lengths, strict=True)
    segments, keys = ops.Layout.of(own, source).source, (sum(source), 4, 12)
    check(lambda *parts: ops.attention(*parts, segments, ops.Rule(0.3), dropout=dropout), (sum(own), 4, 12), keys, keys)


@pytest.mark.parametrize("precision", ["float32", "int16"])
@given(sizes, sizes, st.sampled_from([0.0, 0.1]), st.booleans())
def test_cross_entropy(precision, rows, vocabulary, smoothing, biased):
    def loss(x, weight, bias):
        return ops.cross_entropy(x, weight, bias, 0.3, torch.arange(rows) * 7 % vocabulary, smoothing, 0.25)

    check(loss, (rows, 24), (vocabulary, 24), (vocabulary,) if biased else None, precision=precision)


def test_dropout_keeps_its_share_with_no_pattern():
    kept = torch.stack([ops.Dropout(0.3, key).factors(torch.arange(500), 400) > 0 for key in (0, 1)]).double()
    assert kept.mean() == pytest.approx(0.7, abs=0.003)
    for axis in range(3):
        pair = torch.stack([kept.flatten(), kept.roll(1, axis).flatten()])
        assert abs(pair.corrcoef()[0, 1]) < 0.01
