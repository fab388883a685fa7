"""Translation of whole documents, as a stream: passages, to sentences, through the model and back."""

import contextlib
import functools
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence

from regard.data.words import check_text, has_words
from regard.documents import sentences
from regard.documents.formats import Format, check_format, read_document
from regard.documents.glossary import Glossary, Terms
from regard.documents.marked import Document, Marked, Passage
from regard.documents.masking import Masker, Sentence
from regard.documents.restoring import restore
from regard.engine.processes import sharing
from regard.errors import RegardError
from regard.spec import Options
from regard.spec.part import checked
from regard.tasks.journal import Journal
from regard.tasks.languages import sides, translation_task
from regard.tasks.require import is_shortlisted
from regard.tasks.runtime import Runtime
from regard.tasks.sentences import Job, Rendering, SentenceTranslator
from regard.tasks.translation import Translation, best_with_alternatives, merged

MAX_SOURCE_TOKENS = 160  # in a sentence. Models are trained on few that are longer, and drop parts of them
MAX_REQUIRED = 16  # markers and terms in a sentence
MAX_UNCUT = 8192  # characters in a passage that `require` keeps from being cut into sentences
STEPS_AT_ONCE = 1 << 15  # bounds what is held while the engine reads ahead through lines that need no model

_Step = Job | Passage | str | None  # a passage follows its sentences' jobs, and None ends a text
_Ranked = Sequence[Translation]  # the n best


class Translator:
    """One call's settings. A sentence's translation depends on nothing but these and that sentence."""

    def __init__(
        self,
        runtime: Runtime,
        source: str | None,
        target: str | None,
        options: Options,
        glossary: Terms | None = None,
        bare: bool = False,
    ) -> None:
        self.task = translation_task(runtime, source, target)
        self._model, self._bare = SentenceTranslator(runtime, self.task, options, checked(bare, bool, "bare")), bare
        terms, writer = Glossary({} if glossary is None else glossary), sides(runtime)[1]
        self._masker = Masker(runtime.tokenizer.lacking, terms, functools.partial(is_shortlisted, writer))
        if glossary and (bare or self._model.decoding.temperature):
            raise RegardError("A glossary cannot be enforced on bare or sampled translation. Leave one of them out.")
        contexts = [stack.context for stack in (runtime.spec.encoder, runtime.spec.decoder) if stack]
        self._max_tokens = min(MAX_SOURCE_TOKENS, min(contexts) * 2 // 3)

    def fingerprint(self) -> str:
        return self._model.fingerprint()

    @contextlib.contextmanager
    def across_processes(self) -> Iterator[bool]:
        """Under torchrun, shares the sentences out. Says whether this is the process that reads and writes."""
        with sharing(self._model.work) as work:
            self._model.work = work or self._model.work
            yield work is not None

    def texts(self, texts: Iterable[str], format: Format = "text", column: str | None = None) -> Iterator[Translation]:
        """One result for each text, which is a whole document."""
        check_format(format, column)
        return self._texts(texts, format, column)

    def lines(
        self, lines: Iterable[str], format: Format, column: str | None = None, journal: Journal | None = None
    ) -> Iterator[Translation | str]:
        """One document, from lines with their ends: each passage's result, and the text that is copied between."""
        steps = self._steps(self._read(lines, format, column))
        return (item if isinstance(item, str) else item[0] for item in self._run(steps, journal) if item)

    def _texts(self, texts: Iterable[str], format: Format, column: str | None) -> Iterator[Translation]:
        def steps() -> Iterator[_Step]:
            for text in map(check_text, texts):
                if self._bare and format == "text":
                    yield from self._steps([Passage(Marked(text), 1)])
                else:
                    yield from self._steps(self._read(io.StringIO(text, newline=""), format, column))
                yield None

        held: list[_Ranked | str] = []
        for item in self._run(steps(), None):
            if item is not None:
                held.append(item)
                continue
            ranks = range(max((len(part) for part in held if not isinstance(part, str)), default=1))
            yield best_with_alternatives([_document(held, rank) for rank in ranks])
            held = []

    def _read(self, lines: Iterable[str], format: Format, column: str | None) -> Document:
        if self._bare and format != "text":
            raise RegardError(f"Bare translation takes plain text, not {format}. Give the format 'text'.")
        return read_document(lines, format, column, self.task.target)

    def _steps(self, document: Document) -> Iterator[_Step]:
        for item in document:
            if isinstance(item, Passage):
                yield from self._jobs(item)
            if item:
                yield item

    def _jobs(self, passage: Passage) -> Iterator[Job]:
        content, line = passage.content, passage.line
        if self._bare:
            text = content.render()
            sentence = Sentence(Marked(text), text) if has_words(text) else Sentence(Marked(text), "", Marked(text))
            yield Job(sentence, self._model.tokenise(text) if sentence.text else [], line)
        elif self._model.decoding.require:  # nothing says which sentence should have the phrases
            if len(content.text) > MAX_UNCUT:
                raise RegardError(
                    f"Line {line} is over the limit of {MAX_UNCUT:,} characters for `require`. Use a glossary."
                )
            yield from self._masked(content, line, may_cut=False)
        else:
            for source in sentences.split(content, self.task.source or "en"):
                yield from self._masked(source, line, may_cut=True)

    def _masked(self, source: Marked, line: int, may_cut: bool) -> Iterator[Job]:
        sentence = self._masker.mask(source)
        tokens = self._model.tokenise(sentence.text) if sentence.needs_model else []
        is_too_much = len(tokens) > self._max_tokens or len(sentence.slots) + len(sentence.terms) > MAX_REQUIRED
        if is_too_much and may_cut and len(source.text) > 1:
            for half in sentences.halves(source):
                yield from self._masked(half, line, may_cut)
        else:
            yield Job(sentence, tokens, line)

    def _run(self, steps: Iterator[_Step], journal: Journal | None) -> Iterator[_Ranked | str | None]:
        held: list[list[Rendering]] = []
        for first in steps:
            chunk, again = itertools.tee(itertools.chain([first], itertools.islice(steps, STEPS_AT_ONCE)))
            outputs = self._model.outputs((step for step in again if isinstance(step, Job) and step.tokens), journal)
            for step in chunk:
                if isinstance(step, Passage):
                    yield [_passage(step, held, rank) for rank in range(max(map(len, held)))]
                    held = []
                elif not isinstance(step, Job):
                    yield step
                elif step.tokens:
                    best = next(outputs)
                    held.append([self._model.render(step, output) for output in (best, *best.alternatives)])
                else:
                    content = restore(step.sentence, step.sentence.text)
                    held.append([Rendering(content, Translation(content.render(), [], "stop"))])


def _passage(passage: Passage, renderings: Sequence[Sequence[Rendering]], rank: int) -> Translation:
    """The nth best of a passage is made of the nth best of each sentence that has one."""
    chosen = [ranked[rank % len(ranked)] for ranked in renderings]
    content = sentences.rejoin([rendering.content for rendering in chosen])
    return merged([rendering.result for rendering in chosen], passage.write(content))


def _document(parts: Sequence[_Ranked | str], rank: int) -> Translation:
    chosen = [part if isinstance(part, str) else part[rank % len(part)] for part in parts]
    text = "".join(part if isinstance(part, str) else part.text for part in chosen)
    return merged([part for part in chosen if not isinstance(part, str)], text)
