"""All that comes before the first step: the checks, the tokenizer, the tokenised data and the plan."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import torch

import regard
from regard import nn
from regard.checkpoints.load import Checkpoint
from regard.checkpoints.memory import check_memory
from regard.data.batches import batches
from regard.data.records import Record
from regard.errors import RegardError
from regard.model import Model
from regard.spec import Part, Patches, Spec, Usage, preset
from regard.tasks.runtime import Runtime
from regard.training import plan
from regard.training.corpus import Batches, Example, count_tokens, write_corpus
from regard.training.objectives import OBJECTIVES, Objective
from regard.training.recipe import Recipe
from regard.training.split import Dropped, Split
from regard.training.vocabulary import CONTROL_TOKENS, END, START, train_tokenizer

TOKENIZER, TRAINING, VALIDATION, JUDGED = "tokenizer.json", "training", "validation", "judged.json"
TOKENIZER_SAMPLE = 30_000_000  # characters
ENCODED_AT_ONCE = 1 << 20
MOST_UNKNOWN = 0.05
MOST_JUDGED = 2000  # held-out examples for the task's metric. The loss is over all of them


class Prepared(Part):
    plan: Recipe
    spec: Spec
    usage: Usage
    notes: tuple[str, ...]
    starts_whole: bool = False  # from a base that needs no new part, and so can be scored before the first step


def runtime_of(spec: Spec, usage: Usage, folder: Path) -> Runtime:
    """For tokenising: it has no weights."""
    with torch.device("meta"):
        return Model(Checkpoint(nn.Transformer(spec), usage, tokenizer_in(folder, spec)), device="cpu").runtime


def tokenizer_in(folder: Path, spec: Spec) -> Path | None:
    return folder / TOKENIZER if spec.vocabulary else None


def prepare(recipe: Recipe, folder: Path) -> Prepared:
    objective = OBJECTIVES[recipe.task](recipe)
    split = Split(objective)
    spec, usage, starts_whole = _starting_point(objective, split, folder)
    usage = objective.usage_from(runtime_of(spec, usage, folder))
    runtime, objective.recipe = runtime_of(spec, usage, folder), plan.with_length(recipe, spec)
    leaked, training, validation = (
        Dropped("being in the held-out data too", objective.place),
        *(_Encoder(objective, runtime) for _ in "ab"),
    )
    write_corpus(folder / TRAINING, training.encode(split.training(leaked)))
    write_corpus(folder / VALIDATION, validation.encode(split.held))
    judged = [record for record in split.held if record.line not in validation.overlong_lines][:MOST_JUDGED]
    (folder / JUDGED).write_text(json.dumps(judged), "utf-8")
    notes = [*objective.notes, *split.notes, *leaked.notes(), *training.overlong.notes(), *training.unknown_notes()]
    notes += [f"Of the validation data: {note}" for note in validation.overlong.notes()]
    corpus, held = objective.corpora(runtime, folder / TRAINING, folder / VALIDATION)
    if not len(corpus) or not len(held):
        raise RegardError(" ".join(["Too little data is left both to train on and to validate on.", *notes]))
    tokens = count_tokens(corpus)
    recipe = plan.with_batch(objective.recipe, spec, tokens)
    parameters = sum(parameter.numel() for parameter in runtime.engine.module.parameters())
    recipe = plan.completed(recipe, spec, parameters, tokens, Batches(corpus, recipe.batch_tokens or 0, 0).per_epoch)
    unit = "windows" if objective.is_running_text else "examples"
    notes.append(f"Data: {len(corpus):,} {unit} ({tokens:,} tokens) to train on, and {len(held):,} to validate on.")
    if split.labels:
        notes.append(
            "Labels: " + ", ".join(f"{name} ({count:,})" for name, count in split.labels.most_common(12)) + "."
        )
    return Prepared(recipe, spec, usage, tuple(notes), starts_whole)


def _starting_point(objective: Objective, split: Split, folder: Path) -> tuple[Spec, Usage, bool]:
    """With whether that is all of a base, and no more. Also writes the tokenizer."""
    recipe, labels = objective.recipe, tuple(sorted(split.labels))
    if recipe.base:
        base = regard.load(recipe.base, device="cpu")
        spec = _adapted(objective, base.spec, base.usage, labels)
        if spec.vocabulary:
            (folder / TOKENIZER).write_text(base.runtime.tokenizer.definition, "utf-8")
        return spec, base.usage, spec == base.spec
    spec = _adapted(objective, recipe.spec or preset(recipe.preset or objective.preset), Usage(), labels)
    check_memory(spec)
    if not spec.vocabulary:
        return spec, Usage(), False
    size, spaced = max(300, recipe.vocabulary or spec.vocabulary), spec.encoder is not None
    definition = train_tokenizer(split.sample(TOKENIZER_SAMPLE), size, recipe.characters, objective.frame, spaced)
    (folder / TOKENIZER).write_text(definition, "utf-8")
    usage = Usage(CONTROL_TOKENS.index(START), (CONTROL_TOKENS.index(END),))
    return replace(spec, vocabulary=len(json.loads(definition)["model"]["vocab"])), usage, False


def _adapted(objective: Objective, spec: Spec, usage: Usage, labels: tuple[str, ...]) -> Spec:
    if not (isinstance(spec.inputs, Patches) if objective.reads_images else spec.inputs is None):
        raise RegardError(
            f"Training for {objective.recipe.task} needs a model that reads "
            f"{'images' if objective.reads_images else 'only text'}, such as the preset {objective.preset!r}."
        )
    return objective.spec_from(spec, usage, labels)


class _Encoder:
    """Tokenises, and keeps count of what is lost on the way."""

    def __init__(self, objective: Objective, runtime: Runtime) -> None:
        self._objective, self._runtime, self._tokens, self._unknown = objective, runtime, 0, 0
        self._limit = objective.recipe.max_length or 0
        self.overlong, self.overlong_lines = Dropped(f"having over {self._limit:,} tokens", objective.place), set[int]()

    def encode(self, records: Iterable[Record]) -> Iterator[Example]:
        objective, tokenizer = self._objective, self._runtime.optional_tokenizer
        unknown = tokenizer.unknown_token if tokenizer else None
        for batch in batches(
            filter(self._may_fit, records), ENCODED_AT_ONCE, lambda record: 16 + sum(map(len, objective.texts(record)))
        ):
            for line, example in objective.encode(self._runtime, batch):
                sides = list(example.tokens), [] if objective.reads_images else list(example.source)
                if not objective.is_running_text and max(map(len, sides)) > self._limit:
                    self._drop(line)
                elif sides[0]:
                    self._tokens += sum(map(len, sides))
                    self._unknown += (
                        0 if unknown is None else sum(side.count(unknown) + side.count(~unknown) for side in sides)
                    )
                    yield example

    def _may_fit(self, record: Record) -> bool:
        texts = () if self._objective.is_running_text else self._objective.texts(record)
        if is_over := any(self._runtime.tokenizer.is_far_over(text, self._limit) for text in texts):
            self._drop(record.line)
        return not is_over

    def _drop(self, line: int) -> None:
        self.overlong.add(line)
        self.overlong_lines.add(line)

    def unknown_notes(self) -> list[str]:
        if self._runtime.optional_tokenizer is None:
            return []
        rate = self._unknown / max(1, self._tokens)
        if rate > MOST_UNKNOWN:
            raise RegardError(
                f"{rate:.1%} of the tokens are unknown to the base model's tokenizer, and the limit is "
                f"{MOST_UNKNOWN:.0%}. Choose a base that knows this language, or train from a preset."
            )
        return [f"Unknown to the tokenizer: {rate:.2%} of tokens."]
