"""The tasks as methods of a model."""

import abc
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Unpack, overload

import numpy as np
import torch
from numpy.typing import NDArray

from regard.documents.formats import Format
from regard.documents.glossary import Terms
from regard.spec import Options
from regard.tasks import classify, embed, fill_mask, generate, score, summarize, tag
from regard.tasks.chat import Messages, chat_prompt
from regard.tasks.classify import Choices, Label
from regard.tasks.generate import Output, Prompt
from regard.tasks.languages import Languages
from regard.tasks.runtime import Runtime
from regard.tasks.shapes import each_of, in_kind, in_kind_with_refusals
from regard.tasks.streaming import Stream
from regard.tasks.summarize import Summary
from regard.tasks.tag import Span
from regard.tasks.transcribe import Transcriber, Transcript
from regard.tasks.translate import Translator
from regard.tasks.translation import Translation
from regard.tasks.windows import Vectors

if TYPE_CHECKING:
    from PIL.Image import Image

type Input = str | os.PathLike[str] | Image | NDArray[Any] | torch.Tensor
type Recording = os.PathLike[str] | NDArray[np.floating]


class Tasks(abc.ABC):
    """One input gives one result, a list gives a list, and an iterator gives one that reads ahead only a little."""

    @property
    @abc.abstractmethod
    def runtime(self) -> Runtime: ...

    @property
    def abilities(self) -> list[str]:
        """The names of the tasks that this model can do."""
        return self.runtime.abilities

    @overload
    def generate(self, prompts: str | list[int], **options: Unpack[Options]) -> Output: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompts: Iterator[Prompt], **options: Unpack[Options]) -> Iterator[Output]: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompts: Iterable[Prompt], **options: Unpack[Options]) -> list[Output]: ...
    def generate(self, prompts: Any, **options: Unpack[Options]) -> Any:
        """Continues each prompt: text or token ids. For an encoder-decoder, the prompt is the source as it stands."""
        runtime = self.runtime
        decoding = runtime.usage.decoding.override(options)
        return in_kind(prompts, lambda items: generate.generate(runtime, items, decoding))

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """The text that `generate` would give, in pieces as it is written."""
        runtime = self.runtime
        return Stream(runtime, prompt, runtime.usage.decoding.override(options))

    def chat(self, messages: Messages | str, **options: Unpack[Options]) -> Output:
        """The reply to a conversation. What its earlier turns left in the cache is not computed again."""
        return self.generate(self.chat_prompt(messages), **options)

    def chat_prompt(self, messages: Messages | str) -> list[int]:
        """The token ids that `chat` continues. Give them to `stream` to have the reply in pieces."""
        return chat_prompt(self.runtime, messages)

    @overload
    def translate(  # type: ignore[overload-overlap]
        self,
        texts: str,
        source: str | None = None,
        target: str | None = None,
        *,
        glossary: Terms | None = None,
        format: Format = "text",
        column: str | None = None,
        bare: bool = False,
        **options: Unpack[Options],
    ) -> Translation: ...
    @overload
    def translate(  # type: ignore[overload-overlap]
        self,
        texts: Iterator[str],
        source: str | None = None,
        target: str | None = None,
        *,
        glossary: Terms | None = None,
        format: Format = "text",
        column: str | None = None,
        bare: bool = False,
        **options: Unpack[Options],
    ) -> Iterator[Translation]: ...
    @overload
    def translate(
        self,
        texts: Iterable[str],
        source: str | None = None,
        target: str | None = None,
        *,
        glossary: Terms | None = None,
        format: Format = "text",
        column: str | None = None,
        bare: bool = False,
        **options: Unpack[Options],
    ) -> list[Translation]: ...
    def translate(
        self,
        texts: Any,
        source: str | None = None,
        target: str | None = None,
        *,
        glossary: Terms | None = None,
        format: Format = "text",
        column: str | None = None,
        bare: bool = False,
        **options: Unpack[Options],
    ) -> Any:
        """Translates each text, sentence by sentence. A model with one language pair needs no `source` or `target`.

        Layout, code, addresses, tags and placeholders come out unchanged. With `bare`, the model is given each text
        as it stands.
        """
        translator = Translator(self.runtime, source, target, options, glossary, bare)
        return in_kind(texts, lambda items: translator.texts(items, format, column))

    @overload
    def summarize(self, texts: str, **options: Unpack[Options]) -> Summary: ...  # type: ignore[overload-overlap]
    @overload
    def summarize(self, texts: Iterator[str], **options: Unpack[Options]) -> Iterator[Summary]: ...  # type: ignore[overload-overlap]
    @overload
    def summarize(self, texts: Iterable[str], **options: Unpack[Options]) -> list[Summary]: ...
    def summarize(self, texts: Any, **options: Unpack[Options]) -> Any:
        """Summarises each text. A long one is covered in parts, and the options hold for each part."""
        return in_kind(texts, lambda items: summarize.summarize(self.runtime, items, options))

    @overload
    def embed(  # type: ignore[overload-overlap]
        self, inputs: Iterator[Input], truncate: bool = False, prefix: str | None = None
    ) -> Iterator[Vectors]: ...
    @overload
    def embed(self, inputs: Input | Iterable[Input], truncate: bool = False, prefix: str | None = None) -> Vectors: ...
    def embed(self, inputs: Any, truncate: bool = False, prefix: str | None = None) -> Any:
        """A float32 vector for each input. A long text is covered in windows, or with `truncate` by the first.

        `prefix`, such as "query: ", starts each window. By default it is the checkpoint's, if that has one.
        """
        runtime = self.runtime
        vectors = in_kind_with_refusals(
            inputs, lambda items: embed.embed_each(runtime, items, truncate, prefix), runtime.dimensions
        )
        if isinstance(vectors, list):
            return np.array(vectors, np.float32).reshape(-1, embed.vector_size(runtime))
        return vectors

    @overload
    def classify(  # type: ignore[overload-overlap]
        self,
        inputs: "str | os.PathLike[str] | Image",
        labels: Iterable[str] | None = None,
        *,
        template: str | None = None,
        multiple: bool = False,
        truncate: bool = False,
    ) -> list[Label]: ...
    @overload
    def classify(  # type: ignore[overload-overlap]
        self,
        inputs: Iterator[Input | tuple[str, str]],
        labels: Iterable[str] | None = None,
        *,
        template: str | None = None,
        multiple: bool = False,
        truncate: bool = False,
    ) -> Iterator[list[Label]]: ...
    @overload
    def classify(
        self,
        inputs: Iterable[Input | tuple[str, str]],
        labels: Iterable[str] | None = None,
        *,
        template: str | None = None,
        multiple: bool = False,
        truncate: bool = False,
    ) -> list[list[Label]]: ...
    def classify(
        self,
        inputs: Any,
        labels: Iterable[str] | None = None,
        *,
        template: str | None = None,
        multiple: bool = False,
        truncate: bool = False,
    ) -> Any:
        """Each input's labels, best first. In a list, a tuple of two texts is one pair.

        A model that judges entailment, or has two towers, chooses among any `labels`, each put into the `template`.
        With `multiple`, each is scored by itself.
        """
        runtime, choices = self.runtime, Choices.of(labels, template, multiple)
        return in_kind_with_refusals(
            inputs, lambda items: classify.classify(runtime, items, choices, truncate), runtime.dimensions
        )

    @overload
    def tag(self, texts: str) -> list[Span]: ...  # type: ignore[overload-overlap]
    @overload
    def tag(self, texts: Iterator[str]) -> Iterator[list[Span]]: ...  # type: ignore[overload-overlap]
    @overload
    def tag(self, texts: Iterable[str]) -> list[list[Span]]: ...
    def tag(self, texts: Any) -> Any:
        """The labelled spans of each text, such as names, with their character offsets."""
        return in_kind(texts, lambda items: tag.tag(self.runtime, items))

    @overload
    def fill_mask(self, texts: str, top: int = 5) -> list[list[Label]]: ...  # type: ignore[overload-overlap]
    @overload
    def fill_mask(self, texts: Iterator[str], top: int = 5) -> Iterator[list[list[Label]]]: ...  # type: ignore[overload-overlap]
    @overload
    def fill_mask(self, texts: Iterable[str], top: int = 5) -> list[list[list[Label]]]: ...
    def fill_mask(self, texts: Any, top: int = 5) -> Any:
        """For each `[MASK]` or `<mask>` in a text, the likeliest tokens, best first."""
        return in_kind(texts, lambda items: fill_mask.fill_mask(self.runtime, items, top))

    @overload
    def transcribe(  # type: ignore[overload-overlap]
        self, recordings: Recording, language: str | None = None, translate: bool = False, **options: Unpack[Options]
    ) -> Transcript: ...
    @overload
    def transcribe(  # type: ignore[overload-overlap]
        self,
        recordings: Iterator[Recording],
        language: str | None = None,
        translate: bool = False,
        **options: Unpack[Options],
    ) -> Iterator[Transcript]: ...
    @overload
    def transcribe(
        self,
        recordings: Iterable[Recording],
        language: str | None = None,
        translate: bool = False,
        **options: Unpack[Options],
    ) -> list[Transcript]: ...
    def transcribe(
        self, recordings: Any, language: str | None = None, translate: bool = False, **options: Unpack[Options]
    ) -> Any:
        """The speech in each recording, of any length; or with `translate`, its meaning in English."""
        return in_kind_with_refusals(recordings, Transcriber(self.runtime, language, translate, options).transcripts, 1)

    def score(self, texts: Any, sources: Any = None, *, languages: Languages | None = None) -> Any:
        """The log-probability of each token of each text, as a list of floats.

        `sources` are an encoder-decoder's inputs, or the contexts that a decoder's texts continue. A decoder with
        no context scores all tokens but the first. With `languages`, the texts are scored as translations.
        """
        given = None if sources is None else each_of(sources)
        return in_kind(texts, lambda items: score.score(self.runtime, items, given, languages))

    def logits(self, token_ids: Sequence[int], source_ids: Sequence[int] | None = None) -> torch.Tensor:
        """`[length, vocabulary]` for one sequence."""
        return score.logits(self.runtime, token_ids, source_ids)
