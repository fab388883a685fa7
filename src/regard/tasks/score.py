"""How likely a model finds given text."""

import itertools
from collections.abc import Iterable, Iterator

import torch

from regard.errors import RegardError
from regard.tasks.generate import Prompt
from regard.tasks.languages import Languages, sides, task_for
from regard.tasks.runtime import Runtime


def score(
    runtime: Runtime, texts: Iterable[Prompt], sources: Iterable[Prompt] | None, languages: Languages | None = None
) -> Iterator[list[float]]:
    """Each token's log-probability, given its source or context. With neither, the first token is the context.

    With `languages`, each text is a translation, and both sides get the prefix or the marks that translating gives.
    """
    runtime.require("score")
    spec, start = runtime.spec, runtime.usage.start_token or 0
    if spec.encoder and sources is None:
        raise RegardError("An encoder-decoder scores a text against a source. Give `sources`.")
    task = task_for(runtime, languages) or next(iter(runtime.usage.tasks), None)
    if task and languages and sources is not None:
        sources = (task.prefix + source if isinstance(source, str) else source for source in sources)
    elif task and task.marks == "both":
        texts = map(_as_ids, texts)
    reader, writer = sides(runtime, task)

    def pairs() -> Iterator[tuple[list[int], list[int] | None, int]]:
        """The decoder's tokens, the encoder's, and how many of the former to score."""
        targets = writer.tokenise(map(writer.plausible, texts), framed=sources is None or spec.encoder is not None)
        if sources is None:
            yield from ((tokens, None, max(0, len(tokens) - 1)) for tokens in targets)
            return
        contexts = reader.tokenise(map(reader.plausible, sources), control=not languages)
        for tokens, source in itertools.zip_longest(targets, contexts):
            if tokens is None or source is None:
                raise RegardError("There must be as many sources as texts.")
            if not source:
                raise RegardError("A source is empty. Give it at least one token.")
            yield ([start, *tokens], source, len(tokens)) if spec.encoder else (source + tokens, None, len(tokens))

    def checked(
        items: Iterable[tuple[list[int], list[int] | None, int]],
    ) -> Iterator[tuple[list[int], list[int] | None]]:
        for tokens, source, count in items:
            spec.last_stack.check_length(len(tokens) - 1, "A text")
            if spec.encoder and source:
                spec.encoder.check_length(len(source), "A source")
            if count:
                yield tokens, source

    wanted, again = itertools.tee(pairs())
    scores = runtime.engine.score(checked(again))
    return (next(scores)[-count:].tolist() if count else [] for _, _, count in wanted)


def _as_ids(text: Prompt) -> Prompt:
    if isinstance(text, str):
        raise RegardError("This model marks each text with its language. Give `languages`, such as ('en', 'de').")
    return text


def logits(runtime: Runtime, token_ids: object, source_ids: object) -> torch.Tensor:
    runtime.require("logits")
    spec, tokens = runtime.spec, runtime.ids(token_ids)
    if (source_ids is not None) != (spec.kind == "encoder-decoder"):
        raise RegardError("An encoder-decoder needs `source_ids`, and other models take none.")
    source = None if source_ids is None else runtime.ids(source_ids)
    if not tokens or source == []:
        raise RegardError("A sequence is empty. Give at least one token id.")
    spec.last_stack.check_length(len(tokens), "The sequence")
    if spec.encoder and source:
        spec.encoder.check_length(len(source), "The source")
    return torch.from_numpy(runtime.engine.logits(tokens, source))
