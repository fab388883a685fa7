"""The best few of each row of logits, and its log-sum-exp, without sorting. Ties go to the lower token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_SPAN = 4096


@triton.jit
def _best(
    values, tokens, sums, best_values, best_tokens, best_sums, stride, count, WANTED: tl.constexpr, LANES: tl.constexpr
):
    """Of one span of logits; or, given their `tokens` and `sums`, of what all of a row's spans gave."""
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    first = tl.program_id(1) * LANES
    result = row * tl.num_programs(1) + tl.program_id(1)
    free = first + lane < count
    x = tl.load(values + row * stride + first + lane, free, float("-inf"))
    terms = x
    if sums is not None:
        terms = tl.load(sums + row * (count // WANTED) + lane, lane < count // WANTED, float("-inf"))
    peak = tl.maximum(tl.max(terms, 0), -1e30)  # finite, even if every token of the span is banned
    tl.store(best_sums + result, peak + tl.log(tl.sum(tl.exp(terms - peak), 0)))
    for rank in range(WANTED):
        top = tl.max(tl.where(free, x, float("-inf")), 0)
        place = tl.min(tl.where(free & (x == top), lane, LANES), 0)
        free &= lane != place
        token = tl.minimum(first + place, count - 1).to(tl.int64)  # after a NaN there may be none
        if tokens is not None:
            token = tl.load(tokens + row * stride + token)
        tl.store(best_values + result * WANTED + rank, top)
        tl.store(best_tokens + result * WANTED + rank, token)


def best(logits: Tensor, wanted: int) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens, their logits, and each row's log-sum-exp."""

    def of_spans(
        values: Tensor, tokens: Tensor | None, sums: Tensor | None, lanes: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, spans = len(values), triton.cdiv(values.shape[1], lanes)
        kept = values.new_empty(rows, spans * wanted)
        found = kept, torch.empty_like(kept, dtype=torch.int64), values.new_empty(rows, spans)
        _best[rows, spans](values, tokens, sums, *found, values.stride(0), values.shape[1], wanted, lanes)
        return found

    values, tokens, sums = of_spans(logits, None, None, min(_SPAN, triton.next_power_of_2(logits.shape[1])))
    if sums.shape[1] > 1:
        values, tokens, sums = of_spans(values, tokens, sums, triton.next_power_of_2(values.shape[1]))
    return tokens, values, sums[:, 0]
