"""Time and memory against length for each efficient mixer, and the price of Performer's estimate."""

import ctypes
import time
from pathlib import Path

import torch

from benchmarks.machine import proc_field
from experiments.panel import Panel
from regard import nn, spec

WIDTH, LENGTHS, FEATURES = 128, (512, 2048, 8192, 32_768), (16, 64, 256, 1024, 4096)
PATTERNS = {
    "full": None,
    "window of 256": spec.Window(256),
    "dilated by 4": spec.Window(256, 4),
    "with 8 global tokens": spec.Window(256, global_tokens=8),
    "blocks of 256": spec.Blocks(256),
    "Linformer, rank 128": spec.Linformer(128, LENGTHS[-1]),
    "Performer, 128 features": spec.Performer(128),
}
MIXERS = {name: spec.Attention(2, 64, pattern=pattern) for name, pattern in PATTERNS.items()} | {
    "LSTM": spec.Recurrent("lstm", WIDTH),
    "Mamba": spec.StateSpace(2 * WIDTH),
}


def _megabytes(field: str) -> float:
    return int(proc_field("self/status", field).split()[0]) / 1024


def _cost(layer: nn.Padded, length: int) -> tuple[float, float]:
    """Milliseconds and peak megabytes of a forward and a backward pass. It reads Linux's own accounts."""
    x, times = torch.randn(1, length, WIDTH, requires_grad=True), list[float]()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _megabytes("VmRSS")
    with nn.kernels("float32"):
        while len(times) < 2 or (sum(times) < 2 and len(times) < 5):  # the first pays for fresh memory
            start = time.perf_counter()
            layer(x).sum().backward()
            times.append(time.perf_counter() - start)
    return 1000 * min(times), _megabytes("VmHWM") - before


def _error(features: int, spread: float) -> float:
    def mixed(pattern: spec.Pattern | None) -> torch.Tensor:
        torch.manual_seed(0)
        return nn.Padded(spec.Attention(2, 64, pattern=pattern), WIDTH)(spread * torch.randn(1, 512, WIDTH)).detach()

    return float((mixed(spec.Performer(features)) - mixed(None)).norm() / mixed(None).norm())


def growth(_data: Path) -> list[Panel]:
    times, peaks = {}, {}
    for name, mixer in MIXERS.items():
        layer = nn.Padded(mixer, WIDTH, causal=mixer.longest is None)
        _cost(layer, LENGTHS[0])  # compiles
        times[name], peaks[name] = zip(*(_cost(layer, length) for length in LENGTHS), strict=True)
    errors = {f"inputs of spread {spread}": [_error(count, spread) for count in FEATURES] for spread in (0.5, 1.0)}
    return [
        Panel("milliseconds", "tokens", LENGTHS, times, ("log", "log"), legend=False),
        Panel("peak MB", "tokens", LENGTHS, peaks, ("log", "log")),
        Panel("Performer's relative error", "features", FEATURES, errors, ("log", "log")),
    ]
