"""The ops that move information between tokens, forward and backward."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from regard.kernels import noise
from regard.kernels.cpu import attention, rowwise
from regard.kernels.cpu.dropout import NO_DROP, Drop
from regard.kernels.cpu.rows import NO_ROWS, Rows
from regard.kernels.cpu.tiles import tile_address
from regard.kernels.cpu.training import operands
from regard.kernels.cpu.training.attention import AttentionGradientCall, attention_backward
from regard.kernels.cpu.training.pool import pool_backward
from regard.kernels.cpu.training.scan import ScanGradientCall, has_room, scan_backward
from regard.kernels.cpu.vector import WIDE
from regard.ops.cpu import CpuBackend
from regard.ops.cpu.tensors import rows_of
from regard.ops.dropout import Dropout
from regard.ops.layout import Outline, Segments, segment_table
from regard.ops.rule import Rule
from regard.ops.training.graph import Gradients, differentiable, home_of, wanted, wholes_of
from regard.ops.training.launcher import Launcher

NARROW_FROM = 96  # keys that a query sees, from which attention gains more by 16-bit products than rounding costs


def drop_of(dropout: Dropout | None) -> Drop:
    return Drop(dropout.key, noise.threshold(dropout.rate), 1 / (1 - dropout.rate)) if dropout else NO_DROP


def _has_long_segments(table: NDArray[np.int64]) -> bool:
    return bool(table[:, 3].sum() >= NARROW_FROM * len(table))


class Mixers:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._forward = launcher, CpuBackend(launcher)

    def _done(
        self, result: Tensor, inputs: Gradients, backward: Callable[..., Gradients], *saved: Tensor | None
    ) -> Tensor:
        def run_backward(*arguments: Tensor) -> Gradients:
            gradients = backward(*arguments)
            self._launcher.run()
            return gradients

        self._launcher.run()
        return differentiable(result, inputs, run_backward, *saved)

    def _gradient_for(self, x: Tensor) -> Callable[[], Tensor]:
        """Makes room for x's gradient, later, without holding on to x."""
        home, rows, shape = home_of(x), self._launcher.rows(x), x.shape
        return lambda: self._launcher.with_rows(rows, *shape) if (place := home()) is None else place.view(shape)

    def rotate(self, x: Tensor, waves: Tensor, interleaved: bool = False) -> Any:
        if wanted(waves) or (out := self._forward.rotate(x, waves, interleaved)) is NotImplemented:
            return NotImplemented
        call: rowwise.RotateCall = self._launcher.calls[-1][1]._replace(x=NO_ROWS, out=NO_ROWS, direction=-1.0)
        make_room = self._gradient_for(x)

        def backward(gradient: Tensor) -> Gradients:
            turned = make_room()
            self._launcher.add(rowwise.rotate, call._replace(x=rows_of(gradient), out=rows_of(turned)))
            return [turned]

        return self._done(out, (x,), backward)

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
        launcher = self._launcher
        if keys.dtype is not torch.float32 or segments.key_slots is not None or not segments.table.is_cpu:
            return NotImplemented
        if not launcher.covers(segments, queries.shape[0], keys.shape[0], own=rule.causal):
            return NotImplemented
        runs = segments.table.numpy()[: launcher.rows(segments.table)]
        outline = Outline.of(runs)
        if not (outline.keys_follow and outline.last_key == launcher.rows(keys)):  # a key's gradient has one writer
            if not runs[:, 3].all():
                return NotImplemented
            apart = segment_table(runs[:, 1], runs[:, 3])
            rows = torch.from_numpy(np.repeat(runs[:, 2] - apart[:, 2], runs[:, 3]) + np.arange(runs[:, 3].sum()))
            keys, values = keys.index_select(0, rows), values.index_select(0, rows)
            segments = Segments(torch.from_numpy(apart))
        table = None if bias is None else bias.detach()
        is_long = min(2 * rule.reach, rule.block) >= NARROW_FROM and not rule.euclidean
        is_long = is_long and launcher.assumed(_has_long_segments, segments.table)
        number_format = launcher.number_format if is_long else operands.FLOAT
        product = operands.PRODUCTS[number_format]
        if (call := self._forward.attention_call(queries, keys, values, segments, rule, table, product)) is None:
            return NotImplemented
        out, log_totals = call.out.data, launcher.empty(queries, queries.shape[1])
        call = call._replace(training=1, drop=drop_of(dropout), log_totals=log_totals)
        launcher.add(attention.attention, call)
        call = call._replace(queries=NO_ROWS, keys=None, values=None, out=NO_ROWS)
        wholes, places = wholes_of((queries, keys, values))
        rooms, bias_shape = (
            [self._gradient_for(whole) for whole in wholes],
            bias.shape if bias is not None and wanted(bias) else None,
        )

        def backward(gradient: Tensor, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> Gradients:
            gradients = [make_room() for make_room in rooms]
            parts = [Rows(gradients[at].data_ptr() + 4 * column, gradients[at].stride(0)) for at, column in places]
            tables = torch.zeros(len(runs), *bias_shape) if bias_shape else None
            given = call._replace(queries=rows_of(queries), out=rows_of(out)), rows_of(keys), rows_of(values)
            how = number_format, tile_address(product, launcher.isa), tile_address(product, launcher.isa, True)
            launcher.add(attention_backward, AttentionGradientCall(*given, *how, rows_of(gradient), *parts, tables))  # type: ignore[call-arg]
            launcher.run()
            return *gradients, None if tables is None else tables.sum(0)

        launcher.run()
        return differentiable(out, (*wholes, bias), backward, queries, keys, values, out)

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
        launcher, inputs = self._launcher, (x, steps, rates, writes, reads)
        if states is not None or self._forward.scan(*inputs, segments, None) is NotImplemented:
            return NotImplemented
        call, (size, channels) = launcher.calls[-1][1], rates.shape
        if not has_room(stretch := math.isqrt(int(segments.table[:, 1].max())) + 1, size):
            return NotImplemented
        out, call = call.out.data, call._replace(x=NO_ROWS, steps=NO_ROWS, writes=NO_ROWS, reads=NO_ROWS, out=NO_ROWS)

        def backward(gradient: Tensor, x: Tensor, steps: Tensor, writes: Tensor, reads: Tensor) -> Gradients:
            forward = call._replace(x=rows_of(x), steps=rows_of(steps), writes=rows_of(writes), reads=rows_of(reads))
            wide, sums = [launcher.empty(x, channels) for _ in range(2)], launcher.empty(segments.table, size, channels)
            ports = launcher.empty(x, math.ceil(channels / WIDE), 2, size)
            x_rows, step_rows = map(rows_of, wide)
            launcher.add(
                scan_backward, ScanGradientCall(forward, stretch, rows_of(gradient), x_rows, step_rows, sums, ports)
            )
            launcher.run()
            return *wide, sums.sum(0), *ports.sum(1).unbind(1)

        return self._done(out, inputs, backward, x, steps, writes, reads)

    def pool(self, x: Tensor, segments: Segments, largest: bool = False) -> Any:
        return NotImplemented if largest else self._pooled(x, self._forward.pool(x, segments))

    def pick(self, x: Tensor, segments: Segments, last: bool = False) -> Any:
        return self._pooled(x, self._forward.pick(x, segments, last))

    def _pooled(self, x: Tensor, out: Any) -> Any:
        if out is NotImplemented:
            return NotImplemented
        call, make_room = self._launcher.calls[-1][1]._replace(x=NO_ROWS, out=NO_ROWS), self._gradient_for(x)

        def backward(gradient: Tensor) -> Gradients:
            spread = make_room()
            self._launcher.add(pool_backward, call._replace(x=rows_of(spread), out=rows_of(gradient)))
            return [spread]

        return self._done(out, (x,), backward)
