"""Penalties and bans: what a request does to a row of logits before a token is picked from it."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from regard.spec import Decoding

FEW_BANS = 4  # single tokens, which are cheaper to strike from the candidates than to edit out of whole rows


class Rules:
    """Only a sequence's own tokens count. They are applied in transformers' order, and OpenAI's two come last."""

    def __init__(self, decoding: Decoding) -> None:
        self._decoding = decoding
        self._bans: defaultdict[int, defaultdict[tuple[int, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
        for *start, last in decoding.banned_tokens:
            self._bans[len(start)][tuple(start)].append(last)
        self._counts = decoding.presence_penalty or decoding.frequency_penalty
        penalises = decoding.no_repeat_ngram or decoding.repetition_penalty != 1 or self._counts
        narrows = decoding.banned_first or any(len(choices) > 1 for choices in decoding.opening)
        are_few = len(decoding.banned_tokens) <= FEW_BANS and self._bans.keys() <= {0}
        # A search for required phrases looks past the candidates, so it needs whole rows.
        self.active = bool(penalises or narrows or (self._bans and (decoding.require or not are_few)))
        self.struck = frozenset(() if self.active else (token for (token,) in decoding.banned_tokens))
        self.amends = bool(self.struck or decoding.opening or decoding.last_token is not None)

    def forced(self, written: int, max_tokens: int) -> int | None:
        """The token that has to follow so many new ones, if there is no choice."""
        decoding = self._decoding
        if written < len(decoding.opening):
            return decoding.opening[written][0] if len(decoding.opening[written]) == 1 else None
        return decoding.last_token if decoding.min_tokens <= written == max_tokens - 1 else None

    def apply(self, logits: NDArray[np.float32], sequence: Sequence[int], prompt_length: int, origin: float) -> None:
        """`origin` is the level that counts as zero: beam search penalises log-probabilities, not logits."""
        decoding, tokens = self._decoding, np.array(sequence, np.int64)
        if (penalty := decoding.repetition_penalty) != 1:
            seen = logits[tokens] - origin
            logits[tokens] = np.where(seen < 0, seen * penalty, seen / penalty) + origin
        if 0 < (size := decoding.no_repeat_ngram) <= len(tokens):
            starts = len(tokens) - size + 1
            repeats = np.ones(starts, bool)
            for offset in range(size - 1):
                repeats &= tokens[offset : offset + starts] == tokens[starts + offset]
            logits[tokens[size - 1 :][repeats]] = -np.inf
        for length, endings in self._bans.items():
            if banned := endings.get(tuple(sequence[len(sequence) - length :])):
                logits[banned] = -np.inf
        if (step := len(sequence) - prompt_length) == len(decoding.opening):
            logits[list(decoding.banned_first)] = -np.inf
        elif step < len(decoding.opening):
            logits[np.isin(np.arange(len(logits)), decoding.opening[step], invert=True)] = -np.inf
        if self._counts:
            written, counts = np.unique(tokens[prompt_length:], return_counts=True)
            logits[written] -= decoding.presence_penalty + decoding.frequency_penalty * counts
