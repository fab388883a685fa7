"""Tokenised examples on disk, and the batch of each step as a function of the seed and the step's number."""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from regard.data.batches import batches

Ids = NDArray[np.int32]
Indices = NDArray[np.int64]

SHUFFLED_AT_ONCE = 1 << 20  # examples. More are dealt out like cards, and each hand is shuffled by itself
_START, _SOURCE_LENGTH, _LENGTH, _LABEL = range(4)


class Example(NamedTuple):
    tokens: Ids | list[int]  # ~id stands for one that is not learnt, as in a prompt, or has a pair's second type
    source: Ids | list[int] = []  # noqa: RUF012
    label: int = 0
    pixels: NDArray[np.uint8] | None = None  # flat. `tokens` or `source` then has a zero for each patch


def write_corpus(path: Path, examples: Iterable[Example]) -> None:
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(path.with_suffix(end).open("wb")) for end in (".tokens", ".index", ".pixels")]
        tokens, index, pixels = files
        for batch in batches(examples, 1 << 18, _size):
            pixels.writelines(each.pixels.data for each in batch if each.pixels is not None)
            rows = np.array([(0, len(each.source), len(each.tokens), each.label) for each in batch], np.int64)
            sizes = rows[:, _SOURCE_LENGTH] + rows[:, _LENGTH]
            rows[:, _START] = tokens.tell() // 4 + sizes.cumsum() - sizes
            index.write(rows.tobytes())
            ids = itertools.chain.from_iterable(part for each in batch for part in (each.source, each.tokens))
            tokens.write(np.fromiter(ids, np.int32).tobytes())
        for file in files:
            file.flush()
            os.fsync(file.fileno())


def _size(example: Example) -> int:
    return 1 + len(example.tokens) + (0 if example.pixels is None else len(example.pixels) // 64)


def _mapped(path: Path, dtype: type) -> NDArray[np.generic]:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)


def read_tokens(path: Path) -> Ids:
    return _mapped(path.with_suffix(".tokens"), np.int32)  # type: ignore[return-value]


class Corpus:
    """Separate examples."""

    def __init__(self, path: Path) -> None:
        self._tokens, self._index = read_tokens(path), _mapped(path.with_suffix(".index"), np.int64).reshape(-1, 4)
        pixels: NDArray[Any] = _mapped(path.with_suffix(".pixels"), np.uint8)
        self._pixels = pixels.reshape(len(self), -1) if len(pixels) else None

    def __len__(self) -> int:
        return len(self._index)

    def lengths(self, indices: Indices) -> Indices:
        """Of each example's longer side."""
        longest: Indices = np.maximum(self._index[indices, _SOURCE_LENGTH], self._index[indices, _LENGTH])
        return longest

    def examples(self, indices: Indices, phase: float = 0.0) -> list[Example]:
        examples = [
            Example(self._tokens[start + source : start + source + length], self._tokens[start : start + source], label)
            for start, source, length, label in self._index[indices].tolist()
        ]
        if self._pixels is None:
            return examples
        return [each._replace(pixels=pixels) for each, pixels in zip(examples, self._pixels[indices], strict=True)]


class Windows:
    """Running text, cut every `size` tokens. `overlap` more go with each, as the last token's successor does."""

    def __init__(self, tokens: Ids, size: int, overlap: int) -> None:
        self._tokens, self._size, self._overlap = tokens, size, overlap

    def __len__(self) -> int:
        return max(0, math.ceil((len(self._tokens) - self._overlap) / self._size))

    def lengths(self, indices: Indices) -> Indices:
        return np.minimum(self._size, len(self._tokens) - self._overlap - indices * self._size)

    def examples(self, indices: Indices, phase: float = 0.0) -> list[Example]:
        """`phase` moves the cuts by that share of a window, so that each epoch has other ones."""
        last = max(0, len(self._tokens) - self._overlap - self._size)
        starts = np.minimum(indices * self._size + int(phase * self._size), last) if phase else indices * self._size
        starts = np.where(indices, starts, 0)  # or the text's start would be skipped
        return [Example(self._tokens[start : start + self._size + self._overlap]) for start in starts.tolist()]


def count_tokens(corpus: Corpus | Windows) -> int:
    return sum(int(corpus.lengths(_hand(corpus, hand)).sum()) for hand in range(_hands(corpus)))


def _hands(corpus: Corpus | Windows) -> int:
    return math.ceil(len(corpus) / SHUFFLED_AT_ONCE)


def _hand(corpus: Corpus | Windows, hand: int) -> Indices:
    return np.arange(hand, len(corpus), _hands(corpus))


def even_runs(lengths: Indices, count: int) -> list[slice]:
    """Cuts a sequence into so many runs of about equal total length. None is empty, if there are enough to go round."""
    totals, numbers = lengths.cumsum() - lengths / 2, np.arange(count + 1)
    cuts = np.searchsorted(totals, numbers * (lengths.sum() / count))
    cuts = np.minimum(np.maximum.accumulate(cuts - numbers), max(0, len(lengths) - count)) + numbers
    cuts[-1] = max(cuts[-1], len(lengths))
    return [slice(start, end) for start, end in itertools.pairwise(cuts.tolist())]


class Batches:
    """With no padding, there is no need to sort by length: each batch is a fair sample."""

    def __init__(self, corpus: Corpus | Windows, batch_tokens: int, seed: int) -> None:
        self._corpus, self._seed = corpus, seed
        sizes = (corpus.lengths(_hand(corpus, hand)) for hand in range(_hands(corpus)))
        self._counts = np.array([min(len(each), math.ceil(each.sum() / batch_tokens)) for each in sizes])
        self.per_epoch = int(self._counts.sum())
        self._dealt = functools.lru_cache(1)(self._deal)

    def _deal(self, epoch: int, hand: int) -> tuple[Indices, list[slice], float]:
        order = np.random.default_rng([self._seed, epoch, hand]).permutation(_hand(self._corpus, hand))
        phase = np.random.default_rng([self._seed, epoch]).random() if epoch else 0.0
        return order, even_runs(self._corpus.lengths(order), int(self._counts[hand])), phase

    def __getitem__(self, step: int) -> list[Example]:
        epoch, place = divmod(step, self.per_epoch)
        hand = int(np.searchsorted(self._counts.cumsum(), place, "right"))
        order, runs, phase = self._dealt(epoch, hand)
        return self._corpus.examples(order[runs[place - self._counts[:hand].sum()]], phase)
