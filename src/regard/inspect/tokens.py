"""Tokens as spans of the text that they came from, and the words that they make."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from operator import eq

from regard.data.tokenizer import Tokenizer
from regard.data.words import LETTER

BROKEN = "\N{REPLACEMENT CHARACTER}"

Span = tuple[int, int]


@dataclass(frozen=True)
class Token:
    """`label` is `text[start:end]`. A control token that the text does not spell has its name, and an empty span."""

    id: int
    label: str
    start: int
    end: int


@dataclass(frozen=True)
class Spelt:
    """A text and its tokens. The byte-level pieces of one character share its span."""

    text: str
    tokens: tuple[Token, ...]

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    def __add__(self, other: Spelt) -> Spelt:
        by = len(self.text)
        moved = (replace(token, start=token.start + by, end=token.end + by) for token in other.tokens)
        return Spelt(self.text + other.text, (*self.tokens, *moved))

    def __getitem__(self, part: slice) -> Spelt:
        return Spelt(self.text, self.tokens[part])

    def words(self) -> tuple[list[Token], list[int]]:
        """The words, each with the id of its first token; and for each token, the word that it is in."""
        words, owners = list[Token](), list[int]()
        for token in self.tokens:
            if words and self._continues(words[-1], token):
                start, end = words[-1].start, max(words[-1].end, token.end)
                words[-1] = Token(words[-1].id, self.text[start:end], start, end)
            else:
                words.append(token)
            owners.append(len(words) - 1)
        return words, owners

    def _continues(self, word: Token, token: Token) -> bool:
        if word.start == word.end or token.start == token.end or token.start > word.end:
            return False
        is_inside = LETTER.match(word.label[-1]) and LETTER.match(token.label)
        return token.start < word.end or word.label == " " or bool(is_inside)


def _spelt(tokenizer: Tokenizer, text: str, ids: Iterable[int], spans: Iterable[Span]) -> Spelt:
    names, tokens = {index: name for name, index in tokenizer.control_tokens.items()}, list[Token]()
    for token, (start, end) in zip(ids, spans, strict=True):
        if start >= end:
            start = end = tokens[-1].end if tokens else 0
        if start == end and token not in names and text[end : end + 1].isspace():
            end += 1  # a lone space, which some tokenizers trim to nothing
        elif end == start + 1 and text[start - 1 : start].isspace() and _is_space(tokenizer, token, text[start], names):
            start, end = start - 1, start  # and which others place on the letter after it
        tokens.append(Token(token, text[start:end] or names.get(token, ""), start, end))
    return Spelt(text, tuple(tokens))


def _is_space(tokenizer: Tokenizer, token: int, placed_on: str, control: Container[int]) -> bool:
    return token not in control and not placed_on.isspace() and not tokenizer.decode([token]).strip()


def from_text(tokenizer: Tokenizer, text: str, framed: bool, control: bool) -> Spelt:
    return _spelt(tokenizer, text, *tokenizer.locate(text, framed, control))


def from_ids(tokenizer: Tokenizer | None, ids: Sequence[int], after: Sequence[int] = ()) -> Spelt:
    """Tokens that came with no text, such as generated ones. Each takes the span that it adds when decoded."""
    if tokenizer is None:
        return Spelt("", tuple(Token(token, str(token), 0, 0) for token in ids))
    text, control = tokenizer.decode(ids, after), set(tokenizer.control_tokens.values())
    spans, start, known = list[Span](), 0, [*after, *ids]
    for count, token in enumerate(ids):
        piece = tokenizer.decode([token], known[: len(after) + count])
        settled = end = start + len(piece)
        if not (piece.strip() and BROKEN not in piece and text.startswith(piece, start)):  # it is not whole by itself
            so_far = tokenizer.decode(ids[: count + 1], after)
            settled = max(start, sum(takewhile(bool, map(eq, so_far, text, strict=False))))  # as far as they agree
            end = min(len(text), settled + (token not in control and (settled < len(so_far) or settled == start)))
        spans.append((start, end))
        start = settled
    return _spelt(tokenizer, text, ids, spans)


def label_of(tokenizer: Tokenizer | None, token: int, after: Sequence[int]) -> str:
    """The label of a token that is in no text: an alternative to one that is."""
    if tokenizer is None:
        return str(token)
    names = (name for name, index in tokenizer.control_tokens.items() if index == token)
    return tokenizer.decode([token], after) or next(names, " ")
