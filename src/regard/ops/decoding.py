"""The ops around a model that turn hidden states into tokens."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from regard.kernels.cpu.sampling import BARRED
from regard.kernels.noise import RACE_RANGE
from regard.ops.dispatch import op
from regard.ops.dropout import random_words
from regard.ops.layers import linear
from regard.ops.layout import Segments

RULED_OUT = -256.0  # a bias that leaves a token no probability in float32. It is finite, so the token can be scored
_MOST_SORTED = 1 << 23  # logits at once


class Prediction(NamedTuple):
    tokens: Tensor  # [rows, count], the likeliest first
    logprobs: Tensor  # [rows, count]
    target_logprobs: Tensor  # [rows], meaningless if no targets were given


@op
def predict(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: float,
    count: int,
    targets: Tensor | None = None,
    rough: bool = False,
) -> Prediction:
    """The `count` likeliest tokens for each row, and the log-probabilities of them and of the row's target.

    If `rough`, a kernel may take the softmax's sum from an int8 preview. That shifts all of a row's
    log-probabilities alike, by some thousandths, and leaves the tokens and their order exact.
    Otherwise any preview has 16 bits, and the shift is typically some hundred-thousandths.
    A kernel may also pass over a run of first tokens whose bias is about `RULED_OUT`.
    """
    logprobs = linear(x, weight, bias, scale=scale).log_softmax(-1)
    values, tokens = logprobs.sort(dim=-1, descending=True, stable=True)
    chosen = values[:, 0] if targets is None else logprobs.gather(1, targets[:, None])[:, 0]
    return Prediction(tokens[:, :count], values[:, :count], chosen)


def drawn(logits: Tensor, sampling: Tensor) -> Tensor:
    """`[rows, 1]`: a token from each row's distribution, with nothing read by the host.

    A row of `sampling` is temperature, top-k, top-p, min-p, a key for the noise, and tokens that are barred, or -1.
    The tokens race, each at its weight over an exponential variate, and so win in proportion to their weights.
    """
    step = max(1, _MOST_SORTED // logits.shape[1])
    return torch.cat([_drawn(*chunk) for chunk in zip(logits.split(step), sampling.split(step), strict=True)])


def _drawn(logits: Tensor, sampling: Tensor) -> Tensor:
    (temperature, top_k, top_p, min_p, key), count = sampling[:, :BARRED].split(1, 1), logits.shape[1]
    barred = sampling[:, BARRED:].long() % (count + 1)
    logits = functional.pad(logits, (0, 1)).scatter(1, barred, -torch.inf)[:, :count]
    weights = ((logits - logits.amax(1, keepdim=True)) / temperature.where(temperature > 0, 1)).exp()
    allowed = torch.arange(count, device=logits.device) < top_k.where(top_k > 0, count)
    ranked = weights.sort(descending=True).values * allowed
    running = ranked.cumsum(1, dtype=torch.float64)
    kept = (allowed & (running - ranked < top_p * running[:, -1:])).sum(1, keepdim=True)
    floor = torch.maximum(ranked.gather(1, (kept - 1).clamp(min=0)), min_p)
    shares = ((random_words(key[:, 0].long(), count) >> 1) + 0.5) / RACE_RANGE
    paces: Tensor = weights * (weights >= floor) / -(-shares).log1p()
    return paces.argmax(1, keepdim=True)


@op
def choose(logits: Tensor, sampling: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The `count` best tokens of each row, their logits, and the row's log-sum-exp.

    Where the temperature is above zero, the first token is one that is `drawn`.
    """
    tokens = logits.argsort(dim=-1, descending=True, stable=True)[:, :count]
    tokens = torch.cat((drawn(logits, sampling).where(sampling[:, :1] > 0, tokens[:, :1]), tokens[:, 1:]), 1)
    return tokens, logits.gather(1, tokens), logits.logsumexp(-1)


@op
def sample(x: Tensor, weight: Tensor, bias: Tensor | None, scale: float, sampling: Tensor) -> tuple[Tensor, Tensor]:
    """A token `drawn` for each row, and its log-probability, as `[rows, 1]`.

    A kernel may preview the vocabulary, as `predict` does when `rough`. Only sums are then inexact: the softmax's,
    and that by which top-p finds its cut.
    """
    tokens, logits, normalisers = choose(linear(x, weight, bias, scale=scale), sampling, 1)
    return tokens, logits - normalisers[:, None]


@op
def trace(table: Tensor, last_slots: Tensor, previous: Tensor, key_slots: Tensor) -> Segments:
    """Fills in `key_slots` by following each segment's links back through the cache from its last slot."""
    for (_, _, first_key, key_count), slot in zip(table.tolist(), last_slots.tolist(), strict=True):
        for key in reversed(range(first_key, first_key + key_count)):
            key_slots[key], slot = slot, previous[slot]
    return Segments(table, key_slots)


@op
def foresee(
    tokens: Tensor, values: Tensor, normalisers: Tensor | None, costs: Tensor, barred: Tensor, places: Tensor, most: int
) -> tuple[Tensor, Tensor, Tensor]:
    """A guess at how the searches will go on from these candidates: each row's next token, parent row and cost.

    A row of `places` is its rank among its search's rows, the first of those, and how many there are, at `most`. One
    row takes its first candidate that is not `barred`. Beams take the cheapest of theirs, in beam search's order.
    """
    (rank, first, size), count = places.split(1, 1), tokens.shape[1]
    scores = values if normalisers is None else values - normalisers[:, None]
    prices = torch.where(size > 1, costs[:, None] - scores, torch.arange(count, device=tokens.device))
    prices = prices.masked_fill((tokens[..., None] == barred[:, None]).any(-1), torch.inf)
    tokens, order = tokens.sort(stable=True)  # a tie goes to the lower row, and then to the lower token
    member = torch.arange(most, device=tokens.device)
    rows = first + member * (member < size)
    pooled = prices.gather(1, order)[rows].masked_fill((member >= size)[..., None], torch.inf).flatten(1)
    best = pooled.argsort(stable=True).gather(1, rank)
    return (
        tokens[rows].flatten(1).gather(1, best)[:, 0],
        rows.gather(1, best // count)[:, 0],
        pooled.gather(1, best)[:, 0],
    )
