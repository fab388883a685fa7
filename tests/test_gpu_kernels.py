"""The Triton kernels against the plain ops: in Triton's interpreter, or on a GPU. And the trial that guards each."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import gpu
import pytest
import rules
import torch
from gpu import DEVICE, DTYPES
from hypothesis import given, settings
from hypothesis import strategies as st

from regard import ops
from regard.ops.cuda import fused
from regard.ops.cuda.fused import FusedBackend
from regard.ops.cuda.trials import Trials
from regard.ops.dispatch import using
from regard.ops.layout import Segments, segment_table

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, on masked lanes

from regard.kernels.cuda import linear, ranking, rowwise  # noqa: E402
from regard.ops.cuda.kernels import KERNELS  # noqa: E402

ACTIVATIONS = [None, "relu", "gelu", "gelu_tanh", "gelu_sigmoid", "silu", "tanh"]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def random(*shape):
    return torch.randn(shape).bfloat16().to(DEVICE, torch.float32)


def close(found, wanted, dtype=torch.float32):
    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    torch.testing.assert_close(found, wanted, atol=tolerance, rtol=tolerance)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@every_dtype
@pytest.mark.parametrize("rows", [1, 19, 66])
@pytest.mark.parametrize(("place", "activation"), list(enumerate(ACTIVATIONS)))
def test_linear(dtype, rows, place, activation):
    gated, outputs = place in (2, 5), 21
    x, weight = random(rows, 90)[:, 5:75], random(outputs * (1 + gated), 70) / 8
    bias, residual = random(len(weight)) if place % 3 else None, random(rows, 30)[:, :outputs] if place % 2 else None
    rest = bias, activation, residual, gated, 0.5 if place > 3 else 1.0, place == 4
    if rows > linear.MOST_ROWS and place not in (0, 5) and not gpu.IS_REAL:  # the interpreter is slow on many rows
        found = linear.finish((x.relu() if place == 4 else x)[:2] @ weight.T, *rest[:5])
    else:
        found = linear.linear(x, weight.to(dtype), *rest)
    close(found, ops.linear(x, weight, *rest)[: len(found)], dtype)


@pytest.mark.parametrize("shape", [(40,), (3, 12), (1,)])
@pytest.mark.parametrize("centred", [False, True])
def test_norm(shape, centred):
    arguments = random(3, 2, *shape)[:, 1] + 3, random(*shape), random(*shape) if centred else None, 1e-5, centred
    close(rowwise.norm(*arguments), ops.norm(*arguments))


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotate(interleaved):
    arguments = random(4, 7, 12)[:, 1:6], random(4, 12), interleaved
    close(rowwise.rotate(*arguments), ops.rotate(*arguments))


@every_dtype
def test_remember_leaves_padding_out(dtype):
    (found, wanted), (keys, values) = random(2, 6, 2, 3, 400).to(dtype), random(3, 2, 3, 400).unbind(1)
    slots = torch.tensor([4, -1, 0], device=DEVICE)
    wanted.copy_(found)
    rowwise.remember(found, slots, keys, values)
    ops.remember(wanted, slots[::2], keys[::2], values[::2])
    assert torch.equal(found, wanted)


@settings(max_examples=8)
@given(
    st.lists(st.integers(0, 300), min_size=1, max_size=3), st.lists(st.tuples(*[st.integers(0, 299)] * 2), max_size=9)
)
def test_trace(lengths, jumps):
    previous = (torch.arange(300) - 1) % 300
    for slot, link in jumps:
        previous[slot] = link
    arguments = torch.from_numpy(segment_table([1] * len(lengths), lengths)), torch.tensor(lengths) % 300, previous
    wanted = ops.trace(*arguments, torch.full((910,), -1)).key_slots
    found = torch.full((910,), -1, device=DEVICE)
    rowwise.trace(*(each.to(DEVICE) for each in arguments), found)
    assert torch.equal(found.cpu(), wanted)


def attend(dtype, rule, lengths, heads, size, paged, biased):
    (query_counts, key_counts), (heads, kv_heads) = zip(*lengths, strict=True), heads
    table = torch.from_numpy(segment_table([*query_counts, 0], [*key_counts, 0])).to(DEVICE)  # the last is padding
    slots = torch.randperm(sum(key_counts) + 1).to(DEVICE) if paged else None
    keys, values = random(sum(key_counts) + 1, 2, kv_heads, size).to(dtype if paged else torch.float32).unbind(1)
    queries, bias = random(sum(query_counts) + 2, heads + 1, size)[:, 1:], random(31, heads).T if biased else None
    arguments = queries, keys, values, Segments(table, slots), rule, bias
    close(KERNELS["attention"].run(*arguments, dtype != torch.float32)[:-2], ops.attention(*arguments), dtype)


@every_dtype
@settings(max_examples=16)
@given(
    rules.varied(0.3),
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 170)), min_size=1, max_size=2),
    st.sampled_from([(1, 1), (6, 2), (2, 1)]),
    st.sampled_from([12, 32]),
    st.booleans(),
    st.booleans(),
)
def test_attention(dtype, rule, lengths, heads, size, paged, biased):
    attend(dtype, rule, [(new, new + old) for new, old in lengths], heads, size, paged, biased)


@every_dtype
@pytest.mark.parametrize(
    ("rule", "lengths"),
    [
        (ops.Rule(0.3, True), [(100, 100), (1, 1)]),
        (ops.Rule(0.3, reach=3, global_tokens=2), [(140, 140)]),
        (ops.Rule(0.3, reach=5, dilation=3, global_tokens=1), [(40, 40)]),
        (ops.Rule(0.3, block=50), [(110, 110)]),
        (ops.Rule(0.3), [(40, 3), (2, 0)]),
        (ops.Rule(0.3, True), [(5, 2)]),
    ],
)
def test_attention_over_many_queries_or_no_keys(dtype, rule, lengths):
    attend(dtype, rule, lengths, (1, 1), 16, False, True)


@gpu.only_real
@every_dtype
@pytest.mark.parametrize("size", [64, 80, 128, 256])
def test_attention_at_real_sizes(dtype, size):
    for lengths in ([(1, 3000)] * 5, [(700, 1500), (1, 9)]):
        attend(dtype, ops.Rule(size**-0.5, True), lengths, (32, 8), size, True, False)


@pytest.mark.parametrize(("vocabulary", "wanted"), [(5, 5), (300, 1), (8195, 6)])
def test_ranking(vocabulary, wanted):
    logits = random(3, vocabulary).round()  # with many ties
    logits[1, 2:] = -torch.inf
    logits[2, -1] = 9
    close(ranking.best(logits, wanted), ops.choose(logits, logits.new_zeros(3, 5), wanted))
    tokens, _, normalisers = ranking.best(logits * torch.nan, wanted)
    assert normalisers.isnan().all() and 0 <= tokens.min() <= tokens.max() < vocabulary


@given(
    st.sampled_from([0.0, 1e-6, 0.7, 3.0]),
    st.sampled_from([0, 1, 7, 500]),
    st.sampled_from([0.1, 0.9, 1.0]),
    st.sampled_from([0.0, 0.2]),
)
def test_sampling_is_the_plain_op_s(temperature, top_k, top_p, min_p):
    logits, sampling = (
        random(20, 90) * 2,
        torch.tensor([[temperature, top_k, top_p, min_p, 0, 3, -1]] * 20, device=DEVICE),
    )
    logits[:, 7], sampling[1:, 4] = -torch.inf, torch.randint(2**24, (19,))
    with using(FusedBackend(Trials(DEVICE, torch.float32), torch.float32)):
        found = ops.choose(logits, sampling, 40)
    wanted = ops.choose(logits, sampling, 40)
    close(found[1:], wanted[1:])
    assert not temperature or torch.equal(found[0][:, 0], wanted[0][:, 0])


def _raise(*_):
    raise RuntimeError("no compiler")


@pytest.mark.parametrize("fault", [lambda x, *_: x * 1.1, lambda x, *_: x * torch.nan, lambda x, *_: x[:1], _raise])
def test_a_kernel_that_fails_its_trial_is_never_used(fault, monkeypatch, caplog):
    monkeypatch.setattr(rowwise, "norm", lambda *arguments: fault(ops.norm(*arguments)))
    monkeypatch.setitem(KERNELS, "norm", KERNELS["norm"]._replace(run=lambda *_: pytest.fail("it was used")))
    arguments, trials = (random(3, 20), random(20), None, 1e-5, False), Trials(DEVICE, torch.float32)
    with caplog.at_level(logging.WARNING), using(FusedBackend(trials, torch.float32)):
        found = [ops.norm(*arguments) for _ in range(2)]
    close(found, [ops.norm(*arguments)] * 2)
    assert list(trials.failures) == ["norm kernel"] and caplog.text.count("failed its check") == 1


@pytest.mark.parametrize("name", ["llama", "t5"] if gpu.IS_REAL else ["llama"])
def test_a_whole_model_on_the_kernels(saved, name, monkeypatch, caplog):
    """Through every trial, and graphs with rows of padding."""
    with gpu.pretend(monkeypatch, fused._kernels()):
        ours, theirs = (
            model.generate([5, 9, 7], beams=3, max_tokens=4 if gpu.IS_REAL else 2, logprobs=True)
            for model in gpu.both(saved(name)[1])
        )
    assert ours.tokens == theirs.tokens and "eagerly" not in caplog.text and "failed" not in caplog.text
    close(ours.logprobs, theirs.logprobs)


@gpu.only_pretended
def test_every_kernel_compiles_for_an_h100(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("gpu_compile.py")
    result = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert set(result.stdout.split()) == {
        "_linear",
        "_finish",
        "_norm",
        "_rotate",
        "_remember",
        "_trace",
        "_attention",
        "_best",
    }
