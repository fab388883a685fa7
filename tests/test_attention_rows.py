import gpu
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import regard
from regard import ops
from regard.ops.cpu import CpuBackend
from regard.ops.layout import segment_table
from regard.ops.rule import Rule
from regard.ops.tape import Tape


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_few_rows_give_the_same_bits_as_many(precision):
    backend = CpuBackend(Tape(regard.build("tiny", precision, threads=2).runtime.engine.weights))

    @given(st.integers(1, 6), st.integers(9, 400), st.booleans())
    def check(few, length, causal):
        generator = torch.Generator().manual_seed(length)
        queries = torch.randn(9, 3, 64, generator=generator)
        keys, values = torch.randn(2, length, 3, 64, generator=generator)

        def last(count):
            segments = ops.Segments(torch.from_numpy(segment_table([count], [length])), torch.arange(length))
            return backend.attention(queries[-count:], keys, values, segments, Rule(0.125, causal))

        assert torch.equal(last(few), last(9)[-few:])

    check()


@pytest.mark.parametrize(
    ("size", "precision", "device"),
    [(12, "int8", "cpu"), (100, "int8", "cpu"), (1000, "bfloat16", "cpu"), (1000, "bfloat16", "cuda")],
)
def test_rounding_survives_a_large_bias_on_the_keys(saved, size, precision, device, monkeypatch):
    """As Pythia's have. A softmax ignores it, so the model's outputs do not change."""
    with gpu.pretend(monkeypatch):
        exact, model = regard.load(saved("gpt2")[1], device="cpu"), regard.load(saved("gpt2")[1], precision, device)
        prompt, torch_seeded = list(range(5, 40)), torch.Generator().manual_seed(0)
        for block in model.module.decoder.blocks:
            layer, rows = block.mixer.key_rows
            layer.bias.data[rows] += size * torch.randn(rows.stop - rows.start, generator=torch_seeded)
        output = model.generate(prompt, max_tokens=12, min_tokens=12, logprobs=True)
        for found in (output.logprobs, model.score(output.tokens, prompt)):
            assert found == pytest.approx(exact.score(output.tokens, prompt), abs=0.15 * tiny.INT8_SLACK)
