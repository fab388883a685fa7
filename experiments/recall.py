"""The LSTM, the LSTM with attention and the Transformer: how far back they recall, and how fast they train."""

import time
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from experiments.fitting import fit, seeded
from experiments.panel import Panel
from regard import nn, spec

SIGNALS = 16  # tokens to recall. As many others are noise
DISTANCES, LENGTHS = (4, 16, 64, 256), (16, 64, 256)


def _models(width: int, head_size: int) -> dict[str, spec.Spec]:
    def whole(layer: spec.Layer, positions: spec.Positions, pattern: spec.Pattern | None = None) -> spec.Spec:
        encoder = spec.Stack((layer,), positions, embedding_scale=width**0.5)
        decoder = replace(encoder, layers=(replace(layer, cross=replace(attention, pattern=pattern)),))
        return spec.Spec(2 * SIGNALS, width, encoder, decoder, spec.Head(tied=False))

    attention, lstm = spec.Attention(width // head_size, head_size), spec.Layer(spec.Recurrent("lstm", width), None)
    return {
        "LSTM": whole(lstm, spec.Positions(), spec.Bottleneck()),
        "LSTM with attention": whole(lstm, spec.Positions()),
        "Transformer": whole(spec.Layer(attention, spec.FeedForward(4 * width)), spec.Sinusoidal()),
    }


def _accuracy(model: spec.Spec, distance: int) -> float:
    """The source is one signal and then noise, and the decoder has to say which signal it was."""

    def attempt(count: int) -> tuple[Tensor, Tensor]:
        sources = torch.randint(SIGNALS, (count, distance + 1))
        sources[:, 1:] += SIGNALS
        return module([[0]] * count, list(sources.numpy())), sources[:, 0]

    module = seeded(model)
    list(fit(module, lambda: torch.nn.functional.cross_entropy(*attempt(16)), 300, 0.01, 20))
    with torch.no_grad(), nn.kernels("float32"):
        logits, signals = attempt(500)
    return 100 * float((logits.argmax(1) == signals).float().mean())


def _throughput(model: spec.Spec, length: int) -> float:
    """On one thread, since that is all that PyTorch's LSTM gets beside Regard's kernels."""
    module, tokens = seeded(model), torch.randint(SIGNALS, (2048 // length, length))
    rows, loss = list(tokens.numpy()), torch.nn.functional.cross_entropy
    steps = fit(module, lambda: loss(module(rows, rows), tokens.flatten()), 8, 1e-3, 0, threads=1)
    times = [time.perf_counter() for _ in steps]
    return tokens.numel() / float(torch.tensor(times, dtype=torch.float64).diff().median())


def recall(_data: Path) -> list[Panel]:
    speeds = {name: [_throughput(model, length) for length in LENGTHS] for name, model in _models(256, 64).items()}
    recalled = {name: [_accuracy(model, far) for far in DISTANCES] for name, model in _models(32, 16).items()}
    return [
        Panel("recalled (%)", "distance", DISTANCES, recalled, legend=False),
        Panel("target tokens/s in training, on one thread", "length", LENGTHS, speeds),
    ]
