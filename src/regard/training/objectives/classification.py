"""A label for each text, or for each pair of texts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from regard.checkpoints.fitting import with_family_classifier
from regard.data.labelled import LABELLED_FORMS, meaning_of
from regard.data.records import Record, stream_records
from regard.errors import RegardError
from regard.model import Model
from regard.spec import Classifier, Spec, Usage
from regard.tasks.runtime import Runtime
from regard.tasks.windows import Reader
from regard.training.corpus import Example
from regard.training.objectives.base import SAMPLES, Lesson, Objective, Verdict, a_step_behind, spelt


class Classification(Objective):
    preset, frame = "tiny-encoder", "<s> $A </s>"

    def read(self, paths: Sequence[Path]) -> Iterator[Record]:
        return stream_records(paths[0], LABELLED_FORMS, self.recipe.columns, self.recipe.encoding)

    def texts(self, record: Record) -> Sequence[str]:
        return record.values[:-1]

    def identity(self, record: Record) -> Sequence[str]:
        """One text may rightly be in many pairs."""
        return [" ".join(self.texts(record))]

    def label(self, record: Record) -> str:
        return str(record.values[-1])

    def meaning(self, label: str) -> str:
        return meaning_of(label)

    def spec_from(self, spec: Spec, usage: Usage, labels: tuple[str, ...]) -> Spec:
        return with_classifier(spec, usage, labels)

    def usage_from(self, runtime: Runtime) -> Usage:
        """A classifier writes nothing, so it has none of its base's tasks."""
        return replace(runtime.usage, tasks=())

    def encode(self, runtime: Runtime, records: Sequence[Record]) -> Iterator[tuple[int, Example]]:
        numbers = {self.meaning(label): number for number, label in enumerate(labels_of(runtime))}
        for record, tokens in zip(records, _tokens(runtime, list(map(self.texts, records))), strict=True):
            if (label := self.meaning(self.label(record))) not in numbers:
                raise RegardError(
                    f"The label {self.label(record)!r}, on line {record.line}, is not in the training data."
                )
            yield record.line, Example(tokens, label=numbers[label])

    def lessons(self, runtime: Runtime, examples: Sequence[Example], draws: np.random.Generator) -> list[Lesson]:
        stored = ((np.asarray(example.tokens), np.array([example.label], np.int32)) for example in examples)
        lessons = [Lesson(np.maximum(ids, ~ids), label, types=(ids < 0).astype(np.int32)) for ids, label in stored]
        if runtime.spec.kind != "encoder-decoder":
            return lessons
        return [Lesson(a_step_behind(runtime, tokens), label, tokens) for tokens, label, *_ in lessons]

    def shown(self, runtime: Runtime, example: Example) -> str:
        return f"{spelt(runtime, example.tokens)}  ->  {labels_of(runtime)[example.label]}"

    def judge(self, model: Model, records: Sequence[Record], examples: Sequence[Example]) -> Verdict:
        inputs: list[Any] = [texts[0] if len(texts) == 1 else texts for texts in map(self.texts, records)]
        guesses = [labels[0].name for labels in model.classify(inputs)]
        right = sum(
            self.meaning(guess) == self.meaning(self.label(record))
            for guess, record in zip(guesses, records, strict=True)
        )
        samples = [
            f"{'  |  '.join(self.texts(record))}  ->  {guess}"
            for record, guess in zip(records[:SAMPLES], guesses, strict=False)
        ]
        return Verdict({"accuracy": 100 * right / len(records)}, samples)


def _tokens(runtime: Runtime, inputs: Sequence[Sequence[str]]) -> Iterator[list[int]]:
    """As `classify` reads them. A pair that needs several windows has them all, and so is left out as too long."""
    if len(inputs[0]) == 1:
        yield from runtime.tokenise(text for (text,) in inputs)
        return
    for windows in Reader(runtime).pairs(inputs):
        typed = (zip(window.tokens, window.types or (), strict=True) for window in windows)
        yield [~token if kind else token for each in typed for token, kind in each]


def with_classifier(spec: Spec, usage: Usage, labels: tuple[str, ...]) -> Spec:
    """A base's own classifier is kept if it has these labels. A new one is its family's, so that it can be exported.

    Where no family has one, an encoder-decoder keeps only its encoder.
    """
    if (own := spec.classifier) and own.reads != "tokens" and set(labels) <= set(own.labels):
        return spec
    if len(labels) < 2:
        raise RegardError(f"Classification needs two labels or more, and the data has only {labels}.")
    classifier = Classifier(labels, "first" if spec.inputs else "mean" if spec.encoder else "last")
    return with_family_classifier(spec, usage, labels) or replace(
        spec, decoder=None if spec.encoder else spec.decoder, head=None, projection=None, classifier=classifier
    )


def labels_of(runtime: Runtime) -> tuple[str, ...]:
    assert runtime.spec.classifier
    return runtime.spec.classifier.labels
