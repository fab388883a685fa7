"""Attention's weights as inspection makes them, against the op's plain definition in float64."""

import pytest
import rules
import torch
from hypothesis import given
from hypothesis import strategies as st

from regard import ops
from regard.inspect import attended
from regard.ops.cpu.attention_matrix import attention_matrix


@given(
    st.integers(0, 2**31),
    st.booleans().map(lambda causal: ops.Rule(0.4, causal))
    | rules.varied(0.4)
    | rules.varied(0.4).map(lambda rule: rule._replace(dilation=1, euclidean=False)),
    st.sampled_from([1, 5, 33, 64, 131, 290]),
    st.sampled_from([(1, 1, 1), (3, 1, 12), (4, 2, 17), (2, 2, 80)]),
    st.sampled_from([None, 0, 7, 400]),
    st.integers(1, 3),
)
def test_weights_equal_the_definition(seed, rule, length, shape, reach, threads):
    (heads, kv_heads, size), draws = shape, torch.Generator().manual_seed(seed)
    queries, keys = torch.randn(length, heads + kv_heads, size, generator=draws).split([heads, kv_heads], 1)
    if reach is None and not (rule.causal or rule.is_sparse):
        queries = queries[: 1 + seed % length]  # as in cross-attention
    bias = None if reach is None else torch.randn(heads, 2 * reach + 1, generator=draws)
    each_key = torch.eye(length).double()[:, None].expand(-1, kv_heads, -1)
    segments = ops.Segments(torch.tensor([[0, len(queries), 0, length]]))
    expected = ops.attention(queries.double(), keys.double(), each_key, segments, rule, bias).transpose(0, 1).float()

    seen = attended.Attended(queries, keys, queries, rule, bias, threads)
    whole = seen.weights()
    torch.testing.assert_close(whole, expected, atol=1e-5, rtol=1e-4)
    assert not whole[expected == 0].any()
    has_kernel = attention_matrix(queries, keys, rule, bias, 0, 1) is not None
    assert has_kernel == (rule.dilation == 1 and not rule.euclidean)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attended, "SCORES_AT_ONCE", 1)
        for rows, weights in seen.in_runs():
            torch.testing.assert_close(
                weights, whole[:, rows, : weights.shape[2]], atol=1e-5 * (not has_kernel), rtol=0
            )


def test_a_score_that_is_no_number_spoils_only_the_rows_that_see_it():
    queries, keys = torch.randn(2, 40, 1, 8)
    keys[20] = torch.nan
    weights = attention_matrix(queries, keys, ops.Rule(1.0, True), None, 0, 1)[0]
    assert weights[:20].isfinite().all() and weights[20:, 0].isnan().all()
