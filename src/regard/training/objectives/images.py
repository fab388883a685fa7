"""Tasks on images: a label for each, or a caption. Images are resized once, and kept so with the tokenised data."""

import abc
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from regard import nn
from regard.data.labelled import described_files, labelled_images
from regard.data.records import Record
from regard.errors import RegardError
from regard.model import Model
from regard.spec import Learned, Patches, Picture, Pooling, Spec, Usage
from regard.tasks.classify import classify
from regard.tasks.embed import embed, unit
from regard.tasks.runtime import Runtime
from regard.tasks.shapes import accepted
from regard.tasks.windows import signal_of
from regard.training.corpus import Example
from regard.training.objectives.base import SAMPLES, Lesson, Objective, Verdict, spelt
from regard.training.objectives.classification import labels_of, with_classifier
from regard.training.recipe import Recipe

REFUSALS_NAMED = 20
MOST_SCALE = 100  # of cosines, past which contrastive training is unstable (Radford et al., 2021)


class _OnImages(Objective):
    """A record holds an image's path, its label or caption, and a hash of its file, by which copies are told."""

    reads_images = True

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._listings: dict[Path, list[Record]] = {}
        self._names: list[str] = []  # by "line"

    @abc.abstractmethod
    def listing(self, path: Path) -> Iterable[tuple[Path, str]]: ...

    def read(self, paths: Sequence[Path]) -> Iterator[Record]:
        if paths[0] not in self._listings:
            self._listings[paths[0]] = list(self._readable(self.listing(paths[0])))
        return iter(self._listings[paths[0]])

    def _readable(self, listing: Iterable[tuple[Path, str]]) -> Iterator[Record]:
        from regard.data.images import read_pixels

        hashes: dict[Path, str | RegardError] = {}
        for path, text in listing:
            if path not in hashes:
                try:
                    read_pixels(path, Patches(1, 1), Picture(resample="nearest"))
                    with path.open("rb") as file:
                        hashes[path] = hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
                except RegardError as error:
                    hashes[path] = RegardError(str(error))
            if isinstance(hashes[path], str):
                self._names.append(str(path))
                yield Record(len(self._names) - 1, (str(path), text, hashes[path]))
        refused = [error for error in hashes.values() if isinstance(error, RegardError)]
        self.notes += [f"Left out: {error}" for error in refused[:REFUSALS_NAMED]]
        self.notes += [f"In all, {len(refused):,} images cannot be read."] * (len(refused) > REFUSALS_NAMED)

    def identity(self, record: Record) -> Sequence[str]:
        return record.values[2:]

    def place(self, line: int) -> str:
        return self._names[line]

    def _resized(self, tower: Spec) -> Spec:
        """With the recipe's image size and patches. Given only the size, there are as many patches as before."""
        stack, old, recipe = tower.last_stack, _patches(tower), self.recipe
        if not (recipe.image_size or recipe.patch):
            return tower
        side = recipe.image_size or old.side
        new = replace(old, side=side, patch=recipe.patch or max(1, side * old.patch // old.side))
        if side % new.patch:
            raise RegardError(f"Patches of {new.patch} pixels do not tile an image of {side}. Choose another patch.")
        positions = Learned(new.length) if isinstance(stack.positions, Learned) else stack.positions
        return replace(tower, encoder=replace(stack, inputs=new, positions=positions))

    def _pixels(self, runtime: Runtime, record: Record) -> NDArray[np.uint8]:
        from regard.data.images import read_pixels

        return read_pixels(Path(record.values[0]), _patches(runtime.spec), runtime.usage.picture).reshape(-1)

    def _image(self, runtime: Runtime, example: Example, draws: np.random.Generator | None) -> NDArray[np.float32]:
        """With `draws`, shifted and perhaps mirrored."""
        from regard.data.images import normalised

        assert example.pixels is not None
        side = _patches(runtime.spec).side
        pixels = example.pixels.reshape(side, side, -1)
        if draws:
            reach = int(self.recipe.shift * side)
            rows, columns = (np.arange(side) + draws.integers(-reach, reach + 1, (2, 1))).clip(0, side - 1)
            pixels = pixels[rows][:, columns[:: -1 if self.recipe.flip and draws.random() < 0.5 else 1]]
        return normalised(pixels, runtime.usage.picture)

    def held_lessons(self, runtime: Runtime, examples: Sequence[Example], draws: np.random.Generator) -> list[Lesson]:
        return self.lessons(runtime, examples, None)

    def lessons(self, runtime: Runtime, examples: Sequence[Example], draws: np.random.Generator | None) -> list[Lesson]:
        return [
            Lesson(np.asarray(each.tokens), np.array([each.label], np.int32), image=self._image(runtime, each, draws))
            for each in examples
        ]

    def _signals(self, runtime: Runtime, examples: Sequence[Example]) -> Iterator[list[int]]:
        return (signal_of(runtime, self._image(runtime, example, None)) for example in examples)


class Images(_OnImages):
    preset = "tiny-vit"

    def listing(self, path: Path) -> Iterable[tuple[Path, str]]:
        return labelled_images(path)

    def texts(self, record: Record) -> Sequence[str]:
        return ()

    def label(self, record: Record) -> str:
        return str(record.values[1])

    def spec_from(self, spec: Spec, usage: Usage, labels: tuple[str, ...]) -> Spec:
        self.require_kind(spec, "encoder-only")
        return replace(
            with_classifier(self._resized(spec), usage, labels), vocabulary=spec.vocabulary * bool(self.recipe.base)
        )

    def usage_from(self, runtime: Runtime) -> Usage:
        return replace(runtime.usage, pooling=Pooling("first"))

    def encode(self, runtime: Runtime, records: Sequence[Record]) -> Iterator[tuple[int, Example]]:
        numbers, places = (
            {label: at for at, label in enumerate(labels_of(runtime))},
            [0] * _patches(runtime.spec).length,
        )
        for record in records:
            if self.label(record) not in numbers:
                raise RegardError(
                    f"The label {self.label(record)!r}, of {record.values[0]}, is not in the training data."
                )
            yield record.line, Example(places, label=numbers[self.label(record)], pixels=self._pixels(runtime, record))

    def shown(self, runtime: Runtime, example: Example) -> str:
        return f"{_shape(runtime)}  ->  {labels_of(runtime)[example.label]}"

    def judge(self, model: Model, records: Sequence[Record], examples: Sequence[Example]) -> Verdict:
        guesses = [
            accepted(labels)[0].name for labels in classify(model.runtime, self._signals(model.runtime, examples))
        ]
        return _verdict(
            records, guesses, [guess == self.label(each) for guess, each in zip(guesses, records, strict=True)]
        )


class Captions(_OnImages):
    preset, frame = "tiny-two-tower", "<s> $A </s>"

    def listing(self, path: Path) -> Iterable[tuple[Path, str]]:
        return described_files(path, self.recipe.columns, self.recipe.encoding)

    def texts(self, record: Record) -> Sequence[str]:
        return record.values[1:2]

    def spec_from(self, spec: Spec, usage: Usage, labels: tuple[str, ...]) -> Spec:
        self.require_kind(spec, "two-tower")
        assert spec.partner
        return replace(spec, partner=self._resized(spec.partner))

    def usage_from(self, runtime: Runtime) -> Usage:
        return runtime.usage if self.recipe.base else replace(runtime.usage, pooling=Pooling(normalise=True))

    def encode(self, runtime: Runtime, records: Sequence[Record]) -> Iterator[tuple[int, Example]]:
        """An example's label tells its image from others, since one may have several captions."""
        places = [0] * _patches(runtime.spec).length
        for record, tokens in zip(records, runtime.tokenise(record.values[1] for record in records), strict=True):
            yield record.line, Example(tokens, places, int(record.values[2], 16) >> 33, self._pixels(runtime, record))

    def shown(self, runtime: Runtime, example: Example) -> str:
        return f"{_shape(runtime)}  <->  {spelt(runtime, example.tokens)}"

    def judge(self, model: Model, records: Sequence[Record], examples: Sequence[Example]) -> Verdict:
        """How often the nearest of the held-out captions is one of the image's own."""
        runtime, captions = model.runtime, list(dict.fromkeys(record.values[1] for record in records))
        texts, images = (
            torch.from_numpy(unit(np.concatenate(list(embed(runtime, inputs)))))
            for inputs in (captions, self._signals(runtime, examples))
        )
        guesses, pairs = [captions[at] for at in (images @ texts.T).argmax(1)], {each.values[1:] for each in records}
        return _verdict(
            records, guesses, [(guess, each.values[2]) in pairs for guess, each in zip(guesses, records, strict=True)]
        )


def contrastive_loss(model: nn.Transformer, lessons: Sequence[Lesson], smoothing: float) -> Tensor:
    """Summed over the pairs: each caption is to pick its image out of these, and each image its caption.

    Pairs that share an image or a caption are all right answers for each other.
    """
    assert model.log_scale is not None
    images = [lesson.image for lesson in lessons if lesson.image is not None]
    logits = model.similarities([lesson.sequence for lesson in lessons], images)
    logits = logits * (MOST_SCALE / model.log_scale.exp()).clamp(max=1)
    pictures, captions = np.array([(each.targets[0], hash(tuple(each.sequence.tolist()))) for each in lessons]).T
    matches = torch.from_numpy((pictures == pictures[:, None]) | (captions == captions[:, None])).to(logits)
    targets = matches / matches.sum(1, keepdim=True)
    by_caption, by_image = (
        functional.cross_entropy(side, targets, reduction="sum", label_smoothing=smoothing)
        for side in (logits, logits.T)
    )
    return (by_caption + by_image) / 2


def _patches(spec: Spec) -> Patches:
    assert isinstance(spec.inputs, Patches)
    return spec.inputs


def _shape(runtime: Runtime) -> str:
    patches = _patches(runtime.spec)
    return f"{patches.side} x {patches.side} pixels in {patches.length - 1} patches"


def _verdict(records: Sequence[Record], guesses: Sequence[str], rights: Sequence[bool]) -> Verdict:
    samples = [f"{record.values[0]}  ->  {guess}" for record, guess in zip(records[:SAMPLES], guesses, strict=False)]
    return Verdict({"accuracy": 100 * sum(rights) / len(rights)}, samples)
