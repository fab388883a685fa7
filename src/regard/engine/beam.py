"""Beam search, scored and stopped as transformers does it."""

import bisect
import functools
import heapq
import math
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from regard.engine.search import Candidates, Hypothesis, Needs, Request, Search, check_score

# A beam is (last token, its log-probability, the beam that it extends), or None before the first token.
Beam = tuple[int, float, Any] | None
Extension = tuple[float, int, int, float]  # cost (the score's negative, to sort by), row, token, log-probability


def unwind(beam: Beam) -> tuple[list[int], list[float]]:
    tokens, logprobs = [], []
    while beam:
        token, logprob, beam = beam
        tokens.append(token)
        logprobs.append(logprob)
    return tokens[::-1], logprobs[::-1]


class BeamSearch(Search):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.rows, self.needs = self.decoding.beams, max(self.needs, Needs.SCORES)
        self.beams: list[Beam] = [None]
        self.costs = [0.0]
        self.finished: list[tuple[float, Beam, Literal["stop", "length"]]] = []  # best first

    @functools.cached_property
    def wanted(self) -> int:
        """Enough to fill every beam from one row, even if some of its best tokens end the text."""
        return self.rows * (2 if self.request.stops else 1) + len(self.request.end_tokens)

    @property
    def slots(self) -> int:
        return len(self.request.prompt) + self.rows * self.request.max_tokens

    def edit(self, logits: NDArray[np.float32], normalisers: NDArray[np.float32]) -> None:
        for row, beam, normaliser in zip(logits, self.beams, normalisers, strict=True):
            self.rules.apply(row, self.sequence + unwind(beam)[0], len(self.sequence), normaliser)

    def advance(self, candidates: Candidates) -> None:
        check_score(0.0 if self.finished else max(scores[0] for scores in candidates.scores))
        extensions, forbidden = self.extensions(candidates), self._forbidden_ends()
        self.written += 1
        if forbidden:
            extensions = (extension for extension in extensions if extension[2] not in forbidden)
        kept, beams = self.select(extensions), self.beams
        self.beams, self.costs, self.parents, self.fed = [], [], [], []
        for cost, row, token, logprob in kept:
            self.beams.append((token, logprob, beams[row]))
            self.costs.append(cost)
            self.parents.append(row)
            self.fed.append(token)
        if not kept or self.written == self.request.max_tokens or (self.finished and self.settled()):
            check_score(self.finished[0][0] if self.finished else -math.inf)
            self.results = [Hypothesis(*unwind(beam), score, reason) for score, beam, reason in self.finished]

    def extensions(self, candidates: Candidates) -> Iterable[Extension]:
        """Every beam with each of its candidates, best first. They are merged lazily, since few are looked at."""
        (tokens, scores, logprobs, _), costs, wanted = candidates, self.costs, self.wanted
        heads = [(cost - scores[row][0], row, 0) for row, cost in enumerate(costs)]
        heapq.heapify(heads)
        while heads:
            cost, row, place = heads[0]
            yield cost, row, tokens[row][place], logprobs[row][place]
            if (place := place + 1) < wanted and place < len(tokens[row]):  # any more are for another request's sake
                heapq.heapreplace(heads, (costs[row] - scores[row][place], row, place))
            else:
                heapq.heappop(heads)

    def select(self, extensions: Iterable[Extension]) -> list[Extension]:
        """The extensions that go on. One that ends counts only if it is among the best `beams` of all."""
        kept, last = list[Extension](), self.written == self.request.max_tokens
        end_tokens, stops = self.request.end_tokens, self.request.stops
        for rank, extension in enumerate(extensions):
            if extension[0] == math.inf:
                break
            ends = extension[2] in end_tokens or bool(stops and self.meets_stop(extension))
            if (ends or last) and rank < self.rows:
                self.finish(extension, "stop" if ends else "length")
            if not ends:
                kept.append(extension)
                if len(kept) == self.rows:
                    break
        return kept

    def meets_stop(self, extension: Extension) -> bool:
        stops = self.request.stops
        return stops is not None and stops([*unwind(self.beams[extension[1]])[0], extension[2]])

    def finish(self, extension: Extension, reason: Literal["stop", "length"]) -> None:
        cost, row, token, logprob = extension
        score = -cost / self.written**self.decoding.length_penalty
        bisect.insort(self.finished, (score, (token, logprob, self.beams[row]), reason), key=lambda entry: -entry[0])
        del self.finished[self.decoding.beams :]

    def settled(self) -> bool:
        """Whether no running beam is expected to displace a finished one."""
        decoding = self.decoding
        if len(self.finished) < decoding.beams:
            return False
        if decoding.early_stopping is True:
            return True
        patient = decoding.early_stopping == "never" and decoding.length_penalty > 0
        length = self.request.max_tokens if patient else self.written
        return bool(-min(self.costs) / length**decoding.length_penalty <= self.finished[-1][0])
