"""What the trainer asks of a task."""

import abc
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from regard.data.records import Record
from regard.errors import RegardError
from regard.model import Model
from regard.spec import Head, Spec, Usage
from regard.tasks.runtime import Runtime
from regard.training.corpus import Corpus, Example, Ids, Windows
from regard.training.recipe import Recipe

SAMPLES, SAMPLE_TOKENS = 3, 48
VALIDATION_SHARE = 0.05


class Lesson(NamedTuple):
    sequence: Ids
    targets: Ids  # for each token, negative where nothing is learnt; or for a classifier, the one label
    source: Ids | None = None
    image: NDArray[np.float32] | None = None  # `sequence` is then its caption, or else a zero for each patch
    types: Ids | None = None


class Verdict(NamedTuple):
    scores: dict[str, float]  # the task's metric, where it has one beside the loss. Higher is better
    samples: list[str]
    notes: tuple[str, ...] = ()


class Objective(abc.ABC):
    preset: ClassVar[str]
    frame: ClassVar[str]  # of a new tokenizer
    reads_images: ClassVar[bool] = False
    is_running_text: ClassVar[bool] = False  # and not separate examples

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.notes: list[str] = []  # on the data, for the user

    @abc.abstractmethod
    def read(self, paths: Sequence[Path]) -> Iterator[Record]:
        """The examples as text."""

    def texts(self, record: Record) -> Sequence[str]:
        """All that the tokenizer will see of an example."""
        return record.values

    def identity(self, record: Record) -> Sequence[str]:
        """The texts by which an example is told from a held-out one."""
        return self.texts(record)

    def place(self, line: int) -> str | None:
        """What an example is called, if not by its line."""
        return None

    def label(self, record: Record) -> str | None:
        return None

    def meaning(self, label: str) -> str:
        """The same for labels that are spellings of one."""
        return label

    @abc.abstractmethod
    def spec_from(self, spec: Spec, usage: Usage, labels: tuple[str, ...]) -> Spec:
        """The model to train, given that of the preset or the base."""

    def usage_from(self, runtime: Runtime) -> Usage:
        return runtime.usage

    @abc.abstractmethod
    def encode(self, runtime: Runtime, records: Sequence[Record]) -> Iterator[tuple[int, Example]]:
        """Examples, each with its line."""

    def corpora(self, runtime: Runtime, training: Path, validation: Path) -> tuple[Corpus | Windows, Corpus | Windows]:
        return Corpus(training), Corpus(validation)

    def lessons(self, runtime: Runtime, examples: Sequence[Example], draws: np.random.Generator) -> list[Lesson]:
        """By default, each token is to predict the next."""
        tokens = (np.asarray(example.tokens, np.int32) for example in examples)
        return [Lesson(np.maximum(ids[:-1], ~ids[:-1]), ids[1:]) for ids in tokens]

    def held_lessons(self, runtime: Runtime, examples: Sequence[Example], draws: np.random.Generator) -> list[Lesson]:
        """The same for the validation loss, with no augmentation."""
        return self.lessons(runtime, examples, draws)

    def shown(self, runtime: Runtime, example: Example) -> str:
        """An example as the model will see it."""
        return spelt(runtime, example.tokens)

    def judge(self, model: Model, records: Sequence[Record], examples: Sequence[Example]) -> Verdict:
        """On the first of the held-out data, as text and as tokens."""
        return Verdict({}, [])

    def require_kind(self, spec: Spec, kind: str) -> None:
        if spec.kind != kind:
            raise RegardError(
                f"Training for {self.recipe.task} needs a model that is {kind}, such as the preset {self.preset!r}. "
                f"This one is {spec.kind}."
            )

    def with_head(self, spec: Spec, kind: str, head: Head) -> Spec:
        """Its own vocabulary head, or else this one in the place of any other output."""
        self.require_kind(spec, kind)
        return replace(spec, head=spec.head or head, classifier=None, projection=None)


def spelt(runtime: Runtime, tokens: Ids | list[int]) -> str:
    """The text of tokens, with the control tokens written out."""
    controls, text, run = runtime.tokenizer.control_texts, "", list[int]()
    for token in (int(max(token, ~token)) for token in tokens):
        if token in controls:
            text, run = text + runtime.tokenizer.decode(run) + controls[token], []
        else:
            run.append(token)
    return text + runtime.tokenizer.decode(run)


def a_step_behind(runtime: Runtime, tokens: Ids | list[int]) -> Ids:
    """What the decoder of an encoder-decoder reads, for these tokens."""
    return np.concatenate(([runtime.usage.start_token or 0], tokens[:-1]), dtype=np.int32, casting="unsafe")


def end_token(runtime: Runtime) -> int:
    if not runtime.usage.end_tokens:
        raise RegardError("The base model names no end token, so it could not learn to stop. Give it an eos_token_id.")
    return runtime.usage.end_tokens[0]
