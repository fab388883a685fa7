import io
import itertools

import av
import numpy as np
import pytest
import soundfile
import transformers
from hypothesis import given
from hypothesis import strategies as st

from regard import RegardError
from regard.data import sound
from regard.data.recordings import read_sound
from regard.spec import Sound


def tone(seconds, rate):
    return (0.5 * np.sin(2 * np.pi * 440 * np.arange(int(seconds * rate)) / rate)).astype(np.float32)


@pytest.mark.parametrize(("bins", "length"), [(80, 32_000), (80, 31_900), (128, 7001), (80, 1)])
def test_the_spectrogram_is_that_of_transformers(bins, length):
    samples = tone(2, 16_000)[:length] + np.random.default_rng(0).normal(0, 0.05, length).astype(np.float32)
    theirs = transformers.WhisperFeatureExtractor(bins, chunk_length=2)(samples, sampling_rate=16_000)
    np.testing.assert_allclose(sound.spectrogram(samples, 200, bins, Sound()), theirs["input_features"][0].T, atol=2e-4)


@pytest.mark.parametrize(
    ("name", "rate", "channels"),
    [("a.wav", 44_100, 2), ("a.flac", 8000, 1), ("a.ogg", 48_000, 1), ("a.mp3", 22_050, 2)],
)
def test_any_rate_and_format_gives_the_same_sound(tmp_path, name, rate, channels):
    soundfile.write(tmp_path / name, np.repeat(tone(2, rate)[:, None], channels, 1), rate)
    samples = np.concatenate(list(read_sound(tmp_path / name, 16_000)))
    assert len(samples) == pytest.approx(32_000, abs=50 if name == "a.ogg" else 0)  # FFmpeg ends Vorbis 3 ms early
    np.testing.assert_allclose(samples[800:31_200], tone(2, 16_000)[800:-800], atol=0.04)


def encoded(samples, format, rate=16_000):
    soundfile.write(file := io.BytesIO(), samples, rate, format=format)
    return file.getvalue()


def heard(tmp_path, content):
    (tmp_path / "sound").write_bytes(content)
    return np.concatenate(list(read_sound(tmp_path / "sound", 16_000)))


@pytest.mark.parametrize(("format", "rate"), [("MP3", 16_000), ("MP3", 44_100), ("OGG", 16_000)])
def test_files_that_were_joined_are_heard_to_the_end(tmp_path, format, rate):
    samples = heard(tmp_path, encoded(tone(2, 16_000), format) + encoded(tone(3, rate) / 2, format, rate))
    assert len(samples) / 16_000 == pytest.approx(5, abs=0.3)
    assert samples[-20_000:-8000].std() == pytest.approx(0.25 / 2**0.5, rel=0.1)


def test_a_header_that_gives_no_length_or_too_little_loses_nothing(tmp_path):
    varied = encoded(np.append(tone(2, 16_000), np.zeros(8 * 16_000)), "MP3")
    assert len(heard(tmp_path, varied[varied.index(varied[:2], 10) :])) >= 10 * 16_000  # without its first frame
    wav = encoded(tone(2, 16_000), "WAV")
    assert len(heard(tmp_path, wav[:40] + bytes(4) + wav[44:])) == 32_000
    assert len(heard(tmp_path, wav + b"JUNK" + (5000).to_bytes(4, "little") + b"\1" * 5000)) == 32_000
    for longer in (wav + wav, wav + wav[44:]):
        with pytest.raises(RegardError, match="more sound than its header says"):
            heard(tmp_path, longer)


@pytest.mark.parametrize(("other", "share"), [(-0.95, 1), (0, 0.5), (1, 1)])
def test_channels_are_averaged_unless_they_cancel(tmp_path, other, share):
    samples = heard(tmp_path, encoded(tone(1, 16_000)[:, None] * (1, other), "WAV"))
    np.testing.assert_allclose(samples, share * tone(1, 16_000), atol=1e-3)


def recorded(format, codec, seconds):
    with av.open(file := io.BytesIO(), "w", format) as container:
        stream = container.add_stream(codec, 48_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(tone(seconds, 48_000)[None], "flt", "mono")
        frame.sample_rate, frame.pts = 48_000, 0
        container.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


def test_a_long_stretch_that_does_not_decode_is_refused(tmp_path):
    content = bytearray(recorded("mp4", "aac", 6))
    content[len(content) // 4 : len(content) * 3 // 4] = bytes(len(content) * 3 // 4 - len(content) // 4)
    with pytest.raises(RegardError, match="is damaged"):
        heard(tmp_path, content)


@pytest.mark.parametrize(("format", "codec"), [("mp4", "aac"), ("webm", "libopus")])
def test_what_phones_and_browsers_record(tmp_path, format, codec):
    samples = heard(tmp_path, recorded(format, codec, 2))
    assert len(samples) == pytest.approx(32_000, abs=800)
    assert np.abs(np.fft.rfft(samples[8000:24_000])).argmax() == 440


def test_tags_may_be_in_any_encoding(tmp_path):
    wav = encoded(tone(1, 16_000), "WAV")
    tags = b"LIST\x10\0\0\0INFOINAM\4\0\0\0" + "会议".encode("gbk")
    assert len(heard(tmp_path, wav[:36] + tags + wav[36:])) == 16_000


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("private.wav", tone(1, 16_000), 16_000)
    with pytest.raises(RegardError, match="is damaged, or not sound"):
        heard(tmp_path, b"ffconcat version 1.0\nfile private.wav\n")


@given(st.integers(0, 5000), st.integers(1, 2000))
def test_stretches_join_to_the_whole_however_it_is_read(length, block):
    samples = np.random.default_rng(length).normal(size=length).astype(np.float32)
    found = list(sound.stretches((samples[at : at + block] for at in range(0, length, block)), 600, 100))
    sizes = [len(stretch.samples) for stretch in found]
    assert np.array_equal(np.concatenate([samples[:0], *(stretch.samples for stretch in found)]), samples)
    assert [stretch.start for stretch in found] == [0, *itertools.accumulate(sizes)][:-1]
    assert all(min(200, length) <= size <= 600 for size in sizes)
    assert sizes == [len(stretch.samples) for stretch in sound.stretches([samples], 600, 100)]


def test_a_stretch_ends_in_a_pause():
    samples = np.ones(1000, np.float32)
    samples[480:520] = 0
    assert 490 <= len(next(sound.stretches([samples], 600, 100)).samples) <= 510


def test_a_bad_recording_is_refused_by_name(tmp_path):
    (tmp_path / "text.wav").write_text("no sound")
    soundfile.write(tmp_path / "slow.wav", np.zeros(9), 1)
    soundfile.write(tmp_path / "nan.wav", np.full(9, np.nan), 16_000, "FLOAT")
    for name, cause in {
        "text": "is damaged",
        "slow": "has 1 channels of 1",
        "nan": "has samples",
        "none": "cannot",
    }.items():
        with pytest.raises(RegardError, match=rf"{name}\.wav {cause}"):
            list(read_sound(tmp_path / f"{name}.wav", 16_000))
