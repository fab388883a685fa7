import pytest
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
