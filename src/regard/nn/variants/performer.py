"""Performer: exp(q.k) is the mean of f(q) f(k) over random w, where f(x) = exp(w.x - |x|^2 / 2).

So attention is f(Q) (f(K)^T V) over f(Q) (f(K)^T 1), and a decoder's whole state is the two sums in brackets.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from regard import spec
from regard.nn.attention import SelfAttention, build_attention
from regard.ops import Layout

CHUNK = 64  # tokens that are weighed pair by pair, between two updates of the sums
RUN = 16  # chunks at a time, whose features then stay in the cache
FLOOR = 1e-12  # under each key's features, so that no query's total is zero

Run = tuple[Tensor, ...]  # some chunks' queries, keys and values, and the sequence that each belongs to


def orthogonal_directions(count: int, size: int, seed: int) -> Tensor:
    """Rows that are each normally distributed, and orthogonal in runs of `size`, which lowers the error."""
    draws = np.random.RandomState(seed)  # this generator never changes, so the directions need not be saved
    turns, triangles = np.linalg.qr(draws.standard_normal((-(-count // size), size, size)))
    units = (turns * np.sign(np.diagonal(triangles, 0, 1, 2))[:, None]).transpose(0, 2, 1).reshape(-1, size)
    return torch.from_numpy(units[:count] * np.sqrt(draws.chisquare(size, (count, 1)))).float()


@build_attention.register(spec.Performer)
class Performer(SelfAttention):
    has_matrix = False
    directions: Tensor

    def __init__(self, kind: spec.Performer, width: int, attention: spec.Attention, causal: bool) -> None:
        super().__init__(width, attention, causal)
        self.cached_numbers, self.state_size = 0, self.heads * kind.features * (self.head_size + 1)
        directions = orthogonal_directions(kind.features, self.head_size, kind.seed)
        self.register_buffer("directions", directions, persistent=False)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, layout: Layout, bias: Tensor | None) -> Tensor:
        first, lengths = layout.own.table[:, 0], layout.own.table[:, 1]
        size, root = min(CHUNK, int(lengths.max())), self.rule.scale**0.5
        chunks = -(-lengths // size)
        places = ((chunks.cumsum(0) - chunks) * size - first).repeat_interleave(lengths)
        places += torch.arange(len(places), device=places.device)

        def chunked(x: Tensor) -> Tensor:
            """`[chunks, heads, size, channels]`, with each sequence padded to whole chunks."""
            padded = x.new_zeros(int(chunks.sum()) * size, *x.shape[1:]).index_copy(0, places, x)
            return padded.view(-1, size, *x.shape[1:]).transpose(1, 2).repeat_interleave(self.heads // x.shape[1], 1)

        q, k, v = chunked(queries * root), chunked(keys * root), chunked(functional.pad(values, (0, 1), value=1))
        owners = torch.arange(len(chunks), device=chunks.device).repeat_interleave(chunks)
        runs = list(zip(*(x.split(RUN) for x in (q, k, v, owners)), strict=True))
        mixed = torch.cat([*self._causal(runs, layout)] if self.rule.causal else [*self._whole(runs, len(chunks))])
        mixed = mixed.transpose(1, 2).flatten(0, 1).index_select(0, places)
        return mixed[..., :-1] / mixed[..., -1:]

    def _query_features(self, q: Tensor) -> Tensor:
        return (q @ self.directions.T).softmax(-1)  # any factor of a query's own cancels

    def _key_features(self, k: Tensor) -> Tensor:
        return (k @ self.directions.T - k.square().sum(-1, keepdim=True) * (1 + self.rule.euclidean) / 2).exp() + FLOOR

    def _whole(self, runs: Sequence[Run], sequences: int) -> Iterator[Tensor]:
        sums, owners = (
            torch.cat([self._key_features(k).mT @ v for _, k, v, _ in runs]),
            torch.cat([run[3] for run in runs]),
        )
        totals = sums.new_zeros(sequences, *sums.shape[1:]).index_add(0, owners, sums).index_select(0, owners)
        for (q, *_), total in zip(runs, totals.split(RUN), strict=True):
            yield self._query_features(q) @ total

    def _causal(self, runs: Sequence[Run], layout: Layout) -> Iterator[Tensor]:
        """A chunk reads its own tokens pair by pair, and the sums of its sequence's earlier chunks."""
        totals = list(self.recall(layout, runs[0][0]))
        for queries, keys, v, owners in runs:
            q, k, before = self._query_features(queries), self._key_features(keys), []
            for owner, sums in zip(owners.tolist(), (k.mT @ v).flatten(1), strict=True):
                before.append(totals[owner])  # a product with a matrix of owners would let a NaN reach all the others
                totals[owner] = totals[owner] + sums
            yield q @ torch.stack(before).view(*v.shape[:2], -1, v.shape[3]) + (q @ k.mT).tril() @ v
        if layout.states:
            self.keep(layout, torch.stack(totals))
