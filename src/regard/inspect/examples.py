"""From a user's texts to what the model reads and is expected to write."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from regard.data.batches import batches
from regard.engine.search import NOT_NUMBERS
from regard.errors import RegardError
from regard.inspect.probe import Example, Probe, is_signal
from regard.inspect.tokens import Spelt, Token, from_ids, from_text
from regard.spec import Options, Patches, Task
from regard.tasks import windows
from regard.tasks.generate import Generation, Output, Prompt
from regard.tasks.languages import Languages, sides, task_for
from regard.tasks.runtime import Runtime

if TYPE_CHECKING:
    from regard.data.images import Pixels

MAX_TOKENS = 4096  # in a text that is drawn: each head's matrix is then 64 MiB
WINDOW = 512  # tokens of a corpus's long text that are read together
WRITTEN_AT_ONCE = 64


class Image(NamedTuple):
    """As the model sees it, resized and cut to whole patches. Its tokens are the class token, then rows of patches."""

    pixels: Pixels
    across: int  # patches


class Subject(NamedTuple):
    """One example, with the texts of its tokens."""

    example: Example
    read: Spelt  # by the last stack
    source: Spelt | None
    expected: Spelt
    output: str = ""  # the target, or what was generated
    image: Image | None = None


class Reader:
    """Without `languages`, a text is given to the model as it stands, as `generate` gives it."""

    def __init__(self, runtime: Runtime, languages: Languages | None = None, options: Options | None = None) -> None:
        self._transcriber = None
        if "transcribe" in runtime.abilities:
            from regard.tasks.transcribe import Transcriber

            self._transcriber, languages = Transcriber(runtime, languages and languages[0], False, options or {}), None
        task = task_for(runtime, languages) or Task("translation", decoding=runtime.usage.decoding)
        self._runtime, self._writer = sides(runtime, task)
        self.prefix, self._decoding = task.prefix, task.decoding.override(options or {})
        self._asked_to_write = any(value is not None for value in (options or {}).values())
        self._has_source, self._start = runtime.spec.kind == "encoder-decoder", runtime.usage.start_token or 0
        self._reads_twice = self._has_source and not runtime.spec.writes  # as a classifier's decoder does

    def subject(self, text: Prompt, target: Prompt | None) -> Subject:
        if self._transcriber:
            return self._sound_subject(text, target)
        if is_signal(self._runtime, text):
            if target is not None:
                self._check_takes_targets(False)
            return self._signal_subject(text)
        if is_pair(self._runtime, text):
            given, types = self._spelt_pair(text)
        else:
            given, types = self._spelt(self._runtime, self._prefixed(text), framed=True, control=True), None
        self._check_given(given.ids)
        _check_size(len(given.ids))
        if target is not None:
            self._check_takes_targets(self._asked_to_write)
            written = self._spelt(self._writer, target, self._has_source, False, () if self._has_source else given.ids)
        elif self._reads_twice:
            written = Spelt("", ())
        else:
            (tokens,) = self._write([given.ids]) if self._has_source or self._asked_to_write else [[]]
            written = from_ids(self._runtime.optional_tokenizer, tokens, () if self._has_source else given.ids)
        example = self._example(given.ids, written.ids, types)
        _check_size(len(example.tokens))
        if self._has_source:
            start = from_ids(self._runtime.optional_tokenizer, [self._start])
            read = start + (given if self._reads_twice else written)
            return Subject(example, read[: len(example.tokens)], given, written, written.text)
        whole = given + written
        expected = whole[example.first_scored + 1 :][: len(example.expected)]
        return Subject(example, whole[: len(example.tokens)], None, expected, written.text)

    def _sound_subject(self, recording: Any, target: Prompt | None) -> Subject:
        """The source's tokens are labelled with their times, in seconds."""
        example, *others = itertools.islice(self._heard(recording, target), 2)
        times = (
            np.arange(len(example.source or ())) * 2 * self._runtime.usage.sound.hop / self._runtime.usage.sound.rate
        )
        if others:
            raise RegardError(f"A report takes up to {times[-1]:.0f} s of sound. Cut it, or diagnose it as a corpus.")
        source = Spelt(_title(recording), tuple(Token(0, f"{time:.2f}", 0, 0) for time in times))
        start, written = (from_ids(self._runtime.optional_tokenizer, ids) for ids in ([self._start], example.expected))
        return Subject(example, (start + written)[: len(example.tokens)], source, written, written.text)

    def _heard(self, recording: Any, target: Prompt | None) -> Iterator[Example]:
        assert self._transcriber
        count = 0
        for count, signal in enumerate(self._transcriber.signals(recording), 1):
            if target is not None and count > 1:
                raise RegardError("A recording with a target has to fit one window. Cut it.")
            if target is None or isinstance(target, str):
                yield self._example(signal, self._transcriber.written(signal, target))
            else:
                yield self._example(signal, self._runtime.ids(target))
        if not count:
            raise RegardError("The recording is empty.")

    def _signal_subject(self, item: Any) -> Subject:
        pieces, kind, image = list(self._signals([item])), self._runtime.spec.inputs, None
        length = sum(len(piece.tokens) for piece in pieces)
        (self._runtime.spec.partner or self._runtime.spec).last_stack.check_length(length, "The input")
        _check_size(length)
        labels = list(map(str, range(length)))
        if isinstance(kind, Patches):
            from regard.data.images import read_pixels

            across, pixels = kind.side // kind.patch, read_pixels(item, kind, self._runtime.usage.picture)
            image = Image(pixels[: across * kind.patch, : across * kind.patch], across)
            labels = ["class", *(f"{row},{column}" for row in range(across) for column in range(across))]
        read = Spelt(_title(item), tuple(Token(0, label, 0, 0) for label in labels))
        return Subject(pieces[0], read, None, Spelt("", ()), image=image)

    def _signals(self, items: Iterable[Any]) -> Iterator[Example]:
        for outcome in windows.Reader(self._runtime).read(items):
            if isinstance(outcome, RegardError):
                raise outcome
            yield from (Example(window.tokens) for window in outcome)

    def corpus(self, texts: Iterable[Prompt], targets: Iterable[Prompt] | None) -> Iterator[Example]:
        """Blank texts are left out. A long text with no target is covered in windows."""
        if targets is not None:
            self._check_takes_targets(False)
        runs = itertools.groupby(paired(texts, targets), lambda each: is_pair(self._runtime, each[0]))
        for batch in (batch for _, run in runs for batch in batches(run, WRITTEN_AT_ONCE)):
            if self._transcriber:
                yield from itertools.chain.from_iterable(itertools.starmap(self._heard, batch))
                continue
            if is_signal(self._runtime, batch[0][0]):
                yield from self._signals(text for text, _ in batch)
                continue
            if is_pair(self._runtime, batch[0][0]):
                pairs: list[Any] = [pair for pair, _ in batch]
                pieces = itertools.chain.from_iterable(windows.Reader(self._runtime).pairs(pairs))
                yield from (self._example(piece.tokens, [], piece.types) for piece in pieces)
                continue
            given = list(self._runtime.tokenise(self._prefixed(text) for text, _ in batch))
            if targets is None and (self._reads_twice or not self._has_source):
                yield from (self._example(window, []) for tokens in given for window in self._windows(tokens))
                continue
            for tokens in given:
                self._check_given(tokens)
            wanted = (target for _, target in batch)
            written = self._write(given) if targets is None else self._writer.tokenise(wanted, self._has_source)
            yield from map(self._example, given, written, strict=True)

    def written(self, texts: Iterable[Prompt]) -> Iterator[Output]:
        """What the model writes for each text."""
        prompts = self._runtime.tokenise(map(self._prefixed, texts))
        return Generation(self._writer, self._decoding).run((tokens, None, ()) for tokens in prompts)

    def _example(self, given: list[int], written: list[int], types: list[int] | None = None) -> Example:
        stack = self._runtime.spec.last_stack
        if self._has_source:
            example = Example([self._start, *(given if self._reads_twice else written)[:-1]], given, written)
        elif "score" not in self._runtime.abilities:
            example = Example(given, types=types)
        else:
            tokens, first = given + written, len(given) - 1 if written else 0
            is_one_over = bool(written) and len(tokens) == stack.context + 1  # the last is written but never read
            example = Example(tokens[: len(tokens) - is_one_over], None, tokens[first + 1 :], first)
        stack.check_length(len(example.tokens), "A text with its target" if written else "A text")
        return example

    def _windows(self, tokens: list[int]) -> Iterator[list[int]]:
        size = min(WINDOW, self._runtime.spec.last_stack.context)
        return batches(tokens, size)

    def _write(self, prompts: Sequence[list[int]]) -> list[list[int]]:
        try:
            outputs = Generation(self._writer, self._decoding).run((tokens, None, ()) for tokens in prompts)
            return [output.tokens for output in outputs]
        except RegardError as error:
            if str(error) != NOT_NUMBERS:
                raise
            return [[] for _ in prompts]  # the diagnosis will say where the numbers are lost

    def _spelt(self, side: Runtime, text: Prompt, framed: bool, control: bool, after: Sequence[int] = ()) -> Spelt:
        if not isinstance(text, str):
            return from_ids(self._runtime.optional_tokenizer, self._runtime.ids(text), after)
        spelt = from_text(side.tokenizer, side.plausible(text), framed, control)
        self._runtime.ids(spelt.ids)
        return spelt

    def _spelt_pair(self, pair: Sequence[Any]) -> tuple[Spelt, list[int] | None]:
        """With its tokens' types."""
        tokenizer, sides = self._runtime.tokenizer, [self._spelt(self._runtime, text, False, False) for text in pair]
        texts = iter(sides)
        parts = (next(texts) if token is None else from_ids(tokenizer, [token]) for token, _ in tokenizer.pair_frame)
        whole = sum(parts, Spelt("", ()))
        self._check_given(whole.ids)
        return whole, windows.Reader(self._runtime).pair(*(side.ids for side in sides))[0].types

    def _prefixed(self, text: Prompt) -> Prompt:
        return self.prefix + text if isinstance(text, str) else text

    def _check_given(self, tokens: list[int]) -> None:
        if not tokens:
            raise RegardError("The text is empty. Give at least one token.")
        (self._runtime.spec.encoder or self._runtime.spec.last_stack).check_length(len(tokens), "A text")

    def _check_takes_targets(self, asked_to_write: bool) -> None:
        if not self._runtime.spec.writes:
            raise RegardError(f"This {self._runtime.spec.kind} model writes no text, so it takes no target.")
        if asked_to_write:
            raise RegardError("With a target, nothing is generated. Leave out the target or the decoding options.")


def is_pair(runtime: Runtime, item: object) -> bool:
    """Of texts, for a classifier. Two token ids are no pair."""
    is_two = isinstance(item, tuple | list) and [type(text) for text in item[:3]] == [str, str]
    return is_two and runtime.spec.classifier is not None


def corpus_for(
    runtime: Runtime, texts: Iterable[Any], targets: Iterable[Prompt] | None, languages: Languages | None
) -> tuple[Probe, Iterator[Example]]:
    """The examples, and a probe of the tower that reads them."""
    rest = iter(texts)
    peeked = list(itertools.islice(rest, 1))
    first = peeked[0] if peeked else ""
    probe = Probe(runtime, first)

    def alike() -> Iterator[Any]:
        for item in itertools.chain(peeked, rest):
            if is_signal(runtime, item) != is_signal(runtime, first):
                raise RegardError("Texts and images go through different towers. Give only one kind.")
            yield item

    return probe, Reader(runtime, languages).corpus(alike(), targets)


def _title(item: Any) -> str:
    name = os.path.basename(item if isinstance(item, os.PathLike) else getattr(item, "filename", ""))
    return os.fsencode(name).decode(errors="replace")


def _check_size(tokens: int) -> None:
    if tokens > MAX_TOKENS:
        raise RegardError(
            f"The text has {tokens:,} tokens, and a report takes 1 to {MAX_TOKENS:,}. Shorten it, or diagnose it as a "
            "corpus."
        )


def _is_blank(text: Prompt) -> bool:
    parts = text if isinstance(text, tuple | list) and len(text) == 2 else [text]  # of a pair
    return all(isinstance(part, str) and not part.strip() for part in parts)


def paired(texts: Iterable[Prompt], targets: Iterable[Prompt] | None) -> Iterator[tuple[Prompt, Prompt | None]]:
    """Each text that is not blank, with its target."""
    pairs = ((text, None) for text in texts) if targets is None else _side_by_side(texts, targets)
    return ((text, target) for text, target in pairs if not _is_blank(text))


def _side_by_side(texts: Iterable[Prompt], targets: Iterable[Prompt]) -> Iterator[tuple[Prompt, Prompt | None]]:
    for number, (text, target) in enumerate(itertools.zip_longest(texts, targets)):
        if text is not None and target is not None:
            yield text, target
        elif not _is_blank(target if text is None else text):
            side = "texts" if text is None else "targets"
            raise RegardError(f"The {side} end after {number:,}, and the others go on. There must be as many of each.")
