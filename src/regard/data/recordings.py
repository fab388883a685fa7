"""From a sound or video file to samples, by FFmpeg."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from regard.data.sound import Samples, checked_samples
from regard.errors import RegardError

try:
    import av
except ModuleNotFoundError:
    raise RegardError("Sound files need PyAV. Install it with: pip install 'regard[audio]'") from None

LOWEST_RATE, MOST_CHANNELS = 4000, 64
READ_AT_ONCE = 1 << 16  # samples of each channel
MOST_LOST = 1.0  # seconds that do not decode. A few frames fail wherever two files were joined
FORMATS = "wav", "flac", "mp3", "ogg", "aiff", "m4a", "aac", "webm", "caf"  # a playlist would open other files
CANCELLED = 0.1  # of the power that unrelated channels would keep in their mean
LEAST_SOUND = 4096  # bytes

_ALLOWED = {"format_whitelist": ",".join(FORMATS), "protocol_whitelist": "fd"}
_TAG = re.compile(rb"(?!RIFF)[\w ]{3}")  # the name of a chunk, such as LIST, or an ID3 tag


def read_sound(path: Path, rate: int) -> Iterator[Samples]:
    """Blocks of one channel at this rate. A file's own rate and channels may change on the way."""
    try:
        with path.open("rb") as raw, av.open("fd:", "r", options=_ALLOWED | {"fd": str(raw.fileno())}) as file:
            for (own_rate, channels, _), frames in itertools.groupby(_frames(file, path), _form):
                if own_rate < LOWEST_RATE or channels > MOST_CHANNELS:
                    raise RegardError(
                        f"{path} has {channels} channels of {own_rate:,} samples a second. The limits are "
                        f"{MOST_CHANNELS} channels and at least {LOWEST_RATE:,} samples."
                    )
                resampler = av.AudioResampler("flt", rate=rate, frame_size=READ_AT_ONCE)
                for frame in itertools.chain(frames, [None]):
                    for block in resampler.resample(frame):
                        samples = np.asarray(block.to_ndarray(), np.float32).reshape(-1, channels)
                        yield _mixed(checked_samples(samples, str(path)))
    except av.FFmpegError as error:
        raise RegardError(
            f"{path} is damaged, or not sound in one of {', '.join(FORMATS).upper()} ({error.strerror}). "
            "Convert another format first, as with: ffmpeg -i INPUT output.flac"
        ) from None
    except OSError as error:
        raise RegardError(f"{path} cannot be read: {error.strerror or error}.") from None


def _form(frame: av.AudioFrame) -> tuple[int, int, tuple[str, str]]:
    return frame.sample_rate, frame.layout.nb_channels, (frame.format.name, frame.layout.name)


def _frames(file: av.container.InputContainer, path: Path) -> Iterator[av.AudioFrame]:
    if not isinstance(stream := file.streams.best("audio"), av.AudioStream):
        raise RegardError(f"{path} holds no sound.")
    lost, end = 0.0, 0
    for packet in file.demux(stream):
        end = max(end, (packet.pos or 0) + packet.size)
        try:
            yield from stream.decode(packet)
        except av.InvalidDataError:
            lost += (packet.duration or 0) * packet.time_base or MOST_LOST / 50
            if lost > MOST_LOST:
                raise
    if file.format.name == "wav" and end and path.is_file():
        _check_nothing_follows(path, end)


def _check_nothing_follows(path: Path, end: int) -> None:
    """Alone among these formats, a WAV ends where its header says. That is wrong in one that was appended to."""
    with path.open("rb") as raw:
        raw.seek(end + end % 2)
        rest = raw.read(LEAST_SOUND)
    if len(rest) == LEAST_SOUND and rest.strip(b"\0") and not _TAG.match(rest):
        raise RegardError(
            f"{path} has more sound than its header says. Mend it with: ffmpeg -ignore_length 1 -i INPUT output.flac"
        )


def _mixed(samples: Samples) -> Samples:
    """The channels' mean; or the loudest, if they cancel, as those of a wrongly wired microphone do."""
    mean, powers = samples.mean(1), np.square(samples).sum(0)
    is_cancelled = np.square(mean).sum() * len(powers) < CANCELLED * powers.mean()
    mixed: Samples = samples[:, powers.argmax()] if is_cancelled else mean
    return mixed
