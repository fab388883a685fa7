"""The backend for inference on a GPU: Triton's kernels, and PyTorch's for what they do not cover or get wrong."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from regard import ops
from regard.ops.cuda.library import LibraryBackend
from regard.ops.cuda.packed import Packing
from regard.ops.cuda.trials import Trials
from regard.ops.decoding import Prediction, drawn, foresee
from regard.ops.dispatch import plain
from regard.ops.dropout import Dropout
from regard.ops.layout import Segments
from regard.ops.rule import Rule
from regard.ops.shapes import has_form
from regard.ops.tape import Unrecordable

MOST_LOGITS = 1 << 25  # held at once
MAX_HEAD_SIZE, MOST_RANKED = 256, 32


def _fits(tensor: Tensor | None, *shape: int | None, dtype: torch.dtype = torch.float32) -> bool:
    return tensor is None or (tensor.numel() > 0 and has_form(tensor, shape, dtype))


def _kind(argument: object) -> Hashable:
    """What a kernel may be compiled for."""
    if isinstance(argument, Segments):
        return argument.key_slots is None
    return (argument.dtype, argument.shape[1:]) if isinstance(argument, Tensor) else argument


class FusedBackend(LibraryBackend):
    """For one call of a function. If that is `captured`, nothing may wait for the device, and rows may be padding."""

    # These run once in a pass, and their definitions can be captured as they stand.
    waves, windows = staticmethod(plain(ops.waves)), staticmethod(plain(ops.windows))
    foresee, sample = staticmethod(plain(foresee)), staticmethod(plain(ops.sample))

    def __init__(
        self,
        trials: Trials,
        attention_dtype: torch.dtype,
        captured: bool = False,
        constants: list[Tensor] | None = None,
    ) -> None:
        super().__init__(trials)
        self._attention_dtype, self._captured = attention_dtype, captured
        self._constants, self._constants_used = [] if constants is None else constants, 0

    def _kernel(self, name: str, sizes: Hashable, *arguments: Any) -> Any:
        """The result of a kernel that has passed its trial for such arguments, or else NotImplemented."""
        configuration = sizes, *map(_kind, arguments)
        if not self.trials.passes(
            f"{name} kernel", configuration, lambda: _kernels()[name].trial(self.trials, *arguments)
        ):
            return NotImplemented
        return _kernels()[name].run(*arguments)

    def _wait(self) -> None:
        if self._captured:
            raise Unrecordable

    def _packing(self, segments: Segments) -> Packing:
        self._wait()
        return super()._packing(segments)

    def constant(self, compute: Callable[[], Tensor]) -> Tensor:
        """A capture takes those that the run before it worked out."""
        if self._constants_used == len(self._constants):
            self._constants.append(plain(ops.constant)(compute))
        self._constants_used += 1
        return self._constants[self._constants_used - 1]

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
    ) -> Tensor:
        arguments, result = (x, weight, bias, activation, residual, gated, scale, rectified), NotImplemented
        dtype = torch.float32 if weight.dtype == torch.float32 else self._dtype  # a sensitive layer is not rounded
        is_matrix = _fits(weight, None, None, dtype=dtype) and weight.is_contiguous()
        is_layer = is_matrix and len(weight) % (1 + gated) == 0 and _fits(bias, len(weight)) and not dropout
        if is_layer and _fits(x, None, weight.shape[1]) and _fits(residual, len(x), len(weight) // (1 + gated)):
            tile = min(max(len(x) - 1, 15), 64).bit_length()
            result = self._kernel("linear", (len(weight), tile), *arguments)
        return super().linear(*arguments, dropout) if result is NotImplemented else result

    def norm(self, x: Tensor, gain: Tensor, bias: Tensor | None, eps: float, centred: bool) -> Any:
        result, parts = NotImplemented, [part for part in (gain, bias) if part is not None]
        if (
            gain.dim()
            and _fits(x, None, *gain.shape)
            and all(_fits(p, *gain.shape) and p.is_contiguous() for p in parts)
        ):
            result = self._kernel("norm", (), x, gain, bias, eps, centred)
        return super().norm(x, gain, bias, eps, centred) if result is NotImplemented else result

    def rotate(self, x: Tensor, waves: Tensor, interleaved: bool = False) -> Any:
        result = NotImplemented
        if _fits(x, None, None, None) and _fits(waves, len(x), x.shape[2]) and x.shape[2] % 2 == 0:
            result = self._kernel("rotate", (), x, waves, interleaved)
        return super().rotate(x, waves, interleaved) if result is NotImplemented else result

    def remember(self, cache: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> Any:
        if not (cache.is_contiguous() and all(_fits(x, len(slots), *cache.shape[2:]) for x in (keys, values))):
            return NotImplemented
        return self._kernel("remember", (), cache, slots, keys, values)

    def trace(self, table: Tensor, last_slots: Tensor, previous: Tensor, key_slots: Tensor) -> Segments:
        if self._kernel("trace", (), table, last_slots, previous, key_slots) is NotImplemented:
            self._wait()
            arrays: list[Any] = [each.cpu().numpy() for each in (table, last_slots, previous, key_slots)]
            key_slots.copy_(torch.from_numpy(plain(ops.trace)(*arrays).key_slots))  # a key at a time, so on the host
        return Segments(table, key_slots)

    def attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        segments: Segments,
        rule: Rule,
        bias: Tensor | None = None,
        dropout: Dropout | None = None,
    ) -> Tensor:
        arguments, result = (queries, keys, values, segments, rule, bias), NotImplemented
        is_whole = segments.key_slots is None and bias is None and not self._captured
        is_regular = self._captured or self._is_regular(queries, keys, segments, rule)  # only the engine captures
        suits = is_regular and not dropout and self._can_attend(queries, keys, values, segments.table, rule, bias)
        if suits and not (is_whole and self._flashes(queries, self._packing(segments), rule)):
            result = self._kernel("attention", (), *arguments, self._attention_dtype != torch.float32)
        return super().attention(*arguments, dropout) if result is NotImplemented else result

    def _can_attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, table: Tensor, rule: Rule, bias: Tensor | None
    ) -> bool:
        if not (_fits(queries, None, None, None) and keys.dim() == 3 and keys.dtype in (torch.float32, self._dtype)):
            return False
        (_, heads, size), kv_heads = queries.shape, keys.shape[1]
        return (
            all(_fits(x, len(keys), kv_heads, size, dtype=keys.dtype) for x in (keys, values))
            and _fits(table, None, 4, dtype=torch.int64)
            and table.is_contiguous()
            and heads % kv_heads == 0
            and size <= MAX_HEAD_SIZE
            and min(rule.reach + 1, rule.dilation, rule.block) >= 1
            and (bias is None or (bias.dtype == torch.float32 and bias.dim() == 2 and len(bias) == heads))
        )

    def _best(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        count, result = min(count, logits.shape[1]), NotImplemented
        if count <= MOST_RANKED and _fits(logits, None, None):
            result = self._kernel("ranking", (), logits, count)
        if result is NotImplemented:
            values, tokens = logits.topk(count)
            return tokens, values, logits.logsumexp(-1)
        return result

    def predict(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: float,
        count: int,
        targets: Tensor | None = None,
        rough: bool = False,
    ) -> Prediction:
        parts, step = [], max(1, MOST_LOGITS // len(weight))
        for rows in (slice(first, first + step) for first in range(0, max(len(x), 1), step)):
            logits = self.linear(x[rows], weight, bias, scale=scale)
            tokens, values, normalisers = self._best(logits, count)
            logprobs = values - normalisers[:, None]
            chosen = logprobs[:, 0] if targets is None else logits.gather(1, targets[rows, None])[:, 0] - normalisers
            parts.append(Prediction(tokens, logprobs, chosen))
        return parts[0] if len(parts) == 1 else Prediction(*map(torch.cat, zip(*parts, strict=True)))

    def choose(self, logits: Tensor, sampling: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        tokens, _, normalisers = self._best(logits, count)
        tokens = torch.cat((drawn(logits, sampling).where(sampling[:, :1] > 0, tokens[:, :1]), tokens[:, 1:]), 1)
        return tokens, logits.gather(1, tokens), normalisers


@functools.cache
def _kernels() -> Any:
    """First imported inside a trial, which a missing Triton then fails like any other fault."""
    from regard.ops.cuda.kernels import KERNELS

    return KERNELS
