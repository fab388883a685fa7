"""Translation, and any other task from a text to a text."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from regard.data.files import stream_parallel
from regard.data.headers import Column
from regard.data.records import Record, stream_records
from regard.errors import RegardError
from regard.model import Model
from regard.spec import Decoding, Head, Spec, Task, Usage
from regard.tasks.evaluate import translation_scores
from regard.tasks.languages import fitting_tasks, sides
from regard.tasks.runtime import Runtime
from regard.tasks.sentences import LENGTH_FACTOR, LENGTH_SLACK
from regard.training.corpus import Example
from regard.training.objectives.base import SAMPLES, Lesson, Objective, Verdict, a_step_behind, end_token, spelt

_SOURCE_NAMES = "source", "src", "source_text", "input", "document", "article", "question", "text"
_TARGET_NAMES = "target", "tgt", "trg", "target_text", "output", "translation", "summary", "answer"


class Translation(Objective):
    preset, frame = "tiny", "$A </s>"

    def read(self, paths: Sequence[Path]) -> Iterator[Record]:
        recipe = self.recipe
        if len(paths) == 2:
            pairs = enumerate(stream_parallel(paths[0], paths[1], recipe.encoding), 1)
            return (Record(line, (source.strip(), target.strip())) for line, (source, target) in pairs)
        form = (
            Column("source", _SOURCE_NAMES, language=recipe.source_language),
            Column("target", _TARGET_NAMES, language=recipe.target_language),
        )
        return stream_records(paths[0], [form], recipe.columns, recipe.encoding)

    def spec_from(self, spec: Spec, usage: Usage, labels: tuple[str, ...]) -> Spec:
        return self.with_head(spec, "encoder-decoder", Head())

    def usage_from(self, runtime: Runtime) -> Usage:
        """The model then has this one pair. Where the base has it too, its prefix and settings are kept."""
        recipe, usage = self.recipe, runtime.usage
        source, target = (code and code.lower() for code in (recipe.source_language, recipe.target_language))
        fitting = fitting_tasks(runtime, source, target)
        if len(fitting) > 1 and recipe.prefix is None:
            pairs = ", ".join(f"{task.source} to {task.target}" for task in fitting[:8])
            raise RegardError(
                f'The base translates {pairs}. Give the languages, or for another task a prefix, if only "".'
            )
        decoding = Decoding(beams=4, banned_tokens=usage.decoding.banned_tokens)
        task = fitting[0] if len(fitting) == 1 else Task("translation", "", source, target, decoding)
        return replace(usage, tasks=(task if recipe.prefix is None else replace(task, prefix=recipe.prefix),))

    def encode(self, runtime: Runtime, records: Sequence[Record]) -> Iterator[tuple[int, Example]]:
        task, end = runtime.usage.tasks[0], end_token(runtime)
        reader, writer = sides(runtime, task)
        sources = reader.tokenise(task.prefix + record.values[0] for record in records)
        targets = writer.tokenise(record.values[1] for record in records)
        for record, source, target in zip(records, sources, targets, strict=True):
            yield record.line, Example(target if target[-1:] == [end] else [*target, end], source)

    def lessons(self, runtime: Runtime, examples: Sequence[Example], draws: np.random.Generator) -> list[Lesson]:
        return [
            Lesson(a_step_behind(runtime, tokens), np.asarray(tokens), np.asarray(source))
            for tokens, source, *_ in examples
        ]

    def shown(self, runtime: Runtime, example: Example) -> str:
        return f"{spelt(runtime, example.source)}  ->  {spelt(runtime, example.tokens)}"

    def judge(self, model: Model, records: Sequence[Record], examples: Sequence[Example]) -> Verdict:
        """By greedy decoding, which ranks checkpoints as beams do at a fraction of the cost."""
        limit = LENGTH_FACTOR * max(len(example.tokens) for example in examples) // 2 + LENGTH_SLACK
        sources, references = zip(*(record.values for record in records), strict=True)
        texts = [output.text for output in model.translate(list(sources), bare=True, beams=1, max_tokens=limit)]
        scores, signatures = translation_scores(texts, references, model.usage.tasks[0].target)
        samples = [f"{source}  ->  {text}" for source, text in zip(sources[:SAMPLES], texts, strict=False)]
        return Verdict({"bleu": scores["BLEU"]}, samples, (f"BLEU is {signatures['BLEU signature']}.",))
