"""One layer's attention over one sequence.

Attention's kernel never holds the weights, so they are worked out from the very queries and keys it was given.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from regard.ops import Rule
from regard.ops.cpu.attention_matrix import attention_matrix
from regard.ops.layers import attention_scores, attention_weights

SCORES_AT_ONCE = 1 << 20  # few enough to stay in the processor's cache


@dataclass(frozen=True)
class Attended:
    queries: Tensor  # [queries, heads, head_size], after any rotation
    keys: Tensor  # [keys, kv_heads, head_size]
    mixed: Tensor  # [queries, heads, head_size]: what each head gave
    rule: Rule
    bias: Tensor | None  # as in `ops.attention`
    threads: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.queries.shape[1], len(self.queries), len(self.keys)

    def weights(self) -> Tensor:
        """`[heads, queries, keys]`."""
        whole = attention_matrix(self.queries, self.keys, self.rule, self.bias, 0, self.threads)
        if whole is None:
            whole = torch.zeros(self.shape)
            for rows, weights in self.in_runs():
                whole[:, rows, : weights.shape[2]] = weights
        return whole

    def in_runs(self) -> Iterator[tuple[slice, Tensor]]:
        """Some queries at a time, with their weights. A causal run leaves out the keys that come after it."""
        for rows, keys in self._runs(len(self.queries)):
            # One thread, since PyTorch's pool works on each run next, and two pools would spin against each other.
            weights = attention_matrix(self.queries[rows], keys, self.rule, self.bias, rows.start, 1)
            yield rows, attention_weights(*self._terms(rows, keys)) if weights is None else weights

    def log_totals(self, count: int) -> Tensor:
        """`[heads, count]`: for the first queries, the logarithm of the sum that the softmax divides by."""
        runs = self._runs(min(count, len(self.queries)))
        return torch.cat([attention_scores(*self._terms(*run)).logsumexp(-1) for run in runs], 1)

    def _runs(self, count: int) -> Iterator[tuple[slice, Tensor]]:
        heads, _, keys = self.shape
        for first in range(0, count, size := max(16, SCORES_AT_ONCE // (heads * keys))):
            end = min(first + size, count)
            yield slice(first, end), self.keys[: end if self.rule.causal else None]

    def _terms(self, rows: slice, keys: Tensor) -> tuple[Tensor, Tensor, float, Tensor | None, Tensor | None]:
        """The arguments of `attention_scores`."""
        rule, positions = self.rule, torch.arange(rows.start, rows.stop)
        keys = keys.repeat_interleave(self.shape[0] // keys.shape[1], 1).transpose(0, 1)
        mask, offsets = rule.mask(positions, keys.shape[1]), rule.offsets(positions, keys, self.bias)
        return self.queries[rows].transpose(0, 1), keys, rule.scale, mask, offsets


def rolled(flow: Tensor | None, mean: Tensor) -> Tensor:
    """Attention rollout (Abnar and Zuidema, 2020) after one more layer, whose residual counts as much as its heads."""
    return (mean + torch.eye(len(mean))) / 2 if flow is None else torch.addmm(flow, mean, flow, beta=0.5, alpha=0.5)
