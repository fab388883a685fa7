"""Labels for the words of a text, such as the names in it."""

import itertools
import re
import unicodedata
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from regard.data.words import LETTER, check_text
from regard.tasks.classify import logits
from regard.tasks.runtime import Runtime
from regard.tasks.windows import Vectors, Window, even_slices

MARGIN = 8  # a window of a long text spends one part in so many, at each end, on context alone
OUTSIDE = "O"

_TAG = re.compile(r"([BIESLU])[-_](.+)")  # beginning, inside, end and single; or last and unit


class Span(NamedTuple):
    """A labelled part of a text, which is `text[start:end]` of the whole."""

    label: str
    score: float  # the mean probability of its words' tags
    start: int  # in characters
    end: int
    text: str


class Word(NamedTuple):
    tag: str
    score: float
    start: int
    end: int


def tag(runtime: Runtime, texts: Iterable[str], spaced: bool = False) -> Iterator[list[Span]]:
    """A word takes the tag of its first token. A long text is read in windows that overlap.

    In a `spaced` text, the words are just what lies between the spaces.
    """
    runtime.require("tag")
    assert runtime.spec.classifier
    names = runtime.spec.classifier.labels

    def spans_of(text: str, offsets: list[tuple[int, int]], rows: Vectors) -> list[Span]:
        best, scores = rows.argmax(1).tolist(), scipy.special.softmax(rows, axis=1).max(1).tolist()
        words = (Word(names[best[at]], scores[at], start, end) for at, start, end in _words(text, offsets, spaced))
        return [
            Span(label, sum(word.score for word in run) / len(run), start, end, text[start:end])
            for label, run in entities(words)
            for start, end in [(run[0].start, run[-1].end)]
        ]

    return (spans_of(*read) if read[1] else [] for read in _token_logits(runtime, texts))


def _token_logits(runtime: Runtime, texts: Iterable[str]) -> Iterator[tuple[str, list[tuple[int, int]], Vectors]]:
    """Each text, where its tokens lie, and their logits."""
    before, after = runtime.tokenizer.frame
    room = max(1, runtime.spec.last_stack.context - len(before) - len(after))
    layouts: deque[tuple[int, slice]] = deque()  # of the windows under way: their rows, and those to keep

    def located(text: str) -> tuple[str, list[int], list[tuple[int, int]], list[slice]]:
        tokens, offsets = runtime.tokenizer.locate(check_text(text), framed=False)
        core = room if len(tokens) <= room else room - 2 * (room // MARGIN)
        return text, runtime.ids(tokens), offsets, even_slices(len(tokens), core) if tokens else []

    def windows(tokens: list[int], cores: list[slice]) -> Iterator[Window]:
        for core in cores:
            first, end = max(0, core.start - room // MARGIN), core.stop + room // MARGIN
            window, skip = before + tokens[first:end] + after, len(before) - first
            layouts.append((len(window), slice(core.start + skip, core.stop + skip)))
            yield Window(window)

    def kept(blocks: Iterable[Vectors]) -> Iterator[Vectors]:
        for block in blocks:
            while len(block):
                length, core = layouts.popleft()
                yield block[core]
                block = block[length:]

    asked, again = itertools.tee(map(located, texts))
    rows = kept(logits(runtime, (window for _, tokens, _, cores in again for window in windows(tokens, cores))))
    for text, _, offsets, cores in asked:
        yield text, offsets, np.concatenate([next(rows) for _ in cores] or [np.empty((0, 0), np.float32)])


def _words(text: str, offsets: Sequence[tuple[int, int]], spaced: bool) -> list[tuple[int, int, int]]:
    """Each word's first token, start and end. In a script without spaces, each token is a word."""
    words: list[tuple[int, int, int]] = []
    for token, (start, end) in enumerate(offsets):
        piece = text[start:end]
        start, end = end - len(piece.lstrip()), start + len(piece.rstrip())
        if start >= end:
            continue
        while end < len(text) and _is_mark(text[end]):  # a tokenizer may have dropped the accent
            end += 1
        if words and (start < words[-1][2] or (start == words[-1][2] and (spaced or _joins(text, start)))):
            words[-1] = (*words[-1][:2], max(end, words[-1][2]))
        else:
            words.append((token, start, end))
    return words


def _is_mark(character: str) -> bool:
    return unicodedata.category(character)[0] == "M"


def _joins(text: str, place: int) -> bool:
    return bool(LETTER.match(text, place) and (LETTER.match(text, place - 1) or _is_mark(text[place - 1])))


def entities(words: Iterable[Word]) -> list[tuple[str, list[Word]]]:
    """Joins words as their tags say. A tag with no prefix, such as a part of speech, stands for one word."""
    found: list[tuple[str, list[Word]]] = []
    unfinished = None  # the label that the next word may continue
    for word in words:
        prefix, label = match.groups() if (match := _TAG.fullmatch(word.tag)) else ("S", word.tag)
        if prefix in "IEL" and label == unfinished:
            found[-1][1].append(word)
        elif word.tag != OUTSIDE:
            found.append((label, [word]))
        unfinished = label if prefix in "BI" else None
    return found
