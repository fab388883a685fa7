"""What the scheduler asks of a search, and the search that follows one sequence: greedy or sampled."""

import abc
import enum
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from regard.engine.phrases import Phrase, WordParts
from regard.engine.rules import Rules
from regard.errors import RegardError
from regard.kernels.cpu.sampling import MOST_BARRED
from regard.spec import Decoding

NOT_NUMBERS = "The model gave values that are not numbers. Its weights hold NaN or infinity."
NONE_BARRED = (-1,) * MOST_BARRED
GREEDY = (0.0, 0.0, 1.0, 0.0, 0.0, *NONE_BARRED)  # as a row of `ops.choose`'s sampling
LOOKUP_SIZES = (3, 2)  # of the n-grams by which a draft is found in earlier text, tried in this order


@dataclass(frozen=True)
class Request:
    prompt: list[int]  # for the decoder
    source: list[int] | None  # for the encoder
    decoding: Decoding
    max_tokens: int
    end_tokens: tuple[int, ...]
    seed: int = 0
    stops: Callable[[Sequence[int]], bool] | None = None  # whether these new tokens end in a stop string
    phrases: tuple[Phrase, ...] = ()  # that must appear
    word_parts: WordParts = WordParts()  # noqa: RUF009 (immutable)
    rivals: int = 0  # how many of the likeliest tokens to note at each place, if the search follows one sequence


class Certain(NamedTuple):
    """A token that no later step can take back."""

    token: int
    logprob: float
    rivals: Sequence[tuple[int, float]] = ()  # the model's own likeliest tokens here, and their log-probabilities


class Hypothesis(NamedTuple):
    tokens: list[int]  # new ones only, with the end token if there is one
    logprobs: list[float]  # the model's own, before any penalty or temperature
    score: float
    finish_reason: Literal["stop", "length"]


class Candidates(NamedTuple):
    """For each of a request's rows in a step, the best next tokens, best first."""

    tokens: list[list[int]]
    scores: list[list[float]]  # log-probabilities after the request's rules
    logprobs: list[list[float]]
    rate: Callable[[int, int], tuple[float, float]] | None = None  # any row and token's score and log-probability


class Needs(enum.IntEnum):
    """How much a search needs to know of each step's logits. The less, the faster."""

    ORDER = 0  # which tokens are best, and their log-probabilities roughly
    SCORES = 1  # those exactly
    DRAW = 2  # one token drawn at random, and its log-probability roughly
    LOGITS = 3  # whole rows


class Search(abc.ABC):
    """At first the model is fed `sequence`. A search that branches then sets `parents` and `fed` for each step."""

    rows = 1  # the most that one step takes
    parents: list[int] | None = None  # for each token of `fed`, the row of the last step that it continues
    fed: list[int]
    costs: Sequence[float] = (0.0,)  # by which its rows compete, if it has several

    def __init__(self, request: Request) -> None:
        self.request, self.decoding, self.rules = request, request.decoding, Rules(request.decoding)
        self.sequence = list(request.prompt)
        self.written = 0  # new tokens so far, in each sequence
        self.results: list[Hypothesis] | None = None
        self.edits = self.rules.active or request.rivals > 0  # `edit` is where a search sees whole rows
        if self.decoding.temperature:
            self.edits = self.edits or len(self.barred(0)) > MOST_BARRED
            self.needs = Needs.LOGITS if self.edits or self.decoding.logprobs else Needs.DRAW
        else:
            self.needs = Needs.LOGITS if self.edits else Needs.SCORES if self.decoding.logprobs else Needs.ORDER

    @property
    @abc.abstractmethod
    def wanted(self) -> int:
        """How many candidates each row needs."""

    @property
    @abc.abstractmethod
    def slots(self) -> int:
        """The most cache slots that the search can fill."""

    @abc.abstractmethod
    def edit(self, logits: NDArray[np.float32], normalisers: NDArray[np.float32]) -> None:
        """Applies the rules to this request's rows, in place."""

    @abc.abstractmethod
    def advance(self, candidates: Candidates) -> None:
        """Takes a step, and sets `results` if it was the last."""

    def certain(self, first: int, rank: int = 0) -> list[Certain]:
        """The new tokens of the nth best result from a place on, as far as they are known. Any thread may ask."""
        found = self.results[rank] if self.results else None
        return list(map(Certain, found.tokens[first:], found.logprobs[first:], strict=True)) if found else []

    def draft(self) -> list[int]:
        """A guess at the tokens after `sequence`, to be checked in the same step."""
        return []

    def sampling(self, ahead: int = 0) -> tuple[float, ...]:
        """For the next token, or the one so many after it."""
        return GREEDY

    @property
    def reads_rows(self) -> bool:
        """Whether the host has to see whole rows of logits."""
        return self.edits or (self.needs is Needs.LOGITS and bool(self.request.phrases))

    @property
    def is_foreseeable(self) -> bool:
        """Whether `ops.decoding.foresee` can be expected to make this search's choices from here on."""
        return not (self.edits or self.request.phrases) and self.written >= max(1, len(self.decoding.opening))

    def barred(self, ahead: int) -> list[int]:
        """Tokens that the search will not go on with, so many steps from now."""
        ends = self._forbidden_ends(ahead) if self.parents is None else self.request.end_tokens
        return [*ends, *self.rules.struck]

    def _forbidden_ends(self, ahead: int = 0) -> tuple[int, ...]:
        return self.request.end_tokens if self.written + ahead < self.decoding.min_tokens else ()


def check_score(score: float) -> None:
    if math.isnan(score):
        raise RegardError(NOT_NUMBERS)
    if score == -math.inf:
        raise RegardError("No token is left to choose: the bans and no_repeat_ngram rule out all of them.")


class SingleSearch(Search):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._logprobs: list[float] = []
        self._rivals: list[list[tuple[int, float]]] = []
        self._random = random.Random(request.seed) if self.decoding.temperature else None
        self._keys: list[int] = []  # to the noise of each new token
        drafts = self.decoding.speculate and self.needs < Needs.DRAW
        self._lookup = _Lookup(request.source or []) if drafts else None
        self._draft: list[int] = []
        self.rows = 1 + self.decoding.speculate if self._lookup else 1

    @property
    def wanted(self) -> int:
        return 1 + len(self.request.end_tokens) if self.decoding.min_tokens else 1

    @property
    def slots(self) -> int:
        return len(self.request.prompt) + self.request.max_tokens

    @property
    def is_foreseeable(self) -> bool:
        return super().is_foreseeable and not self._lookup

    def certain(self, first: int, rank: int = 0) -> list[Certain]:
        start, places = len(self.request.prompt), range(first, self.written)
        return [Certain(self.sequence[start + at], self._logprobs[at], *self._rivals[at : at + 1]) for at in places]

    def draft(self) -> list[int]:
        if self._lookup:
            room = min(self.decoding.speculate, self.request.max_tokens - self.written - 1)
            self._draft = self._lookup.guess(self.sequence, room)
        return self._draft

    def sampling(self, ahead: int = 0) -> tuple[float, ...]:
        if self._random is None:
            return GREEDY
        while len(self._keys) <= self.written + ahead:
            self._keys.append(self._random.getrandbits(24))  # exact in float32
        decoding, key = self.decoding, self._keys[self.written + ahead]
        barred = (*self.barred(ahead), *NONE_BARRED)[:MOST_BARRED]  # `edit` sees to any more
        return max(decoding.temperature, 1e-6), decoding.top_k, decoding.top_p, decoding.min_p, key, *barred

    def edit(self, logits: NDArray[np.float32], normalisers: NDArray[np.float32]) -> None:
        if count := min(self.request.rivals, len(logits[0])):
            tokens = np.argpartition(logits[0], -count)[-count:]
            rivals = zip(tokens.tolist(), (logits[0, tokens] - normalisers[0]).tolist(), strict=True)
            self._rivals.append(sorted(rivals, key=lambda rival: -rival[1]))
        self.rules.apply(logits[0], self.sequence, len(self.request.prompt), 0.0)
        logits[0, self.barred(0)] = -np.inf

    def advance(self, candidates: Candidates) -> None:
        request = self.request
        for row, tokens in enumerate(candidates.tokens):
            place, forbidden = 0, self._forbidden_ends()
            while tokens[place] in forbidden and place + 1 < len(tokens):
                place += 1
            token = tokens[place]
            check_score(candidates.scores[row][place])
            self.sequence.append(token)
            self._logprobs.append(candidates.logprobs[row][place])
            self.written += 1
            stops = token in request.end_tokens or (request.stops and request.stops(self.sequence[-self.written :]))
            if stops or self.written == request.max_tokens:
                reason: Literal["stop", "length"] = "stop" if stops else "length"
                self.results = [Hypothesis(self.sequence[-self.written :], self._logprobs, sum(self._logprobs), reason)]
            if self.results or self._draft[row : row + 1] != [token]:  # later rows followed a wrong guess
                return


class _Lookup:
    """Prompt-lookup speculation: guesses that what followed the last few tokens before will follow them again."""

    def __init__(self, source: list[int]) -> None:
        self._text, self._source_length = list(source), len(source)
        self._follows: dict[tuple[int, ...], int] = {}
        self._indexed = 0

    def guess(self, sequence: list[int], count: int) -> list[int]:
        text = self._text
        text += sequence[len(text) - self._source_length :]
        for end in range(self._indexed, len(text)):
            for size in LOOKUP_SIZES:
                self._follows[tuple(text[max(0, end - size) : end])] = end
        self._indexed = len(text)
        for size in LOOKUP_SIZES:
            if start := self._follows.get(tuple(text[-size:])):
                return text[start : start + count]
        return []
