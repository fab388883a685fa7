"""Beam search in which given phrases must appear."""

import math
from collections.abc import Iterable
from typing import Literal

from regard.engine.beam import BeamSearch, Extension
from regard.engine.phrases import Phrases, Progress
from regard.engine.search import Candidates, Needs, Request

# What each beam will pay for a unit of credit, in nats. A phrase costs little where it belongs and much elsewhere, so
# a low bounty waits for the right place and a high one makes do. Chosen on Multi30k's validation set.
BOUNTIES = (1.0, 3.5, 6.0, 10.5)
BOUNTIES_FOR_MANY = (10.5, 4.4, 3.0, 6.0)  # no beam waits for all of them to come unasked, which they seldom do
MANY = 3  # phrases
GROWTH = 0.5  # of the bounties over the text's expected length, as the places left for a phrase run out
OVERDUE = 1e4  # times the bounties, once the text is over and still lacks a phrase

Option = tuple[Extension, Progress]


class ConstrainedSearch(BeamSearch):
    """Each beam is offered the next token of every missing phrase, beside its likeliest tokens.

    Beams are then ranked by cost less a bounty on the phrases that they hold. Unlike banks of beams for each number
    of phrase tokens, this needs no more beams for five phrases than for one.
    """

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._bounties = BOUNTIES if len(request.phrases) < MANY else BOUNTIES_FOR_MANY
        self.rows, self.needs = max(self.rows, len(self._bounties)), Needs.LOGITS
        self._phrases = Phrases(request.phrases, request.word_parts)
        self._states = [self._phrases.start(request.prompt[-1])]
        self._expected_length = min(request.max_tokens, len(request.source) if request.source else math.inf)
        self._spent: set[int] = set()  # rows that the model would end here, although they lack a phrase
        self._fewest_missing = math.inf  # by any finished hypothesis

    def extensions(self, candidates: Candidates) -> list[Extension]:
        extensions, rate = list(super().extensions(candidates)), candidates.rate
        self._spent.clear()
        for row, (state, cost, likeliest) in enumerate(zip(self._states, self.costs, candidates.tokens, strict=True)):
            if state.owed and likeliest[0] in self.request.end_tokens:
                self._spent.add(row)
            offered = likeliest[: self.wanted]
            for token in state.openings:
                if rate and token not in offered:
                    score, logprob = rate(row, token)
                    extensions.append((cost - score, row, token, logprob))
        return sorted(extensions)

    def select(self, extensions: Iterable[Extension]) -> list[Extension]:
        room = self.request.max_tokens - self.written
        options = self._unfinished(extensions, room)
        options = [option for option in options if option[1].owed <= room] or options
        urgency = 1 + GROWTH * self.written / self._expected_length
        lively = [option for option in options if option[0][1] not in self._spent]
        if lively or not self._fewest_missing:
            kept = self._share_beams(lively, urgency)
        else:
            kept = self._share_beams(options, OVERDUE)
        self._states = [state for _, state in kept]
        if not self.edits and not any(state.unmet for state in self._states):
            self.needs = Needs.SCORES
        return [extension for extension, _ in kept]

    def _unfinished(self, extensions: Iterable[Extension], room: int) -> list[Option]:
        """Finishes the extensions that end, if fewer than `rows` others are as complete and cheaper."""
        end_tokens, stops, states, after = (
            self.request.end_tokens,
            self.request.stops,
            self._states,
            self._phrases.after,
        )
        options: list[Option] = []
        for extension in extensions:
            cost, row, token, _ = extension
            if cost == math.inf:
                break
            state = states[row].successors.get(token) or after(states[row], token)
            if token in end_tokens or (stops and self.meets_stop(extension)):
                if sum(other.owed <= state.owed for _, other in options) < self.rows:
                    self._conclude(extension, state, "stop")
            elif room:
                options.append((extension, state))
            else:
                self._conclude(extension, state, "length")
        return options

    def _share_beams(self, options: list[Option], urgency: float) -> list[Option]:
        """The best option at each bounty in turn. They come sorted, so only the first of each credit competes."""
        queues: dict[float, list[Option]] = {}
        for option in reversed(options):
            queues.setdefault(option[1].credit, []).append(option)
        kept = []
        for beam in range(min(self.rows, len(options))):
            bounty = urgency * self._bounties[beam % len(self._bounties)]
            _, best = min([(queue[-1][0][0] - bounty * credit, credit) for credit, queue in queues.items() if queue])
            kept.append(queues[best].pop())
        return kept

    def _conclude(self, extension: Extension, state: Progress, reason: Literal["stop", "length"]) -> None:
        """A hypothesis that lacks phrases is kept only until one lacks fewer, in case they cannot all be written."""
        if state.missing < self._fewest_missing:
            self._fewest_missing = state.missing
            self.finished.clear()
        if state.missing == self._fewest_missing:
            self.finish(extension, reason)

    def settled(self) -> bool:
        """One output does not wait for every beam to finish, since few of them may hold every phrase."""
        if self._fewest_missing or self.decoding.n > 1:
            return not self._fewest_missing and super().settled()
        return bool(-min(self.costs) / self.written**self.decoding.length_penalty <= self.finished[0][0])
