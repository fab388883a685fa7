"""`python -m benchmarks.attention`: attention alone, beside PyTorch's and beside transformers' Longformer layer."""

import argparse
import contextlib
import functools
import time
from collections.abc import Callable

import torch
import transformers
from torch import Tensor

from regard import nn, ops, spec

HEADS, SIZE, WINDOW = 2, 64, 256
SETTLE = 0.05  # seconds, for the other's threads to stop spinning

Pass = Callable[[], Tensor]


def _race(title: str, ours: Pass, theirs: Pass, peer: str, rounds: int, peer_is_ours: bool = False) -> None:
    """The best of some alternating rounds, for the forward pass and for both passes."""
    forward, both = [[], []], [[], []]
    for side, run in [*enumerate((ours, theirs))] * rounds:
        time.sleep(SETTLE)
        with nn.kernels() if peer_is_ours or not side else contextlib.nullcontext():
            until = time.perf_counter() + 0.2
            while (start := time.perf_counter()) < until:
                out = run()
                forward[side].append(time.perf_counter() - start)
                out.backward(out.detach())
                both[side].append(time.perf_counter() - start)
    told = (f"{1000 * min(mine):,.1f} ms, {min(other) / min(mine):.2f}x {peer}" for mine, other in (forward, both))
    print("{}: forward {}; with backward {}".format(title, *told), flush=True)


def _attend(parts: list[Tensor], rule: ops.Rule) -> Pass:
    return functools.partial(ops.attention, *parts, ops.Layout.of([len(parts[0])]).own, rule)


def _parts(*shape: int) -> list[Tensor]:
    return [torch.randn(*shape, requires_grad=True) for _ in range(3)]


def full(length: int, causal: bool, rounds: int) -> None:
    ours = _attend(_parts(length, HEADS, SIZE), ops.Rule(SIZE**-0.5, causal))
    theirs = functools.partial(
        torch.nn.functional.scaled_dot_product_attention, *_parts(1, HEADS, length, SIZE), is_causal=causal
    )
    _race(f"{'Causal' if causal else 'Full'}, {length:,} tokens", ours, theirs, "PyTorch", rounds)


def window(length: int, rounds: int) -> None:
    parts, rule, title = _parts(length, HEADS, SIZE), ops.Rule(SIZE**-0.5), f"Window of {WINDOW}, {length:,} tokens"
    _race(title, _attend(parts, rule._replace(reach=WINDOW // 2)), _attend(parts, rule), "full attention", 1, True)
    width = HEADS * SIZE
    config = transformers.LongformerConfig(
        attention_window=[WINDOW], hidden_size=width, num_attention_heads=HEADS, attention_probs_dropout_prob=0.0
    )
    theirs, out = (
        transformers.models.longformer.modeling_longformer.LongformerSelfAttention(config, 0),
        torch.nn.Linear(width, width),
    )
    ours = nn.Padded(spec.Attention(HEADS, SIZE, pattern=spec.Window(WINDOW)), width)
    x, mask = torch.randn(1, length, width, requires_grad=True), torch.zeros(1, length)
    masks = {"attention_mask": mask, "is_index_masked": mask < 0, "is_index_global_attn": mask > 0}
    _race(
        f"{title}, as a layer",
        lambda: ours(x),
        lambda: out(theirs(x, **masks, is_global_attn=False)[0]),
        "Longformer",
        rounds,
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
