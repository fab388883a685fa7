"""`python -m benchmarks.attention`: attention alone, beside PyTorch's and beside transformers' Longformer layer."""

import argparse
import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import machine
from regard import nn, ops, spec

HEADS, SIZE, WINDOW = 8, 64, 256  # the heads are those of the paper's base model
LONG, LONG_HEADS = 8192, 2  # from this length on there are fewer, to keep the run to minutes
SETTLE = 0.05  # seconds, for the other's threads to stop spinning

Pass = Callable[[], Tensor]
FLOAT = functools.partial(nn.kernels, "float32")


class Contender(NamedTuple):
    run: Pass
    leaves: Sequence[Tensor]  # whose gradients are wanted
    context: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext


def _times(contenders: Sequence[Contender], rounds: int) -> NDArray[np.float64]:
    """`[contenders, 2]`: the best of some alternating rounds, for the forward pass and for both passes."""
    best = np.full((len(contenders), 2), np.inf)
    for side, (run, leaves, context) in [*enumerate(contenders)] * rounds:
        time.sleep(SETTLE)
        with context():
            until = time.perf_counter() + 0.2
            while (start := time.perf_counter()) < until:
                out, forward = run(), time.perf_counter() - start
                torch.autograd.grad(out, leaves, out.detach())
                best[side] = np.minimum(best[side], (forward, time.perf_counter() - start))
    return best


def _tell(title: str, ours: NDArray[np.float64], theirs: NDArray[np.float64], peer: str) -> None:
    told = (f"{1000 * mine:,.1f} ms, {other / mine:.2f}x {peer}" for mine, other in zip(ours, theirs, strict=True))
    print("{}: forward {}; with backward {}".format(title, *told), flush=True)


def _attend(parts: list[Tensor], rule: ops.Rule) -> Pass:
    return functools.partial(ops.attention, *parts, ops.Layout.of([len(parts[0])]).own, rule)


def _parts(*shape: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    return [torch.randn(*shape, dtype=dtype, requires_grad=True) for _ in range(3)]


def full(length: int, causal: bool, rounds: int) -> None:
    """Regard in float32 beside PyTorch's float32, and in its default of 16 bits beside PyTorch's faster format."""
    heads, title = LONG_HEADS if length >= LONG else HEADS, f"{'Causal' if causal else 'Full'}, {length:,} tokens"
    parts, rule = _parts(length, heads, SIZE), ops.Rule(SIZE**-0.5, causal)
    contenders = [Contender(_attend(parts, rule), parts, context) for context in (nn.kernels, FLOAT)]
    has_bfloat = "avx512_bf16" in machine.instruction_sets()  # without which that is the slower
    for dtype in [torch.float32, *[torch.bfloat16] * has_bfloat]:
        parts = _parts(1, heads, length, SIZE, dtype=dtype)
        contenders.append(Contender(functools.partial(scaled_dot_product_attention, *parts, is_causal=causal), parts))
    narrow, wide, *peer = _times(contenders, rounds)
    _tell(f"{title}, 16 bits", narrow, np.min(peer, 0), "PyTorch")
    _tell(f"{title}, float32", wide, peer[0], "PyTorch")


def window(length: int, rounds: int) -> None:
    parts, rule = _parts(length, LONG_HEADS, SIZE), ops.Rule(SIZE**-0.5)
    title, width = f"Window of {WINDOW}, {length:,} tokens", LONG_HEADS * SIZE
    both = [Contender(_attend(parts, each), parts, FLOAT) for each in (rule._replace(reach=WINDOW // 2), rule)]
    _tell(title, *_times(both, 2), "full attention")
    config = transformers.LongformerConfig(
        attention_window=[WINDOW], hidden_size=width, num_attention_heads=LONG_HEADS, attention_probs_dropout_prob=0.0
    )
    theirs, out = (
        transformers.models.longformer.modeling_longformer.LongformerSelfAttention(config, 0),
        torch.nn.Linear(width, width),
    )
    ours = nn.Padded(spec.Attention(LONG_HEADS, SIZE, pattern=spec.Window(WINDOW)), width)
    x, mask = torch.randn(1, length, width, requires_grad=True), torch.zeros(1, length)
    masks = {"attention_mask": mask, "is_index_masked": mask < 0, "is_index_global_attn": mask > 0}
    weights = [each for part in (theirs.query, theirs.key, theirs.value, out) for each in part.parameters()]
    longformer = Contender(lambda: out(theirs(x, **masks, is_global_attn=False)[0]), [x, *weights])
    _tell(
        f"{title}, as a layer",
        *_times([Contender(lambda: ours(x), [x, *ours.parameters()], FLOAT), longformer], rounds),
        "Longformer",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", nargs="*", type=int, default=[512, 2048, 8192, 32_768])
    parser.add_argument("--window-length", type=int, default=16_384, help="0 leaves the window out.")
    arguments = parser.parse_args()
    for length in arguments.lengths:
        for causal in (False, True):
            full(length, causal, 3 if length < 10_000 else 1)
    if arguments.window_length:
        window(arguments.window_length, 3)


if __name__ == "__main__":
    main()
