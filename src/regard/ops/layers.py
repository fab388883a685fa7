"""The ops inside a model. These definitions run on any device, have gradients, and are what kernels must equal.

Shapes: hidden states are `[tokens, width]`, and queries, keys and values are `[tokens, heads, head_size]`.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from regard.errors import RegardError
from regard.ops.dispatch import op
from regard.ops.dropout import Dropout
from regard.ops.layout import Segments
from regard.ops.rule import Rule

_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "gelu_sigmoid": lambda x: x * (1.702 * x).sigmoid(),
    "silu": functional.silu,
    "tanh": torch.tanh,
}


def _plus(x: Tensor, other: Tensor | None) -> Tensor:
    return x if other is None else x + other


@op
def lookup(table: Tensor, ids: Tensor, scale: float = 1.0, residual: Tensor | None = None) -> Tensor:
    return _plus(functional.embedding(ids, table) * scale, residual)


@op
def linear(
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
    """`activate` applied to `scale * x W^T + b`.

    If `rectified`, negative inputs count as zero. After a ReLU that changes nothing, but lets a kernel skip the zeros.
    """
    x = x.relu() if rectified else x
    y = functional.linear(x if scale == 1 else x * scale, weight, bias)
    return activate(y, activation, residual, gated, dropout)


@op
def activate(
    x: Tensor,
    activation: str | None = None,
    residual: Tensor | None = None,
    gated: bool = False,
    dropout: Dropout | None = None,
) -> Tensor:
    """`dropout(activation(x)) + residual`. If `gated`, the first half of x is activated and multiplies the second."""
    if gated:
        gate, value = x.chunk(2, -1)
        x = _ACTIVATIONS[activation](gate) * value
    else:
        x = _ACTIVATIONS[activation](x)
    if dropout:
        rows = torch.arange(x.shape[:-1].numel(), device=x.device).view(x.shape[:-1])
        x = x * dropout.factors(rows, x.shape[-1]).to(x.dtype)
    return _plus(x, residual)


@op
def norm(x: Tensor, gain: Tensor, bias: Tensor | None, eps: float, centred: bool) -> Tensor:
    """LayerNorm if `centred`, else RMSNorm."""
    if centred:
        x = x - x.mean(-1, keepdim=True)
    return _plus(x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * gain, bias)


@op
def waves(
    positions: Tensor, frequencies: Tensor, interleaved: bool = False, amplitude: float = 1.0, first: int = 0
) -> Tensor:
    """Sines and cosines of position times frequency: alternating if `interleaved`, else all the sines first."""
    angles = (positions[:, None] + first) * frequencies
    return torch.stack((angles.sin(), angles.cos()), 2 if interleaved else 1).flatten(1) * amplitude


@op
def rotate(x: Tensor, waves: Tensor, interleaved: bool = False) -> Tensor:
    """Turns pair i of each head by wave i: channels 2i and 2i + 1 if `interleaved`, else i and i + head_size / 2."""
    (a, b), (sine, cosine) = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1), waves[:, None].chunk(2, -1)
    return torch.stack((a * cosine - b * sine, b * cosine + a * sine), -1 if interleaved else -2).flatten(-2)


@op
def split_heads(x: Tensor, size: int, counts: list[int]) -> tuple[Tensor, ...]:
    """Views of `[tokens, heads * size]` as runs of so many heads."""
    return tuple(x.unflatten(-1, (-1, size)).split(counts, -2))


@op
def remember(cache: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    cache[slots] = torch.stack((keys, values), 1).to(cache.dtype)


def attention_scores(
    queries: Tensor, keys: Tensor, scale: float, mask: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """scale * Q K^T + bias, for `[..., length, head_size]`. Where `mask` is not True, it is the lowest number."""
    if mask is not None and mask.dtype != torch.bool:
        raise RegardError(f"A mask is boolean, with True for visible, not {mask.dtype}. Give numbers to add as `bias`.")
    scores = _plus(queries @ keys.mT * scale, bias)
    return scores if mask is None else scores.where(mask, torch.finfo(scores.dtype).min)


def attention_weights(
    queries: Tensor, keys: Tensor, scale: float, mask: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """softmax(scale * Q K^T + bias), for `[..., length, head_size]`. True in `mask` means visible."""
    weights = attention_scores(queries, keys, scale, mask, bias).softmax(-1)
    return weights if mask is None else weights * mask  # zeros, not NaN, if none is visible


@op
def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    segments: Segments,
    rule: Rule,
    bias: Tensor | None = None,
    dropout: Dropout | None = None,
) -> Tensor:
    """softmax(scale * Q K^T + bias) V within each segment. A query that sees no key gives zeros.

    `bias` is `[heads, 2 * reach + 1]`, by key position less query position. Its ends serve all greater distances.
    It counts in steps of the rule's dilation, as dropout does.
    """
    group, mixed = queries.shape[1] // keys.shape[1], []
    for first_query, query_count, first_key, key_count in segments.table.tolist():
        q, seen = queries[first_query : first_query + query_count], slice(first_key, first_key + key_count)
        slots = seen if segments.key_slots is None else segments.key_slots[seen]
        k, v = (x[slots].to(q.dtype).repeat_interleave(group, 1) for x in (keys, values))
        at = functools.partial(torch.arange, device=q.device)
        positions, (q, k, v) = at(key_count - query_count, key_count), (x.transpose(0, 1) for x in (q, k, v))
        weights = attention_weights(q, k, rule.scale, rule.mask(positions, key_count), rule.offsets(positions, k, bias))
        if dropout:  # a row is one query of one head
            rows = at(first_query * len(q), (first_query + query_count) * len(q)).view(query_count, len(q)).T
            weights = weights * dropout.factors(rows, key_count)[..., at(key_count) // rule.dilation].to(q.dtype)
        mixed.append((weights @ v).transpose(0, 1))
    return torch.cat(mixed)


@op
def scan(
    x: Tensor, steps: Tensor, rates: Tensor, writes: Tensor, reads: Tensor, segments: Segments, states: Tensor | None
) -> Tensor:
    """The selective scan, along each segment: h = exp(step * rates) h + step * write * x, and y = read . h.

    x and `steps` are `[tokens, channels]`, `writes` and `reads` are `[tokens, size]`, and h and the negative `rates`
    are `[size, channels]`. h starts at zero, or at the segment's row of `states`, where it is then left.
    """
    tokens, ys = list(zip(x, steps, writes, reads, strict=True)), []
    for index, (first, count, _, _) in enumerate(segments.table.tolist()):
        h = torch.zeros_like(rates) if states is None else states[index].clone()
        for value, step, write, read in tokens[first : first + count]:
            h = (step * rates).exp() * h + write[:, None] * (step * value)
            ys.append(read @ h)
        if states is not None:
            states[index] = h
    return torch.stack(ys)


@op
def pool(x: Tensor, segments: Segments, largest: bool = False) -> Tensor:
    """Each segment's mean, or its largest value in each channel."""
    runs = [x[first : first + count] for first, count, _, _ in segments.table.tolist()]
    return torch.stack([run.amax(0) if largest else run.mean(0) for run in runs])


@op
def pick(x: Tensor, segments: Segments, last: bool = False) -> Tensor:
    """Each segment's first row, or its last."""
    return lookup(x, segments.table[:, 0] + (segments.table[:, 1] - 1) * last)


@op
def windows(x: Tensor, positions: Tensor) -> Tensor:
    """What a convolution of size 3 and stride 2 reads, from two rows of x for each position."""
    even, odd = x[::2], x[1::2]
    return torch.cat((odd.roll(1, 0) * (positions[:, None] > 0), even, odd), -1)


@op
def cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: float,
    targets: Tensor,
    smoothing: float = 0.0,
    share: float = 1.0,
) -> Tensor:
    """`share` times the summed loss of the logits `scale * x W^T + b`, which a kernel never holds all at once."""
    logits = linear(x, weight, bias, scale=scale)
    return share * functional.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)


@op
def constant(compute: Callable[[], Tensor]) -> Tensor:
    """Marks tensor work that depends on the weights alone, which a recorded step need not repeat."""
    return compute()
