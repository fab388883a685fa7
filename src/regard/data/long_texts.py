"""Tokenises a long text in stretches. Whole, the library would take some 200 bytes for each character."""

import bisect
from collections.abc import Iterator

import tokenizers

STRETCH = 1 << 16  # characters
OVERLAP = 1 << 11

Token = tuple[int, int, int]  # its start and end in the text, and its id


def tokens_in_stretches(tokenizer: tokenizers.Tokenizer, text: str) -> Iterator[list[Token]]:
    """The tokens that the whole text would have, with no frame.

    A stretch is cut wrongly only near its ends. So each overlaps the next, and they are joined where both have the
    same tokens all through the middle of the overlap. If they have not, the stretch is made longer.
    """

    def encoded(start: int, end: int) -> list[Token]:
        encoding = tokenizer.encode(text[start:end], add_special_tokens=False)
        spans = zip(encoding.offsets, encoding.ids, strict=True)
        return [(start + first, start + last, token) for (first, last), token in spans]

    start, end, done = 0, STRETCH, 0  # the tokens that start before `done` have been given out
    ours = encoded(start, end)
    while end < len(text):
        first, last = end - OVERLAP * 3 // 4, end - OVERLAP // 4
        # Starting with one of our tokens keeps the two in step within a long run of digits or dashes.
        next_start = next((token[0] for token in _between(ours, end - OVERLAP, first)), end - OVERLAP)
        theirs = encoded(next_start, end + STRETCH)
        if (shared := _between(ours, first, last)) and shared == _between(theirs, first, last):
            yield _between(ours, done, last)
            start, end, done, ours = next_start, end + STRETCH, last, theirs
        else:
            end += end - start
            ours = encoded(start, end)
    yield _between(ours, done, len(text) + 1)


def _between(tokens: list[Token], first: int, end: int) -> list[Token]:
    """Those that start there."""
    return tokens[slice(*(bisect.bisect_left(tokens, place, key=lambda token: token[0]) for place in (first, end)))]
