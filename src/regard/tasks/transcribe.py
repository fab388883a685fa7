"""Speech to text. A recording is cut at its pauses into windows, and those are decoded side by side."""

import itertools
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from regard.data import sound
from regard.data.batches import batches
from regard.data.sound import Stretch
from regard.errors import RegardError
from regard.spec import Decoding, Frames, Options
from regard.tasks.generate import Generation, Output
from regard.tasks.runtime import Runtime
from regard.tasks.windows import signal_of

WINDOWS_AT_ONCE = 16
SILENT = 1e-4  # the loudest sample of a window that the model need not hear: -80 dB
MOST_COMPRESSIBLE = 2.4  # a text that shrinks by more has fallen into a loop (Radford et al., 2023)
SHORTEST_RETRY = 4.0  # seconds
SURE, NO_SPEECH = 0.6, 0.6  # under the first confidence, a window is dropped if no speech is likelier than the second

_LANGUAGE = re.compile(r"<\|([a-z]{2,3})\|>")
_UNSPACED = ("zh", "yue", "ja", "th", "lo", "my", "km")


class Segment(NamedTuple):
    start: float  # in seconds
    end: float
    text: str
    language: str | None
    confidence: float  # the geometric mean of its tokens' probabilities


@dataclass(frozen=True)
class Transcript:
    """What is said in a recording."""

    text: str
    language: str | None  # that most of it is in
    seconds: float
    segments: tuple[Segment, ...]  # those with speech in them


class Transcriber:
    def __init__(self, runtime: Runtime, language: str | None, translate: bool, options: Options) -> None:
        runtime.require("transcribe")
        encoder, self._runtime, self._rate = runtime.spec.encoder, runtime, runtime.usage.sound.rate
        assert encoder and isinstance(encoder.inputs, Frames)
        self._frames, self._bins, self._translates = 2 * encoder.context, encoder.inputs.bins, translate
        task = next(task for task in runtime.usage.tasks if task.name == "transcription")
        self._controls, self._language = runtime.tokenizer.control_tokens, task.source
        offered = set(itertools.chain(*task.decoding.opening))
        self._languages = {
            token: match[1]
            for text, token in self._controls.items()
            if token in offered and (match := _LANGUAGE.fullmatch(text))
        }
        decoding = self._opened(task.decoding, language).override(options)
        if decoding.n > 1:
            raise RegardError("A recording has one transcript. Leave `n` out.")
        self._generation = Generation(runtime, decoding, "transcribe")
        self._is_bounded = options.get("max_tokens") is not None

    def _opened(self, decoding: Decoding, language: str | None) -> Decoding:
        """With first tokens that name this language and task."""
        opening, codes = decoding.opening, {code: token for token, code in self._languages.items()}
        if language is not None:
            code, known = re.split("[-_]", str(language).lower())[0], list(codes) or [self._language or "en"]
            if code not in known:
                raise RegardError(f"This model does not know {language!r}. Its languages: {', '.join(sorted(known))}.")
            opening = tuple((codes[code],) if choices[0] in self._languages else choices for choices in opening)
        if self._translates:
            old, new = self._controls.get("<|transcribe|>"), self._controls.get("<|translate|>")
            if new is None or (old,) not in opening:
                raise RegardError("This model cannot translate speech. It only transcribes.")
            opening = tuple((new,) if choices == (old,) else choices for choices in opening)
        return replace(decoding, opening=opening)

    def transcripts(self, recordings: Iterable[Any]) -> Iterator[Transcript | RegardError]:
        """One for each recording, or an error for a file that cannot be read."""
        segments: list[Segment] = []
        for event in self.events(recordings):
            if isinstance(event, Segment):
                segments.append(event)
            else:
                yield event if isinstance(event, RegardError) else self._whole(segments, event)
                segments = []

    def events(self, recordings: Iterable[Any]) -> Iterator[Segment | float | RegardError]:
        """Each recording's segments as they are ready, and then its length in seconds, or an error."""
        for batch in batches(itertools.chain.from_iterable(map(self._read, recordings)), WINDOWS_AT_ONCE, _is_stretch):
            results = iter(self._segments([item for item in batch if isinstance(item, Stretch)]))
            for item in batch:
                yield from next(results) if isinstance(item, Stretch) else [item]

    def signals(self, recording: Any) -> Iterator[list[int]]:
        """What the encoder reads of each window."""
        for item in self._read(recording):
            if isinstance(item, RegardError):
                raise item
            if isinstance(item, Stretch):
                yield self._signal(item)

    def written(self, signal: list[int], text: str | None = None) -> list[int]:
        """The tokens for one window: the model's own, or else its opening ones and then this text's."""
        if text is None:
            return next(self._generation.run([(signal, None, ())])).tokens
        opening = len(self._generation.decoding.opening)
        first = next(self._generation.run([(signal, opening + 1, ())])).tokens[:opening]
        return [*first, *next(self._runtime.tokenise([" " + text.strip()], False)), *self._runtime.usage.end_tokens[:1]]

    def _read(self, recording: Any) -> Iterator[Stretch | float | RegardError]:
        blocks: Iterable[sound.Samples]
        if isinstance(recording, os.PathLike):
            from regard.data.recordings import read_sound  # it needs an extra

            blocks = read_sound(Path(recording), self._rate)
        else:
            samples = recording.numpy(force=True) if isinstance(recording, torch.Tensor) else recording
            if not isinstance(samples, np.ndarray) or samples.ndim != 1 or samples.dtype.kind != "f":
                raise RegardError(
                    f"A recording is a Path, or a flat array of floats with {self._rate:,} samples a second, "
                    f"not {type(recording).__name__}: {repr(recording)[:60]}."
                )
            blocks = [sound.checked_samples(samples, "A recording")]
        end = 0
        try:
            for stretch in sound.stretches(blocks, self._frames * self._runtime.usage.sound.hop, self._rate):
                yield stretch
                end = stretch.start + len(stretch.samples)
        except RegardError as error:
            yield error
        else:
            yield end / self._rate

    def _segments(self, stretches: Sequence[Stretch]) -> list[list[Segment]]:
        """For each stretch: none if nobody speaks, and several if it had to be halved."""
        heard = {at: self._signal(each) for at, each in enumerate(stretches) if np.abs(each.samples).max() > SILENT}
        outputs = dict(zip(heard, self._generation.run((signal, None, ()) for signal in heard.values()), strict=True))
        doubted = [at for at, output in outputs.items() if output.confidence < SURE or _loops(output)]
        for at in itertools.compress(doubted, self._speechless([heard[at] for at in doubted])):
            del outputs[at]
        failed = [at for at, output in outputs.items() if self._is_worth_halving(stretches[at], output)]
        halves = iter(self._segments([half for at in failed for half in self._halves(stretches[at])]) if failed else ())
        return [
            next(halves) + next(halves) if at in failed else self._segment(stretch, outputs.get(at))
            for at, stretch in enumerate(stretches)
        ]

    def _signal(self, stretch: Stretch) -> list[int]:
        levels = sound.spectrogram(stretch.samples, self._frames, self._bins, self._runtime.usage.sound)
        return signal_of(self._runtime, levels)

    def _speechless(self, signals: Sequence[list[int]]) -> list[bool]:
        """Given music or noise, the model makes words up, but it also has a first token that means "no speech"."""
        token = self._controls.get("<|nospeech|>", self._controls.get("<|nocaptions|>"))
        if token is None or not signals:
            return [False] * len(signals)
        first = Generation(self._runtime, Decoding(max_tokens=1, logprobs=True), "transcribe")
        outputs = first.run((signal, None, ()) for signal in signals)
        return [output.tokens == [token] and output.confidence > NO_SPEECH for output in outputs]

    def _is_worth_halving(self, stretch: Stretch, output: Output) -> bool:
        ran_out = output.finish_reason == "length" and not self._is_bounded
        return (ran_out or _loops(output)) and len(stretch.samples) > SHORTEST_RETRY * self._rate

    def _halves(self, stretch: Stretch) -> tuple[Stretch, Stretch]:
        start, samples = stretch
        cut = sound.quietest(samples, len(samples) // 3, len(samples) * 2 // 3, self._rate)
        return Stretch(start, samples[:cut]), Stretch(start + cut, samples[cut:])

    def _segment(self, stretch: Stretch, output: Output | None) -> list[Segment]:
        if output is None or not output.text.strip():
            return []
        language = next(filter(None, map(self._languages.get, output.tokens)), self._language)
        start, end = stretch.start / self._rate, (stretch.start + len(stretch.samples)) / self._rate
        return [Segment(start, end, output.text.strip(), language, output.confidence)]

    def _whole(self, segments: list[Segment], seconds: float) -> Transcript:
        text = "".join(
            segment.text + ("" if segment.language in _UNSPACED and not self._translates else " ")
            for segment in segments
        )
        languages = Counter(segment.language for segment in segments).most_common(1)
        return Transcript(text.rstrip(), languages[0][0] if languages else None, seconds, tuple(segments))


def _is_stretch(item: object) -> int:
    return isinstance(item, Stretch)


def _loops(output: Output) -> bool:
    text = output.text.encode()
    return len(text) > MOST_COMPRESSIBLE * len(zlib.compress(text))
