"""Multi-head attention: the projections around `ops.attention`."""

import functools

import torch
from torch import Tensor, nn

from regard import ops, spec
from regard.errors import RegardError
from regard.nn.layers import Linear
from regard.nn.mixer import Mixer, build_mixer
from regard.nn.positions import Placement
from regard.ops import Layout, Segments


class Attention(Mixer):
    """What self-attention and cross-attention share."""

    has_matrix = True

    def __init__(self, width: int, attention: spec.Attention, causal: bool) -> None:
        self.heads, self.kv_heads, self.head_size = attention.heads, attention.key_heads, attention.head_size
        super().__init__(self.heads * self.head_size, width, attention.has_out_bias)
        self.cached_numbers, self.cosine = 2 * self.kv_heads * self.head_size, attention.score == "cosine"
        # All four scores are dot products: of vectors whose length is sqrt(head_size), or with a term for each key.
        factor = {"cosine": 1 / self.head_size, "euclidean": 2}.get(attention.score, 1)
        self.rule = ops.Rule(attention.score_scale * factor, causal, euclidean=attention.score == "euclidean")

    @property
    def has_opaque_cache(self) -> bool:
        """Whether only `ops.attention` reads the cached keys and values, which may then be kept in any form."""
        return True

    @property
    def key_rows(self) -> tuple[Linear, slice]:
        """The layer that makes the keys, and which of its outputs they are."""
        raise NotImplementedError

    def split_heads(self, x: Tensor, *counts: int) -> tuple[Tensor, ...]:
        return ops.split_heads(x, self.head_size, list(counts))

    def scored(self, x: Tensor, heads: int) -> Tensor:
        """Queries or keys as they enter the dot product."""
        if not self.cosine:
            return x
        ones = ops.constant(lambda: torch.ones(heads, self.head_size, dtype=x.dtype, device=x.device))
        return ops.norm(x, ones, None, 1e-12, False)

    def weigh(
        self, queries: Tensor, keys: Tensor, values: Tensor, segments: Segments, bias: Tensor | None = None
    ) -> Tensor:
        dropout = ops.Dropout.draw(self.training * self.dropout)
        return ops.attention(queries, keys, values, segments, self.rule, bias, dropout)


class QueryKeyNorm(nn.Module):
    """RMSNorm of each head, with one gain for all queries and one for all keys."""

    def __init__(self, attention: spec.Attention, eps: float) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.eps = attention.heads, attention.key_heads, eps
        self.query, self.key = (nn.Parameter(torch.ones(attention.head_size)) for _ in range(2))

    def forward(self, queries_and_keys: Tensor) -> Tensor:
        gains = ops.constant(lambda: torch.stack((self.query,) * self.heads + (self.key,) * self.kv_heads))
        return ops.norm(queries_and_keys, gains, None, self.eps, False)


class SelfAttention(Attention):
    """A pattern changes the `rule`, or else replaces `attend`."""

    def __init__(self, width: int, attention: spec.Attention, causal: bool) -> None:
        super().__init__(width, attention, causal)
        self.qkv = Linear(width, (self.heads + 2 * self.kv_heads) * self.head_size, attention.bias)
        self.norm = QueryKeyNorm(attention, attention.norm.eps) if attention.norm else None
        self.bias_rows = attention.bias_rows

    def mix(self, x: Tensor, layout: Layout, placement: Placement) -> Tensor:
        queries_and_keys, values = self.split_heads(self.qkv(x), self.heads + self.kv_heads, self.kv_heads)
        if self.norm:
            queries_and_keys = self.norm(queries_and_keys)
        queries_and_keys = self.scored(queries_and_keys, self.heads + self.kv_heads)
        if placement.waves is not None:
            queries_and_keys = ops.rotate(queries_and_keys, placement.waves, bool(placement.interleaved))
        queries, keys = queries_and_keys.split([self.heads, self.kv_heads], -2)
        return self.attend(queries, keys, values, layout, self._own_part(placement.bias)).flatten(-2)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, layout: Layout, bias: Tensor | None) -> Tensor:
        keys, values = self.cached(layout, keys, values)
        return self.weigh(queries, keys, values, layout.own, bias)

    @property
    def has_opaque_cache(self) -> bool:
        return type(self).attend is SelfAttention.attend

    @property
    def key_rows(self) -> tuple[Linear, slice]:
        return self.qkv, slice(self.heads * self.head_size, (self.heads + self.kv_heads) * self.head_size)

    def cached(self, layout: Layout, keys: Tensor, values: Tensor) -> tuple[Tensor, ...]:
        """The keys and values to attend to: these, or with a cache, all that it holds once these are added."""
        if layout.cache is None or layout.slots is None:
            return keys, values
        ops.remember(layout.cache[self], layout.slots, keys, values)
        return layout.cache[self].unbind(1)

    def _own_part(self, bias: Tensor | None) -> Tensor | None:
        """Of the stack's table of biases: the rows of these heads, at the distances that they see."""
        if bias is None or (self.bias_rows is None and self.rule.dilation == 1):
            return bias

        def part() -> Tensor:
            reach, steps = bias.shape[1] // 2, -(-(bias.shape[1] // 2) // self.rule.dilation)
            distances = (torch.arange(-steps, steps + 1) * self.rule.dilation).clamp(-reach, reach)
            return bias[list(self.bias_rows or range(self.heads))][:, distances + reach]

        return ops.constant(part)


@functools.singledispatch
def build_attention(pattern: spec.Pattern | None, width: int, attention: spec.Attention, causal: bool) -> SelfAttention:
    """The module for a pattern of self-attention. A new pattern registers itself here."""
    if pattern is not None:
        raise RegardError(f"{type(pattern).__name__} has no module. Register one with regard.nn.build_attention.")
    return SelfAttention(width, attention, causal)


@build_mixer.register
def _(attention: spec.Attention, width: int, causal: bool) -> Mixer:
    return build_attention(attention.pattern, width, attention, causal)


class CrossAttention(Attention):
    def __init__(self, width: int, attention: spec.Attention) -> None:
        super().__init__(width, attention, causal=False)
        self.query = Linear(width, self.heads * self.head_size, attention.bias)
        self.key_value = Linear(width, 2 * self.kv_heads * self.head_size, attention.bias)
        self.has_matrix = not isinstance(attention.pattern, spec.Bottleneck)

    @property
    def key_rows(self) -> tuple[Linear, slice]:
        return self.key_value, slice(self.kv_heads * self.head_size)

    def read(self, source: Tensor) -> tuple[Tensor, ...]:
        """The keys and values of the encoder's output. Decoding caches them, once for each source."""
        keys, values = self.split_heads(self.key_value(source), self.kv_heads, self.kv_heads)
        return self.scored(keys, self.kv_heads), values

    def forward(self, x: Tensor, layout: Layout, source: Tensor | None, residual: Tensor | None = None) -> Tensor:  # type: ignore[override]
        assert layout.source is not None, "cross-attention needs a layout with source segments"
        keys, values = self.read(source) if source is not None else (layout.cache or {})[self].unbind(1)
        (queries,) = self.split_heads(self.query(x), self.heads)
        segments = layout.source if self.has_matrix else layout.source.last_keys()
        mixed = self.weigh(self.scored(queries, self.heads), keys, values, segments)
        out: Tensor = self.out(mixed.flatten(-2), residual)
        return out
