"""The CPU backend: checks each op's arguments and hands them to its kernel.

A method returns NotImplemented for what its kernel does not cover, and the op's plain definition then runs or
raises PyTorch's own error. No kernel sees a shape that it has not been promised.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from regard.kernels.cpu import attention, choose, linear, packing, predict, rescore, rowwise, scan
from regard.kernels.cpu.attention_block import MAX_HEAD_SIZE, MAX_ROWS, PARTIAL_FLOATS, AttentionCall
from regard.kernels.cpu.blocks import Projection
from regard.kernels.cpu.formats import BYTE, Matrix
from regard.kernels.cpu.functions import ACTIVATIONS
from regard.kernels.cpu.heads import RoundCall, remember_rounded, rounded_bytes
from regard.kernels.cpu.memory import aligned, allocate
from regard.kernels.cpu.ranking import Ranking
from regard.kernels.cpu.rows import Rows
from regard.kernels.cpu.sampling import SETTINGS
from regard.kernels.cpu.sight import Sight
from regard.kernels.cpu.tiles import PANEL, Product, tile_address
from regard.kernels.cpu.vector import WIDE
from regard.ops.decoding import RULED_OUT, Prediction
from regard.ops.dropout import Dropout
from regard.ops.layout import Segments
from regard.ops.rule import FAR, Rule
from regard.ops.shapes import has_form
from regard.ops.tape import Tape
from regard.ops.weights import WHOLE_NUMBERS, column_order, table_of

_PREVIEW_FROM = 8192  # tokens in a vocabulary, below which rescoring a shortlist saves nothing
_NO_MATRIX = Matrix._make([0] * len(Matrix._fields))
_NO_PROJECTION = Projection(None, Rows(None, 0), _NO_MATRIX, 0, None, 0)
_ROUNDED_BYTES = {Product.BYTE: 1, Product.SHORT: 2}
_ZEROS = aligned(np.zeros(PANEL, np.float32))


def _fits(tensor: Tensor | None, *shape: int | None, dtype: torch.dtype = torch.float32) -> bool:
    return tensor is None or (tensor.is_cpu and has_form(tensor, shape, dtype))


def _rows(tensor: Tensor | None) -> Rows:
    return Rows(None, 0) if tensor is None else Rows(tensor, tensor.stride(0))


def has_attention_kernel(heads: int, kv_heads: int, size: int, rule: Rule) -> bool:
    if heads % kv_heads or heads // kv_heads > MAX_ROWS or size > MAX_HEAD_SIZE:
        return False
    if min(rule.reach + 1, rule.dilation, rule.block) < 1 or max(rule.reach, rule.dilation, rule.block) > FAR:
        return False
    return rule.dilation == 1 or not (rule.global_tokens or rule.block < FAR)


def _can_choose(rows: Tensor, vocabulary: int, sampling: Tensor) -> bool:
    return 0 < vocabulary <= choose.MAX_VOCABULARY and _fits(sampling, len(rows), SETTINGS)


class CpuBackend:
    def __init__(self, tape: Tape) -> None:
        self._tape, self._weights = tape, tape.weights
        self._partials = allocate(4 * PARTIAL_FLOATS)
        self._bias: tuple[Tensor, Tensor] | None = None  # the last table, and its padded copy

    def run(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        outer, self._tape.inside_op = self._tape.inside_op, True
        try:
            return getattr(self, name)(*arguments, **keywords) if hasattr(self, name) else NotImplemented
        finally:
            self._tape.inside_op = outer

    def constant(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()

    def lookup(self, table: Tensor, ids: Tensor, scale: float = 1.0, residual: Tensor | None = None) -> Any:
        if not (_fits(ids, None, dtype=torch.int64) and table.dim() == 2 and _fits(residual, len(ids), table.shape[1])):
            return NotImplemented
        if self._weights.is_tied(table):
            plain, matrix = packing.Table(None, 0, len(table), table.shape[1], 0), self._weights.matrix(table)
        elif isinstance(table, Parameter):
            plain, matrix = self._weights.table(table), _NO_MATRIX
        elif _fits(table, None, None):
            plain, matrix = table_of(table), _NO_MATRIX
        else:
            return NotImplemented
        out = self._tape.empty(ids, table.shape[1])
        call = packing.LookupCall(self._tape.count(ids), ids, plain, matrix, scale, _rows(residual), _rows(out))
        self._tape.add(packing.lookup, call)
        return out

    def _projection(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: float,
        activation: str | None = None,
        gated: bool = False,
        rectified: bool = False,
    ) -> Projection | None:
        if not isinstance(weight, Parameter) or weight.dim() != 2 or len(weight) % (1 + gated):
            return None
        if not (_fits(x, None, weight.shape[1]) and _fits(bias, len(weight))):
            return None
        matrix, order = self._weights.matrix(weight, gated, rectified), column_order(len(weight), gated)
        values = np.zeros(len(weight), np.float32) if bias is None else self._tape.fixed(bias).detach().numpy()
        return Projection(self._tape.count(x), _rows(x), matrix, scale, aligned(values[order]), ACTIVATIONS[activation])

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        residual: Tensor | None = None,
        gated: bool = False,
        scale: float = 1.0,
        rectified: bool = False,
        dropout: Dropout | None = None,
    ) -> Any:
        projection = self._projection(x, weight, bias, scale, activation, gated, rectified)
        if projection is None or dropout or not _fits(residual, len(x), projection.matrix.outputs):
            return NotImplemented
        return self._linear(x, projection, residual)

    def _linear(self, x: Tensor, projection: Projection, residual: Tensor | None) -> Tensor:
        out = self._tape.empty(x, projection.matrix.outputs)
        call = linear.LinearCall(projection, _rows(out), _rows(residual))
        self._tape.add(linear.linear, call, projection.matrix.panels)
        return out

    def predict(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: float,
        count: int,
        targets: Tensor | None = None,
        rough: bool = False,
    ) -> Any:
        projection = self._projection(x, weight, bias, scale)
        if projection is None or count < 1 or not _fits(targets, len(x), dtype=torch.int64):
            return NotImplemented
        count = min(count, len(weight))
        if not (rough and targets is None and (previewing := self._preview(projection, weight))):
            return self._predict(x, projection, count, targets)[0]
        listed = min(count + rescore.SPARE_TOKENS, len(weight))
        preview, normalisers = self._predict(x, previewing, listed, None)
        shortlist, best = Ranking(preview.tokens, preview.logprobs), self._ranking(x, count)
        self._tape.add(rescore.rescore, rescore.RescoreCall(projection, listed, shortlist, normalisers, count, best))
        return Prediction(best.tokens, best.values, preview.target_logprobs)

    def _predict(
        self, x: Tensor, projection: Projection, count: int, targets: Tensor | None
    ) -> tuple[Prediction, Tensor]:
        spans, empty = math.ceil(projection.matrix.outputs / predict.SPAN), self._tape.empty
        best, shortlists = self._ranking(x, count), self._ranking(x, self._weights.threads * count)
        normalisers, scores, peaks, totals = empty(x), empty(x), empty(x, spans), empty(x, spans)
        ruled_out = int(np.argmax(projection.bias > RULED_OUT / 2)) if targets is None else 0
        skipped = max(0, min(ruled_out, projection.matrix.outputs - count)) // predict.SPAN
        call = predict.PredictCall(
            projection, skipped, count, best, normalisers, targets, scores, shortlists, peaks, totals
        )
        self._tape.add(predict.predict, call, projection.matrix.panels)
        return Prediction(best.tokens, best.values, scores), normalisers

    def choose(self, logits: Tensor, sampling: Tensor, count: int) -> Any:
        if not (_fits(logits, None, None) and _can_choose(logits, logits.shape[1], sampling) and count >= 1):
            return NotImplemented
        normalisers = self._tape.empty(logits)
        return *self._choose(logits, sampling, min(count, logits.shape[1]), normalisers, _NO_PROJECTION), normalisers

    def sample(self, x: Tensor, weight: Tensor, bias: Tensor | None, scale: float, sampling: Tensor) -> Any:
        exact = self._projection(x, weight, bias, scale)
        if exact is None or not _can_choose(x, len(weight), sampling):
            return NotImplemented
        preview = self._preview(exact, weight)
        logits = self._linear(x, preview or exact, None)
        return tuple(self._choose(logits, sampling, 1, None, exact if preview else _NO_PROJECTION))

    def _choose(
        self, logits: Tensor, sampling: Tensor, count: int, normalisers: Tensor | None, exact: Projection
    ) -> Ranking:
        rows, best = self._tape.count(logits), self._ranking(logits, count)
        call = choose.ChooseCall(rows, _rows(logits), logits.shape[1], _rows(sampling), count, best, normalisers, exact)
        self._tape.add(choose.choose, call)
        return best

    def _preview(self, exact: Projection, weight: Tensor) -> Projection | None:
        is_worthwhile = self._weights.previews and len(weight) >= _PREVIEW_FROM
        return exact._replace(matrix=self._weights.preview(weight)) if is_worthwhile else None

    def _ranking(self, like: Tensor, count: int) -> Ranking:
        return Ranking(self._tape.empty(like, count, dtype=torch.int64), self._tape.empty(like, count))

    def norm(self, x: Tensor, gain: Tensor, bias: Tensor | None, eps: float, centred: bool) -> Any:
        shape = gain.shape  # a row's, which may have several heads
        if not (gain.numel() and shape and _fits(x, None, *shape)):
            return NotImplemented
        if not all(_fits(part, *shape) and part.is_contiguous() for part in (gain, bias) if part is not None):
            return NotImplemented
        out, rows, groups = self._tape.empty(x, *shape), self._tape.count(x), shape[:-1].numel()
        call = rowwise.NormCall(rows, shape[-1], _rows(x), _rows(out), gain, bias, centred, eps, groups)
        self._tape.add(rowwise.norm, call)
        return out

    def waves(
        self, positions: Tensor, frequencies: Tensor, interleaved: bool = False, amplitude: float = 1.0, first: int = 0
    ) -> Any:
        if not (_fits(positions, None, dtype=torch.int64) and _fits(frequencies, None)):
            return NotImplemented
        out, rows = self._tape.empty(positions, 2 * len(frequencies)), self._tape.count(positions)
        call = rowwise.WavesCall(
            rows, positions, frequencies, len(frequencies), interleaved, amplitude, _rows(out), first
        )
        self._tape.add(rowwise.waves, call)
        return out

    def rotate(self, x: Tensor, waves: Tensor, interleaved: bool = False) -> Any:
        if not (_fits(x, None, None, None) and _fits(waves, len(x), x.shape[2]) and x.shape[2] % 2 == 0):
            return NotImplemented
        _, heads, size = x.shape
        out = self._tape.empty(x, heads, size)
        call = rowwise.RotateCall(self._tape.count(x), heads, size, _rows(x), _rows(waves), _rows(out), interleaved)
        self._tape.add(rowwise.rotate, call)
        return out

    def remember(self, cache: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> Any:
        is_rounded = cache.dtype == torch.int8
        heads, size = keys.shape[1:] if is_rounded else cache.shape[2:]
        if not (cache.is_contiguous() and all(_fits(x, len(slots), heads, size) for x in (keys, values))):
            return NotImplemented
        if is_rounded:
            fits = cache.shape[2:] == (heads, rounded_bytes(size, self._weights.head_bytes))
            return self._round(cache, slots, keys, values, self._weights.head_bytes) if fits else NotImplemented
        rows, width = self._tape.count(slots), cache.stride(1)
        call = rowwise.RememberCall(rows, slots, width, _rows(keys), _rows(values), cache, cache.element_size())
        return self._tape.add(rowwise.remember, call)

    def _round(self, cache: Tensor, slots: Tensor | None, keys: Tensor, values: Tensor, number_bytes: int) -> None:
        rows, (_, heads, size), zero = self._tape.count(keys), keys.shape, self._query_zero(number_bytes)
        call = RoundCall(rows, slots, heads, size, number_bytes, zero, _rows(keys), _rows(values), cache)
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
        product = Product.BFLOAT if precision != "float32" and is_paired else Product.FLOAT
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
        if not (_fits(queries, None, None, None) and keys.dim() == 3):
            return None
        (_, heads, size), kv_heads, number_bytes = queries.shape, keys.shape[1], _ROUNDED_BYTES.get(product, 0)
        is_stored = keys.dtype == torch.int8 and number_bytes > 0
        dtype = keys.dtype if is_stored or (keys.dtype == torch.bfloat16 and not number_bytes) else torch.float32
        stored_size = rounded_bytes(size, number_bytes) if is_stored else size
        if not all(_fits(x, len(keys), kv_heads, stored_size, dtype=dtype) for x in (keys, values)):
            return None
        if not has_attention_kernel(heads, kv_heads, size, rule):
            return None
        if not self._tape.covers(segments, len(queries), len(keys), own=rule.is_sparse):
            return None
        if bias is not None:
            if not (_fits(bias.contiguous(), heads, None) and bias.shape[1] % 2):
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
            queries=_rows(queries),
            keys=keys,
            values=values,
            key_stride=keys.stride(0) * keys.element_size(),
            value_stride=values.stride(0) * values.element_size(),
            number_format=number_bytes or keys.element_size(),
            rounded=number_bytes > 0,
            paired=product is not Product.FLOAT,
            out=_rows(self._tape.empty(queries, heads, size)),
            kv_heads=kv_heads,
            group=heads // kv_heads,
            head_size=size,
            scale=rule.scale,
            sight=Sight(rule.causal, rule.is_sparse or rule.euclidean, *rule[2:]),
            bias=_rows(bias),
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

    def scan(
        self,
        x: Tensor,
        steps: Tensor,
        rates: Tensor,
        writes: Tensor,
        reads: Tensor,
        segments: Segments,
        states: Tensor | None,
    ) -> Any:
        if not (_fits(rates, None, None) and rates.is_contiguous() and 0 < len(rates) <= scan.MAX_STATE):
            return NotImplemented
        (size, channels), table = rates.shape, segments.table
        wide, narrow = (
            (_fits(each, len(x), channels) for each in (x, steps)),
            (_fits(each, len(x), size) for each in (writes, reads)),
        )
        if not (all(wide) and all(narrow) and self._tape.covers(segments, len(x), FAR)):
            return NotImplemented
        if states is not None and not (_fits(states, len(table), size, channels) and states.is_contiguous()):
            return NotImplemented
        out, inputs = self._tape.empty(x, channels), (_rows(x), _rows(steps), rates, _rows(writes), _rows(reads))
        self._tape.add(
            scan.scan, scan.ScanCall(self._tape.count(table), table, channels, size, *inputs, states, _rows(out))
        )
        return out

    def pool(self, x: Tensor, segments: Segments, largest: bool = False) -> Any:
        return self._pool(x, segments, rowwise.LARGEST if largest else rowwise.MEAN)

    def pick(self, x: Tensor, segments: Segments, last: bool = False) -> Any:
        return self._pool(x, segments, rowwise.LAST if last else rowwise.FIRST)

    def windows(self, x: Tensor, positions: Tensor) -> Any:
        if not (_fits(x, None, None) and _fits(positions, None, dtype=torch.int64)):
            return NotImplemented
        rows, out = self._tape.count(positions), self._tape.empty(positions, 3 * x.shape[1])
        if self._tape.count(x)[0] != 2 * rows[0]:  # a record has no rows yet, and only the engine fills them in
            return NotImplemented
        self._tape.add(rowwise.windows, rowwise.WindowsCall(rows, positions, x.shape[1], _rows(x), _rows(out)))
        return out

    def _pool(self, x: Tensor, segments: Segments, mode: int) -> Any:
        if not (_fits(x, None, None) and self._tape.covers(segments, len(x), len(x))):
            return NotImplemented
        table = segments.table
        out, count = self._tape.empty(table, x.shape[1]), self._tape.count(table)
        self._tape.add(rowwise.pool, rowwise.PoolCall(count, table, x.shape[1], mode, _rows(x), _rows(out)))
        return out

    def trace(self, table: Tensor, last_slots: Tensor, previous: Tensor, key_slots: Tensor) -> Segments:
        self._tape.add(
            rowwise.trace, rowwise.TraceCall(self._tape.count(table), table, last_slots, previous, key_slots)
        )
        return Segments(table, key_slots)
