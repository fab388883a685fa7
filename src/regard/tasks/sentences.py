"""The model's part in translating: masked sentences in, checked translations out."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from regard.data.batches import batches
from regard.documents.marked import Marked
from regard.documents.masking import Sentence
from regard.documents.restoring import is_intact, restore
from regard.engine.processes import Work
from regard.spec import Options, Task
from regard.spec.usage import MAX_PHRASES
from regard.tasks import flags
from regard.tasks.capitals import with_capitals
from regard.tasks.generate import Generation, Output
from regard.tasks.journal import Journal
from regard.tasks.languages import sides
from regard.tasks.require import Required, unmet
from regard.tasks.runtime import Runtime
from regard.tasks.translation import Doubt, Translation

RETRIED_AT_ONCE = 128  # sentences whose first translations are checked together
LENGTH_FACTOR, LENGTH_SLACK = 3, 10  # bound a translation's tokens by its source's

_Prompt = tuple[list[int], int | None, Required]


class Job(NamedTuple):
    sentence: Sentence
    tokens: list[int]  # with the task's prefix. There are none if the model is not needed
    line: int


class Rendering(NamedTuple):
    content: Marked
    result: Translation


class SentenceTranslator:
    """A sentence is first translated freely. Only if that loses a term or a marker are they required."""

    def __init__(self, runtime: Runtime, task: Task, options: Options, bare: bool) -> None:
        decoding = task.decoding.override(options)
        self._generation = Generation(runtime, decoding)
        self._runtime, self._reader, self._prefix = runtime, sides(runtime, task)[0], task.prefix
        self._bare, self._max_tokens, self._target = bare, options.get("max_tokens"), task.target
        self._mends = not bare and not decoding.stop  # the tokens run on past a stop string
        self._ratio = flags.expected_ratio(task.source, task.target)
        self._prefix_length = len(self.tokenise(""))
        self.decoding = decoding
        self.work: Work[Job, Output] = self._outputs

    def tokenise(self, text: str) -> list[int]:
        return next(self._reader.tokenise([self._reader.plausible(self._prefix + text)]))

    def fingerprint(self) -> str:
        """Differs between settings, and through a trial translation between weights and precisions."""
        (trial,) = self._outputs([Job(Sentence(Marked(""), ""), self.tokenise("A trial, 1 2 3."), 0)])
        return repr((self.decoding, self._bare, self._max_tokens, trial))

    def outputs(self, jobs: Iterable[Job], journal: Journal | None) -> Iterator[Output]:
        if journal is None:
            yield from self.work(jobs)
            return
        jobs = iter(jobs)
        for job in jobs:
            if output := journal.recall(_question(job)):
                yield output
                continue
            rest, again = itertools.tee(itertools.chain([job], jobs))
            for job, output in zip(rest, self.work(again), strict=True):
                journal.record(_question(job), output)
                yield output

    def _outputs(self, jobs: Iterable[Job]) -> Iterator[Output]:
        jobs, again = itertools.tee(jobs)
        firsts = zip(jobs, self._generation.run(self._prompt(job.tokens, ()) for job in again), strict=True)
        for batch in batches(firsts, RETRIED_AT_ONCE):
            retries = [self._retry(job.sentence, output) for job, output in batch]
            seconds = self._generation.run(filter(None, retries))
            yield from (next(seconds) if retry else first for (_, first), retry in zip(batch, retries, strict=True))

    def _retry(self, sentence: Sentence, best: Output) -> _Prompt | None:
        if self.decoding.temperature or not (sentence.terms or sentence.slots):
            return None
        texts = [output.text for output in (best, *best.alternatives)]
        if all(is_intact(sentence, text) and not unmet(sentence.required, text) for text in texts):
            return None
        markers = tuple((slot.marker,) for slot in sentence.slots)
        require = (sentence.required + markers)[: MAX_PHRASES - len(self.decoding.require)]
        return self._prompt(self.tokenise(sentence.hinted(best.text)), require)

    def _prompt(self, tokens: list[int], require: Required) -> _Prompt:
        if self._bare:
            return tokens, None, require
        asked = sum(len(forms[0]) for forms in self.decoding.require)  # a token is at least a character
        bound = LENGTH_FACTOR * (len(tokens) - self._prefix_length) + LENGTH_SLACK + asked
        bound = max(bound, self.decoding.min_tokens + 1)
        return tokens, min(bound, self._max_tokens or bound), require

    def render(self, job: Job, output: Output) -> Rendering:
        sentence = job.sentence
        is_misspelt = self._runtime.tokenizer.unknown_token in output.tokens
        if (
            is_misspelt
            and self._mends
            and (mended := with_capitals(output.tokens, self._runtime.tokenizer, self._target))
        ):
            output, is_misspelt = replace(output, text=mended), False
        content = restore(sentence, output.text)
        found = flags.text_flags(sentence.text, output, self._ratio)
        missing = unmet(self.decoding.require + sentence.required, output.text)
        if missing:
            found.append("term")
        if not is_intact(sentence, output.text):
            found.append("markup")
        if is_misspelt:
            found.append("spelling")
        confidence, text, doubts = (
            output.confidence * flags.FLAG_FACTOR ** len(found),
            content.render(),
            tuple[Doubt, ...](),
        )
        if confidence < flags.UNSURE and not found:
            found.append("unsure")
        if found:
            doubts = (Doubt(confidence, job.line, tuple(found), sentence.source.render().strip(), text.strip()),)
        result = Translation(
            text,
            output.tokens,
            output.finish_reason,
            output.score,
            output.logprobs,
            output.prompt_tokens,
            unmet=missing,
            confidence=confidence,
            flags=tuple(found),
            doubts=doubts,
        )
        return Rendering(content, result)


def _question(job: Job) -> object:
    """All that a sentence's output depends on, beside the settings."""
    return job.tokens, job.sentence.terms, [slot.kind for slot in job.sentence.slots]
