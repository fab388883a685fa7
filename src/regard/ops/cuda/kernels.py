"""Each Triton kernel, and its trial: random arguments of the kind that it is about to be given."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regard import ops
from regard.kernels.cpu.sampling import SETTINGS
from regard.kernels.cuda import attention, linear, ranking, rowwise
from regard.ops.cuda.trials import Trials
from regard.ops.layout import Segments, segment_table
from regard.ops.rule import Rule

Outcome = tuple[list[Tensor], list[Tensor]]  # found, wanted

_ROWS = 3
_DECODING, _READING = ([1, 2, 1], [150, 3, 1]), ([70], [75])  # queries and keys: the kernel has a tile for each


class Kernel(NamedTuple):
    run: Callable[..., Any]
    trial: Callable[..., Outcome]


def _try_linear(
    trials: Trials,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    gated: bool,
    scale: float,
    rectified: bool,
) -> Outcome:
    """With the layer's own weights, but for the plain op only some of them: all, in float32, might not fit."""
    rows, outputs = min(len(x), linear.MOST_ROWS + 1), len(weight) // (1 + gated)
    x, residual = trials.random(rows, x.shape[1]), None if residual is None else trials.random(rows, outputs)
    found = linear.linear(x, weight, bias, activation, residual, gated, scale, rectified)
    columns = torch.cat((trials.shuffled(outputs)[:128], x.new_tensor([0, outputs - 1], dtype=torch.int64)))
    lines = torch.cat((columns, columns + outputs)) if gated else columns
    bias, residual = None if bias is None else bias[lines], None if residual is None else residual[:, columns]
    wanted = ops.linear(x, weight[lines].float(), bias, activation, residual, gated, scale, rectified)
    return [found[:, columns].nan_to_num()], [wanted.nan_to_num()]  # NaN weights are no fault of the kernel


def _try_norm(trials: Trials, x: Tensor, gain: Tensor, bias: Tensor | None, eps: float, centred: bool) -> Outcome:
    x, gain = trials.random(_ROWS, *gain.shape) + 1, trials.random(*gain.shape)
    arguments = x, gain, None if bias is None else trials.random(*gain.shape), eps, centred
    return [rowwise.norm(*arguments)], [ops.norm(*arguments)]


def _try_rotate(trials: Trials, x: Tensor, waves: Tensor, interleaved: bool) -> Outcome:
    arguments = trials.random(_ROWS, *x.shape[1:]), trials.random(_ROWS, waves.shape[1]), interleaved
    return [rowwise.rotate(*arguments)], [ops.rotate(*arguments)]


def _try_remember(trials: Trials, cache: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> Outcome:
    found, wanted = cache.new_zeros(2, 2 * _ROWS, *cache.shape[1:])
    slots, (keys, values) = trials.shuffled(2 * _ROWS)[:_ROWS], trials.random(2, _ROWS, *cache.shape[2:])
    slots[-1] = -1
    rowwise.remember(found, slots, keys, values)
    ops.remember(wanted, slots[:-1], keys[:-1], values[:-1])
    return [found], [wanted]


def _try_trace(trials: Trials, *_: Tensor) -> Outcome:
    previous = (torch.arange(200) - 1).clamp(min=0)
    previous[[30, 190, 196]] = torch.tensor([17, 185, 192])
    arguments = [torch.from_numpy(segment_table([1, 1], [170, 5])), torch.tensor([199, 31]), previous]
    found, wanted = torch.zeros(180, dtype=torch.int64, device=trials.device), torch.zeros(180, dtype=torch.int64)
    table, last_slots, links = (each.to(trials.device) for each in arguments)
    rowwise.trace(table, last_slots, links, found)
    ops.trace(arguments[0], arguments[1], previous, wanted)
    return [found.cpu()], [wanted]


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, segments: Segments, rule: Rule, bias: Tensor | None, narrow: bool
) -> Tensor:
    sight = attention.Sight(*rule)
    return attention.attention(queries, keys, values, segments.table, segments.key_slots, sight, bias, narrow)


def _try_attention(
    trials: Trials,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    segments: Segments,
    rule: Rule,
    bias: Tensor | None,
    narrow: bool,
) -> Outcome:
    found, wanted, spread = [], [], (rule.scale * queries.shape[2] ** 0.5) ** -0.5
    for query_counts, key_counts in (_DECODING, _READING):
        table = torch.from_numpy(segment_table(query_counts, key_counts)).to(trials.device)
        arguments = (
            trials.random(sum(query_counts), *queries.shape[1:], spread=spread),
            trials.random(sum(key_counts), *keys.shape[1:], spread=spread).to(keys.dtype),
            trials.random(sum(key_counts), *keys.shape[1:]).to(keys.dtype),
            Segments(table, None if segments.key_slots is None else trials.shuffled(sum(key_counts))),
            rule,
            None if bias is None else trials.random(len(bias), min(bias.shape[1], 61)),
        )
        found.append(_attend(*arguments, narrow))
        wanted.append(ops.attention(*arguments))
    return found, wanted


def _try_ranking(trials: Trials, logits: Tensor, count: int) -> Outcome:
    logits = trials.random(2, logits.shape[1], spread=3)  # with many ties
    return list(ranking.best(logits, count)), list(ops.choose(logits, logits.new_zeros(2, SETTINGS), count))


KERNELS = {
    "linear": Kernel(linear.linear, _try_linear),
    "norm": Kernel(rowwise.norm, _try_norm),
    "rotate": Kernel(rowwise.rotate, _try_rotate),
    "remember": Kernel(rowwise.remember, _try_remember),
    "trace": Kernel(rowwise.trace, _try_trace),
    "attention": Kernel(_attend, _try_attention),
    "ranking": Kernel(ranking.best, _try_ranking),
}
