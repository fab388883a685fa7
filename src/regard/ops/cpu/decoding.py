"""The ops that turn hidden states into tokens."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regard.kernels.cpu import choose, predict, rescore, rowwise
from regard.kernels.cpu.blocks import Projection
from regard.kernels.cpu.ranking import Ranking
from regard.kernels.cpu.rows import NO_ROWS
from regard.kernels.cpu.sampling import SETTINGS
from regard.ops.cpu.products import Products
from regard.ops.cpu.tensors import fits, rows_of
from regard.ops.decoding import RULED_OUT, Prediction
from regard.ops.layout import Segments

_PREVIEW_FROM = 8192  # tokens in a vocabulary, below which rescoring a shortlist saves nothing
_SPARE_ROUGH, _SPARE_FINE = 15, 3  # tokens by which a shortlist is longer than the list that is wanted


def _can_choose(rows: Tensor, vocabulary: int, sampling: Tensor) -> bool:
    return 0 < vocabulary <= choose.MAX_VOCABULARY and fits(sampling, len(rows), SETTINGS)


class Decoding(Products):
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
        if projection is None or count < 1 or not fits(targets, len(x), dtype=torch.int64):
            return NotImplemented
        count = min(count, len(weight))
        if targets is not None or not (previewing := self._preview(projection, weight, rough)):
            return self._predict(x, projection, count, targets)[0]
        listed = min(count + (_SPARE_ROUGH if rough else _SPARE_FINE), len(weight))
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
        if not (fits(logits, None, None) and _can_choose(logits, logits.shape[1], sampling) and count >= 1):
            return NotImplemented
        normalisers = self._tape.empty(logits)
        return *self._choose(logits, sampling, min(count, logits.shape[1]), normalisers, None), normalisers

    def sample(self, x: Tensor, weight: Tensor, bias: Tensor | None, scale: float, sampling: Tensor) -> Any:
        exact = self._projection(x, weight, bias, scale)
        if exact is None or not _can_choose(x, len(weight), sampling):
            return NotImplemented
        preview = self._preview(exact, weight, rough=True)
        logits = self._linear(x, preview or exact, None)
        return tuple(self._choose(logits, sampling, 1, None, exact if preview else None))

    def _choose(
        self, logits: Tensor, sampling: Tensor, count: int, normalisers: Tensor | None, exact: Projection | None
    ) -> Ranking:
        rows, best = self._tape.count(logits), self._ranking(logits, count)
        exact = exact or Projection(None, NO_ROWS, self._no_matrix, 0, None, 0)
        call = choose.ChooseCall(
            rows, rows_of(logits), logits.shape[1], rows_of(sampling), count, best, normalisers, exact
        )
        self._tape.add(choose.choose, call)
        return best

    def _preview(self, exact: Projection, weight: Tensor, rough: bool) -> Projection | None:
        matrix = self._weights.preview(weight, rough) if len(weight) >= _PREVIEW_FROM else None
        return matrix and exact._replace(matrix=matrix)

    def _ranking(self, like: Tensor, count: int) -> Ranking:
        return Ranking(self._tape.empty(like, count, dtype=torch.int64), self._tape.empty(like, count))

    def trace(self, table: Tensor, last_slots: Tensor, previous: Tensor, key_slots: Tensor) -> Segments:
        self._tape.add(
            rowwise.trace, rowwise.TraceCall(self._tape.count(table), table, last_slots, previous, key_slots)
        )
        return Segments(table, key_slots)
