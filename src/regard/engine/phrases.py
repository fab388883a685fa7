"""Follows which of a request's required phrases a sequence of tokens has written."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

LENGTH_POWER = 0.75  # a longer phrase is harder to place, but less so with each token

Phrase = tuple[tuple[int, ...], ...]  # the tokens of each of its forms


class WordParts(NamedTuple):
    """A token that ends in a letter makes one word with a token that starts with one."""

    heads: frozenset[int] = frozenset()
    tails: frozenset[int] = frozenset()


class Match(NamedTuple):
    phrase: int
    form: tuple[int, ...]
    written: int  # of the form's tokens. A whole form counts once the next token does not lengthen its last word


@dataclass(slots=True, eq=False)
class Progress:
    unmet: frozenset[int]
    matches: frozenset[Match]
    in_word: bool  # whether the last token ended in a letter
    openings: dict[int, list[Match]]  # the tokens that would start or extend a match, and those matches
    credit: float  # for the phrases and parts of phrases written, where a phrase of one token earns 1
    owed: int  # tokens that are enough to write the rest
    missing: int  # phrases that are not whole
    successors: dict[int, Progress] = field(default_factory=dict)


class Phrases:
    """An automaton over tokens, whose states are made as the search reaches them."""

    def __init__(self, phrases: Sequence[Phrase], parts: WordParts) -> None:
        self._phrases, self._parts = phrases, parts
        self._lengths = [
            min((len(form) for form in forms if form[0] not in parts.tails), default=len(forms[0])) for forms in phrases
        ]
        self._states: dict[tuple[frozenset[int], frozenset[Match], bool], Progress] = {}

    def start(self, last_token: int) -> Progress:
        return self._state(frozenset(range(len(self._phrases))), frozenset(), last_token in self._parts.heads)

    def after(self, state: Progress, token: int) -> Progress:
        if not state.matches and token not in state.openings:
            unmet, matches = state.unmet, state.matches
        else:
            joins = state.in_word and token in self._parts.tails
            unmet = state.unmet.difference(
                match.phrase for match in state.matches if match.written == len(match.form) and not joins
            )
            matches = frozenset(match for match in state.openings.get(token, ()) if match.phrase in unmet)
        successor = state.successors[token] = self._state(unmet, matches, token in self._parts.heads)
        return successor

    def _state(self, unmet: frozenset[int], matches: frozenset[Match], in_word: bool) -> Progress:
        if known := self._states.get((unmet, matches, in_word)):
            return known
        openings: dict[int, list[Match]] = {}
        shares, owed = dict.fromkeys(unmet, 0.0), {phrase: self._lengths[phrase] for phrase in unmet}
        for phrase, form, written in matches:
            shares[phrase] = max(shares[phrase], written / len(form))
            owed[phrase] = min(owed[phrase], len(form) - written)
            if written < len(form):
                openings.setdefault(form[written], []).append(Match(phrase, form, written + 1))
        for phrase in unmet:
            for form in self._phrases[phrase]:
                if not (in_word and form[0] in self._parts.tails):
                    openings.setdefault(form[0], []).append(Match(phrase, form, 1))
        credit = sum(shares.get(phrase, 1.0) * length**LENGTH_POWER for phrase, length in enumerate(self._lengths))
        state = Progress(unmet, matches, in_word, openings, credit, sum(owed.values()), sum(map(bool, owed.values())))
        self._states[unmet, matches, in_word] = state
        return state
