"""The ops as calls of PyTorch's own fused kernels, with gradients. Training on a GPU runs on these."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakTensorKeyDictionary

from regard import ops
from regard.ops.cuda.loss import ChunkedLoss, losses_and_slopes
from regard.ops.cuda.packed import Packing, even_attention, flash_attention, padded_attention
from regard.ops.cuda.trials import Trials
from regard.ops.dispatch import MethodBackend, plain
from regard.ops.dropout import Dropout
from regard.ops.layout import Layout, Segments
from regard.ops.rule import FAR, Rule


class LibraryBackend(MethodBackend):
    """Products are in the trials' format. The residual stream, norms and losses are in float32.

    Other results are in `between`. Only float32 suits a model that does tensor work of its own between the ops.
    The elementwise chains that PyTorch has no one kernel for go to `torch.compile`: the loss's always, and the gate's
    and the rotation's if `compiles_layers`.
    """

    def __init__(self, trials: Trials, between: torch.dtype = torch.float32, compiles_layers: bool = False) -> None:
        self.trials, self._dtype, self._between = trials, trials.dtype, between
        self._attention_dtype = trials.dtype
        self._compiles = set(_CHAINS) if compiles_layers else {"loss"}
        self._packings = WeakTensorKeyDictionary()

    def _packing(self, segments: Segments) -> Packing:
        if segments.table not in self._packings:
            self._packings[segments.table] = Packing(segments.table)
        packing: Packing = self._packings[segments.table]
        return packing

    def _chain(self, name: str, *arguments: Any) -> Any:
        """Runs one of the elementwise chains, compiled if that is asked for and works."""

        def trial() -> tuple[Sequence[Tensor], Sequence[Tensor]]:
            found, wanted = _compiled(name)(*arguments), _CHAINS[name](*arguments)
            return ([found], [wanted]) if isinstance(wanted, Tensor) else (found, wanted)

        compiles = name in self._compiles and self.trials.passes(f"compiled {name}", (), trial)
        return (_compiled(name) if compiles else _CHAINS[name])(*arguments)

    def lookup(self, table: Tensor, ids: Tensor, scale: float = 1.0, residual: Tensor | None = None) -> Tensor:
        rows = functional.embedding(ids, table).float()
        rows = rows if scale == 1 else rows * scale
        return rows if residual is None else rows + residual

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
        x = x.relu() if rectified else x
        x = (x if scale == 1 else x * scale).to(self._dtype)
        y = functional.linear(x, weight.to(self._dtype), None if bias is None else bias.to(self._dtype))
        y = self.activate(y, activation, residual, gated, dropout)
        return y.to(self._between) if residual is None else y

    def activate(
        self,
        x: Tensor,
        activation: str | None = None,
        residual: Tensor | None = None,
        gated: bool = False,
        dropout: Dropout | None = None,
    ) -> Tensor:
        """Dropout draws from the device's generator, as it does inside PyTorch's attention."""
        x = self._chain("gate", x, activation) if gated else plain(ops.activate)(x, activation)
        x = functional.dropout(x, dropout.rate) if dropout else x
        return x if residual is None else x + residual.float()

    def norm(self, x: Tensor, gain: Tensor, bias: Tensor | None, eps: float, centred: bool) -> Any:
        if gain.dim() != 1 or not (centred or bias is None):
            return plain(ops.norm)(x.float(), gain, bias, eps, centred)
        if centred:
            return functional.layer_norm(x.float(), gain.shape, gain, bias, eps)
        return functional.rms_norm(x.float(), list(gain.shape), gain, eps)

    def rotate(self, x: Tensor, waves: Tensor, interleaved: bool = False) -> Any:
        return self._chain("rotate", x, waves, interleaved)

    def pool(self, x: Tensor, segments: Segments, largest: bool = False) -> Any:
        packing = self._packing(segments)
        if not (packing.covers(len(x), FAR) and packing.query_counts.all()):
            return NotImplemented
        return torch.segment_reduce(x, "max" if largest else "mean", lengths=segments.table[:, 1].contiguous())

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
        packing, rate, heads = self._packing(segments), dropout.rate if dropout else 0.0, queries.shape[1]
        if not self._is_regular(queries, keys, segments, rule):
            return plain(ops.attention)(queries.float(), keys, values, segments, rule, bias, dropout).to(queries.dtype)
        if segments.key_slots is not None:
            slots = segments.key_slots[: packing.key_end]
            keys, values = keys[slots], values[slots]
        # A Euclidean score has the keys' sizes in it, which are too large a bias to round.
        dtype = torch.float32 if rule.euclidean else self._attention_dtype
        q, k, v = (_spread(x.to(dtype), heads) for x in (queries, keys, values))
        is_unbiased = bias is None and not rule.euclidean and packing.key_end == len(k)
        if is_unbiased and packing.is_even and not rule.is_sparse and (packing.is_square or not rule.causal):
            mixed = even_attention(q, k, v, len(segments.table), rule, rate)
        elif is_unbiased and not rate and self._flashes(queries, packing, rule):
            mixed = flash_attention(q, k, v, packing, rule)
        else:
            mixed = padded_attention(q, k, v, packing, rule, bias, rate)
        return mixed.to(self._between)

    def _is_regular(self, queries: Tensor, keys: Tensor, segments: Segments, rule: Rule) -> bool:
        packing, slots = self._packing(segments), keys if segments.key_slots is None else segments.key_slots
        return packing.covers(len(queries), len(slots)) and packing.sees_keys(rule)

    def _flashes(self, queries: Tensor, packing: Packing, rule: Rule) -> bool:
        if self._attention_dtype == torch.float32 or not packing.suits_flash(rule, queries.shape[2]):
            return False
        trial = functools.partial(_try_flash, self.trials, queries.shape[2], rule)
        return self.trials.passes("flash attention", (queries.shape[2], rule), trial)

    def cross_entropy(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: float,
        targets: Tensor,
        smoothing: float = 0.0,
        share: float = 1.0,
    ) -> Any:
        if not torch.is_grad_enabled():  # or autograd would still say that gradients are needed
            weight, bias = weight.detach(), None if bias is None else bias.detach()
        x, slopes = (x if scale == 1 else x * scale).to(self._dtype), functools.partial(self._chain, "loss")
        return share * ChunkedLoss.apply(x, weight, bias, targets, smoothing, slopes)


def _spread(x: Tensor, heads: int) -> Tensor:
    """Not all of PyTorch's kernels take grouped heads."""
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def _try_flash(trials: Trials, size: int, rule: Rule) -> tuple[list[Tensor], list[Tensor]]:
    lengths, spread = [150, 1, 37], (rule.scale * size**0.5) ** -0.5
    segments = Layout.of(lengths, device=trials.device).own
    q, k, v = (trials.random(sum(lengths), 2, size, spread=spread) for _ in range(3))
    found = flash_attention(q.to(trials.dtype), k.to(trials.dtype), v.to(trials.dtype), Packing(segments.table), rule)
    return [found], [ops.attention(q, k, v, segments, rule)]


_activate, _rotate = plain(ops.activate), plain(ops.rotate)


def _gate(x: Tensor, activation: str | None) -> Tensor:
    return _activate(x, activation, None, True)


def _turn(x: Tensor, waves: Tensor, interleaved: bool) -> Tensor:
    return _rotate(x, waves, interleaved).to(x.dtype)


_CHAINS: dict[str, Callable[..., Any]] = {"loss": losses_and_slopes, "gate": _gate, "rotate": _turn}


@functools.cache
def _compiled(name: str) -> Callable[..., Any]:
    return torch.compile(_CHAINS[name])
