"""From a recording of any length to windows of a log-mel spectrogram (Radford et al., 2023)."""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import scipy  # which imports its parts only once they are used
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from regard.errors import RegardError
from regard.spec import Sound

type Samples = NDArray[np.float32]

PAUSE_SECONDS = 0.3  # the stretch whose loudness says where to cut
FLOOR, RANGE = 1e-10, 8  # of power, and the powers of ten that are kept below a window's loudest


class Stretch(NamedTuple):
    start: int  # in samples
    samples: Samples


def checked_samples(samples: NDArray[np.floating], name: str) -> Samples:
    if not (np.abs(samples) <= 16).all():  # a little clipping is common, and NaN fails too
        raise RegardError(f"{name} has samples far outside -1 to 1, or that are not numbers. Scale them.")
    return samples.astype(np.float32, copy=False)


def stretches(blocks: Iterable[Samples], longest: int, rate: int) -> Iterator[Stretch]:
    """Stretches that join to the whole. Each ends at the best pause near its limit, and the last is not a scrap."""
    held, length, start = list[Samples](), 0, 0

    def taken(first: int, last: int) -> Stretch:
        nonlocal held, length, start
        samples = held[0] if len(held) == 1 else np.concatenate(held)
        cut = quietest(samples, first, last, rate)
        held, length, start = [samples[cut:]], length - cut, start + cut
        return Stretch(start - cut, samples[:cut])

    for block in blocks:
        held.append(block)
        length += len(block)
        while length > longest * 4 // 3:
            yield taken(longest * 2 // 3, longest)
    if length > longest:
        yield taken(length // 3, length * 2 // 3)
    if length:
        yield Stretch(start, np.concatenate(held))


def quietest(samples: Samples, first: int, last: int, rate: int) -> int:
    """The middle of the quietest moment between two places; of equally quiet ones, the latest."""
    span = max(1, min(int(PAUSE_SECONDS * rate), (last - first) // 2))
    energy = np.square(samples[first:last]).cumsum(dtype=np.float64)
    return last - span // 2 - 1 - int((energy[span:] - energy[:-span])[::-1].argmin())


def spectrogram(samples: Samples, frames: int, bins: int, sound: Sound) -> NDArray[np.float32]:
    """`[frames, bins]` of the samples, followed by as much silence as fills it."""
    padded = np.pad(np.pad(samples, (0, frames * sound.hop - len(samples))), sound.window // 2, "reflect")
    heard = min(frames, (len(samples) + sound.window) // sound.hop + 1)
    taper = np.hanning(sound.window + 1)[:-1].astype(np.float32)
    spectrum = scipy.fft.rfft(sliding_window_view(padded, sound.window)[:: sound.hop][:heard] * taper)
    power = np.full((frames, bins), FLOOR, np.float32)
    power[:heard] = (_mel_filters(bins, sound) @ (spectrum.real**2 + spectrum.imag**2).T).T
    levels = np.log10(np.maximum(power, FLOOR))
    scaled: NDArray[np.float32] = (np.maximum(levels, levels.max() - RANGE) + 4) / 4
    return scaled


@functools.lru_cache(4)
def _mel_filters(bins: int, sound: Sound) -> scipy.sparse.csr_array:
    """Triangles of equal area on Slaney's scale. Being sparse, their product wakes no second pool of threads."""
    knee, step = 15, np.log(6.4) / 27  # the scale is linear up to 15 mels at 1 kHz, and logarithmic from there
    top = sound.rate / 2000
    mels = np.linspace(0, knee + np.log(top) / step if top > 1 else knee * top, bins + 2)
    edges = 1000 * np.where(mels < knee, mels / knee, np.exp(step * (mels - knee)))
    low, middle, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    hertz = np.fft.rfftfreq(sound.window, 1 / sound.rate)
    triangles = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle)).clip(0)
    return scipy.sparse.csr_array((triangles * 2 / (high - low)).astype(np.float32))
