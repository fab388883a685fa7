"""Language modelling on running text: of the next token, or of masked ones."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from regard.data.batches import batches
from regard.data.files import read_lines
from regard.data.headers import Column
from regard.data.records import Record, kind_of, stream_records
from regard.errors import RegardError
from regard.model import Model
from regard.spec import Head, Spec, Usage
from regard.tasks.runtime import Runtime
from regard.training.corpus import Corpus, Example, Windows, read_tokens
from regard.training.objectives.base import (
    SAMPLE_TOKENS,
    SAMPLES,
    VALIDATION_SHARE,
    Lesson,
    Objective,
    Verdict,
    end_token,
    spelt,
)

TOKENISED_TOGETHER = 1 << 12  # characters
MOST_VALIDATION_TOKENS = 1 << 16
MASKED, RANDOM_BELOW, KEPT_BELOW = 0.15, 0.2, 0.1  # BERT's: of the chosen, a tenth stay, a tenth turn random
_TEXT = Column("text", ("text", "content", "document", "body", "sentence"))


class _Language(Objective):
    """A text file is one text. In a table or JSON Lines, each record is a document, closed by the end token."""

    is_running_text = True

    def read(self, paths: Sequence[Path]) -> Iterator[Record]:
        recipe = self.recipe
        if kind_of(paths[0]) == "text" and not recipe.columns:
            return (
                Record(line, (text + "\n", False)) for line, text in enumerate(read_lines(paths[0], recipe.encoding), 1)
            )
        documents = stream_records(paths[0], [[_TEXT]], recipe.columns, recipe.encoding)
        return (Record(line, (text, True)) for line, (text,) in documents if text)

    def texts(self, record: Record) -> Sequence[str]:
        return record.values[:1]

    def encode(self, runtime: Runtime, records: Sequence[Record]) -> Iterator[tuple[int, Example]]:
        are_documents, closing = records[0].values[1], runtime.tokenizer.frame[1]
        runs = list(batches(records, 0 if are_documents else TOKENISED_TOGETHER, lambda record: len(record.values[0])))
        texts = ("".join(record.values[0] for record in run) for run in runs)
        for run, tokens in zip(runs, runtime.tokenise(texts, framed=False), strict=True):
            yield run[0].line, Example(tokens + (closing or [end_token(runtime)]) if are_documents else tokens)

    def _windows(self, training: Path, validation: Path, size: int, overlap: int) -> tuple[Windows, Windows]:
        """With no validation file, the end of the text is held out."""
        tokens, held, share = read_tokens(training), read_tokens(validation), self.recipe.validation_share
        if not self.recipe.validation_data:
            cut = int(
                len(tokens) * (1 - (share or min(VALIDATION_SHARE, MOST_VALIDATION_TOKENS / max(1, len(tokens)))))
            )
            tokens, held = np.split(tokens, [max(0, min(cut, len(tokens) - 2))])
        return Windows(tokens, size, overlap), Windows(held, size, overlap)


class CausalLanguage(_Language):
    preset, frame = "tiny-decoder", "$A"

    def spec_from(self, spec: Spec, usage: Usage, labels: tuple[str, ...]) -> Spec:
        return self.with_head(spec, "decoder-only", Head())

    def usage_from(self, runtime: Runtime) -> Usage:
        """A new model has never read a start token, so with no prompt it goes on from a line break."""
        if self.recipe.base:
            return runtime.usage
        return replace(runtime.usage, start_token=next(runtime.tokenise(["\n"]))[-1])

    def corpora(self, runtime: Runtime, training: Path, validation: Path) -> tuple[Corpus | Windows, Corpus | Windows]:
        return self._windows(training, validation, self.recipe.max_length or 0, 1)

    def judge(self, model: Model, records: Sequence[Record], examples: Sequence[Example]) -> Verdict:
        prompt = [int(token) for token in examples[0].tokens[: min(8, model.spec.last_stack.context // 2)]]
        output = model.generate(prompt, max_tokens=SAMPLE_TOKENS, temperature=0.8, seed=0)
        return Verdict({}, [spelt(model.runtime, prompt) + output.text])


class MaskedLanguage(_Language):
    preset, frame = "tiny-encoder", "<s> $A </s>"

    def spec_from(self, spec: Spec, usage: Usage, labels: tuple[str, ...]) -> Spec:
        return self.with_head(spec, "encoder-only", Head(bias=True, transform="gelu"))

    def corpora(self, runtime: Runtime, training: Path, validation: Path) -> tuple[Corpus | Windows, Corpus | Windows]:
        _mask_token(runtime)
        return self._windows(
            training, validation, (self.recipe.max_length or 0) - sum(map(len, runtime.tokenizer.frame)), 0
        )

    def lessons(self, runtime: Runtime, examples: Sequence[Example], draws: np.random.Generator) -> list[Lesson]:
        (before, after), mask, lessons = runtime.tokenizer.frame, _mask_token(runtime), []
        for example in examples:
            tokens = np.array([*before, *example.tokens, *after], np.int32)
            count, targets = len(example.tokens), np.full_like(tokens, -1)
            chosen = len(before) + draws.choice(count, max(1, round(MASKED * count)), replace=False)
            luck, random = draws.random(len(chosen)), draws.integers(runtime.spec.vocabulary, size=len(chosen))
            targets[chosen] = tokens[chosen]
            tokens[chosen] = np.select([luck < KEPT_BELOW, luck < RANDOM_BELOW], [tokens[chosen], random], mask)
            lessons.append(Lesson(tokens, targets))
        return lessons

    def judge(self, model: Model, records: Sequence[Record], examples: Sequence[Example]) -> Verdict:
        starts, samples = [Example(example.tokens[:SAMPLE_TOKENS]) for example in examples[:SAMPLES]], []
        for tokens, targets, *_ in self.lessons(model.runtime, starts, np.random.default_rng(0)):
            filled = np.where(targets < 0, tokens, model.logits(tokens.tolist()).argmax(1).numpy())
            samples.append(f"{spelt(model.runtime, tokens)}  ->  {spelt(model.runtime, filled)}")
        return Verdict({}, samples)


def _mask_token(runtime: Runtime) -> int:
    if runtime.mask_token is None:
        raise RegardError("The base model's tokenizer has no mask token, so it cannot be trained for mlm.")
    return runtime.mask_token
