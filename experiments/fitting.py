"""A plain training loop on the public interface."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from regard import nn, spec


def seeded(model: spec.Spec, seed: int = 0) -> nn.Transformer:
    torch.manual_seed(seed)
    return nn.Transformer(model)


def fit(
    module: nn.Transformer, loss: Callable[[], Tensor], steps: int, rate: float, warmup: int, threads: int | None = None
) -> Iterator[int]:
    """AdamW at a rate that rises for `warmup` steps and falls over the last third. Yields after each step."""
    optimiser = torch.optim.AdamW(module.parameters(), betas=(0.9, 0.98), fused=True)
    with nn.kernels("float32", threads):
        for step in range(1, steps + 1):
            optimiser.param_groups[0]["lr"] = rate * min(1, step / max(warmup, 1), 3 * (steps + 1 - step) / steps)
            loss().backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0, foreach=True)
            optimiser.step()
            optimiser.zero_grad()
            yield step
