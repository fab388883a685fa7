"""Attention, and writing its cache."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from regard.kernels.cpu import attention, rowwise
from regard.kernels.cpu.attention_packing import MAX_HEAD_SIZE, MAX_ROWS, PARTIAL_FLOATS, AttentionCall
from regard.kernels.cpu.formats import BYTE
from regard.kernels.cpu.heads import RoundCall, remember_rounded, rounded_bytes
from regard.kernels.cpu.memory import aligned, allocate
from regard.kernels.cpu.sight import Sight
from regard.kernels.cpu.tiles import PANEL, Product, tile_address
from regard.kernels.cpu.vector import WIDE
from regard.ops.cpu.tensors import fits, rows_of
from regard.ops.dropout import Dropout
from regard.ops.layout import Segments
from regard.ops.rule import FAR, Rule
from regard.ops.tape import Tape
from regard.ops.weights import WHOLE_NUMBERS

_ROUNDED_BYTES = {Product.BYTE: 1, Product.SHORT: 2}
_ZEROS = aligned(np.zeros(PANEL, np.float32))


def has_attention_kernel(heads: int, kv_heads: int, size: int, rule: Rule) -> bool:
    if heads % kv_heads or heads // kv_heads > MAX_ROWS or size > MAX_HEAD_SIZE:
        return False
    if min(rule.reach + 1, rule.dilation, rule.block) < 1 or max(rule.reach, rule.dilation, rule.block) > FAR:
        return False
    return rule.dilation == 1 or not (rule.global_tokens or rule.block < FAR)


class Attention:
    def __init__(self, tape: Tape) -> None:
        self._tape, self._weights = tape, tape.weights
        self._partials = allocate(4 * PARTIAL_FLOATS)
        self._bias: tuple[Tensor, Tensor] | None = None  # the last table, and its padded copy

    def remember(self, cache: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> Any:
        is_rounded = cache.dtype == torch.int8
        heads, size = keys.shape[1:] if is_rounded else cache.shape[2:]
        if not (cache.is_contiguous() and all(fits(x, len(slots), heads, size) for x in (keys, values))):
            return NotImplemented
        if is_rounded:
            if cache.shape[2:] != (heads, rounded_bytes(size, self._weights.head_bytes)):
                return NotImplemented
            return self._round(cache, slots, keys, values, self._weights.head_bytes)
        rows, width = self._tape.count(slots), cache.stride(1)
        call = rowwise.RememberCall(rows, slots, width, rows_of(keys), rows_of(values), cache, cache.element_size())
        return self._tape.add(rowwise.remember, call)

    def _round(self, cache: Tensor, slots: Tensor | None, keys: Tensor, values: Tensor, number_bytes: int) -> None:
        rows, (_, heads, size), zero = self._tape.count(keys), keys.shape, self._query_zero(number_bytes)
        saturates = self._weights.isa.saturates
        call = RoundCall(rows, slots, heads, size, number_bytes, zero, saturates, rows_of(keys), rows_of(values), cache)
        self._tape.add(remember_rounded, call)

    def _query_zero(self, number_bytes: int) -> int:
        return 128 if number_bytes == BYTE and self._weights.isa.unsigned_bytes else 0

    def attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        segments: Segments,
        rule: Rule,
        bias: Tensor | None = None,
        dropout: Dropout | None = None,
    ) -> Any:
        precision, is_paired = self._weights.precision, self._weights.isa.bfloat_dot
        product = (
            Product.BFLOAT if precision != "float32" and is_paired and self._weights.head_bytes < 4 else Product.FLOAT
        )
        if precision in WHOLE_NUMBERS and keys.dtype != torch.bfloat16 and not rule.euclidean:
            product = Product.BYTE if self._weights.head_bytes == BYTE else Product.SHORT
        if dropout or (call := self.attention_call(queries, keys, values, segments, rule, bias, product)) is None:
            return NotImplemented
        self._tape.add(attention.attention, call)
        return call.out.data

    def attention_call(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        segments: Segments,
        rule: Rule,
        bias: Tensor | None,
        product: Product,
    ) -> AttentionCall | None:
        """For scores by this product. Keys and values that it needs rounded, and that no cache has so, are rounded."""
        if not (fits(queries, None, None, None) and keys.dim() == 3):
            return None
        (_, heads, size), kv_heads, number_bytes = queries.shape, keys.shape[1], _ROUNDED_BYTES.get(product, 0)
        is_stored = keys.dtype == torch.int8 and number_bytes > 0
        dtype = keys.dtype if is_stored or (keys.dtype == torch.bfloat16 and not number_bytes) else torch.float32
        stored_size = rounded_bytes(size, number_bytes) if is_stored else size
        if not all(fits(x, len(keys), kv_heads, stored_size, dtype=dtype) for x in (keys, values)):
            return None
        if not has_attention_kernel(heads, kv_heads, size, rule):
            return None
        if not self._tape.covers(segments, len(queries), len(keys), own=rule.is_sparse):
            return None
        if bias is not None:
            if not (fits(bias.contiguous(), heads, None) and bias.shape[1] % 2):
                return None
            bias = self._padded(bias)
        if number_bytes and not is_stored:
            cache = self._tape.empty(keys, 2, kv_heads, rounded_bytes(size, number_bytes) // 4)
            self._round(cache, None, keys, values, number_bytes)
            keys, values = cache.unbind(1)
        return AttentionCall(
            segment_count=self._tape.count(segments.table),
            segments=segments.table,
            key_slots=segments.key_slots,
            queries=rows_of(queries),
            keys=keys,
            values=values,
            key_stride=keys.stride(0) * keys.element_size(),
            value_stride=values.stride(0) * values.element_size(),
            number_format=number_bytes or keys.element_size(),
            rounded=number_bytes > 0,
            paired=product is not Product.FLOAT,
            out=rows_of(self._tape.empty(queries, heads, size)),
            kv_heads=kv_heads,
            group=heads // kv_heads,
            head_size=size,
            scale=rule.scale,
            sight=Sight(rule.causal, rule.is_sparse or rule.euclidean, *rule[2:]),
            bias=rows_of(bias),
            reach=0 if bias is None else bias.shape[1] // 2,
            score_tile=tile_address(product, self._weights.isa),
            mix_tile=tile_address(Product.SHORT if number_bytes else product, self._weights.isa),
            query_zero=self._query_zero(number_bytes),
            zeros=_ZEROS,
            partials=self._partials,
        )

    def _padded(self, bias: Tensor) -> Tensor:
        """All of a stack's layers pass the same table, which can be large."""
        if self._bias is None or self._bias[0] is not bias:
            padded = np.pad(self._tape.fixed(bias).detach().numpy(), ((0, 0), (WIDE, WIDE)), "edge")
            self._bias = bias, torch.from_numpy(np.ascontiguousarray(padded))
        return self._bias[1]
