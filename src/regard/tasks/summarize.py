"""Summaries. A text that is longer than the model reads is summarised in parts, so that none of it is left out."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from regard.data.words import check_text
from regard.documents import sentences
from regard.documents.marked import Marked
from regard.engine.search import Request
from regard.spec import Options, Task
from regard.tasks.generate import Generation, Output
from regard.tasks.require import Required
from regard.tasks.runtime import Runtime

LONGEST_SOURCE = 1024  # tokens, for a model whose positions set no limit and that names none
FULLNESS = 0.95  # of a part, on average, which leaves room to end it with a sentence


class Part(NamedTuple):
    start: int  # of what it covers, in characters of the original
    end: int
    text: str


@dataclass(frozen=True)
class Summary(Output):
    """`text` joins the summaries of the `parts`, and `confidence` is that of the weakest."""

    parts: tuple[Part, ...] = ()


class _Piece(NamedTuple):
    start: int
    end: int
    tokens: list[int]


class _Modest(Generation):
    """Held to a checkpoint's least length, the summary of a short text would be filled out with inventions."""

    def request(
        self, tokens: list[int], max_tokens: int | None = None, require: Required = (), sample: int = 0
    ) -> Request:
        request, least = super().request(tokens, max_tokens, require, sample), len(tokens) // 2
        if request.decoding.min_tokens <= least:
            return request
        return replace(request, decoding=replace(request.decoding, min_tokens=least))


def summarize(runtime: Runtime, texts: Iterable[str], options: Options) -> Iterator[Summary]:
    runtime.require("summarize")
    own = (task for task in runtime.usage.tasks if task.name == "summarization")
    task = next(own, Task("summarization", decoding=runtime.usage.decoding))
    kind = _Modest if options.get("min_tokens") is None else Generation
    generation = kind(runtime, task.decoding.override(options))
    documents, again = itertools.tee(_pieces(runtime, task, check_text(text)) for text in texts)
    outputs = generation.run((piece.tokens, None, ()) for pieces in again for piece in pieces)
    return (_ranked(pieces, [next(outputs) for _ in pieces]) for pieces in documents)


def _pieces(runtime: Runtime, task: Task, text: str) -> list[_Piece]:
    if not text.strip():
        return []
    assert runtime.spec.encoder
    limit = min(runtime.spec.encoder.context, task.max_source or LONGEST_SOURCE)
    whole = next(runtime.tokenise([task.prefix + text]))
    if len(whole) <= limit:
        return [_Piece(0, len(text), whole)]
    before, after = runtime.tokenizer.frame
    before = before + next(runtime.tokenise([task.prefix.rstrip()], framed=False))
    tokens, offsets = runtime.tokenizer.locate(text, framed=False)
    ends = [end for _, end in offsets]
    starts = itertools.accumulate(len(sentence.text) for sentence in sentences.split(Marked(text), task.source or "en"))
    cuts = _cuts(len(tokens), [bisect.bisect(ends, start) for start in starts], limit - len(before) - len(after))
    places = [0, *(offsets[cut][0] for cut in cuts[1:-1]), len(text)]
    return [
        _Piece(*span, before + tokens[first:end] + after)
        for span, (first, end) in zip(itertools.pairwise(places), itertools.pairwise(cuts), strict=True)
    ]


def _cuts(length: int, sentence_starts: Sequence[int], room: int) -> list[int]:
    """From 0 to the length, in steps of at most `room` that are about even, and between sentences where they can be."""
    cuts, room = [0], max(1, room)
    while (left := length - cuts[-1]) > room:
        step = max(1, left // math.ceil(left / (FULLNESS * room)))
        first, end = (bisect.bisect(sentence_starts, cuts[-1] + reach) for reach in (step // 2, room))
        cuts.append(min(sentence_starts[first:end] or [cuts[-1] + step], key=lambda at: abs(at - cuts[-1] - step)))
    return [*cuts, length]


def _ranked(pieces: Sequence[_Piece], outputs: Sequence[Output]) -> Summary:
    ranks = zip(*((output, *output.alternatives) for output in outputs), strict=False)
    best, *others = [_joined(pieces, rank) for rank in ranks] or [Summary("", [], "stop")]
    return replace(best, alternatives=tuple(others))


def _joined(pieces: Sequence[_Piece], outputs: Sequence[Output]) -> Summary:
    parts = tuple(Part(*piece[:2], output.text.strip()) for piece, output in zip(pieces, outputs, strict=True))
    return Summary(
        " ".join(part.text for part in parts if part.text),
        [token for output in outputs for token in output.tokens],
        "length" if any(output.finish_reason == "length" for output in outputs) else "stop",
        None if outputs[0].score is None else sum(output.score or 0 for output in outputs),
        None if outputs[0].logprobs is None else [value for output in outputs for value in output.logprobs or ()],
        sum(output.prompt_tokens for output in outputs),
        unmet=tuple(phrase for phrase in outputs[0].unmet if all(phrase in output.unmet for output in outputs)),
        confidence=min(output.confidence for output in outputs),
        parts=parts,
    )
